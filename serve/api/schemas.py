"""The parameters of the two routes, and the options of `generate` that they stand for."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from specloom.engine.sampling.sampler import SamplingOptions, Stops
from specloom.messages import dotted, first_of, sentence, shown
from specloom.registry.language.schema import listed
from specloom.serve.api.errors import ApiError
from specloom.serve.settings import MAX_N, MAX_TOP_LOGPROBS

ROLES = ("system", "developer", "user", "assistant", "tool")

# These change no answer.
_HARMLESS = frozenset(
    ["metadata", "prediction", "safety_identifier", "service_tier", "store", "user"]
    + [f"prompt_cache_{name}" for name in ("key", "options", "retention")]
)
# OpenAI's, and some that clients send to other servers, with the values besides null that ask for nothing.
_UNIMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "add_generation_prompt": (True,),
    "audio": (),
    "best_of": (1,),
    "chat_template": (),
    "continue_final_message": (False,),
    "echo": (False,),
    "function_call": ("none",),
    "functions": ([],),
    "length_penalty": (1,),
    "logit_bias": ({},),
    "min_tokens": (0,),
    "modalities": (["text"], []),
    "moderation": (),
    "reasoning_effort": (),
    "skip_special_tokens": (True,),
    "stop_token_ids": ([],),
    "suffix": ("",),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
    "web_search_options": (),
}
_INSTEAD = {
    "chat_template": "The template is always the model's own.",
    "function_call": "Use tool_choice.",
    "functions": "Use tools.",
    "reasoning_effort": 'Use the template\'s own switch, such as "chat_template_kwargs": {"enable_thinking": false}.',
}
# Keys of a message that a template would drop without a word.
_UNREAD = {"audio": "Send only text", "images": "Send only text", "function_call": "Use tool_calls"}

Count = Annotated[int, Field(ge=1, le=2**31 - 1)]
Length = Annotated[int, Field(ge=0, le=2**31 - 1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Top = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]


class _Strict(BaseModel):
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


class StreamOptions(_Strict):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None
    continuous_usage_stats: Literal[False] | None = None


class ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: dict[str, Any] | None = None

    def enforced(self) -> dict[str, Any] | None:
        """Whether or not it is called strict."""
        if self.type != "json_schema" and self.json_schema is None:
            return None if self.type == "text" else {"type": "object"}
        if self.type == "json_schema" and isinstance(schema := (self.json_schema or {}).get("schema"), dict):
            return schema
        message = 'response_format takes a schema as {"type": "json_schema", "json_schema": {"schema": {...}}}.'
        raise ApiError(400, message, "response_format")


class Parameters(_Strict):
    """Those of both routes. The engine checks further the ones that it knows by the same name."""

    prompt_name: ClassVar[str]

    model: str | None = None
    n: Annotated[int, Field(ge=1, le=MAX_N)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1, le=2**31 - 1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Annotated[Stops | None, BeforeValidator(listed)] = None
    ignore_eos: bool | None = None

    @classmethod
    def of(cls, data: Mapping[str, Any]) -> Self:
        given = {}
        known = set(cls.model_fields)
        for name, value in data.items():
            if name in known or not (value is None or name in _HARMLESS or name in _UNIMPLEMENTED):
                given[name] = value
            elif name == "best_of" and value == data.get("n"):
                continue  # all of them are returned
            elif name in _UNIMPLEMENTED and value not in (None, *_UNIMPLEMENTED[name]):
                message = f"{name}: {shown(value)} is not implemented. {_INSTEAD.get(name, 'Leave it out.')}"
                raise ApiError(400, message, name, "unsupported_parameter")
        try:
            return cls.model_validate(given)
        except ValidationError as invalid:
            error = first_of(invalid.errors())
            error["loc"] = tuple(key[:100] if isinstance(key, str) else key for key in error["loc"])
            path, message = sentence(error, cls, "the request", "parameter")
            raise ApiError(400, f"{dotted(path)}: {message}" if path else message, dotted(error["loc"])) from None

    def prompts(self) -> list[Any]:
        raise NotImplementedError

    def options(self) -> dict[str, Any]:
        same = {name: value for name, value in self if name in SamplingOptions.model_fields}
        return same | {"json_schema": self.response_format.enforced() if self.response_format else None}

    def seeds(self) -> list[int | None]:
        """The first choice is what `generate` gives. No later one shares its seed with any other request's."""
        return [None if self.seed is None else self.seed + (index << 65) for index in range(self.n or 1)]


def _checked_message(message: dict[str, Any]) -> dict[str, Any]:
    if message.get("role") not in ROLES:
        raise ValueError(f"the role must be one of {', '.join(ROLES)}, not {shown(message.get('role'))}")
    for key, remedy in _UNREAD.items():
        if message.get(key):
            raise ValueError(f'"{key}" in a message is not implemented. {remedy}')
    return message


class ChatParameters(Parameters):
    prompt_name = "messages"

    messages: Annotated[
        list[Annotated[dict[str, Any], AfterValidator(_checked_message)]], Field(min_length=1, fail_fast=True)
    ]
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    logprobs: bool | None = None
    top_logprobs: Top | None = None
    tools: Annotated[list[dict[str, Any]], Field(fail_fast=True)] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def prompts(self) -> list[Any]:
        return [self.messages]

    def options(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, 'top_logprobs needs "logprobs": true.', "top_logprobs")
        return super().options() | {
            "max_new_tokens": self.max_completion_tokens or self.max_tokens,
            "logprobs": self.top_logprobs or 0 if self.logprobs else None,
        }


def _prompts(value: Any) -> list[str] | list[list[int]]:
    def are(kind: type, values: Any) -> bool:
        return isinstance(values, list) and set(map(type, values)) == {kind}

    prompts = [value] if isinstance(value, str) or are(int, value) else value
    if (are(str, prompts) and all(prompts)) or (are(list, prompts) and all(are(int, ids) for ids in prompts)):
        return prompts
    raise ValueError(f"{shown(value)} will not do: it must be text, token ids, or a list of either, and not empty")


class TextParameters(Parameters):
    prompt_name = "prompt"

    prompt: Annotated[list[Any], BeforeValidator(_prompts)]
    max_tokens: Length | None = 16
    logprobs: Annotated[Top | None, BeforeValidator(lambda count: None if count is False else count)] = None
    echo: bool | None = None

    def prompts(self) -> list[Any]:
        return self.prompt

    def options(self) -> dict[str, Any]:
        scored = self.logprobs if self.echo else None
        return super().options() | {"max_new_tokens": self.max_tokens, "prompt_logprobs": scored}
