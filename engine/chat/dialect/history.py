"""Fitting a conversation to its template, which may refuse or drop what clients and other servers send.

No repair moves text to an earlier place, so a conversation that grows keeps its prefix.
"""

import hashlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby, takewhile
from typing import Any

from specloom.engine.chat.dialect.dialect import Dialect
from specloom.engine.chat.dialect.habits import NO_THOUGHT
from specloom.engine.chat.dialect.lesson import report_results, with_lesson
from specloom.engine.chat.dialect.writing import describe_tools, write_calls, write_results
from specloom.engine.chat.messages import INSTRUCTING, Message, function_of
from specloom.engine.chat.parsing.literals import dumped
from specloom.engine.chat.rendering import REASONING_KEYS
from specloom.engine.chat.schemas import subschemas
from specloom.engine.chat.values import plain
from specloom.registry.formats.schema import ChatFormat, filled

_ACKNOWLEDGEMENT = {"role": "assistant", "content": "OK."}


class History:
    def __init__(self, dialect: Dialect, has_tools: bool) -> None:
        self._form = dialect.form
        self._habits = habits = dialect.habits
        self._has_tools = has_tools
        # A template whose calls no format reads would teach the model a form that is then returned as text.
        bypassed = has_tools and not dialect.is_native
        self._describes_tools = has_tools and (bypassed or not habits.shows_tools)
        self._teaches = self._describes_tools and not dialect.is_trained
        self._writes_calls = bypassed or not habits.writes_calls
        self._writes_results = bypassed or not habits.shows_results

    def adapted(
        self, messages: Sequence[Message], variables: Mapping[str, Any]
    ) -> tuple[list[Message], Mapping[str, Any]]:
        habits = self._habits
        result = list(self._identified(messages))
        if self._describes_tools:
            present = with_lesson if self._teaches else _with_instructions
            result = present(result, self._form, variables["tools"])
            variables = {name: value for name, value in variables.items() if name != "tools"}
        elif self._has_tools and habits.needs_descriptions:
            variables = {**variables, "tools": [_described(tool) for tool in variables["tools"]]}
        if not (self._writes_calls or habits.several_calls):
            result = list(_one_call_each(result))
        result = [self._with_calls(message) if "tool_calls" in message else message for message in result]
        if self._writes_results:
            result = list(_results_as_text(result, report_results if self._teaches else write_results))
        if not (habits.system and habits.later_system):
            result = _system_in_place(result, habits.system)
        if not habits.empty_reply:
            result = [message for message in result[:-1] if not _is_empty_reply(message)] + result[-1:]
        if not habits.repeated_roles:
            result = list(_alternating(result))
        if not habits.user_after_result:
            result = list(_acknowledged(result))
        if habits.needs_thought:
            result = [NO_THOUGHT | message if message["role"] == "assistant" else message for message in result]
        return result, variables

    def _identified(self, messages: Sequence[Message]) -> Iterator[Message]:
        """With ids that the template accepts, and with any name that it needs in a result."""
        count = 0
        waiting: dict[str, deque[dict[str, Any]]] = {}  # by the id that the client gave, which may be missing
        for message in messages:
            if "tool_calls" in message:
                waiting = {}
                calls = []
                for call in message["tool_calls"]:
                    calls.append({**call, "type": call.get("type", "function"), "id": self._id(call, count)})
                    waiting.setdefault(str(call.get("id")), deque()).append(calls[-1])
                    count += 1
                message = message | {"tool_calls": calls}
            elif message["role"] == "tool":
                message = self._answering(message, waiting)
            yield message

    def _answering(self, result: Message, waiting: dict[str, deque[dict[str, Any]]]) -> Message:
        """A result with no id answers the first call that has none yet."""
        given = str(result.get("tool_call_id", next(iter(waiting), None)))
        if given not in waiting:
            return result | {"tool_call_id": self._id({"id": given, "name": result.get("name", "tool")}, 0)}
        call = waiting[given].popleft()
        if not waiting[given]:
            del waiting[given]
        named = {"name": function_of(call)["name"]} if self._habits.needs_result_names else {}
        return named | result | {"tool_call_id": call["id"]}

    def _id(self, call: Mapping[str, Any], index: int) -> Any:
        given = call.get("id") or f"call{index:05}"
        if self._form.calls.id is None:
            return given
        short = str(given)
        if not (len(short) == 9 and short.isascii() and short.isalnum()):
            short = hashlib.sha256(ascii(given).encode()).hexdigest()[:9]
        return filled(self._form.calls.id, id=short, index=index, name=function_of(call)["name"])

    def _with_calls(self, message: Message) -> Message:
        habits = self._habits
        calls = message["tool_calls"]
        if self._writes_calls:
            written = write_calls(self._form, [function_of(call) for call in calls])
            rest = {key: value for key, value in message.items() if key != "tool_calls"}
            return rest | {"content": _joined([message["content"], written.strip()], "\n")}
        message = dict(message)
        if habits.arguments_as_text:
            message["tool_calls"] = [call | {"function": _as_text(function_of(call))} for call in calls]
        if habits.no_content_with_calls:
            message["content"] = None
        elif message["content"] and not habits.text_beside_thought and (thought := _thought(message)):
            message = {key: value for key, value in message.items() if key not in REASONING_KEYS}
            message |= {"reasoning_content": _joined([thought, message["content"]]), "content": ""}
        return message


