"""The options of `generate`, and what they ask of each draw."""

import random
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import numpy as np
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, PrivateAttr, ValidationError

from specloom.blocks.core.options import Offset, Real
from specloom.engine.sampling.adjustments import Adjustments
from specloom.engine.sampling.draws import Draw
from specloom.errors import ConfigError, RequestError, SpecError
from specloom.kernels.batch import NONE
from specloom.messages import dotted, first_of, sentence
from specloom.registry.formats.files import formats
from specloom.registry.formats.schema import Level
from specloom.registry.language.schema import listed

MAX_PENALTY = 10_000  # far past any use, and far from overflowing a logit
MAX_ALTERNATIVES = 100
MAX_BIAS = 100
MAX_REGEX = 2**14  # characters

Alternatives = Annotated[
    Annotated[Offset, Field(le=MAX_ALTERNATIVES)] | None,
    BeforeValidator(lambda count: (0 if count else None) if isinstance(count, bool) else count),
]
AdditivePenalty = Annotated[Real, Field(ge=-MAX_PENALTY, le=MAX_PENALTY)]
Probability = Annotated[Real, Field(ge=0, le=1)]
Stops = Annotated[list[Annotated[str, Field(min_length=1, max_length=1000)]], Field(max_length=64)]
TokenId = Annotated[Offset, BeforeValidator(lambda key: int(key) if isinstance(key, str) and key.isdecimal() else key)]

# Temperatures that float32 holds. Those beyond draw the same tokens.
_COLDEST = 1e-30
_HOTTEST = 1e30
_FLOAT32_BITS = 24
_FROM_CHECKPOINT = ("max_new_tokens", "temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def _registered(name: str) -> str:
    try:
        return formats().named(name).name
    except SpecError as error:
        raise ValueError(str(error).removesuffix(".")) from None


class SamplingOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    max_new_tokens: Offset | None = None
    min_tokens: Offset = 0
    temperature: Annotated[Real, Field(ge=0)] = 0.0
    top_k: Annotated[Offset, BeforeValidator(lambda count: 0 if count == -1 else count)] = 0  # either keeps all
    top_p: Probability = 1.0
    min_p: Probability = 0.0
    repetition_penalty: Annotated[Real, Field(ge=1 / MAX_PENALTY, le=MAX_PENALTY)] = 1.0
    presence_penalty: AdditivePenalty = 0.0
    frequency_penalty: AdditivePenalty = 0.0
    logit_bias: dict[TokenId, Annotated[Real, Field(ge=-MAX_BIAS, le=MAX_BIAS)]] = {}
    seed: int | None = None
    stop: Annotated[Stops, BeforeValidator(listed)] = []
    stop_token_ids: Annotated[list[Offset], Field(fail_fast=True)] = []
    ignore_eos: bool = False
    logprobs: Alternatives = None
    prompt_logprobs: Alternatives = None
    chat_template_kwargs: dict[str, Any] = {}
    continue_final_message: bool = False
    reasoning_effort: Level | None = None
    tools: Annotated[list[dict[str, Any]], Field(fail_fast=True)] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    tool_format: Annotated[str, AfterValidator(_registered)] | None = None
    json_schema: dict[str, Any] | None = None
    regex: Annotated[str, Field(min_length=1, max_length=MAX_REGEX)] | None = None
    _from_checkpoint: frozenset[str] = PrivateAttr(frozenset())

    @property
    def from_checkpoint(self) -> frozenset[str]:
        """The options whose values the generation config gave."""
        return self._from_checkpoint

    def updated(self, changes: Mapping[str, Any]) -> "SamplingOptions":
        """A value of None changes nothing."""
        given = {k: v for k, v in changes.items() if v is not None or k not in SamplingOptions.model_fields}
        try:
            options = SamplingOptions.model_validate({**dict(self), **given})
        except ValidationError as invalid:
            path, message = sentence(first_of(invalid.errors()), SamplingOptions, "generate", "option")
            raise RequestError(f"{dotted(path)}: {message}" if path else message) from None
        if options.regex is not None and options.json_schema is not None:
            raise RequestError("regex and json_schema exclude each other. Give one.")
        options._from_checkpoint = self._from_checkpoint.difference(given)
        return options


def checkpoint_defaults(generation_config: Mapping[str, Any]) -> SamplingOptions:
    values = {key: generation_config.get(key) for key in _FROM_CHECKPOINT}
    values["stop"] = generation_config.get("stop_strings")
    given = frozenset(key for key, value in values.items() if value is not None)
    if not generation_config.get("do_sample"):
        values["temperature"] = 0.0
    elif values["temperature"] is None:
        values["temperature"] = 1.0
    try:
        options = SamplingOptions().updated(values)
    except RequestError as error:
        raise ConfigError(f"generation_config.json: {error}") from None
    options._from_checkpoint = given
    return options


class Sampler:
    """For one request. Its draws depend on its own seed alone, whatever else is in the batch."""

    def __init__(self, options: SamplingOptions, prompt: Sequence[int]) -> None:
        self.options = options
        self._random = random.Random(None if options.seed is None else hex(options.seed))  # an int loses its sign
        self._prompt = prompt
        self._counts: Counter[int] = Counter()  # in the answer
        self._adjustments: Adjustments | None = None  # until the width of the logits is known

    def next_draw(self, row: int, width: int, mask: np.ndarray | None) -> Draw:
        """From that row of a step's logits, which have this width."""
        options = self.options
        if self._adjustments is None:
            self._adjustments = Adjustments(width, options.logit_bias, options.repetition_penalty)
            self._adjustments.note_prompt(self._prompt)
        temperature = options.temperature and min(max(options.temperature, _COLDEST), _HOTTEST)
        uniform = self._random.getrandbits(_FLOAT32_BITS) / 2**_FLOAT32_BITS
        settings = (temperature, options.top_p, options.min_p, uniform)
        return Draw(row, settings, min(options.top_k, width), *self._adjustments.arrays(), mask)

    def accept(self, token: int) -> int:
        """Checks and counts what its latest draw gave."""
        if token == NONE:
            raise RequestError("the model's logits are not finite. Its weights are damaged, or overflow this dtype.")
        options = self.options
        if options.repetition_penalty != 1 or options.presence_penalty or options.frequency_penalty:
            assert self._adjustments
            self._counts[token] += 1
            cost = options.presence_penalty + options.frequency_penalty * self._counts[token]
            self._adjustments.note_answer(token, cost)
        return token
