"""From events to a message of content blocks, whole or as the events of a stream."""

import json
import secrets
from collections.abc import Iterator

from specloom.serve.api.answer import Answer, Choices, Served
from specloom.serve.api.errors import Json, encode, named_event
from specloom.serve.api.events import Arguments, CallEnd, CallStart, Event, Finish, Reasoning, Text
from specloom.serve.api.messages.parameters import MessagesParameters
from specloom.serve.api.query import Query, packed

_PING = named_event("ping")


class MessagesAnswer(Answer):
    """A whole message is what the events of its stream add up to, so one pass makes both."""

    def __init__(self, served: Served, asked: MessagesParameters, query: Query, prompts: list[list[int]]) -> None:
        super().__init__(served, query, prompts)
        self._id = f"msg_{secrets.token_hex(16)}"
        self._omits_thinking = asked.omits_thinking
        self._blocks: list[Json] = []  # that are complete
        self._block: Json | None = None  # that is open, as it began
        self._parts: list[str] = []  # of its text
        self._stop: Json = {"stop_reason": None, "stop_sequence": None}

    def opening(self) -> str:
        return named_event("message_start", message=self._message())

    def keep_alive(self) -> str:
        return _PING

    def closing(self) -> str:
        return named_event("message_delta", delta=self._stop, usage=self._usage()) + named_event("message_stop")

    def _whole(self, choices: Choices) -> str:
        self._streamed(choices)
        return encode(self._message())

    def _streamed(self, choices: Choices) -> str:
        return "".join([written for event in choices.get(0, ()) for written in self._write(event)])

    def _write(self, event: Event) -> Iterator[str]:
        kind = self._block and self._block["type"]
        match event:
            case Text(text):
                if kind != "text":
                    yield from self._begin({"type": "text", "text": ""})
                self._parts.append(text)
                yield self._delta("text_delta", text=text)
            case Reasoning(text):
                if kind != "thinking":
                    yield from self._begin({"type": "thinking", "thinking": "", "signature": ""})
                self._parts.append(text)
                if not self._omits_thinking:
                    yield self._delta("thinking_delta", thinking=text)
            case CallStart(identifier, function):
                yield from self._begin({"type": "tool_use", "id": identifier, "name": function, "input": {}})
            case Arguments(text):
                self._parts.append(text)
                yield self._delta("input_json_delta", partial_json=text)
            case CallEnd(complete):
                yield from self._end(complete)
            case Finish():
                yield from self._end()
                reason = self._stop_reason(event)
                self._stop["stop_reason"] = reason
                self._stop["stop_sequence"] = event.stop_string if reason == "stop_sequence" else None

    def _begin(self, block: Json) -> Iterator[str]:
        yield from self._end()
        self._block = block
        yield named_event("content_block_start", index=len(self._blocks), content_block=block)

    def _delta(self, kind: str, **fields: str) -> str:
        return named_event("content_block_delta", index=len(self._blocks), delta={"type": kind, **fields})

    def _end(self, complete: bool = True) -> Iterator[str]:
        if (block := self._block) is None:
            return
        text = "".join(self._parts)
        if block["type"] == "text":
            block["text"] = text
        elif block["type"] == "thinking":
            block["thinking"] = "" if self._omits_thinking else text
            block["signature"] = packed(text if self._omits_thinking else "")  # clients drop a block that has none
            yield self._delta("signature_delta", signature=block["signature"])
        elif complete:
            block["input"] = json.loads(text)
        yield named_event("content_block_stop", index=len(self._blocks))
        self._blocks.append(block)
        self._block = None
        self._parts = []

    def _stop_reason(self, finish: Finish) -> str:
        if finish.reason == "tool_calls":
            return "tool_use"
        if finish.reason == "stop":
            return "end_turn" if finish.stop_string is None else "stop_sequence"
        is_full = self.prompt_tokens + self.lengths[0] >= self._served.context
        is_as_asked = self.lengths[0] == self._query.options["max_new_tokens"]
        return "model_context_window_exceeded" if is_full and not is_as_asked else "max_tokens"

    def _message(self) -> Json:
        head = {"id": self._id, "type": "message", "role": "assistant", "model": self._served.name}
        return {**head, "content": self._blocks, **self._stop, "usage": self._usage()}

    def _usage(self) -> Json:
        """The three counts of the input add up to the prompt."""
        return {
            "input_tokens": self.prompt_tokens - self.cached_tokens,
            "cache_read_input_tokens": self.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.lengths[0],
        }
