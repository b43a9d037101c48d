"""From the parameters of the two routes to a query."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from specloom.messages import shown
from specloom.registry.language.schema import listed
from specloom.serve.api.errors import ApiError, Json
from specloom.serve.api.nodes import Node
from specloom.serve.api.parameters import Count, Length, Objects, Parameters, Sampling, Strict, Verbosity
from specloom.serve.api.query import Query, system_text
from specloom.serve.api.tools import Tool, Toolbox, named, past_call
from specloom.serve.settings import MAX_N, MAX_TOP_LOGPROBS

ROLES = ("system", "developer", "user", "assistant", "tool")

# Keys of a message that a template would drop without a word.
_UNREAD = {"audio": "Send only text", "images": "Send only text", "function_call": "Use tool_calls"}

Top = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]


class StreamOptions(Strict):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None
    continuous_usage_stats: bool | None = None


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Json | None = None

    def enforced(self) -> Json | None:
        """Whether or not it is called strict."""
        if self.type != "json_schema" and self.json_schema is None:
            return None if self.type == "text" else {"type": "object"}
        if self.type == "json_schema" and self.json_schema is not None:
            if isinstance(schema := self.json_schema.get("schema"), dict):
                return schema
            # With any other key, it is probably a schema in the wrong place.
            if schema is None and self.json_schema.keys() <= {"name", "description", "strict", "schema"}:
                return {"type": "object"}
        message = 'response_format takes a schema as {"type": "json_schema", "json_schema": {"schema": {...}}}.'
        raise ApiError(400, message, "response_format")


class CompletionParameters(Sampling, Parameters):
    """Those of both routes."""

    n: Annotated[int, Field(ge=1, le=MAX_N)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    stop: Annotated[list[Any] | None, BeforeValidator(listed)] = None
    verbosity: Verbosity | None = None

    def _options(self) -> Json:
        schema = self.response_format.enforced() if self.response_format else None
        return self.sampling() | {"stop": self.stop, "json_schema": schema}


def _checked_message(message: Json) -> Json:
    if message.get("role") not in ROLES:
        raise ValueError(f"the role must be one of {', '.join(ROLES)}, not {shown(message.get('role'))}")
    for key, remedy in _UNREAD.items():
        if message.get(key):
            raise ValueError(f'"{key}" in a message is not implemented. {remedy}')
    return message


class ChatParameters(CompletionParameters):
    prompt_name = "messages"

    messages: Annotated[list[Annotated[Json, AfterValidator(_checked_message)]], Field(min_length=1, fail_fast=True)]
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    logprobs: bool | None = None
    top_logprobs: Top | None = None
    tools: Objects | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: Json | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    def query(self) -> Query:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, 'top_logprobs needs "logprobs": true.', "top_logprobs")
        request = Node(dict(self))
        tools = _toolbox(request)
        variables = self.chat_template_kwargs
        if self.add_generation_prompt is False:
            variables = {"add_generation_prompt": False, **(variables or {})}
        options = self._options() | {
            "max_new_tokens": self.max_completion_tokens or self.max_tokens,
            "logprobs": self.top_logprobs or 0 if self.logprobs else None,
            "tools": tools.functions,
            "tool_choice": _tool_choice(request),
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_effort": self.reasoning_effort,
            "chat_template_kwargs": variables,
            "continue_final_message": self.continue_final_message,
        }
        messages = [_message(message) for message in request.children("messages")]
        return Query([messages], options, self.n or 1, bool(self.stream), tools=tools)


def _toolbox(request: Node) -> Toolbox:
    tools = Toolbox()
    for tool in request.children("tools"):
        if tool.kind == "custom":
            custom = tool.child("custom")
            tools.add_custom(_custom(tool), custom.get("description", str), custom.child("format").child("grammar"))
        else:
            tools.functions.append(tool.value)
    return tools


def _tool_choice(request: Node) -> Any:
    if not isinstance(given := request.value["tool_choice"], dict):
        return given
    choice = request.child("tool_choice")
    if choice.kind != "allowed_tools":
        return _named(choice)
    allowed = choice.child("allowed_tools")
    return given | {"allowed_tools": allowed.value | {"tools": [_named(tool) for tool in allowed.children("tools")]}}


def _named(tool: Node) -> Json:
    return named(_custom(tool)) if tool.kind == "custom" else tool.value


def _custom(owner: Node) -> Tool:
    return Tool("custom", owner.child("custom").need("name", str))


def _message(message: Node) -> Json:
    """What else is wrong with it is for the engine to say."""
    given = message.value
    if given["role"] in ("system", "developer") and "content" in given:
        return given | {"content": _system_content(given["content"])}
    if isinstance(given.get("tool_calls"), list):
        return given | {"tool_calls": [_call(call) for call in message.children("tool_calls")]}
    return given


def _system_content(content: Any) -> Any:
    if not isinstance(content, list):
        return system_text(content) if isinstance(content, str) else content
    parts = []
    for part in content:
        if not (isinstance(part, dict) and isinstance(part.get("text"), str)):
            parts.append(part)
        elif text := system_text(part["text"]):
            parts.append(part | {"text": text})
    return parts


def _call(call: Node) -> Json:
    if call.kind != "custom":
        return call.value
    return past_call(call.get("id", str), _custom(call), call.child("custom").need("input", str))


def _prompts(value: Any) -> list[str] | list[list[int]]:
    def are(kind: type, values: Any) -> bool:
        return isinstance(values, list) and set(map(type, values)) == {kind}

    prompts = [value] if isinstance(value, str) or are(int, value) else value
    if (are(str, prompts) and all(prompts)) or (are(list, prompts) and all(are(int, ids) for ids in prompts)):
        return prompts
    raise ValueError(f"{shown(value)} will not do: it must be text, token ids, or a list of either, and not empty")


class TextParameters(CompletionParameters):
    prompt_name = "prompt"

    prompt: Annotated[list[Any], BeforeValidator(_prompts)]
    max_tokens: Length | None = 16
    logprobs: Annotated[Top | None, BeforeValidator(lambda count: None if count is False else count)] = None
    echo: bool | None = None

    def query(self) -> Query:
        options = self._options() | {
            "max_new_tokens": self.max_tokens,
            "logprobs": self.logprobs,
            "prompt_logprobs": self.logprobs if self.echo else None,
        }
        return Query(self.prompt, options, self.n or 1, bool(self.stream), bool(self.echo))
