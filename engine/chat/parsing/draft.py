"""A call that is being written: its arguments take the types of the tool's schema, and stream out as JSON."""

import json
import math
import secrets
from collections.abc import Callable
from typing import Any, Literal

from specloom.engine.chat.parsing.cursor import Malformed
from specloom.engine.chat.parsing.literals import dumped, escaped
from specloom.engine.chat.schemas import Schema, admits, parse_argument, work_allowance
from specloom.engine.chat.tools import CallDelta, ParsedCall, Tools
from specloom.engine.text.detokenizer import unflagged

_LONGER_THAN_NULL = 8  # characters, with room for some whitespace


class Draft:
    def __init__(self, tools: Tools, emit: Callable[[CallDelta], object]) -> None:
        self._tools = tools
        self._emit = emit
        self._id = f"call_{secrets.token_hex(12)}"
        self._json: list[str] = []
        self._keys: set[str] = set()
        self._work = work_allowance()
        self.name = ""

    @property
    def begun(self) -> bool:
        return bool(self._json)

    def awaits(self, key: str) -> bool:
        """Whether the tool may take an argument of this name, which has not been given yet."""
        if key in self._keys:
            return False
        declares = self._tools.parameters[self.name].get("properties")
        return not declares or bool(self._tools.options(self.name, key, self._work))

    def key(self, key: str) -> list[Schema]:
        """Begin an argument. Returns the schemas that it may fit."""
        if key in self._keys:  # one of its values would be lost
            raise Malformed
        self.write(f"{', ' if self.begun else '{'}{dumped(key)}: ")
        self._keys.add(key)
        return self._tools.options(self.name, key, self._work)

    def within(self, options: list[Schema], key: str | None) -> list[Schema]:
        """The schemas of a member of a value, or of its items if there is no key."""
        return self._tools.options(self.name, key, self._work, options)

    def write(self, text: str, end: Literal["complete", "broken"] | None = None) -> None:
        if text or end:
            self._emit(CallDelta(self._id, self.name, text, not self.begun, end))
            self._json.append(text)

    def finish(self) -> ParsedCall:
        self.write("}" if self.begun else "{}", "complete")
        function = {"name": self.name, "arguments": json.loads("".join(self._json))}
        return {"id": self._id, "type": "function", "function": function}

    def abandon(self) -> None:
        if self.begun:
            self.write("", "broken")


class TextValue:
    """An argument that arrives as text. It streams as a string once it is long enough to be nothing else."""

    def __init__(self, draft: Draft, length: float, convert: Callable[[str], Any]) -> None:
        """`convert` gives the value of a text that ends before it has that length."""
        self._draft = draft
        self._missing = length
        self._convert = convert
        self._held: list[str] | None = []

    def add(self, text: str) -> None:
        if self._held is None:
            self._draft.write(escaped(text))
            return
        self._held.append(unflagged(text))
        self._missing -= len(self._held[-1])
        if self._missing <= 0:
            self._draft.write('"' + escaped("".join(self._held)))
            self._held = None

    def end(self) -> None:
        self._draft.write('"' if self._held is None else dumped(self._convert("".join(self._held))))


def quoted_value(draft: Draft, options: list[Schema]) -> TextValue:
    """For text that the model has marked as a string."""
    return TextValue(draft, 0 if keeps(options, "") else math.inf, lambda text: coerced(text, options))


def bare_value(draft: Draft, options: list[Schema]) -> TextValue:
    """For text whose type only the schema tells."""
    kinds = {"quoted" if one.keys() & {"pattern", "format"} else str(one.get("type")) for one in options}
    length = 0 if kinds <= {"string"} else _LONGER_THAN_NULL if kinds == {"string", "null"} else math.inf
    return TextValue(draft, length, lambda text: parse_argument(text, options))


def keeps(options: list[Schema], example: Any) -> bool:
    """Whether a value of the example's type is left as it is."""
    return not options or admits(options, example)


def coerced(value: Any, options: list[Schema]) -> Any:
    """Models often give a number as a string, or the reverse."""
    if value is None or admits(options, value):
        return value
    converted = parse_argument(value if isinstance(value, str) else dumped(value), options)
    return converted if admits(options, converted) else value
