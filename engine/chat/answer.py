"""Splitting an answer into thinking, text and tool calls as it arrives. How the stream is chunked changes nothing."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import groupby

from specloom.engine.chat.parsing.calls import CallReader
from specloom.engine.chat.parsing.cursor import Cursor, Malformed, Reading
from specloom.engine.chat.tools import CallDelta, ParsedCall, Tools
from specloom.engine.text.detokenizer import unflagged
from specloom.registry.formats.schema import ChatFormat

_NEWLINES = re.compile(r"\n*")


@dataclass
class Parts:
    text: str = ""
    reasoning: str = ""
    calls: list[ParsedCall] = field(default_factory=list)
    deltas: list[CallDelta] = field(default_factory=list)


class _Output:
    """Text whose trailing whitespace waits, since a marker that follows takes it."""

    def __init__(self, trim: Callable[[str], str]) -> None:
        self._trim = trim
        self._ready: list[str] = []
        self._held: list[str] = []
        self.writes = 0  # that were more than whitespace

    def write(self, text: str) -> None:
        text = unflagged(text)
        if body := self._trim(text):
            self.release()
            self._ready.append(body)
            self.writes += 1
        self.hold(text[len(body) :])

    def hold(self, space: str) -> None:
        self._held.append(space)

    def release(self) -> None:
        self._ready += self._held
        self.drop()

    def drop(self) -> None:
        self._held = []

    def take(self) -> str:
        text = "".join(self._ready)
        self._ready = []
        return text


class AnswerParser:
    def __init__(
        self, form: ChatFormat, opened: bool, tools: Tools | None, mixed: bool = True, new_turn: bool = True
    ) -> None:
        """`opened` says that the prompt has already begun the thinking. `mixed` lets tool calls follow text."""
        self.new_turn = new_turn  # false if the answer continues the last message
        self._form = form
        self._tools = tools
        self._mixed = mixed
        self._openers = form.calls.openers if tools else []
        self._cursor = Cursor()
        self._text = _Output(str.rstrip if tools else str)
        self._reasoning = _Output(lambda text: text.rstrip("\n"))
        self._calls: list[ParsedCall] = []
        self._deltas: list[CallDelta] = []
        self._settled = 0  # the position up to which a section of calls has been dealt with
        self._text_at_call = -1  # how many writes the text had when the last call ended
        self._read_twice = 0  # the position up to which text is being read again, after a malformed call
        self._cut_off = False
        self._reader = self._read(opened)
        self.called = False
        self.complete = False  # only one call is allowed, and it has been made

    def add(self, text: str, final: bool, cut_off: bool = False) -> Parts:
        """`cut_off` says that the model had not finished."""
        self._cut_off = cut_off
        self._cursor.add(text, final)
        next(self._reader, None)
        deltas = [_joined(list(group)) for _, group in groupby(self._deltas, lambda delta: delta.id)]
        parts = Parts(self._text.take(), self._reasoning.take(), self._calls, deltas)
        self._calls = []
        self._deltas.clear()
        return parts

    def _read(self, opened: bool) -> Reading[None]:
        form = self._form
        cursor = self._cursor
        opening = form.thinking[0].strip() if form.thinking else None
        if opening:
            reopened = yield from cursor.attempt(cursor.expect(opening))
            if opened or reopened:
                yield from self._think()
        thoughts = [opening] if opening and form.interleaved else []
        markers = tuple(filter(None, [*thoughts, *form.framing, *self._openers]))
        begins_message = True
        while not self.complete:
            writes = self._text.writes
            if begins_message and (form.framing or self._tools):
                self._text.hold((yield from cursor.spaces()))
                if "" in self._openers:
                    yield from self._call("")
            if self.complete or (marker := (yield from cursor.until(markers, self._text.write))) is None:
                break
            if marker in self._openers and marker not in thoughts:
                yield from self._call(marker)
                begins_message = False
                continue
            if begins_message and self._text.writes == writes:
                self._text.drop()
            cursor.advance(len(marker))
            if marker in thoughts:
                yield from self._think()
            begins_message = not (form.text and marker == form.text[0].strip())
        if self._text.writes != self._text_at_call:
            self._text.release()

    def _think(self) -> Reading[None]:
        """Read to the end of the thinking. If the model never closes it, it ends where the first call begins."""
        assert self._form.thinking
        cursor = self._cursor
        closing = self._form.thinking[1].strip()
        openers = [] if self._form.next else filter(None, self._openers)
        yield from cursor.run(_NEWLINES)
        marker = yield from cursor.until((closing, *openers), self._reasoning.write)
        if marker not in (closing, None):
            start = cursor.position
            rest: list[str] = []
            marker = yield from cursor.until((closing,), rest.append)
            if marker is None and not self._cut_off:
                cursor.seek(start)
                return
            self._reasoning.write("".join(rest))
        self._reasoning.drop()
        if marker:
            cursor.advance(len(closing))
            yield from cursor.run(_NEWLINES)

    def _call(self, opener: str) -> Reading[None]:
        """Read the calls that begin here. What is not a whole call to one of the tools becomes text."""
        assert self._tools
        cursor = self._cursor
        start = self._settled = cursor.position
        cursor.ran_out = False
        if self._mixed or not self._text.writes:
            reader = CallReader(cursor, self._form, self._tools, self._deltas.append, self._accept)
            try:
                return (yield from reader.section())
            except Malformed:
                pass
        furthest = cursor.furthest
        cursor.seek(self._settled)
        if cursor.ran_out:  # it was cut off, and a call within its arguments is no call
            yield from cursor.until((), self._text.write)
        elif start < self._read_twice:  # a third reading would make the cost quadratic
            self._text.write(cursor.advance(max(furthest, start + len(opener)) - self._settled))
        else:  # a good call may begin within it
            self._read_twice = furthest
            self._text.write(cursor.advance(len(opener) if self._settled == start else 0))
        return None

    def _accept(self, call: ParsedCall) -> None:
        assert self._tools
        self._calls.append(call)
        self._settled = self._cursor.position
        self._text.drop()
        self._text_at_call = self._text.writes
        self.called = True
        self.complete = not self._tools.several


def _joined(deltas: list[CallDelta]) -> CallDelta:
    return replace(deltas[0], arguments="".join(delta.arguments for delta in deltas), end=deltas[-1].end)
