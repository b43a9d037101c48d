"""Parting an answer into thinking, text and tool calls as it arrives. Where the stream is cut changes nothing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from specloom.engine.chat.tools import CLOSE, OPEN, Call, Tools


@dataclass
class Parts:
    text: str = ""
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)


class AnswerParser:
    """Each state takes what it can from the held text, and says whether the next state should go on."""

    def __init__(
        self, thinking: Sequence[str], opened: bool, tools: Tools | None, mixed: bool = True, new_turn: bool = True
    ) -> None:
        """`opened` is whether the prompt has begun the thinking, and `mixed` whether calls may follow text."""
        self.new_turn = new_turn  # or else it continues the last message
        self._thinking = thinking
        self._opened = opened
        self._tools = tools
        self._mixed = mixed
        self._state: Callable[[Parts, bool], bool] = self._start if thinking else self._text
        self._held = ""
        self._searched = 0  # of a held call, the length that has no closing marker
        self._after_call = False
        self.called = False
        self.complete = False  # it has made the one call that it may

    @property
    def markers(self) -> list[str]:
        return [*self._thinking, *((OPEN, CLOSE) if self._tools else ())]

    def add(self, text: str, final: bool) -> Parts:
        self._held += text
        parts = Parts()
        while not self.complete and self._state(parts, final):
            pass
        return parts

    def _start(self, parts: Parts, final: bool) -> bool:
        opening = self._thinking[0]
        text = self._held.lstrip()
        if text.startswith(opening):
            self._held = text.removeprefix(opening)
            self._opened = True
        elif opening.startswith(text) and not final:
            return False
        return self._after_newlines(self._reasoning) if self._opened else self._go(self._text)

    def _reasoning(self, parts: Parts, final: bool) -> bool:
        thought, closing, rest = self._held.partition(self._thinking[1])
        if not (closing or final):
            thought = _before_start_of(self._thinking[1], thought)
        thought = thought.rstrip("\n")
        parts.reasoning += thought
        self._held = rest if closing else self._held[len(thought) :]
        return bool(closing) and self._after_newlines(self._text)

    def _text(self, parts: Parts, final: bool) -> bool:
        text = self._held
        opening = ""
        if self._tools:
            text, opening, _ = text.partition(OPEN)
            if opening or not final:
                text = (text if opening else _before_start_of(OPEN, text)).rstrip()  # a call takes the space before it
            elif self._after_call and text.isspace():
                text = ""
        if text and self._tools and not self._mixed:
            self._tools = None
            return True
        parts.text += text
        self._held = self._held[len(text) :]
        self._after_call = self._after_call and not text
        return bool(opening) and self._go(self._call)

    def _call(self, parts: Parts, final: bool) -> bool:
        assert self._tools
        start = self._held.index(OPEN) + len(OPEN)
        call = None
        while (end := self._held.find(CLOSE, max(start, self._searched))) >= 0:
            body = self._held[start:end]
            self._searched = end + len(CLOSE)
            if (call := self._tools.read(body)) or not self._tools.within_value(body):
                break
        if end < 0 and not final:
            self._searched = max(self._searched, len(self._held) - len(CLOSE))
            return False
        if call:
            parts.calls.append(call)
            self.called = True
            self.complete = not self._tools.several
        else:  # only its marker is given up, since a good call may begin within it
            parts.text += self._held[:start]
        self._held = self._held[self._searched if call else start :]
        self._searched = 0
        self._after_call = bool(call)
        return self._go(self._text)

    def _after_newlines(self, state: Callable[[Parts, bool], bool]) -> bool:
        def skip(parts: Parts, final: bool) -> bool:
            self._held = self._held.lstrip("\n")
            return bool(self._held) and self._go(state)

        return self._go(skip)

    def _go(self, state: Callable[[Parts, bool], bool]) -> bool:
        self._state = state
        return True


def _before_start_of(marker: str, text: str) -> str:
    """`text` without any ending that could grow into `marker`."""
    starts = range(max(0, len(text) - len(marker) + 1), len(text))
    return text[: next((start for start in starts if marker.startswith(text[start:])), len(text))]
