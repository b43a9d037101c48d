"""From events to the two routes' responses, whole or as the chunks of a stream."""

import secrets
import time
from abc import abstractmethod
from collections.abc import Iterator
from typing import ClassVar

from specloom.engine.sampling.logprobs import Logprob
from specloom.serve.api.answer import Answer, Choices, Served
from specloom.serve.api.completions.parameters import CompletionParameters, StreamOptions
from specloom.serve.api.errors import Json, encode
from specloom.serve.api.events import Arguments, CallEnd, CallStart, Event, Finish, Reasoning, Scores, Text
from specloom.serve.api.query import Query
from specloom.serve.api.tools import CustomInput
from specloom.serve.api.vocabulary import Offsets

IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class CompletionAnswer(Answer):
    prefix: ClassVar[str]
    whole_kind: ClassVar[str]
    chunk_kind: ClassVar[str]

    def __init__(self, served: Served, asked: CompletionParameters, query: Query, prompts: list[list[int]]) -> None:
        super().__init__(served, query, prompts)
        self._vocabulary = served.vocabulary
        self._head = {"id": self.prefix + secrets.token_hex(16), "created": int(time.time()), "model": served.name}
        self._stream_options = asked.stream_options or StreamOptions()
        self._before = "data: " + encode(self._head | {"object": self.chunk_kind})[:-1] + ',"choices":['

    def opening(self) -> str:
        return ""

    def keep_alive(self) -> str:
        return ": keep-alive\n\n"

    def closing(self) -> str:
        usage = f'{self._before}],"usage":{encode(self._usage())}}}\n\n' if self._stream_options.include_usage else ""
        return f"{usage}data: [DONE]\n\n"

    def _whole(self, choices: Choices) -> str:
        written = [self._choice(index, choices[index]) for index in sorted(choices)]
        return encode(self._head | {"object": self.whole_kind, "choices": written, "usage": self._usage()})

    def _streamed(self, choices: Choices) -> str:
        return self._sent([chunk for index, events in choices.items() for chunk in self._chunks(index, events)])

    @abstractmethod
    def _choice(self, index: int, events: list[Event]) -> Json: ...

    @abstractmethod
    def _chunks(self, index: int, events: list[Event]) -> Iterator[Json]: ...

    def _sent(self, chunks: list[Json]) -> str:
        usage = ""
        if self._stream_options.continuous_usage_stats:
            usage = f',"usage":{encode(self._usage())}'
        elif self._stream_options.include_usage:
            usage = ',"usage":null'
        return "".join([f"{self._before}{encode(chunk)}]{usage}}}\n\n" for chunk in chunks])

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": sum(self.lengths),
            "total_tokens": self.prompt_tokens + sum(self.lengths),
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
        }


class ChatAnswer(CompletionAnswer):
    prefix = "chatcmpl-"
    whole_kind = "chat.completion"
    chunk_kind = "chat.completion.chunk"

    def __init__(self, served: Served, asked: CompletionParameters, query: Query, prompts: list[list[int]]) -> None:
        super().__init__(served, asked, query, prompts)
        self._calls = [-1] * query.n  # for each choice, the index of its latest call
        self._inputs: list[CustomInput | None] = [None] * query.n  # of that call, if its tool is custom
        self._unfinished = set(range(query.n))

    def opening(self) -> str:
        return self._sent([_chunk(index, {"role": "assistant", "content": ""}) for index in range(self._query.n)])

    def keep_alive(self) -> str:
        """Some clients time the chunks, and never see a comment."""
        chunks = [_chunk(index, {"content": ""}) for index in sorted(self._unfinished)[:1]]
        return super().keep_alive() + self._sent(chunks)

    def _choice(self, index: int, events: list[Event]) -> Json:
        calls: list[Json] = []
        for event in events:
            if isinstance(event, CallStart):
                calls.append(self._begin_call(index, event))
            elif isinstance(event, Arguments | CallEnd):
                kind, key, text = self._continue_call(index, event)
                calls[-1][kind][key] += text
        message = {
            "role": "assistant",
            "content": _joined(events, Text) or (None if calls else ""),
            "reasoning_content": _joined(events, Reasoning) or None,
            "refusal": None,
        }
        return {
            "index": index,
            "message": message | {"tool_calls": calls} if calls else message,
            "logprobs": self._logprobs(events),
            "finish_reason": _finish_reason(events),
        }

    def _chunks(self, index: int, events: list[Event]) -> Iterator[Json]:
        """One kind of thing to a chunk, since many clients look at only the first that they find."""
        deltas: list[Json] = []
        for event in events:
            if isinstance(event, Text):
                deltas.append({"content": event.text})
            elif isinstance(event, Reasoning):
                deltas.append({"reasoning_content": event.text})
            elif isinstance(event, CallStart):
                call = self._begin_call(index, event)
                deltas.append({"tool_calls": [{"index": self._calls[index], **call}]})
            elif isinstance(event, Arguments | CallEnd):
                kind, key, text = self._continue_call(index, event)
                if text:
                    deltas.append({"tool_calls": [{"index": self._calls[index], kind: {key: text}}]})
        logprobs = self._logprobs(events)
        for delta in deltas or ([{"content": ""}] if logprobs else []):
            yield _chunk(index, delta, logprobs)
            logprobs = None
        if reason := _finish_reason(events):
            self._unfinished.discard(index)
            yield _chunk(index, {}, reason=reason)

    def _begin_call(self, index: int, event: CallStart) -> Json:
        tool = self._query.tools.called(event.function)
        self._calls[index] += 1
        self._inputs[index] = CustomInput() if tool.kind == "custom" else None
        key = "input" if tool.kind == "custom" else "arguments"
        return {"id": event.id, "type": tool.kind, tool.kind: {"name": tool.name, key: ""}}

    def _continue_call(self, index: int, event: Arguments | CallEnd) -> tuple[str, str, str]:
        """The two keys under which the call has its text, and the next of that text."""
        custom = self._inputs[index]
        if custom is None:
            return "function", "arguments", event.text if isinstance(event, Arguments) else ""
        if isinstance(event, Arguments):
            return "custom", "input", custom.add(event.text)
        return "custom", "input", custom.finish() if event.complete else ""

    def _logprobs(self, events: list[Event]) -> Json | None:
        if (scores := _scores(events)) is None:
            return None
        content = [
            self._scored(entry.token_id, entry.logprob)
            | {"top_logprobs": [self._scored(token, score) for token, score in entry.top.items()]}
            for entry in scores.logprobs
        ]
        return {"content": content, "refusal": None}

    def _scored(self, token: int, score: float) -> Json:
        data = list(self._vocabulary.bytes(token)) or None
        return {"token": self._vocabulary.text(token), "logprob": _finite(score), "bytes": data}


