"""The one stream of events that every API is written from."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from specloom.engine.jobs import CallDelta, FinishReason, Piece
from specloom.engine.sampling.logprobs import Logprob


@dataclass(slots=True)
class Reasoning:
    text: str


@dataclass(slots=True)
class Text:
    text: str


@dataclass(slots=True)
class CallStart:
    """Only `Arguments` come between this and its `CallEnd`."""

    id: str
    function: str


@dataclass(slots=True)
class Arguments:
    text: str  # the next part of a JSON object


@dataclass(slots=True)
class CallEnd:
    complete: bool  # if not, its arguments are not valid JSON, and all that the model wrote for it follows as text


@dataclass(slots=True)
class Scores:
    """For the tokens of the events that follow."""

    logprobs: list[Logprob]
    prompt: list[Logprob | None] | None


@dataclass(slots=True)
class Finish:
    reason: FinishReason
    stop_string: str | None


Event = Reasoning | Text | CallStart | Arguments | CallEnd | Scores | Finish


def events_of(pieces: Sequence[Piece]) -> list[Event]:
    """Of one choice's next pieces. A call that begins and breaks within them is left out, since its text follows."""
    events: list[Event] = []
    if pieces[0].logprobs is not None:
        events.append(Scores([entry for piece in pieces for entry in piece.logprobs or ()], pieces[0].prompt_logprobs))
    deltas = [delta for piece in pieces for delta in piece.call_deltas]
    unsent = {delta.id for delta in deltas if delta.first} & {delta.id for delta in deltas if delta.end == "broken"}
    for kind, run in groupby((event for piece in pieces for event in _in_piece(piece, unsent)), type):
        if kind in (Reasoning, Text, Arguments):
            events.append(kind("".join([event.text for event in run])))  # type: ignore[union-attr]
        else:
            events += run
    if reason := pieces[-1].finish_reason:
        events.append(Finish(reason, pieces[-1].stop_string))
    return events


def _in_piece(piece: Piece, unsent: set[str]) -> Iterator[Event]:
    deltas = [delta for delta in piece.call_deltas if delta.id not in unsent]
    continuing = next((index for index, delta in enumerate(deltas) if delta.first), len(deltas))
    yield from _of_calls(deltas[:continuing])
    if piece.reasoning:
        yield Reasoning(piece.reasoning)
    if piece.text:
        yield Text(piece.text)
    yield from _of_calls(deltas[continuing:])


def _of_calls(deltas: Sequence[CallDelta]) -> Iterator[Event]:
    for delta in deltas:
        if delta.first:
            yield CallStart(delta.id, delta.name)
        if delta.arguments:
            yield Arguments(delta.arguments)
        if delta.end:
            yield CallEnd(delta.end == "complete")
