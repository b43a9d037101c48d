"""Writing rules in llguidance's form of Lark, within limits."""

import json
import re
from collections.abc import Iterable, Mapping

from specloom.engine.chat.number_bounds import narrow
from specloom.engine.chat.parsing.controls import any_of
from specloom.engine.chat.schemas import Schema, objects, references, subschemas
from specloom.engine.chat.values import as_json
from specloom.errors import RequestError
from specloom.registry.formats.schema import first_word

MAX_SCHEMA_BYTES = 2**17
MAX_GRAMMAR_BYTES = 2**20
MAX_PROPERTIES = 256  # of one object: compiling them takes quadratic time
MAX_INTERSECTIONS = 64  # parts of allOf lists: compiling them takes cubic time
MAX_PATTERN_PROPERTIES = 128  # of one object; cubic too
MAX_REFERENCE_DEPTH = 1000  # llguidance follows them by recursion, and a long chain overflows its stack

# Free whitespace would let a model write blank lines for ever. This also displaces any options in the schema itself.
_STYLE = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}}
COMBINING = {"$ref", "allOf", "anyOf", "oneOf"}
_COSTLY = {"allOf", "multipleOf", "oneOf", "pattern", "patternProperties"}
_NOTES = {"$comment", "$defs", "$schema", "default", "definitions", "description", "examples", "title"}
_SMALL = 2**14  # bytes of grammar

ANY = "/(?s:.*)/"


class Rules:
    def __init__(self, tokens: Mapping[str, int]) -> None:
        """`tokens` are those in the markers that llguidance does not match as text, by their spelling."""
        self._tokens = tokens
        self._spellings = any_of(tokens)
        self._names: dict[tuple[str, str, str], str] = {}
        self._size = 0
        self._costly = False

    @property
    def may_be_slow(self) -> bool:
        """Whether what has been written is large, or has keywords that llguidance can take very long to compile."""
        return self._costly or self._size > _SMALL

    def grammar(self, start: str) -> str:
        rules = [f"{name}{options}: {body}" for (body, _, options), name in self._names.items()]
        return "\n".join([f"start: {start}", *rules])

    def rule(self, body: str, kind: str = "rule", options: str = "") -> str:
        """Add a rule, and return its name. A `kind` in capitals makes it a terminal."""
        if (key := (body, kind, options)) not in self._names:
            self._size += len(body)
            if self._size > MAX_GRAMMAR_BYTES:
                raise RequestError(f"the grammar of these tools is past the limit of {MAX_GRAMMAR_BYTES:,} bytes.")
            self._names[key] = f"{kind}_{len(self._names)}"
        return self._names[key]

    def json(self, schema: Schema) -> str:
        self._costly |= any(_is_costly(part) for part, _ in objects(schema))
        return self.rule(f"%json {json.dumps(schema | _STYLE)}")

    def regex(self, pattern: str) -> str:
        from llguidance import regex_to_lark

        self._costly = True
        return self.rule(f"/{regex_to_lark(pattern)}/", "TEXT")

    def marker(self, text: str, exact: bool = False) -> str:
        """Unless it is `exact`, each line break may be left out: the templates of one format differ in them."""
        parts = []
        for index, part in enumerate(self._spellings.split(text)):
            if index % 2:
                parts.append(f"<[{self._tokens[part]}]>")
            else:
                lines = [part] if exact else re.split(r"(\n)", part)
                parts += [literal(line) + ("?" if line == "\n" and not exact else "") for line in lines if line]
        return " ".join(parts)

    def closed(self, regex: str, marker: str) -> str:
        """Text, and then a marker that it cannot hold. They share a terminal, since the lexer gives nothing back."""
        lead, rest = self._lead(marker)
        return f"{self.rule(f'({regex}) {literal(lead)}' if lead else regex, 'TEXT')} {self.marker(rest)}"

    def up_to(self, regex: str, marker: str, spelled: bool = False) -> str:
        """Text, up to the first place where the marker stands. With `spelled`, ordinary tokens may stand for it."""
        word = first_word(marker)
        if self._spellings.search(word) and not spelled:
            return self.closed(regex, marker.lstrip())
        terminal = self.rule(f"({regex}) {literal(word)}", "TEXT")
        return f"{self.rule(terminal, options='[lazy]')} {self.marker(marker.lstrip().removeprefix(word))}"

    def _lead(self, marker: str) -> tuple[str, str]:
        """The marker's text before any token or trailing whitespace, and the rest of it."""
        lead = self._spellings.split(marker.rstrip())[0]
        return lead, marker[len(lead) :]


def checked(schema: Schema, name: str) -> Schema:
    """A copy of the schema that is within every limit, with its numbers narrowed to what llguidance can hold."""
    schema = as_json(schema, name, MAX_SCHEMA_BYTES)
    found = references(schema)
    for part, _ in found:
        if not part["$ref"].startswith("#"):
            raise RequestError(
                f'{name}: the $ref "{part["$ref"]:.80}" leads out of the schema, and nothing is fetched. Use $defs.'
            )

    def sizes(key: str) -> list[int]:
        return [0, *(len(part[key]) for part, _ in objects(schema) if isinstance(part.get(key), dict | list))]

    for what, size, limit in (
        ("the depths of its $refs add up to", sum(depth for _, depth in found), MAX_REFERENCE_DEPTH),
        ("the properties of one object number", max(sizes("properties") + sizes("required")), MAX_PROPERTIES),
        ("the patternProperties of one object number", max(sizes("patternProperties")), MAX_PATTERN_PROPERTIES),
        ("the parts of its allOf lists number", sum(n for n in sizes("allOf") if n > 1), MAX_INTERSECTIONS),
    ):
        if size > limit:
            raise RequestError(f"{name}: {what} {size:,}, past the limit of {limit:,}. Simplify the schema.")
    for part in list(subschemas(schema)):
        narrow(part, name)
    return schema


def _is_costly(schema: Schema) -> bool:
    """Other keywords beside alternatives or a reference are intersected with them, as in an allOf."""
    keywords = schema.keys() - _NOTES
    return bool(keywords & _COSTLY or (keywords & COMBINING and len(keywords) > 1))


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def either(forms: Iterable[str]) -> str:
    return f"({' | '.join(forms)})"
