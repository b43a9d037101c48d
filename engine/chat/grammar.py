"""The grammar of an answer, in llguidance's form of Lark: any thinking, then JSON or tool calls."""

import copy
import json
import re
from collections.abc import Callable, Iterable, Sequence

from specloom.engine.chat.number_bounds import narrow
from specloom.engine.chat.schemas import (
    Schema,
    alternatives,
    choices,
    is_quoted,
    objects,
    references,
    subschemas,
    work_allowance,
)
from specloom.engine.chat.tools import CLOSE, OPEN, Tools
from specloom.engine.chat.values import as_json
from specloom.errors import RequestError

MAX_SCHEMA_BYTES = 2**17
MAX_GRAMMAR_BYTES = 2**20
MAX_PROPERTIES = 256  # of one object: compiling them takes quadratic time
MAX_INTERSECTIONS = 64  # parts of allOf lists: compiling them takes cubic time
MAX_PATTERN_PROPERTIES = 128  # of one object; cubic too
MAX_REFERENCE_DEPTH = 1000  # llguidance follows them by recursion, and a long chain overflows its stack

# Free whitespace would let a model write blank lines for ever. This also displaces any options in the schema itself.
_STYLE = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}}
_COMBINING = {"$ref", "allOf", "anyOf", "oneOf"}
_ON_KEYS = {"minProperties", "maxProperties", "patternProperties", "propertyNames", "dependentRequired"}
_UNENFORCED = {"dependentSchemas", "dependencies", "not", "if"}
_COSTLY = {"allOf", "multipleOf", "oneOf", "pattern", "patternProperties"}
_NOTES = {"$comment", "$defs", "$schema", "default", "definitions", "description", "examples", "title"}
_SMALL = 2**14  # bytes of grammar
_ANY = "/(?s:.*)/"


class Grammar:
    def __init__(self, token_of: Callable[[str], int | None]) -> None:
        """`token_of` gives the token of a marker that llguidance would not match as text."""
        self._token_of = token_of
        self._rules: list[str] = []
        self._size = 0
        self._work = work_allowance()
        self._costly = False

    @property
    def may_be_slow(self) -> bool:
        """Whether what has been written is large, or has keywords that llguidance can take very long to compile."""
        return self._costly or self._size > _SMALL

    def write(self, thinking: Sequence[str], opened: bool, schema: Schema | None, tools: Tools | None) -> str:
        answers = [self._calls(tools)] if tools else []
        if schema is not None and not (tools and tools.forced):
            answers.append(self._json(_checked(schema, "json_schema")))
        thought = self._thought(thinking[0], thinking[1], opened) if thinking else ""
        return "\n".join([f"start: {thought} {_either(answers)}", *self._rules])

    def _thought(self, opening: str, closing: str, opened: bool) -> str:
        ends = [self._rule(self._rule(f"{_ANY} {_literal(closing)}", "TEXT"), options="[lazy]")]
        if (token := self._token_of(closing)) is not None:
            ends.append(f"/(?s:.+)/? <[{token}]>")
        rest = rf"{_either(ends)} /\n\n?/?"
        return rest if opened else f"({self._marker(opening)} {rest})?"

    def _calls(self, tools: Tools) -> str:
        write = self._json_call if tools.form == "json" else self._xml_call
        bodies = [write(name, _checked(schema, f'the tool "{name:.60}"')) for name, schema in tools.parameters.items()]
        call = self._rule(rf'{self._marker(OPEN)} "\n" {_either(bodies)} "\n" {self._marker(CLOSE)}')
        return rf'{call} ("\n" {call})*' if tools.several else call

    def _json_call(self, name: str, schema: Schema) -> str:
        known, required = _members(name, schema)
        if "properties" in schema and not schema.keys() & (_COMBINING | _ON_KEYS) and required <= known.keys():
            schema = {"additionalProperties": False, **schema}
        head = f'{{"name": {_literal(name)}, "arguments": '
        return f'{_literal(head)} {self._json({**schema, "type": "object"})} "}}"'

    def _xml_call(self, name: str, root: Schema) -> str:
        forms = []
        for schema in alternatives(root, root, self._work):
            known, required = _members(name, schema)
            _refuse_keywords(schema, _ON_KEYS | _UNENFORCED)
            values = {key: value for key, value in known.items() if value is not False}
            values |= dict.fromkeys(sorted(required - known.keys()), schema.get("additionalProperties", {}))
            lines = [
                f"({_tag('parameter', key)} {self._xml_value(value, root)}){'' if key in required else '?'}"
                for key, value in values.items()
            ]
            forms.append(" ".join([_tag("function", name), *lines, '"</function>"']))
            self._work.spend(len(forms[-1]))
        return self._rule(_either(forms))

    def _xml_value(self, schema: Schema, root: Schema) -> str:
        """The grammar of a parameter's value and its closing tag. A string is written bare, and the rest as JSON."""
        closing = r'"\n</parameter>\n"'
        options = alternatives(schema, root, self._work)
        bare = [one for one in options if _is_bare(one)]
        others = [one for one in options if not _is_bare(one)] if bare else [schema]
        forms = [f"{self._json(_self_contained(one, root))} {closing}" for one in others]
        # One terminal with its tag: the lexer never gives back what it has taken.
        return _either([*forms, *(self._rule(f"({_unquoted_string(one)}) {closing}", "TEXT") for one in bare)])

    def _json(self, schema: Schema) -> str:
        self._costly |= any(_is_costly(part) for part, _ in objects(schema))
        return self._rule(f"%json {json.dumps(schema | _STYLE)}")

    def _marker(self, text: str) -> str:
        token = self._token_of(text)
        return _literal(text) if token is None else f"(<[{token}]> | {_literal(text)})"

    def _rule(self, body: str, kind: str = "rule", options: str = "") -> str:
        """Add a rule, and return its name. A `kind` in capitals makes it a terminal."""
        self._size += len(body)
        if self._size > MAX_GRAMMAR_BYTES:
            raise RequestError(f"the grammar of these tools is past the limit of {MAX_GRAMMAR_BYTES:,} bytes.")
        name = f"{kind}_{len(self._rules)}"
        self._rules.append(f"{name}{options}: {body}")
        return name


