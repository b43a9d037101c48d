"""What the parameters of every route have in common, and which are accepted, passed over or refused."""

import logging
from collections.abc import Mapping
from difflib import get_close_matches
from functools import lru_cache
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from specloom.messages import dotted, first_of, sentence, shown
from specloom.serve.api.errors import ApiError, Json, unsupported
from specloom.serve.api.query import Query

# These change no answer. They are about billing, storage, caching and routing.
_HARMLESS = frozenset(
    """access_programs betas billing_policy cache_control cache_prompt client_metadata diagnostics id_slot inference_geo
    keep_alive max_tool_calls metadata prediction priority promptCacheKey prompt_cache_key prompt_cache_options
    prompt_cache_retention request_id safety_identifier service_tier session_id speed storage_routing store user
    user_profile_id workspace_id""".split()  # noqa: SIM905
)
# Each is refused on a route that lacks it, unless it is null or has one of these values, which ask for nothing.
_UNIMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "add_generation_prompt": (True,),
    "audio": (),
    "background": (False,),
    "best_of": (1,),
    "chat_template": (),
    "compaction": (),
    "container": (),
    "context_management": ([],),
    "continue_final_message": (False,),
    "conversation": (),
    "echo": (False,),
    "function_call": ("none",),
    "functions": ([],),
    "length_penalty": (1,),
    "logprobs": (False,),
    "mcp_servers": ([],),
    "modalities": (["text"], []),
    "moderation": (),
    "n": (1,),
    "previous_response_id": (),
    "reasoning_effort": (),
    "resumption": (),
    "skip_special_tokens": (True,),
    "suffix": ("",),
    "thread": (),
    "top_logprobs": (0,),
    "truncation": ("disabled",),
    "use_beam_search": (False,),
    "web_search_options": (),
}
_STATELESS = "Nothing is stored here, so send the whole conversation."
_INSTEAD = {
    "chat_template": "The template is always the model's own.",
    "conversation": _STATELESS,
    "function_call": "Use tool_choice.",
    "functions": "Use tools.",
    "previous_response_id": _STATELESS,
    "thread": _STATELESS,
}
# These change the answer in other APIs and servers, so not even an open-ended route passes over them.
_KNOWN_ELSEWHERE = frozenset(
    """allowed_token_ids bad_words enable_thinking grammar guided_choice guided_grammar guided_json guided_regex input
    instructions json_schema max_completion_tokens max_new_tokens max_output_tokens max_tokens messages mirostat
    output_config parallel_tool_calls prompt reasoning repeat_penalty response_format stop stop_sequences
    structured_outputs system text thinking typical_p""".split()  # noqa: SIM905
)
_MAX_PASSED_OVER = 32  # unknown parameters of one request
_MISSPELT = 0.85  # how like a known name an unknown one must be, from 0 to 1

_log = logging.getLogger("specloom.serve")

Count = Annotated[int, Field(ge=1, le=2**31 - 1)]
Length = Annotated[int, Field(ge=0, le=2**31 - 1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Objects = Annotated[list[Json], Field(fail_fast=True)]
Verbosity = Literal["low", "medium", "high"]  # a hint that no chat template takes


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _one_unknown_key(cls, data: Any) -> Any:
        """Only the first is reported, but pydantic would describe them all."""
        if not isinstance(data, dict):
            return data
        known = set(cls.model_fields)
        unknown = next((key for key in data if key not in known), None)
        return {key: value for key, value in data.items() if key in known or key == unknown}


class Parameters(Strict):
    """The body of a request to one route."""

    prompt_name: ClassVar[str]
    # Whether unknown parameters are passed over. Agents add some with each release, and users cannot take them out.
    open_ended: ClassVar[bool] = False

    model: str | None = None

    @classmethod
    def of(cls, data: Mapping[str, Any]) -> Self:
        given = {}
        known = set(cls.model_fields)
        passed_over = 0
        for name, value in data.items():
            if name in known:
                given[name] = value
            elif value is None or name in _HARMLESS or (name == "best_of" and value == data.get("n")):
                continue
            elif name in _UNIMPLEMENTED:
                if value not in _UNIMPLEMENTED[name]:
                    raise unsupported(name, shown(value), _INSTEAD.get(name, "Leave it out."))
            elif cls.open_ended and passed_over < _MAX_PASSED_OVER and _is_new(name[:100], known):
                passed_over += 1
                warn_once(f"The parameter {shown(name)} is not known, and is passed over.")
            else:
                given[name] = value
                passed_over = _MAX_PASSED_OVER  # it is refused for this one
        try:
            return cls.model_validate(given)
        except ValidationError as invalid:
            error = first_of(invalid.errors())
            error["loc"] = tuple(key[:100] if isinstance(key, str) else key for key in error["loc"])
            path, message = sentence(error, cls, "the request", "parameter")
            raise ApiError(400, f"{dotted(path)}: {message}" if path else message, dotted(error["loc"])) from None

    def query(self) -> Query:
        raise NotImplementedError


class Sampling(Strict):
    """Every route that generates takes these. The engine knows them by the same names, and checks them further."""

    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1, le=2**31 - 1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    ignore_eos: bool | None = None
    min_tokens: Length | None = None
    stop_token_ids: list[Any] | None = None
    logit_bias: Json | None = None
    regex: str | None = None

    def sampling(self) -> Json:
        return {name: getattr(self, name) for name in Sampling.model_fields}


@lru_cache(maxsize=1024)
def warn_once(message: str) -> None:
    _log.warning("%s", message)


def _is_new(name: str, known: set[str]) -> bool:
    return name not in _KNOWN_ELSEWHERE and not get_close_matches(name, known, 1, _MISSPELT)
