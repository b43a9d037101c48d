"""From the parameters of /v1/responses to a query."""

from typing import Annotated, Any

from pydantic import AfterValidator, Field

from specloom.messages import shown
from specloom.serve.api.errors import Json, unsupported
from specloom.serve.api.nodes import Node
from specloom.serve.api.parameters import Count, Objects, Parameters, Sampling
from specloom.serve.api.query import Query
from specloom.serve.api.responses.conversation import Conversation, tool_of
from specloom.serve.api.tools import named

_LOGPROBS = "message.output_text.logprobs"


def _input(value: Any) -> Any:
    if value and isinstance(value, str | list):
        return value
    raise ValueError(f"{shown(value)} will not do: it must be text or a list of items, and not empty")


class ResponsesParameters(Sampling, Parameters):
    prompt_name = "input"
    open_ended = True

    input: Annotated[Any, AfterValidator(_input)]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    stream: bool | None = None
    stream_options: Json | None = None  # none of them changes the answer
    tools: Objects | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    reasoning: Json | None = None
    text: Json | None = None
    include: Annotated[list[str], Field(fail_fast=True)] | None = None
    metadata: Json | None = None
    chat_template_kwargs: Json | None = None

    @property
    def packs_reasoning(self) -> bool:
        return "reasoning.encrypted_content" in (self.include or ())

    def query(self) -> Query:
        if _LOGPROBS in (self.include or ()):
            raise unsupported("include", shown(_LOGPROBS), "Use /v1/chat/completions for log-probabilities.")
        request = Node(dict(self))
        reasoning = request.child("reasoning")
        if reasoning.get("mode", str) not in (None, "standard"):
            raise reasoning.unsupported("mode")
        conversation = Conversation(request)
        options = self.sampling() | {
            "max_new_tokens": self.max_output_tokens,
            "tools": conversation.tools.functions,
            "tool_choice": _tool_choice(request),
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_effort": conversation.effort or reasoning.get("effort", str),
            "json_schema": _schema(request.child("text").child("format")),
            "chat_template_kwargs": self.chat_template_kwargs,
        }
        return Query([conversation.messages], options, stream=bool(self.stream), tools=conversation.tools)


def _tool_choice(request: Node) -> Any:
    if not isinstance(given := request.value["tool_choice"], dict):
        return given
    choice = request.child("tool_choice")
    if choice.kind != "allowed_tools":
        return _named(choice)
    allowed = {"mode": choice.get("mode", str) or "auto", "tools": [_named(tool) for tool in choice.children("tools")]}
    return {"type": "allowed_tools", "allowed_tools": allowed}


def _named(node: Node) -> Json:
    return named(tool_of(node, node.choice("type", "function", "custom")))


def _schema(form: Node) -> Json | None:
    if not form.value or form.choice("type", "text", "json_object", "json_schema") == "text":
        return None
    schema = form.get("schema", dict)
    return {"type": "object"} if schema is None else schema