def _as_text(function: Mapping[str, Any]) -> dict[str, Any]:
    return {**function, "arguments": dumped(function["arguments"])}


def _thought(message: Message) -> str:
    return next((str(message[key]) for key in REASONING_KEYS if message.get(key)), "")


def _joined(texts: Sequence[str], separator: str = "\n\n") -> str:
    return separator.join(filter(None, texts))


def _with_instructions(messages: Sequence[Message], form: ChatFormat, tools: Sequence[Any]) -> list[Message]:
    text = describe_tools(form, tools)
    first, *rest = messages
    if first["role"] in INSTRUCTING:
        return [first | {"content": _joined([first["content"], text])}, *rest]
    return [{"role": "system", "content": text}, *messages]


def _described(tool: Mapping[str, Any]) -> dict[str, Any]:
    """The tool with all that is optional filled in."""
    function = {key: value for key, value in plain(tool["function"], "tools").items() if value is not None}
    function.setdefault("description", "")
    parameters = function.setdefault("parameters", {})
    parameters.setdefault("type", "object")
    parameters.setdefault("properties", {})
    for schema in list(subschemas(parameters)):
        if isinstance(properties := schema.get("properties"), dict):
            for member in properties.values():
                if isinstance(member, dict):
                    member.setdefault("description", "")
    return {"type": "function", **tool, "function": function}


def _one_call_each(messages: list[Message]) -> Iterator[Message]:
    """Each call after the first becomes a turn of its own, just before its result."""
    later: dict[str, Message] = {}
    for message in messages:
        if message["role"] != "tool":
            yield from later.values()
            later = {}
        elif turn := later.pop(str(message.get("tool_call_id")), None):
            yield turn
        if "tool_calls" in message:
            first, *rest = message["tool_calls"]
            later = {str(call["id"]): {"role": message["role"], "content": "", "tool_calls": [call]} for call in rest}
            message = message | {"tool_calls": [first]}
        yield message
    yield from later.values()


def _results_as_text(messages: list[Message], write: Callable[[list[Any]], str]) -> Iterator[Message]:
    for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            yield {"role": "user", "content": write([result["content"] for result in group])}
        else:
            yield from group


def _system_in_place(messages: list[Message], keeps_first: bool) -> list[Message]:
    """The leading instructions become one message. Later ones join the user's or the tool's text beside them."""
    leading = list(takewhile(lambda message: message["role"] in INSTRUCTING, messages)) if keeps_first else []
    groups = [leading] if leading else []
    joins_next = False
    for message in messages[len(leading) :]:
        before = groups[-1][0] if groups else {}
        instructs = message["role"] in INSTRUCTING
        follows_text = before.get("role") in ("user", "tool") and isinstance(before["content"], str)
        if (instructs and follows_text) or (joins_next and message["role"] == "user"):
            groups[-1].append(message)
            joins_next = joins_next and instructs
        else:
            groups.append([message | {"role": "user"} if instructs else message])
            joins_next = instructs
    return [_merged(group) for group in groups]


def _merged(group: list[Message]) -> Message:
    if len(group) == 1:
        return group[0]
    merged = {key: value for message in group for key, value in message.items()}
    return merged | {"role": group[0]["role"], "content": _joined([message["content"] for message in group])}


def _is_empty_reply(message: Message) -> bool:
    return message["role"] == "assistant" and not message["content"] and "tool_calls" not in message


def _alternating(messages: list[Message]) -> Iterator[Message]:
    """Messages of one role that follow each other become one. A message with calls ends such a run."""
    run: list[Message] = []
    for message in messages:
        if run and (message["role"] != run[0]["role"] or message["role"] == "tool" or "tool_calls" in run[-1]):
            yield _merged(run)
            run = []
        run.append(message)
    yield _merged(run)


def _acknowledged(messages: list[Message]) -> Iterator[Message]:
    previous = None
    for message in messages:
        if previous == "tool" and message["role"] == "user":
            yield _ACKNOWLEDGEMENT
        previous = message["role"]
        yield message
