"""Reading a value in JSON, or in the Python that models often write in its place. It is passed on as JSON."""

import json
import math
import re
from collections.abc import Callable
from typing import Any

from specloom.engine.chat.parsing.cursor import Cursor, Malformed, Reading, Sink
from specloom.engine.chat.values import MAX_DEPTH
from specloom.engine.text.detokenizer import unflagged

MAX_WORD = 1000  # characters of a number or a key

_WORD = re.compile(r"[\w.+-]*")
_BARE_KEY = re.compile(r"[^:{}\n]*")
_WORDS = {"True": "true", "False": "false", "None": "null"}
_ESCAPES = dict(zip("\"'\\/bfnrt", "\"'\\/\b\f\n\r\t", strict=True))
_DIGITS = {"x": 2, "u": 4, "U": 8}


def dumped(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def escaped(text: str) -> str:
    """As it stands within a string of JSON."""
    return dumped(unflagged(text))[1:-1]


class Literals:
    def __init__(self, cursor: Cursor, raw_quote: str | None = None, bare_keys: bool = False) -> None:
        self._cursor = cursor
        self._raw_quote = raw_quote
        self._bare_keys = bare_keys

    def whole(self) -> Reading[Any]:
        parts: list[str] = []
        yield from self.value(parts.append)
        return json.loads("".join(parts))

    def value(self, out: Sink, depth: int = 1) -> Reading[None]:
        cursor = self._cursor
        if depth > MAX_DEPTH:
            raise Malformed
        if quote := (yield from self.quote()):
            out('"')
            yield from self.string(quote, lambda text: out(escaped(text)))
            out('"')
        elif (yield from cursor.sees("{")):

            def member(key: str) -> Reading[None]:
                out(f"{dumped(key)}: ")
                return self.value(out, depth + 1)

            out("{")
            yield from self.members(member, out)
            out("}")
        elif (yield from cursor.take("[")):
            out("[")
            yield from self.items("]", lambda: self.value(out, depth + 1), out)
            out("]")
        else:
            out(_scalar((yield from cursor.run(_WORD, MAX_WORD))))

    def quote(self) -> Reading[str | None]:
        """Read any whitespace, and then the quote that opens a string, if one does."""
        yield from self._cursor.spaces()
        for quote in (self._raw_quote, '"', "'"):
            if quote and (yield from self._cursor.take(quote)):
                return quote
        return None

    def string(self, quote: str, sink: Sink) -> Reading[None]:
        """Read the rest of a string. The sink gets its characters."""
        markers = (quote,) if quote == self._raw_quote else (quote, "\\")
        while (marker := (yield from self._cursor.until(markers, sink))) == "\\":
            sink((yield from self._escape()))
        if marker is None:
            raise Malformed
        self._cursor.advance(len(quote))

    def members(self, read_value: Callable[[str], Reading[None]], out: Sink | None = None) -> Reading[None]:
        """Read an object. `read_value` is given each key, and `out` the commas."""

        def member() -> Reading[None]:
            key = yield from self._key()
            yield from self._cursor.expect(":")
            yield from read_value(key)

        yield from self._cursor.expect("{")
        yield from self.items("}", member, out)

    def items(self, closing: str, read_item: Callable[[], Reading[None]], out: Sink | None = None) -> Reading[None]:
        """Read items with commas between them, and then the closing sign."""
        cursor = self._cursor
        first = True
        while not (yield from cursor.attempt(cursor.expect(closing))):
            if out and not first:
                out(", ")
            first = False
            yield from read_item()
            if not (yield from cursor.attempt(cursor.expect(","))):
                return (yield from cursor.expect(closing))
        return None

    def _key(self) -> Reading[str]:
        if quote := (yield from self.quote()):
            parts: list[str] = []
            yield from self.string(quote, parts.append)
            return unflagged("".join(parts))
        if not self._bare_keys:
            raise Malformed
        return unflagged((yield from self._cursor.run(_BARE_KEY, MAX_WORD))).rstrip()

    def _escape(self) -> Reading[str]:
        letter = (yield from self._cursor.ahead(2))[1:]
        if letter not in _DIGITS:
            written = self._cursor.advance(2)
            return _ESCAPES.get(letter, written)  # as in Python, an unknown escape keeps its backslash
        code = yield from self._code(_DIGITS[letter])
        if 0xD800 <= code < 0xDC00 and (yield from self._cursor.sees("\\u")):
            low = yield from self._code(4)
            if 0xDC00 <= low < 0xE000:
                return chr(0x10000 + (code - 0xD800) * 0x400 + low - 0xDC00)
        if 0xD800 <= code < 0xE000 or code > 0x10FFFF:  # no client could be sent it
            raise Malformed
        return chr(code)

    def _code(self, count: int) -> Reading[int]:
        digits = (yield from self._cursor.ahead(2 + count))[2:]
        if not re.fullmatch(f"[0-9A-Fa-f]{{{count}}}", digits):
            raise Malformed
        self._cursor.advance(2 + count)
        return int(digits, 16)


def _scalar(word: str) -> str:
    try:
        value = json.loads(_WORDS.get(word, word))
    except ValueError:
        raise Malformed from None
    if isinstance(value, float) and not math.isfinite(value):
        raise Malformed
    return dumped(value)
