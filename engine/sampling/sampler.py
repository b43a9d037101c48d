"""The options of `generate`, and drawing a token under them."""

import math
import random
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import torch
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, PrivateAttr, ValidationError
from torch import Tensor

from specloom.blocks.core.options import Offset, Real
from specloom.errors import ConfigError, RequestError, SpecError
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

_FIRST_TRY = 64  # tokens among which top_p is first looked for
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
        self._seen = set(prompt)
        self._generated: Counter[int] = Counter()
        self._biased = torch.tensor(list(options.logit_bias), dtype=torch.int64)
        self._biases = torch.tensor(list(options.logit_bias.values()), dtype=torch.float32)

    def draw(self, logits: Tensor, best: int | None = None) -> int:
        """`best` is the place of the largest logit, if that is known and finite."""
        options = self.options
        penalized = options.repetition_penalty != 1 or options.presence_penalty or options.frequency_penalty
        if best is not None and options.temperature == 0 and not (penalized or options.logit_bias):
            return best
        logits = self._penalized(logits.float().cpu())
        scores = logits.numpy()
        best = int(scores.argmax())  # a NaN counts as the largest
        if not math.isfinite(scores[best]):
            raise RequestError("the model's logits are not finite. Its weights are damaged, or overflow this dtype.")
        token = best if options.temperature == 0 else self._sample(logits - logits[best])
        self._seen.add(token)
        self._generated[token] += 1
        return token

    def _penalized(self, logits: Tensor) -> Tensor:
        options = self.options
        if options.logit_bias:
            present = self._biased < len(logits)
            logits = logits.index_add(0, self._biased[present], self._biases[present])
        if options.repetition_penalty != 1:
            seen = torch.tensor(list(self._seen))
            seen = seen[seen < len(logits)]  # a head may have fewer rows than the vocabulary
            scores = logits[seen]
            penalty = options.repetition_penalty
            logits = logits.index_put((seen,), torch.where(scores > 0, scores / penalty, scores * penalty))
        if self._generated and (options.presence_penalty or options.frequency_penalty):
            tokens, counts = torch.tensor(list(self._generated.items())).T
            cost = options.presence_penalty + options.frequency_penalty * counts.float()
            logits = logits.index_add(0, tokens, cost, alpha=-1)
        return logits

    def _sample(self, logits: Tensor) -> int:
        """The largest of `logits` is 0."""
        options = self.options
        tokens = None
        if 0 < options.top_k < len(logits):
            least = (
                logits.topk(options.top_k).values[-1].clamp(min=torch.finfo(logits.dtype).min)
            )  # a grammar may leave fewer
            (kept,) = (logits >= least).nonzero().T  # with any that tie
            logits, order = logits[kept].sort(descending=True)
            tokens = kept[order]
        weights = (logits.double() / options.temperature).exp()
        if options.top_p < 1:
            total = weights.sum()
            if tokens is None:
                weights, tokens = _likeliest(weights, float(options.top_p * total))
            before = weights.cumsum(0) - weights
            weights = weights[: max(1, int((before < options.top_p * total).sum()))]
        totals = weights.masked_fill(weights < options.min_p, 0).cumsum(0)
        index = int(torch.searchsorted(totals, totals[-1] * (1 - self._random.random())))
        return index if tokens is None else int(tokens[index])


def _likeliest(weights: Tensor, wanted: float) -> tuple[Tensor, Tensor]:
    """Enough of the largest to weigh `wanted`, in order, and their places. Seldom more than a few dozen."""
    count = _FIRST_TRY
    while True:
        values, places = weights.topk(min(count, len(weights)))
        missing = wanted - float(values.sum())
        least = float(values[-1])
        if missing <= 0 or least == 0 or count >= len(weights):
            return values, places
        count = max(4 * count, count + int(min(missing / least, len(weights))))  # none of the rest outweighs `least`
