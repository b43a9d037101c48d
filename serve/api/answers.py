"""From the engine's pieces to OpenAI's responses, whole or as the events of a stream."""

import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from specloom.engine.jobs import Piece
from specloom.engine.sampling.logprobs import Logprob
from specloom.serve.api.errors import encode
from specloom.serve.api.schemas import Parameters, TextParameters
from specloom.serve.api.vocabulary import Offsets, Vocabulary

IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks

Json = dict[str, Any]


@dataclass(frozen=True)
class Prompt:
    given: Any
    ids: list[int]


class Answer(ABC):
    """For one request. Its choices are in the order of their prompts, n for each."""

    prefix: ClassVar[str]
    whole_kind: ClassVar[str]
    chunk_kind: ClassVar[str]

    def __init__(self, name: str, asked: Parameters, prompts: Sequence[Prompt], vocabulary: Vocabulary) -> None:
        self._prompts = prompts
        self._vocabulary = vocabulary
        self._n = asked.n or 1
        self._head = {"id": self.prefix + secrets.token_hex(16), "created": int(time.time()), "model": name}
        self._with_usage = bool(asked.stream_options and asked.stream_options.include_usage)
        self._before = "data: " + encode(self._head | {"object": self.chunk_kind})[:-1] + ',"choices":['
        self._after = '],"usage":null}\n\n' if self._with_usage else "]}\n\n"
        self.lengths = [0] * (len(prompts) * self._n)  # tokens, by choice
        self._cached = [0] * len(self.lengths)

    @property
    def prompt_tokens(self) -> int:
        return sum(len(prompt.ids) for prompt in self._prompts)

    @property
    def cached_tokens(self) -> int:
        """A prompt counts once, so what its later choices take from its first does not."""
        return sum(self._cached[:: self._n])

    def whole(self, pieces: Mapping[int, list[Piece]]) -> str:
        self._count(pieces)
        choices = [self._choice(index, pieces[index]) for index in sorted(pieces)]
        return encode(self._head | {"object": self.whole_kind, "choices": choices, "usage": self._usage()})

    def opening(self) -> str:
        return ""

    def events(self, pieces: Mapping[int, list[Piece]]) -> str:
        self._count(pieces)
        return "".join([self._event(chunk) for index, new in pieces.items() for chunk in self._chunks(index, new)])

    def closing(self) -> str:
        return f'{self._before}],"usage":{encode(self._usage())}}}\n\n' if self._with_usage else ""

    @abstractmethod
    def _choice(self, index: int, pieces: list[Piece]) -> Json: ...

    @abstractmethod
    def _chunks(self, index: int, pieces: list[Piece]) -> Iterator[Json]: ...

    def _event(self, choice: Json) -> str:
        return self._before + encode(choice) + self._after

    def _count(self, pieces: Mapping[int, list[Piece]]) -> None:
        for index, new in pieces.items():
            self.lengths[index] += sum([len(piece.token_ids) for piece in new])
            self._cached[index] = new[0].cached_tokens

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": sum(self.lengths),
            "total_tokens": self.prompt_tokens + sum(self.lengths),
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
        }


