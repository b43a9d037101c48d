"""What a chat template does with tools and with the turns of a conversation. Each habit is found by rendering."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from specloom.engine.chat import rendering
from specloom.engine.chat.messages import Message
from specloom.engine.chat.metering import Meter
from specloom.errors import RequestError

# A format that reads these back has the template's quotes, escapes and line breaks.
PROBE_NAME = "probe-one"
PROBE_ARGUMENTS = {"count": 7, "words": "\n zebra 'a' \"b\" \\n\n"}
PROBE_PARAMETERS = {
    "type": "object",
    "properties": {"count": {"type": "integer", "description": "N."}, "words": {"type": "string", "description": "W."}},
    "required": ["count", "words"],
}
NO_THOUGHT = {"reasoning_content": ""}

_TOOLS: list[dict[str, Any]] = [
    {"type": "function", "function": {"name": name, "description": "Tool.", "parameters": PROBE_PARAMETERS}}
    for name in (PROBE_NAME, "probe-two")
]
_UNDESCRIBED = [
    {"type": "function", "function": {"name": PROBE_NAME}},
    {"type": "function", "function": {"name": "b", "parameters": {"type": "object", "properties": {"c": {}}}}},
]
_SYSTEM = {"role": "system", "content": "walrus"}
_QUESTION = {"role": "user", "content": "quokka"}
_REPLY = {"role": "assistant", "content": "marmot"}
_LATER_SYSTEM = {"role": "system", "content": "ocelot"}
_LATER_QUESTION = {"role": "user", "content": "jackal"}


class Prober:
    """Renders made-up conversations. They share one request's limits, so a template that loops costs only that."""

    def __init__(self, tokenizer: Any, source: str) -> None:
        self._tokenizer = tokenizer
        self._source = source
        self._meter = Meter()
        # What a template may be unable to do without.
        self.variables: dict[str, Any] = {}
        self.reply_keys: Message = {}

    def render(self, messages: Sequence[Message], **variables: Any) -> str:
        """Empty if the template refuses."""
        with suppress(RequestError):
            variables = {"add_generation_prompt": True, **self.variables, **variables}
            messages = [self.reply_keys | each if each["role"] == "assistant" else each for each in messages]
            return rendering.render(self._tokenizer, self._source, messages, variables, self._meter)
        return ""


@dataclass(frozen=True)
class Habits:
    """The defaults are those of a template that takes everything as it comes."""

    shows_tools: bool = True
    needs_descriptions: bool = False  # it fails on a tool that leaves out what is optional
    writes_calls: bool = True
    written_call: str = ""  # the probe's call as an answer has it
    arguments_as_text: bool = False
    no_content_with_calls: bool = False  # it leaves out the calls of a message that has content
    several_calls: bool = True  # in one message
    text_beside_thought: bool = True  # in a message that has calls
    shows_results: bool = True
    needs_result_names: bool = False  # it fails on a result that does not name its tool
    user_after_result: bool = True
    system: bool = True
    later_system: bool = True  # it is rendered where it stands
    repeated_roles: bool = True
    empty_reply: bool = True
    needs_thought: bool = False  # it fails on a reply that has none, not even an empty one


def habits_of(prober: Prober) -> Habits:
    if "quokka" not in prober.render([_QUESTION]):
        prober.variables = {"tools": _TOOLS}
        if "quokka" not in prober.render([_QUESTION]):
            return Habits()
    conversation = [_QUESTION, _REPLY, _LATER_QUESTION]
    if not prober.render(conversation):
        prober.reply_keys = NO_THOUGHT
    with_tools = prober.render([_QUESTION], tools=_TOOLS)
    variables = {"tools": _TOOLS} if PROBE_NAME in with_tools else {}
    return Habits(
        shows_tools=bool(variables),
        needs_descriptions=bool(variables) and not prober.render([_QUESTION], tools=_UNDESCRIBED),
        system="walrus" in prober.render([_SYSTEM, _QUESTION]),
        later_system=all(_keeps_place(prober, conversation, place) for place in (1, 2, 3)),
        repeated_roles=bool(prober.render([_QUESTION, _QUESTION, _REPLY, _REPLY, _LATER_QUESTION])),
        empty_reply=bool(prober.render([_QUESTION, _REPLY | {"content": ""}, _LATER_QUESTION])),
        needs_thought=bool(prober.reply_keys and prober.render(conversation)),
        **_call_habits(prober, variables),
    )


def _keeps_place(prober: Prober, conversation: list[Message], place: int) -> bool:
    """Whether a system message is rendered where it stands."""
    text = prober.render([_SYSTEM, *conversation[:place], _LATER_SYSTEM, *conversation[place:]])
    return 0 <= text.find(conversation[place - 1]["content"]) < text.find(_LATER_SYSTEM["content"])


def _call_habits(prober: Prober, variables: Mapping[str, Any]) -> dict[str, Any]:
    def render(*messages: Message, **more: Any) -> str:
        return prober.render([_QUESTION, *messages], **variables, **more)

    for content, as_text in (("", False), ("", True), (None, False), (None, True)):
        first = _call(0, as_text)
        second = _call(1, as_text)
        turn = {"role": "assistant", "content": content, "tool_calls": [first]}
        whole = render(turn, add_generation_prompt=False) or render(turn, _result(first))
        if "zebra" not in whole:
            continue
        prompt = render()
        both = render(turn | {"tool_calls": [first, second]}, _result(first), _result(second))
        wordy = turn | {"content": "marmot"}
        thoughtful = wordy | {"reasoning_content": "heron"}
        unnamed = {key: value for key, value in _result(first).items() if key != "name"}
        return {
            "written_call": whole.removeprefix(prompt) if whole.startswith(prompt) else whole.partition("quokka")[2],
            "arguments_as_text": as_text,
            "no_content_with_calls": content is None or "zebra" not in render(wordy, _result(first)),
            "several_calls": both.count("zebra") > 1,
            "text_beside_thought": content is None or bool(render(thoughtful, _result(first))),
            "shows_results": "lemur" in render(turn, _result(first)),
            "needs_result_names": not render(turn, unnamed),
            "user_after_result": bool(render(turn, _result(first), _LATER_QUESTION)),
        }
    return {"writes_calls": False, "shows_results": "lemur" in render(_REPLY, _result(_call(0, False)))}


def _call(index: int, as_text: bool) -> dict[str, Any]:
    name = _TOOLS[index]["function"]["name"]
    arguments = json.dumps(PROBE_ARGUMENTS) if as_text else PROBE_ARGUMENTS
    return {"id": f"probe000{index}", "type": "function", "function": {"name": name, "arguments": arguments}}


def _result(call: Mapping[str, Any]) -> Message:
    return {"role": "tool", "tool_call_id": call["id"], "name": call["function"]["name"], "content": "lemur"}
