"""Splitting an answer into thinking, text and tool calls as it arrives. How the stream is chunked changes nothing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from specloom.engine.chat.tools import CLOSE, OPEN, ParsedCall, Tools


@dataclass
class Parts:
    text: str = ""
    reasoning: str = ""
    calls: list[ParsedCall] = field(default_factory=list)


class AnswerParser:
    """A state machine. Each state consumes what it can of the buffer, and returns whether to run the next state."""

    def __init__(
        self, thinking: Sequence[str], opened: bool, tools: Tools | None, mixed: bool = True, new_turn: bool = True
    ) -> None:
        """`opened` says that the prompt has already begun the thinking. `mixed` lets tool calls follow text."""
        self.new_turn = new_turn  # false if the answer continues the last message
        self._thinking = thinking
        self._opened = opened
        self._tools = tools
        self._mixed = mixed
        self._state: Callable[[Parts, bool], bool] = self._start if thinking else self._text
        self._buffer = ""
        self._searched = 0  # within a call: the length of the buffer that is known to have no closing marker
        self._after_call = False
        self.called = False
        self.complete = False  # only one call is allowed, and it has been made

    @property
    def markers(self) -> list[str]:
        tool_markers = [OPEN, CLOSE] if self._tools else []
        return [*self._thinking, *tool_markers]

    def add(self, text: str, final: bool) -> Parts:
        self._buffer += text
        parts = Parts()
        while not self.complete and self._state(parts, final):
            pass
        return parts

    def _start(self, parts: Parts, final: bool) -> bool:
        opening = self._thinking[0]
        text = self._buffer.lstrip()
        if text.startswith(opening):
            self._buffer = text.removeprefix(opening)
            self._opened = True
        elif opening.startswith(text) and not final:
            return False
        if self._opened:
            return self._after_newlines(self._reasoning)
        return self._go(self._text)

    def _reasoning(self, parts: Parts, final: bool) -> bool:
        thought, closing, rest = self._buffer.partition(self._thinking[1])
        if not (closing or final):
            thought = _before_start_of(self._thinking[1], thought)
        thought = thought.rstrip("\n")
        parts.reasoning += thought
        self._buffer = rest if closing else self._buffer[len(thought) :]
        return bool(closing) and self._after_newlines(self._text)

    def _text(self, parts: Parts, final: bool) -> bool:
        text = self._buffer
        opening = ""
        if self._tools:
            text, opening, _ = text.partition(OPEN)
            if opening:
                text = text.rstrip()  # a call takes the space before it
            elif not final:
                text = _before_start_of(OPEN, text).rstrip()
            elif self._after_call and text.isspace():
                text = ""
        if text and self._tools and not self._mixed:
            self._tools = None
            return True
        parts.text += text
        self._buffer = self._buffer[len(text) :]
        self._after_call = self._after_call and not text
        return bool(opening) and self._go(self._call)

    def _call(self, parts: Parts, final: bool) -> bool:
        assert self._tools
        start = self._buffer.index(OPEN) + len(OPEN)
        call = None
        while (end := self._buffer.find(CLOSE, max(start, self._searched))) >= 0:
            body = self._buffer[start:end]
            self._searched = end + len(CLOSE)
            call = self._tools.read(body)
            if call or not self._tools.within_value(body):
                break
        if end < 0 and not final:
            self._searched = max(self._searched, len(self._buffer) - len(CLOSE))
            return False
        if call:
            parts.calls.append(call)
            self.called = True
            self.complete = not self._tools.several
            self._buffer = self._buffer[self._searched :]
        else:  # only the opening marker becomes text, since a good call may begin after it
            parts.text += self._buffer[:start]
            self._buffer = self._buffer[start:]
        self._searched = 0
        self._after_call = bool(call)
        return self._go(self._text)

    def _after_newlines(self, state: Callable[[Parts, bool], bool]) -> bool:
        def skip(parts: Parts, final: bool) -> bool:
            self._buffer = self._buffer.lstrip("\n")
            return bool(self._buffer) and self._go(state)

        return self._go(skip)

    def _go(self, state: Callable[[Parts, bool], bool]) -> bool:
        self._state = state
        return True


def _before_start_of(marker: str, text: str) -> str:
    """`text` without any ending that could grow into `marker`."""
    for start in range(max(0, len(text) - len(marker) + 1), len(text)):
        if marker.startswith(text[start:]):
            return text[:start]
    return text
