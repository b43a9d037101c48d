"""From the parameters of /v1/messages, and of its count_tokens, to a query."""

from typing import Annotated, Any

from pydantic import Field

from specloom.serve.api.errors import Json
from specloom.serve.api.messages.conversation import Conversation
from specloom.serve.api.nodes import Node
from specloom.serve.api.parameters import Length, Objects, Parameters, Sampling
from specloom.serve.api.query import Query
from specloom.serve.api.tools import Tool, named

_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_EFFORTS = {16_384: "high", 4_096: "medium"}  # by the least budget_tokens that asks for each


class MessagesParameters(Sampling, Parameters):
    prompt_name = "messages"
    open_ended = True

    messages: Annotated[Objects, Field(min_length=1)]
    system: Any = None
    max_tokens: Length | None = None
    stop_sequences: Annotated[list[str], Field(fail_fast=True)] | None = None
    stream: bool | None = None
    tools: Objects | None = None
    tool_choice: Json | None = None
    thinking: Json | None = None
    output_config: Json | None = None
    output_format: Json | None = None  # the earlier name of output_config.format
    context_management: Json | None = None
    chat_template_kwargs: Json | None = None

    @property
    def omits_thinking(self) -> bool:
        return (self.thinking or {}).get("display") == "omitted"

    def query(self) -> Query:
        request = Node(dict(self))
        for edit in request.child("context_management").children("edits"):
            if not edit.need("type", str).startswith("clear_thinking"):  # the template decides what thinking stays
                raise edit.unsupported("type")
        conversation = Conversation(request)
        tools = conversation.toolbox()
        last = conversation.messages[-1] if conversation.messages else {}
        options = self.sampling() | {
            "max_new_tokens": self.max_tokens,
            "stop": self.stop_sequences,
            "tools": tools.functions,
            "tool_choice": _tool_choice(request.child("tool_choice")),
            "parallel_tool_calls": not request.child("tool_choice").get("disable_parallel_tool_use", bool),
            "reasoning_effort": _effort(request, conversation.effort),
            "json_schema": _schema(request),
            "chat_template_kwargs": self.chat_template_kwargs,
            "continue_final_message": bool(last.get("tool_calls") == [] and last["content"]) or None,
        }
        return Query([conversation.messages], options, stream=bool(self.stream), tools=tools)


class CountParameters(MessagesParameters):
    """The same, but only the prompt's tokens are counted."""


def _tool_choice(choice: Node) -> Any:
    if not choice.value:
        return None
    kind = choice.choice("type", *_CHOICES, "tool")
    return named(Tool("function", choice.need("name", str))) if kind == "tool" else _CHOICES[kind]


def _effort(request: Node, latest: str | None) -> str | None:
    thinking = request.child("thinking")
    effort = latest or request.child("output_config").get("effort", str)
    if not thinking.value:
        return effort
    if thinking.choice("type", "enabled", "adaptive", "between_tools", "disabled") == "disabled":
        return "none"
    if effort or (budget := thinking.get("budget_tokens", int)) is None:
        return effort or "medium"
    return next((level for least, level in _EFFORTS.items() if budget >= least), "low")


def _schema(request: Node) -> Json | None:
    config = request.child("output_config")
    if config.get("task_budget", dict):
        raise config.unsupported("task_budget")
    form = config.child("format") if config.value.get("format") else request.child("output_format")
    if not form.value:
        return None
    form.choice("type", "json_schema")
    return form.need("schema", dict)
