"""Reading the calls of an answer, as a chat format describes them."""

import math
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from specloom.engine.chat.parsing.cursor import Cursor, Malformed, Reading, Sink
from specloom.engine.chat.parsing.draft import Draft, TextValue, bare_value, coerced, keeps, quoted_value
from specloom.engine.chat.parsing.elements import Elements
from specloom.engine.chat.parsing.literals import MAX_WORD, Literals, dumped
from specloom.engine.chat.schemas import Schema
from specloom.engine.chat.tools import CallDelta, ParsedCall, Tools
from specloom.engine.chat.values import read_value
from specloom.engine.text.detokenizer import unflagged
from specloom.registry.formats.schema import ChatFormat, around, first_word, split

_LABEL = re.compile(r"[\w-]*")  # an id, an index or a type
_KEYWORD = re.compile(r"[^=(),\n'\"]*")


class CallReader:
    def __init__(
        self,
        cursor: Cursor,
        form: ChatFormat,
        tools: Tools,
        on_delta: Callable[[CallDelta], object],
        on_call: Callable[[ParsedCall], object],
    ) -> None:
        self._cursor = cursor
        self._calls = form.calls
        self._arguments = form.arguments
        self._tools = tools
        self._on_delta = on_delta
        self._on_call = on_call
        self._draft = Draft(tools, on_delta)
        bare_keys = form.arguments.kind == "bare_keys"
        self._literals = Literals(cursor, form.arguments.quote if bare_keys else None, bare_keys)

    def section(self) -> Reading[None]:
        """Read one call, or all of those that the format puts between `open` and `close`."""
        cursor = self._cursor
        calls = self._calls
        yield from cursor.expect(calls.open)
        yield from self._call()
        while calls.open.strip() and self._tools.several:
            if calls.close.strip() and (yield from cursor.attempt(cursor.expect(calls.close))):
                break
            yield from cursor.expect(calls.separator)
            yield from self._call()

    def _call(self) -> Reading[None]:
        for pattern in self._calls.call:
            self._draft = draft = Draft(self._tools, self._on_delta)
            if (yield from self._cursor.attempt(self._call_as(pattern))):
                self._on_call(draft.finish())
                return
            if draft.begun:
                draft.abandon()
                break
        raise Malformed

    def _call_as(self, pattern: str) -> Reading[None]:
        slot = "object" if "{object}" in pattern else "arguments"
        head, tail = around(pattern, slot)
        self._draft.name = (yield from self._slots(head)).get("name", "")
        if slot == "object":
            yield from self._object()
        elif self._arguments.kind == "tagged":
            yield from self._tagged(first_word(tail))
        elif self._arguments.kind == "nested":
            elements = Elements(self._cursor, self._arguments, self._draft)
            while not (yield from self._cursor.follows(self._cursor.expect(first_word(tail)))):
                yield from elements.argument()
        elif self._arguments.kind == "keywords":
            yield from self._keywords(head, tail)
        else:
            yield from self._literals.members(self._literal_argument)
        yield from self._slots(tail)

    def _slots(self, pattern: str) -> Reading[dict[str, str]]:
        """Read a pattern whose slots are all short."""
        cursor = self._cursor
        first, *rest = split(pattern)
        found: dict[str, str] = {}
        yield from cursor.expect(first)
        for slot, following in zip(rest[::2], rest[1::2], strict=True):
            yield from cursor.spaces()
            if slot == "key":
                characters = re.compile(rf"[^{re.escape(first_word(following)[0])}\n]*")
                found[slot] = unflagged((yield from cursor.run(characters, MAX_WORD))).rstrip()
            elif slot == "name":
                found[slot] = yield from cursor.longest([found[slot]] if slot in found else self._tools.parameters)
            else:
                yield from cursor.run(_LABEL, MAX_WORD)
            yield from cursor.expect(following)
        return found

    # Arguments in JSON, or close to it.

    def _object(self) -> Reading[None]:
        """The name and the arguments are members of one object. The arguments stream if the name comes first."""
        draft = self._draft
        keys = {self._calls.arguments_key, "arguments", "parameters"}
        members: dict[str, Any] = {}

        def member(key: str) -> Reading[None]:
            if key in keys and "arguments" in members:
                raise Malformed
            if key in keys and draft.name and (yield from self._cursor.follows(self._cursor.expect("{"))):
                members["arguments"] = {}
                yield from self._literals.members(self._literal_argument)
                return
            value = yield from self._literals.whole()
            members["arguments" if key in keys else key] = value
            if key == "name":
                if draft.name or not (isinstance(value, str) and value in self._tools.parameters):
                    raise Malformed
                draft.name = value

        yield from self._literals.members(member)
        arguments = members.get("arguments", {} if len(members) == 1 else None)
        if isinstance(arguments, str):
            arguments = _json_or_text(arguments)
        if not (draft.name and isinstance(arguments, dict)):
            raise Malformed
        for key, value in arguments.items():
            draft.write(dumped(coerced(value, draft.key(key))))

    def _literal_argument(self, key: str) -> Reading[None]:
        draft = self._draft
        options = draft.key(key)
        if quote := (yield from self._literals.quote()):
            value = quoted_value(draft, options)
            yield from self._literals.string(quote, value.add)
            value.end()
            return
        example: Any = {"{": {}, "[": []}.get((yield from self._cursor.ahead()))
        if example is not None and keeps(options, example):
            yield from self._literals.value(draft.write)
        else:
            draft.write(dumped(coerced((yield from self._literals.whole()), options)))

    # Arguments as in a call of Python.

    def _keywords(self, head: str, tail: str) -> Reading[None]:
        cursor = self._cursor
        quote = self._arguments.quote

        def next_argument() -> Reading[None]:
            yield from cursor.expect(",")
            if not self._draft.awaits((yield from self._keyword())):
                raise Malformed

        def after_string() -> Iterable[Reading[object]]:
            yield next_argument()
            yield self._slots(tail + self._calls.close)
            yield self._slots(tail + self._calls.separator + head)

        while not (yield from cursor.follows(cursor.expect(first_word(tail)))):
            if self._draft.begun:
                yield from cursor.expect(",")
                if (yield from cursor.follows(cursor.expect(first_word(tail)))):
                    break
            key = yield from self._keyword()
            if quote and (yield from cursor.attempt(cursor.expect(quote))):
                value = quoted_value(self._draft, self._draft.key(key))
                while not (yield from self._ends_at((quote,), value.add, after_string)):
                    pass
                value.end()
            else:
                yield from self._literal_argument(key)

    def _keyword(self) -> Reading[str]:
        yield from self._cursor.spaces()
        key = yield from self._cursor.run(_KEYWORD, MAX_WORD)
        yield from self._cursor.expect("=")
        return unflagged(key).rstrip()

    # Arguments between tags.

    def _tagged(self, ending: str) -> Reading[None]:
        while not (yield from self._cursor.follows(self._cursor.expect(ending))):
            kind, key = yield from self._tag()
            options = self._draft.key(key)
            value = self._tagged_value(kind, options)
            yield from self._until_closing_tag(around(self._arguments.patterns[kind], "value")[1], ending, value.add)
            value.end()

    def _tag(self) -> Reading[tuple[str, str]]:
        """Read up to a value. Returns which of the patterns it is, and the key."""
        for kind, pattern in self._arguments.patterns.items():
            head = around(pattern, "value")[0]
            if found := (yield from self._cursor.attempt(self._slots(head))):
                yield from self._cursor.take(head[len(head.rstrip()) :])
                return kind, found[0]["key"]
        raise Malformed

    def _tagged_value(self, kind: str, options: list[Schema]) -> TextValue:
        if kind == "other":
            return TextValue(self._draft, math.inf, lambda text: coerced(_json_or_text(text), options))
        return (quoted_value if kind == "string" else bare_value)(self._draft, options)

    def _until_closing_tag(self, tail: str, ending: str, sink: Sink) -> Reading[None]:
        """Of the whitespace before the tag, only what the pattern has is taken from the value."""
        cursor = self._cursor
        padding = tail[: len(tail) - len(tail.lstrip())]
        closing = " ".join(tail.split())
        openers = {first_word(pattern) for pattern in self._arguments.patterns.values()}
        markers = (padding + closing, closing, *(f"\n{opener}" for opener in sorted(openers)))

        def after_value() -> Iterable[Reading[object]]:
            return map(cursor.expect, (ending, *sorted(openers)))

        def awaited_tag() -> Reading[None]:
            if not self._draft.awaits((yield from self._tag())[1]):
                raise Malformed

        while True:
            if (yield from cursor.until(markers, sink)) in markers[:2]:
                if (yield from self._ends_at(markers[:2], sink, after_value)):
                    return
            elif not (yield from cursor.ahead()) or (yield from cursor.follows(awaited_tag())):
                raise Malformed  # the value was never closed
            else:
                sink(cursor.advance(1))

    def _ends_at(
        self, markers: tuple[str, ...], sink: Sink, sequels: Callable[[], Iterable[Reading[object]]]
    ) -> Reading[bool]:
        """Read past the next marker. In a value with no escapes it is mere text, unless one of the sequels follows."""
        marker = yield from self._cursor.until(markers, sink)
        if marker is None:
            raise Malformed
        self._cursor.advance(len(marker))
        for sequel in sequels():
            if (yield from self._cursor.follows(sequel)):
                return True
        sink(marker)
        return False


def _json_or_text(text: str) -> Any:
    with suppress(ValueError):
        return read_value(text)
    return text
