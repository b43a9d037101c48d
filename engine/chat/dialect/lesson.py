"""Teaching tools to a model whose template has none. A small model follows a worked example, but not an instruction."""

from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

from specloom.engine.chat.dialect.writing import as_text, write_calls
from specloom.engine.chat.messages import INSTRUCTING, Message
from specloom.engine.chat.parsing.literals import dumped
from specloom.registry.formats.schema import ChatFormat

_EXAMPLE = {
    "name": "count_stock",
    "description": "Count an item in the store.",
    "parameters": {"properties": {"item": {"type": "string"}}, "required": ["item"]},
}
_PLAIN_KEYWORDS = {"type", "properties", "required", "additionalProperties", "title", "$schema"}


def with_lesson(messages: Sequence[Message], form: ChatFormat, tools: Sequence[Mapping[str, Any]]) -> list[Message]:
    """The example follows the system's messages. The tools join the user's first, so later turns keep the prefix."""
    system = list(takewhile(lambda message: message["role"] in INSTRUCTING, messages))
    rest = list(messages[len(system) :])
    first = rest.pop(0) if rest and rest[0]["role"] == "user" else {"role": "user", "content": ""}
    call = write_calls(form, [{"name": _EXAMPLE["name"], "arguments": {"item": "spoons"}}])
    return [
        *(system or [{"role": "system", "content": "You answer by calling the tools that the user lists."}]),
        {"role": "user", "content": _offering([_EXAMPLE], "How many spoons are there?")},
        {"role": "assistant", "content": call.strip()},
        {"role": "user", "content": report_results(["12"])},
        {"role": "assistant", "content": "There are 12 spoons."},
        first | {"content": _offering([tool["function"] for tool in tools], first["content"])},
        *rest,
    ]


def report_results(contents: Sequence[Any]) -> str:
    returned = "".join(f"The tool returned: {as_text(content)}\n" for content in contents)
    return f"{returned}Use this to answer my question."


def _offering(functions: Sequence[Mapping[str, Any]], question: str) -> str:
    listed = "\n".join(map(_described, functions))
    return f"Tools:\n{listed}\n\n{question}"


def _described(function: Mapping[str, Any]) -> str:
    """In words where they can say it all, since a small model copies a schema into its call."""
    parameters = function.get("parameters") or {}
    properties = parameters.get("properties", {})
    required = parameters.get("required", [])
    is_plain = parameters.keys() <= _PLAIN_KEYWORDS and not parameters.get("additionalProperties")
    if is_plain and isinstance(properties, dict) and isinstance(required, list):
        arguments = ", ".join(_argument(key, schema, key in required) for key, schema in properties.items())
    else:
        arguments = dumped(parameters)
    return f"- {function['name']}({arguments}): {function.get('description') or ''}".removesuffix(": ")


def _argument(key: str, schema: Any, is_required: bool) -> str:
    name = key if is_required else f"optional {key}"
    if isinstance(schema, dict) and schema.keys() <= {"type", "description", "title"}:
        about = f" ({schema['description']})" if schema.get("description") else ""
        return f"{name}: {as_text(schema.get('type', 'any'))}{about}"
    return f"{name}: {dumped(schema)}"
