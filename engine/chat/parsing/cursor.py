"""Reading text that is still arriving.

A reader is a generator, which yields whenever it needs more text. So it is written as if it had the whole answer, and
how the stream is chunked cannot change its result.
"""

import re
from collections.abc import Callable, Collection, Generator
from functools import lru_cache
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]

_SPACES = re.compile(r"\s*")


class Malformed(ValueError):
    """The text is not what the reader expects."""


class Cursor:
    def __init__(self) -> None:
        self._passed: list[str] = []  # the text before the window
        self._window = ""
        self._start = 0  # the window's position in the whole text
        self._at = 0  # within the window
        self._final = False
        self._furthest = 0
        self.ran_out = False  # whether a reader has needed more than the whole text

    @property
    def position(self) -> int:
        return self._start + self._at

    @property
    def furthest(self) -> int:
        """The highest position that has been reached."""
        return max(self._furthest, self.position)

    def add(self, text: str, final: bool) -> None:
        if self._at:
            self._passed.append(self._window[: self._at])
        self._start += self._at
        self._window = self._window[self._at :] + text
        self._at = 0
        self._final = final

    def seek(self, position: int) -> None:
        """Move within the text that has arrived."""
        self._furthest = self.furthest
        regained = []
        while self._start > position:
            regained.append(self._passed.pop())
            self._start -= len(regained[-1])
        if regained:
            self._window = "".join([*reversed(regained), self._window])
        self._at = position - self._start

    def advance(self, count: int) -> str:
        text = self._window[self._at : self._at + count]
        self._at += len(text)
        return text

    def ahead(self, count: int = 1) -> Reading[str]:
        """The next characters, which stay unread. There are fewer only at the end."""
        while len(self._window) - self._at < count and (yield from self._more()):
            pass
        return self._window[self._at : self._at + count]

    def sees(self, text: str) -> Reading[bool]:
        while not self._window.startswith(text, self._at):
            if not (self._may_become(text) and (yield from self._more())):
                return False
        return True

    def take(self, text: str) -> Reading[bool]:
        if found := (yield from self.sees(text)):
            self._at += len(text)
        return found

    def longest(self, options: Collection[str]) -> Reading[str]:
        """Read the longest of the options that stands here."""
        while any(map(self._may_become, options)) and (yield from self._more()):
            pass
        found = [option for option in options if self._window.startswith(option, self._at)]
        if not found:
            raise Malformed
        return self.advance(max(map(len, found)))

    def run(self, characters: re.Pattern[str], limit: int | None = None) -> Reading[str]:
        """Read what a pattern of the form `[...]*` matches, up to the limit."""
        parts = []
        end = None if limit is None else self.position + limit
        while True:
            found = characters.match(self._window, self._at, len(self._window) if end is None else end - self._start)
            assert found
            parts.append(self.advance(len(found[0])))
            if self._at < len(self._window) or self.position == end or not (yield from self._more()):
                return "".join(parts)

    def spaces(self) -> Reading[str]:
        return self.run(_SPACES)

    def expect(self, text: str) -> Reading[None]:
        """Read the words of `text`. Any whitespace may stand before each, or none."""
        for word in text.split():
            yield from self.spaces()
            if not (yield from self.take(word)):
                raise Malformed

    def until(self, markers: tuple[str, ...], sink: Sink) -> Reading[str | None]:
        """Pass on the text before the first marker, and return that marker, which stays unread."""
        pattern, beginnings, longest = _searcher(markers)
        while True:
            window = self._window
            starts = range(max(self._at, len(window) - longest), len(window))
            unsure = len(window) if self._final else next((i for i in starts if window[i:] in beginnings), len(window))
            found = pattern.search(window, self._at)
            if found and found.start() < unsure:
                sink(self.advance(found.start() - self._at))
                return found[0]
            sink(self.advance(unsure - self._at))
            if not (yield from self._more()):
                return None

    def attempt(self, reader: Reading[T]) -> Reading[tuple[T] | None]:
        """The reader's result. If it fails, nothing has been read."""
        start = self.position
        try:
            return ((yield from reader),)
        except Malformed:
            self.seek(start)
            return None

    def follows(self, reader: Reading[object]) -> Reading[bool]:
        """Whether the reader would succeed here. Nothing is read."""
        start = self.position
        result = yield from self.attempt(reader)
        self.seek(start)
        return result is not None

    def _may_become(self, text: str) -> bool:
        return len(self._window) - self._at < len(text) and text.startswith(self._window[self._at :])

    def _more(self) -> Reading[bool]:
        if self._final:
            self.ran_out = True
            return False
        yield
        return True


@lru_cache(256)
def _searcher(markers: tuple[str, ...]) -> tuple[re.Pattern[str], frozenset[str], int]:
    """A pattern that prefers the longest marker, all that could grow into one, and the greatest length."""
    ordered = sorted(markers, key=len, reverse=True)
    pattern = re.compile("|".join(map(re.escape, ordered)) or "(?!)")
    beginnings = frozenset(marker[:end] for marker in markers for end in range(1, len(marker)))
    return pattern, beginnings, max(map(len, markers), default=0)
