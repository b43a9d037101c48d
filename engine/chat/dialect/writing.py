"""Writing tools and calls into messages, for a template that does not."""

from collections.abc import Mapping, Sequence
from typing import Any

from specloom.engine.chat.parsing.literals import dumped
from specloom.engine.chat.schemas import type_of
from specloom.registry.formats.schema import Arguments, ChatFormat, filled

_EXAMPLE = {"name": "tool_name", "arguments": {"parameter": "value"}}


def describe_tools(form: ChatFormat, tools: Sequence[Mapping[str, Any]]) -> str:
    listed = "\n".join(dumped(tool["function"]) for tool in tools)
    return (
        f"You can call these tools:\n{listed}\n\n"
        f"To call a tool, answer in this form, and then wait for its result:\n{write_calls(form, [_EXAMPLE]).strip()}"
    )


def write_calls(form: ChatFormat, functions: Sequence[Mapping[str, Any]]) -> str:
    calls = form.calls
    written = [
        filled(
            calls.call[0],
            name=function["name"],
            arguments=_arguments(form, function["arguments"]),
            object=dumped({"name": function["name"], calls.arguments_key: function["arguments"]}),
            id=f"call{index:05}",
            index=index,
        )
        for index, function in enumerate(functions)
    ]
    return calls.open + calls.separator.join(written) + calls.close


def write_results(contents: Sequence[Any]) -> str:
    return "\n".join(f"<tool_response>\n{as_text(content)}\n</tool_response>" for content in contents)


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else dumped(value)


def _arguments(form: ChatFormat, arguments: Mapping[str, Any]) -> str:
    if form.arguments.kind == "keywords":
        return ", ".join(f"{key}={dumped(value)}" for key, value in arguments.items())
    if form.arguments.kind == "nested":
        return _nested(form.arguments, arguments)
    if form.arguments.kind != "tagged":
        return dumped(arguments)
    patterns = form.arguments.patterns
    parts = []
    for key, value in arguments.items():
        pattern = patterns.get("string" if isinstance(value, str) else "other") or patterns["argument"]
        parts.append(filled(pattern, key=key, value=as_text(value), type=type_of(value)))
    return "".join(parts)


def _nested(form: Arguments, value: Any) -> str:
    if not isinstance(value, Mapping | list):
        return as_text(value)
    assert form.element
    opening, closing = form.element
    members = value.items() if isinstance(value, Mapping) else [(form.item, item) for item in value]
    return "".join(filled(opening, key=key) + _nested(form, each) + filled(closing, key=key) for key, each in members)
