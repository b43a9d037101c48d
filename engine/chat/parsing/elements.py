"""Reading arguments that are elements within elements. Only the tool's schema tells their types."""

import re
from typing import Any

from specloom.engine.chat.parsing.cursor import Cursor, Malformed, Reading, Sink
from specloom.engine.chat.parsing.draft import Draft, bare_value
from specloom.engine.chat.parsing.literals import MAX_WORD, dumped
from specloom.engine.chat.schemas import Schema, admits, parse_argument
from specloom.engine.chat.values import MAX_DEPTH
from specloom.engine.text.detokenizer import unflagged
from specloom.registry.formats.schema import Arguments, around, filled

Content = str | list[tuple[str, "Content"]]  # text, or elements with their keys

_EMPTY: tuple[Any, ...] = ("", [], {}, None)  # all are written as an element with nothing in it


class Elements:
    def __init__(self, cursor: Cursor, arguments: Arguments, draft: Draft) -> None:
        assert arguments.element
        self._cursor = cursor
        self._opening, self._closing = arguments.element
        self._item = arguments.item
        self._draft = draft

    def argument(self) -> Reading[None]:
        key = yield from self._key()
        options = self._draft.key(unflagged(key))
        if options and all(one.get("type") == "string" for one in options):
            value = bare_value(self._draft, options)
            yield from self._text(key, value.add)
            value.end()
        else:
            self._draft.write(dumped(self._typed((yield from self._content(key, 1)), options)))

    def _key(self) -> Reading[str]:
        cursor = self._cursor
        before, after = around(self._opening, "key")
        if (yield from cursor.follows(cursor.expect(around(self._closing, "key")[0]))):
            raise Malformed
        yield from cursor.expect(before)
        key = yield from cursor.run(re.compile(rf"[^{re.escape(after[0])}\n]*"), MAX_WORD)
        yield from cursor.expect(after)
        return key

    def _text(self, key: str, sink: Sink) -> Reading[None]:
        closing = filled(self._closing, key=key)
        if not (yield from self._cursor.until((closing,), sink)):
            raise Malformed
        self._cursor.advance(len(closing))

    def _content(self, key: str, depth: int) -> Reading[Content]:
        cursor = self._cursor
        if depth > MAX_DEPTH:
            raise Malformed
        if not (yield from cursor.follows(self._key())):
            parts: list[str] = []
            yield from self._text(key, parts.append)
            return unflagged("".join(parts))
        children: list[tuple[str, Content]] = []
        while not (yield from cursor.attempt(cursor.expect(filled(self._closing, key=key)))):
            child = yield from self._key()
            children.append((unflagged(child), (yield from self._content(child, depth + 1))))
        return children

    def _typed(self, content: Content, options: list[Schema]) -> Any:
        options = options or [{}]
        if not content:
            return next((value for value in _EMPTY if admits(options, value)), "")
        if isinstance(content, str):
            return parse_argument(content, options)
        if all(key == self._item for key, _ in content) and admits(options, []):
            items = self._draft.within(options, None)
            return [self._typed(child, items) for _, child in content]
        return {key: self._typed(child, self._draft.within(options, key)) for key, child in content}