def _checked(schema: Schema, name: str) -> Schema:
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


def _members(name: str, schema: Schema) -> tuple[Schema, set[str]]:
    known = schema.get("properties", {})
    required = schema.get("required", [])
    if not (isinstance(known, dict) and isinstance(required, list) and all(isinstance(key, str) for key in required)):
        raise RequestError(f'the tool "{name:.60}": "properties" must be an object, and "required" a list of names.')
    if not all(isinstance(value, dict | bool) for value in known.values()):
        raise RequestError(f'the tool "{name:.60}": each of its "properties" must be a schema.')
    return known, set(required)


def _self_contained(schema: Schema | bool, root: Schema) -> Schema:
    """A part of `root` as a schema of its own, which includes all that it refers to."""
    if not references(schema):
        return schema if isinstance(schema, dict) else {}
    whole = {"allOf": [copy.deepcopy(schema)], "$defs": {"root": copy.deepcopy(root)}}
    for part, _ in references(whole):
        part["$ref"] = "#/$defs/root" + part["$ref"][1:]
    return whole


def _is_costly(schema: Schema) -> bool:
    """Other keywords beside alternatives or a reference are intersected with them, as in an allOf."""
    keywords = schema.keys() - _NOTES
    return bool(keywords & _COSTLY or (keywords & _COMBINING and len(keywords) > 1))


def _is_bare(schema: Schema) -> bool:
    return schema.get("type") == "string" and not is_quoted(schema)


def _unquoted_string(schema: Schema) -> str:
    _refuse_keywords(schema, _UNENFORCED)
    if values := [value for value in choices(schema) if isinstance(value, str)]:
        return " | ".join(map(_literal, values))
    least = schema.get("minLength", 0)
    most = schema.get("maxLength", "")
    if not re.fullmatch(r"\d+,\d*", f"{least},{most}"):
        raise RequestError("a tool's minLength and maxLength must be whole numbers from 0.")
    return rf"/(?s:.{{{least},{most}}})/ & ~/(?s:.*)<(\/parameter>|parameter=)(?s:.*)/"


def _refuse_keywords(schema: Schema, keywords: set[str]) -> None:
    if found := sorted(schema.keys() & keywords):
        raise RequestError(f'a tool\'s "{found[0]}" cannot be enforced in the xml form of a call. Leave it out.')


def _tag(kind: str, name: str) -> str:
    if not re.fullmatch(r"[^>\n]+", name):
        raise RequestError(f"the xml form of a call cannot hold a {kind} named {name!r:.60}. Rename it.")
    return _literal(f"<{kind}={name}>\n")


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _either(forms: Iterable[str]) -> str:
    return f"({' | '.join(forms)})"
