"""From events to a response of output items, whole or as the events of a stream."""

import json
import secrets
import time
from collections.abc import Iterator
from itertools import count
from typing import Any

from specloom.serve.api.answer import Answer, Choices, Served
from specloom.serve.api.errors import Json, encode, named_event
from specloom.serve.api.events import Arguments, CallEnd, CallStart, Event, Finish, Reasoning, Text
from specloom.serve.api.query import Query, packed
from specloom.serve.api.responses.parameters import ResponsesParameters
from specloom.serve.api.tools import CustomInput

# By the type of an item: the stem of the events that carry its text.
_STEMS = {
    "message": "response.output_text",
    "reasoning": "response.reasoning_text",
    "function_call": "response.function_call_arguments",
    "custom_tool_call": "response.custom_tool_call_input",
}


class ResponsesAnswer(Answer):
    """A whole response is what the events of its stream add up to, so one pass makes both."""

    def __init__(self, served: Served, asked: ResponsesParameters, query: Query, prompts: list[list[int]]) -> None:
        super().__init__(served, query, prompts)
        self._packs_reasoning = asked.packs_reasoning
        self._numbers = count()
        self._output: list[Json] = []  # the items that are done, but for broken calls
        self._index = -1  # of the latest item
        self._item: Json | None = None  # that is open, as it began
        self._parts: list[str] = []  # of its text
        self._input = CustomInput()
        self._status = "in_progress"
        head = {"id": f"resp_{secrets.token_hex(16)}", "object": "response", "created_at": int(time.time())}
        # It repeats much of the request, so it is encoded once, and not on the event loop.
        self._head = encode(head | {"model": served.name} | _repeated(asked)).removesuffix("}")

    def opening(self) -> str:
        return self._lifecycle("created") + self._lifecycle("in_progress")

    def keep_alive(self) -> str:
        """A comment does not reset Codex's timer."""
        return self._lifecycle("in_progress")

    def closing(self) -> str:
        return self._lifecycle(self._status)

    def _whole(self, choices: Choices) -> str:
        self._streamed(choices)
        return self._response()

    def _streamed(self, choices: Choices) -> str:
        return "".join([written for event in choices.get(0, ()) for written in self._write(event)])

    def _write(self, event: Event) -> Iterator[str]:
        kind = self._item and self._item["type"]
        match event:
            case Text(text):
                if kind != "message":
                    yield from self._begin("msg", {"type": "message", "role": "assistant", "content": []})
                yield from self._add(text)
            case Reasoning(text):
                if kind != "reasoning":
                    yield from self._begin("rs", {"type": "reasoning", "summary": [], "content": []})
                yield from self._add(text)
            case CallStart():
                yield from self._begin_call(event)
            case Arguments(text):
                yield from self._add(self._input.add(text) if kind == "custom_tool_call" else text)
            case CallEnd(complete):
                if complete and kind == "custom_tool_call":
                    yield from self._add(self._input.finish())
                yield from self._end(complete)
            case Finish(reason):
                yield from self._end(complete=reason != "length")
                self._status = "incomplete" if reason == "length" else "completed"

    def _begin_call(self, event: CallStart) -> Iterator[str]:
        tool = self._query.tools.called(event.function)
        if tool.kind == "search":
            search = {"type": "tool_search_call", "call_id": event.id, "execution": "client", "arguments": {}}
            return self._begin("tsc", search)
        call = {"call_id": event.id, "name": tool.name}
        if tool.namespace is not None:
            call["namespace"] = tool.namespace
        if tool.kind == "function":
            return self._begin("fc", {"type": "function_call", **call, "arguments": ""})
        self._input = CustomInput()
        return self._begin("ctc", {"type": "custom_tool_call", **call, "input": ""})

    def _begin(self, prefix: str, fields: Json) -> Iterator[str]:
        yield from self._end()
        self._index += 1
        self._item = item = {"id": f"{prefix}_{secrets.token_hex(16)}", **fields, "status": "in_progress"}
        yield self._event("response.output_item.added", output_index=self._index, item=item)
        if "content" in item:
            yield self._about(item, "response.content_part.added", part=_part(item, ""))

    def _add(self, text: str) -> Iterator[str]:
        assert self._item
        self._parts.append(text)
        if text and (stem := _STEMS.get(self._item["type"])):
            yield self._about(self._item, f"{stem}.delta", delta=text)

    def _end(self, complete: bool = True) -> Iterator[str]:
        if (item := self._item) is None:
            return
        kind = item["type"]
        text = "".join(self._parts)
        if "content" in item:
            item["content"] = [_part(item, text)]
            yield self._about(item, f"{_STEMS[kind]}.done", text=text)
            yield self._about(item, "response.content_part.done", part=_part(item, text))
        elif kind == "function_call":
            item["arguments"] = text
            yield self._about(item, f"{_STEMS[kind]}.done", name=item["name"], arguments=text)
        elif kind == "custom_tool_call":
            item["input"] = text if complete else ""  # Codex runs any call that is done, and half a patch may parse
            yield self._about(item, f"{_STEMS[kind]}.done", input=item["input"])
        elif complete:
            item["arguments"] = json.loads(text)
        if kind == "reasoning" and self._packs_reasoning:
            item["encrypted_content"] = packed(text)
        item["status"] = "completed" if complete else "incomplete"
        yield self._event("response.output_item.done", output_index=self._index, item=item)
        if complete or "content" in item:
            self._output.append(item)
        self._item = None
        self._parts = []

    def _about(self, item: Json, kind: str, **fields: Any) -> str:
        if "content" in item:
            fields["content_index"] = 0
        if kind.startswith(_STEMS["message"]):
            fields["logprobs"] = []
        return self._event(kind, item_id=item["id"], output_index=self._index, **fields)

    def _event(self, kind: str, **fields: Any) -> str:
        return named_event(kind, **fields, sequence_number=next(self._numbers))

    def _lifecycle(self, stage: str) -> str:
        return self._event(f"response.{stage}").removesuffix("}\n\n") + f',"response":{self._response()}}}\n\n'

    def _response(self) -> str:
        has_ended = self._status != "in_progress"
        state = {
            "status": self._status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if self._status == "incomplete" else None,
            "output": self._output,
            "usage": self._usage() if has_ended else None,
        }
        return f"{self._head},{encode(state).removeprefix('{')}"

    def _usage(self) -> Json:
        return {
            "input_tokens": self.prompt_tokens,
            "input_tokens_details": {"cached_tokens": self.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self.lengths[0],
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": self.prompt_tokens + self.lengths[0],
        }


def _part(item: Json, text: str) -> Json:
    if item["type"] == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _repeated(asked: ResponsesParameters) -> Json:
    return {
        "instructions": asked.instructions,
        "max_output_tokens": asked.max_output_tokens,
        "metadata": asked.metadata or {},
        "parallel_tool_calls": asked.parallel_tool_calls is not False,
        "reasoning": asked.reasoning,
        "store": False,
        "temperature": asked.temperature,
        "text": {"format": {"type": "text"}, **(asked.text or {})},
        "tool_choice": asked.tool_choice or "auto",
        "tools": asked.tools or [],
        "top_p": asked.top_p,
    }
