"""Messages as clients send them, to the one form that templates take."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from specloom.engine.chat.media import medium_in, refusal, refuse_media
from specloom.engine.chat.values import Allowance, plain, value_allowance, without_objects
from specloom.errors import RequestError

Message = dict[str, Any]

MAX_MESSAGES = 2**15
MALFORMED = "malformed_arguments"
INSTRUCTING = ("system", "developer")

_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}  # and their keys


def normalized(messages: Sequence[Any], knows_developer: bool) -> list[Message]:
    if len(messages) > MAX_MESSAGES:
        raise RequestError(f"there are {len(messages):,} messages, past the limit of {MAX_MESSAGES:,}. Send fewer.")
    result: list[Message] = []
    merged: list[str] = []  # into the first system message, since many templates take only one
    values = value_allowance("messages")
    developer = False
    for index, given in enumerate(messages):
        message = _message(given, f"messages.{index}", values)
        if message["role"] == "developer" and not knows_developer:
            message["role"] = "system"
            developer = True
        if developer and len(result) == 1 and result[0]["role"] == message["role"] == "system":
            merged.append(message["content"])
        else:
            result.append(message)
    if merged:
        result[0]["content"] = "\n\n".join([result[0]["content"], *merged])
    return result


def _message(given: Any, name: str, values: Allowance) -> Message:
    if not (
        isinstance(given, Mapping)
        and isinstance(given.get("role"), str)
        and given.keys() & {"content", "tool_calls", "reasoning_content", "reasoning", "refusal"}
    ):
        raise RequestError(f'{name}: a chat message needs a "role" and a "content", unlike {given!r:.60}.')
    refuse_media(given, f"{name}.")
    message = {key: value for key, value in plain(given, name, values=values).items() if value is not None}
    content = message.get("content", "")
    if content == "":
        content = message.get("refusal", "")
    message["content"] = _content(content, message["role"], f"{name}.content")
    reasoning = message.get("reasoning_content", message.get("reasoning"))
    if reasoning is not None:
        if not isinstance(reasoning, str):
            raise RequestError(f"{name}.reasoning_content must be text, not {reasoning!r:.60}.")
        message["reasoning_content"] = reasoning
    calls = message.get("tool_calls", [])
    if not isinstance(calls, list):
        raise RequestError(f"{name}.tool_calls must be a list, not {calls!r:.60}.")
    for index, call in enumerate(calls):
        _read_arguments(call, f"{name}.tool_calls.{index}", values)
    if not calls:
        message.pop("tool_calls", None)  # templates test for the key
    return without_objects(message)


def _content(content: Any, role: str, name: str) -> Any:
    if isinstance(content, str):
        return content
    parts = content if isinstance(content, list) else []
    has_typed_parts = any(isinstance(part, dict) and "type" in part for part in parts)
    if role == "tool" and content != [] and not has_typed_parts:
        return content  # a result as data, which the template writes in its own way
    if not isinstance(content, list):
        raise RequestError(f"{name} must be text or a list of text parts, not {content!r:.60}.")
    return "\n".join(text_of(part, f"{name}.{index}") for index, part in enumerate(parts))


def text_of(part: Any, name: str) -> str:
    if isinstance(part, str):
        return part
    if isinstance(part, dict):
        kind = str(part.get("type", next(iter(part), "")))
        if medium := "file" if "file" in kind else medium_in(kind):
            raise refusal(name, medium)
        refuse_media(part, f"{name}.")
        text = part.get(_TEXT_PARTS.get(kind))
        if isinstance(text, str):
            return text
    raise RequestError(f'{name} must be {{"type": "text", "text": "..."}}, not {part!r:.60}.')


def function_of(call: Any) -> Any:
    """The part of a call that has its name and arguments."""
    return call.get("function", call) if isinstance(call, dict) else None


def _read_arguments(call: Any, name: str, values: Allowance) -> None:
    """Parse a call's arguments in place. OpenAI's clients send them as JSON text, and templates want a mapping.

    Agents replay calls that were cut off. Such arguments are kept as text, so that the model sees what it wrote.
    """
    function = function_of(call)
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise RequestError(f'{name} needs a "function" with a "name", unlike {call!r:.60}.')
    arguments = written = function.get("arguments")
    if isinstance(written, str):
        with suppress(ValueError, RecursionError):
            parsed = json.loads(written.strip() or "{}")
            json.dumps(parsed, ensure_ascii=False).encode()  # which fails on half of an escaped character
            arguments = parsed
        arguments = plain(arguments, name, values=values)
    function["arguments"] = (arguments or {}) if isinstance(arguments, dict | None) else {MALFORMED: written}