class ChatAnswer(Answer):
    prefix = "chatcmpl-"
    whole_kind = "chat.completion"
    chunk_kind = "chat.completion.chunk"

    def __init__(self, name: str, asked: Parameters, prompts: Sequence[Prompt], vocabulary: Vocabulary) -> None:
        super().__init__(name, asked, prompts, vocabulary)
        self._calls = [0] * self._n  # streamed so far

    def opening(self) -> str:
        return "".join(self._event(_delta(index, {"role": "assistant", "content": ""})) for index in range(self._n))

    def _choice(self, index: int, pieces: list[Piece]) -> Json:
        text = "".join(piece.text for piece in pieces)
        calls = _calls(pieces)
        message = {
            "role": "assistant",
            "content": text or (None if calls else ""),
            "reasoning_content": "".join(piece.reasoning for piece in pieces) or None,
            "refusal": None,
        }
        return {
            "index": index,
            "message": message | {"tool_calls": calls} if calls else message,
            "logprobs": self._logprobs(pieces),
            "finish_reason": pieces[-1].finish_reason,
        }

    def _chunks(self, index: int, pieces: list[Piece]) -> Iterator[Json]:
        """One kind of thing to a chunk, since many clients look at only the first that they find."""
        deltas: list[Json] = []
        if reasoning := "".join([piece.reasoning for piece in pieces]):
            deltas.append({"reasoning_content": reasoning})
        if text := "".join([piece.text for piece in pieces]):
            deltas.append({"content": text})
        for call in _calls(pieces):
            deltas.append({"tool_calls": [{"index": self._calls[index], **call}]})
            self._calls[index] += 1
        logprobs = self._logprobs(pieces)
        for delta in deltas or ([{"content": ""}] if logprobs else []):
            yield _delta(index, delta, logprobs)
            logprobs = None
        if reason := pieces[-1].finish_reason:
            yield _delta(index, {}, reason=reason)

    def _logprobs(self, pieces: list[Piece]) -> Json | None:
        if pieces[0].logprobs is None:
            return None
        content = [
            self._scored(entry.token_id, entry.logprob)
            | {"top_logprobs": [self._scored(token, score) for token, score in entry.top.items()]}
            for entry in _entries(pieces)
        ]
        return {"content": content, "refusal": None}

    def _scored(self, token: int, score: float) -> Json:
        data = list(self._vocabulary.bytes(token)) or None
        return {"token": self._vocabulary.text(token), "logprob": _finite(score), "bytes": data}


class TextAnswer(Answer):
    prefix = "cmpl-"
    whole_kind = "text_completion"
    chunk_kind = "text_completion"

    def __init__(self, name: str, asked: TextParameters, prompts: Sequence[Prompt], vocabulary: Vocabulary) -> None:
        super().__init__(name, asked, prompts, vocabulary)
        self._echo = asked.echo
        self._texts = []
        if asked.echo or asked.logprobs is not None:
            self._texts = [p.given if isinstance(p.given, str) else vocabulary.decode(p.ids) for p in prompts]
        self._offsets: dict[int, Offsets] = {}  # of the choices that have begun

    def _choice(self, index: int, pieces: list[Piece]) -> Json:
        text = "".join([piece.text for piece in pieces])
        entries = _entries(pieces)
        offsets = []
        tokens = [entry.token_id for entry in entries]
        scores = list[Logprob | None](entries)
        if self._texts:
            prompt = self._texts[index // self._n]
            ids = self._prompts[index // self._n].ids
            begins = index not in self._offsets
            if begins:
                self._offsets[index] = Offsets(self._vocabulary, len(prompt))
            offsets = list(self._offsets[index].of(tokens))
            if begins and self._echo:
                text = prompt + text
                if scored := pieces[0].prompt_logprobs:
                    tokens = ids + tokens
                    scores = scored + scores
                    offsets = [*Offsets(self._vocabulary).of(ids, prompt), *offsets]
        logprobs = None
        if pieces[0].logprobs is not None:
            logprobs = {
                "tokens": [self._vocabulary.text(token) for token in tokens],
                "token_logprobs": [entry and _finite(entry.logprob) for entry in scores],
                "top_logprobs": [entry and self._top(entry) for entry in scores],
                "text_offset": offsets,
            }
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": pieces[-1].finish_reason}

    def _chunks(self, index: int, pieces: list[Piece]) -> Iterator[Json]:
        choice = self._choice(index, pieces)
        if choice["text"] or choice["logprobs"] or choice["finish_reason"]:
            yield choice

    def _top(self, entry: Logprob) -> dict[str, float]:
        """The token itself is there too. Of two that are spelt alike, the likelier stands."""
        top: dict[str, float] = {}
        for token, score in (*entry.top.items(), (entry.token_id, entry.logprob)):
            top.setdefault(self._vocabulary.text(token), _finite(score))
        return top


def _delta(index: int, delta: Json, logprobs: Json | None = None, reason: str | None = None) -> Json:
    return {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": reason}


def _calls(pieces: list[Piece]) -> list[Json]:
    return [call | {"function": _as_text(**call["function"])} for piece in pieces for call in piece.tool_calls]


def _as_text(name: str, arguments: Json) -> Json:
    return {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}


def _entries(pieces: list[Piece]) -> list[Logprob]:
    return [entry for piece in pieces for entry in piece.logprobs or ()]


def _finite(score: float) -> float:
    return score if score > IMPOSSIBLE else IMPOSSIBLE  # a NaN too