class TextAnswer(CompletionAnswer):
    prefix = "cmpl-"
    whole_kind = "text_completion"
    chunk_kind = "text_completion"

    def __init__(self, served: Served, asked: CompletionParameters, query: Query, prompts: list[list[int]]) -> None:
        super().__init__(served, asked, query, prompts)
        self._texts = []
        if query.echo or query.options["logprobs"] is not None:
            self._texts = [p if isinstance(p, str) else self._vocabulary.decode(p) for p in query.prompts]
        self._offsets: dict[int, Offsets] = {}  # of the choices that have begun

    def _choice(self, index: int, events: list[Event]) -> Json:
        text = _joined(events, Text)
        scored = _scores(events)
        entries = scored.logprobs if scored else []
        offsets = []
        tokens = [entry.token_id for entry in entries]
        scores = list[Logprob | None](entries)
        if self._texts:
            prompt = self._texts[index // self._query.n]
            ids = self._prompts[index // self._query.n]
            begins = index not in self._offsets
            if begins:
                self._offsets[index] = Offsets(self._vocabulary, len(prompt))
            offsets = list(self._offsets[index].of(tokens))
            if begins and self._query.echo:
                text = prompt + text
                if scored and scored.prompt:
                    tokens = ids + tokens
                    scores = scored.prompt + scores
                    offsets = [*Offsets(self._vocabulary).of(ids, prompt), *offsets]
        logprobs = None
        if scored:
            logprobs = {
                "tokens": [self._vocabulary.text(token) for token in tokens],
                "token_logprobs": [entry and _finite(entry.logprob) for entry in scores],
                "top_logprobs": [entry and self._top(entry) for entry in scores],
                "text_offset": offsets,
            }
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": _finish_reason(events)}

    def _chunks(self, index: int, events: list[Event]) -> Iterator[Json]:
        choice = self._choice(index, events)
        if choice["text"] or choice["logprobs"] or choice["finish_reason"]:
            yield choice

    def _top(self, entry: Logprob) -> dict[str, float]:
        """The token itself is there too. Of two that are spelt alike, the likelier stands."""
        top: dict[str, float] = {}
        for token, score in (*entry.top.items(), (entry.token_id, entry.logprob)):
            top.setdefault(self._vocabulary.text(token), _finite(score))
        return top


def _chunk(index: int, delta: Json, logprobs: Json | None = None, reason: str | None = None) -> Json:
    return {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": reason}


def _joined(events: list[Event], kind: type[Text] | type[Reasoning]) -> str:
    return "".join([event.text for event in events if isinstance(event, kind)])


def _scores(events: list[Event]) -> Scores | None:
    return events[0] if events and isinstance(events[0], Scores) else None


def _finish_reason(events: list[Event]) -> str | None:
    return events[-1].reason if events and isinstance(events[-1], Finish) else None


def _finite(score: float) -> float:
    return score if score > IMPOSSIBLE else IMPOSSIBLE  # a NaN too
