"""The grammar of tool calls, as a chat format describes them."""

import copy
import re
from collections.abc import Callable

from specloom.engine.chat.lark import ANY, COMBINING, Rules, checked, either, literal
from specloom.engine.chat.schemas import Schema, alternatives, choices, is_quoted, references, work_allowance
from specloom.engine.chat.tools import Tools
from specloom.errors import RequestError
from specloom.registry.formats.schema import ChatFormat, around, filled, first_word, split

_ON_KEYS = {"minProperties", "maxProperties", "patternProperties", "propertyNames", "dependentRequired"}
_UNENFORCED = {"dependentSchemas", "dependencies", "not", "if"}
_ON_ITEMS = {"minItems", "maxItems", "prefixItems", "uniqueItems", "contains"}
_SLOTS = {
    "id": "/[A-Za-z0-9]{9}/",
    "index": "/[0-9]{1,4}/",
    "type": "/number|integer|boolean|object|array|null/",
}
_ANY_KEY = r"/[\w.-]+/"
_SCALAR = {"type": ["number", "boolean", "null"]}
_BARE_DEPTH = 4  # deeper values are written as JSON, which ends a schema that refers to itself


class CallGrammar:
    def __init__(self, rules: Rules, form: ChatFormat, tools: Tools) -> None:
        self._rules = rules
        self._calls = form.calls
        self._arguments = form.arguments
        self._format_name = form.name
        self._tools = tools
        self._work = work_allowance()
        self._written = {name: rules.rule(self._arguments_of(name)) for name in tools.parameters}

    def section(self, prose: str | None = None) -> str:
        """One or more calls. `prose` is a regular expression for free text that comes before them."""
        rules = self._rules
        calls = self._calls
        first = f"{self._opening(calls.open, prose)} {self._call(None)}" if calls.open.strip() else self._call(prose)
        more = f"({rules.marker(calls.separator)} {self._call(None)})*"
        return f"{first} {more if self._tools.several and calls.parallel else ''} {rules.marker(calls.close)}"

    def _call(self, prose: str | None) -> str:
        forms = []
        for pattern in self._calls.call:
            if prose is None or first_word(pattern):
                forms += [self._call_as(pattern, name, prose) for name in self._written]
        return self._rules.rule(either(forms))

    def _call_as(self, pattern: str, name: str, prose: str | None) -> str:
        named = f'{{"name": {literal(name)}, "{self._calls.arguments_key}": '
        head, tail = around(pattern, "object" if "{object}" in pattern else "arguments")
        middle = f'{literal(named)} {self._written[name]} "}}"' if "{object}" in pattern else self._written[name]
        return f"{self._filled(head, {'name': name}, prose)} {middle} {self._filled(tail, {})}"

    def _filled(self, pattern: str, values: dict[str, str], prose: str | None = None) -> str:
        first, *rest = split(pattern)
        parts = [self._opening(first, prose)]
        for slot, text in zip(rest[::2], rest[1::2], strict=True):
            parts += [literal(values[slot]) if slot in values else _SLOTS[slot], self._rules.marker(text)]
        return " ".join(parts)

    def _opening(self, text: str, prose: str | None) -> str:
        return self._rules.marker(text) if prose is None else self._rules.up_to(prose, text)

    def _arguments_of(self, name: str) -> str:
        kind = self._arguments.kind
        if not self._tools.is_enforced(name):
            return self._any_arguments()
        root = checked(self._tools.parameters[name], f'the tool "{name:.60}"')
        known, required = _members(name, root)
        if kind == "json":
            if "properties" in root and not root.keys() & (COMBINING | _ON_KEYS) and required <= known.keys():
                root = {"additionalProperties": False, **root}
            if self._arguments.sorted and known:
                root = root | {"properties": dict(sorted(known.items()))}
            return self._rules.json({**root, "type": "object"})
        forms = []
        for schema in alternatives(root, root, self._work):
            self._refuse(schema, _ON_KEYS | _UNENFORCED)
            if kind == "tagged":
                forms.append(self._listed(name, schema, "", lambda key, value: self._tagged(key, value, root)))
            elif kind == "nested":
                forms.append(self._elements(name, schema, root, 1))
            elif kind == "keywords":
                forms.append(self._listed(name, schema, '", "', lambda key, value: self._keyword(key, value, root)))
            else:
                forms.append(self._bare_object(name, schema, root, 1))
            self._work.spend(len(forms[-1]))
        return either(forms)

    def _any_arguments(self) -> str:
        """For a tool that is not strict, beside one that is."""
        rules = self._rules
        kind = self._arguments.kind
        if kind == "json":
            return rules.json({"type": "object"})
        if kind == "keywords":
            keyword = rules.rule(rf"/[\w-]+=/ {rules.json({})}")
            return f'({keyword} (", " {keyword})*)?'
        if kind == "bare_keys":
            value = whole = rules.json({"type": "object"})
            for _ in range(_BARE_DEPTH):
                value = f'{self._raw_string({})} | {rules.json(_SCALAR)} | {whole} | "[" ({value} ("," {value})*)? "]"'
                value = rules.rule(value)
                whole = rules.rule(rf'"{{" (/[\w-]+:/ {value} ("," /[\w-]+:/ {value})*)? "}}"')
            return whole
        if self._arguments.element:
            opening, closing = (around(tag, "key") for tag in self._arguments.element)
            begin = f"{rules.marker(opening[0])} {rules.closed(_ANY_KEY, opening[1])}"
            text = rules.closed(self._text({}, [opening[0], closing[0]]), closing[0])
            end = rules.closed(_ANY_KEY, closing[1])
            element = rules.rule(f"{begin} {text} {end}")
            for _ in range(_BARE_DEPTH):
                element = rules.rule(f"{begin} ({text} | {element}+ {rules.marker(closing[0])}) {end}")
            return f"{element}*"
        forms = []
        for pattern in self._arguments.patterns.values():
            head, tail = around(pattern, "value")
            before, after = around(head, "key")
            key = rules.closed(_ANY_KEY, split(after)[0])
            rest = self._filled(after.removeprefix(split(after)[0]), {})
            forms.append(f"{rules.marker(before)} {key} {rest} {rules.closed(self._tag_text({}, pattern), tail)}")
        return f"{either(forms)}*"

    def _listed(self, name: str, schema: Schema, separator: str, write: Callable[[str, Schema], str]) -> str:
        """The members of an object in their order, where those that are not required may be left out."""
        known, required = _members(name, schema)
        values = {key: value for key, value in known.items() if value is not False}
        values |= dict.fromkeys(sorted(required - known.keys()), schema.get("additionalProperties", {}))
        from_start = '""'  # the members from here on, when none has come before
        after_one = '""'
        for key in reversed(sorted(values) if self._arguments.sorted else values):
            written = write(key, values[key])
            self._work.spend(len(written))
            member = self._rules.rule(written)
            if key in required:
                from_start = f"{member} {after_one}"
                after_one = self._rules.rule(f"{separator} {member} {after_one}")
            else:
                from_start = self._rules.rule(f"{member} {after_one} | {from_start}")
                after_one = self._rules.rule(f"({separator} {member})? {after_one}")
        return from_start

    def _keyword(self, key: str, schema: Schema, root: Schema) -> str:
        self._check_key(key, "=(),'\"")
        return f"{literal(key + '=')} {self._json(schema, root)}"

    def _tagged(self, key: str, schema: Schema, root: Schema) -> str:
        """A string is written bare, and the rest as JSON."""
        patterns = self._arguments.patterns
        options = alternatives(schema, root, self._work)
        bare = [one for one in options if _is_bare(one)]
        forms = []
        for one in [one for one in options if not _is_bare(one)] if bare else [schema]:
            head, tail = around(patterns.get("other") or patterns["argument"], "value")
            forms.append(f"{self._tag(head, key)} {self._json(one, root)} {self._rules.marker(tail)}")
        for one in bare:
            pattern = patterns.get("string") or patterns["argument"]
            head, tail = around(pattern, "value")
            forms.append(f"{self._tag(head, key)} {self._rules.closed(self._tag_text(one, pattern), tail)}")
        return either(forms)

    def _tag(self, head: str, key: str) -> str:
        """The whitespace before a value is not optional, or a value could not begin with the same."""
        self._check_key(key, first_word(around(head, "key")[1])[0])
        tag = head.rstrip()
        return f"{self._filled(tag, {'key': key})} {self._rules.marker(head[len(tag) :], exact=True)}"

    def _tag_text(self, schema: Schema, pattern: str) -> str:
        return self._text(schema, [first_word(pattern), around(pattern, "value")[1].strip()])

    def _elements(self, name: str, schema: Schema, root: Schema, depth: int) -> str:
        return self._listed(name, schema, "", lambda key, value: self._element(name, key, value, root, depth + 1))

    def _element(self, name: str, key: str, schema: Schema, root: Schema, depth: int) -> str:
        """With elements inside it where the schema is simple. Otherwise it holds JSON, which the reader takes too."""
        assert self._arguments.element
        rules = self._rules
        tags = self._arguments.element
        self._check_key(key, around(tags[0], "key")[1][0])
        opening, closing = (filled(tag, key=key) for tag in tags)
        forms = []
        for one in alternatives(schema, root, self._work):
            if _is_bare(one):
                forms.append(rules.closed(self._text(one, [around(tag, "key")[0] for tag in tags]), closing))
                continue
            if depth <= _BARE_DEPTH and _is_simple(one, "object", "properties"):
                content = f"({self._elements(name, one, root, depth)})"
            elif depth <= _BARE_DEPTH and _is_simple(one, "array", "items"):
                content = rules.rule(self._element(name, self._arguments.item, one["items"], root, depth + 1)) + "*"
            else:
                content = self._json(one, root)
            forms.append(f"{content} {rules.marker(closing)}")
        return f"{rules.marker(opening)} {either(forms or [self._json(schema, root)])}"

    def _bare_object(self, name: str, schema: Schema, root: Schema, depth: int) -> str:
        def member(key: str, value: Schema) -> str:
            self._check_key(key, ":{}'\"")
            return f"{literal(key + ':')} {self._bare_value(name, value, root, depth + 1)}"

        members = self._listed(name, schema, '","', member)
        return f'"{{" ({members}) "}}"'

    def _bare_value(self, name: str, schema: Schema, root: Schema, depth: int) -> str:
        """In the model's own quotes and bare keys where the schema is simple, and otherwise as JSON."""
        if depth > _BARE_DEPTH:
            return self._json(schema, root)
        forms = []
        for one in alternatives(schema, root, self._work):
            if _is_bare(one) and self._arguments.quote:
                forms.append(self._raw_string(one))
            elif _is_simple(one, "object", "properties"):
                forms.append(self._bare_object(name, one, root, depth))
            elif _is_simple(one, "array", "items"):
                item = self._rules.rule(self._bare_value(name, one["items"], root, depth + 1))
                forms.append(f'"[" ({item} ("," {item})*)? "]"')
            else:
                forms.append(self._json(one, root))
        return either(forms or [self._json(schema, root)])

    def _raw_string(self, schema: Schema) -> str:
        quote = self._arguments.quote
        if quote is None:
            return self._rules.json({"type": "string"})
        return f"{self._rules.marker(quote)} {self._rules.closed(self._text(schema, [quote]), quote)}"

    def _text(self, schema: Schema, excluded: list[str]) -> str:
        """A regular expression for a string that is written with no escapes."""
        self._refuse(schema, _UNENFORCED)
        if values := [value for value in choices(schema) if isinstance(value, str)]:
            return " | ".join(map(literal, values))
        least = schema.get("minLength", 0)
        most = schema.get("maxLength", "")
        if not re.fullmatch(r"\d+,\d*", f"{least},{most}"):
            raise RequestError("a tool's minLength and maxLength must be whole numbers from 0.")
        return f"/(?s:.{{{least},{most}}})/ & ~({ANY} {either(map(literal, excluded))} {ANY})"

    def _json(self, schema: Schema, root: Schema) -> str:
        return self._rules.json(_self_contained(schema, root))

    def _check_key(self, key: str, forbidden: str) -> None:
        if not key or key != key.strip() or set(key) & {*forbidden, "\n"}:
            raise RequestError(
                f"the {self._format_name} form of a call cannot hold a parameter named {key!r:.60}. Rename it."
            )

    def _refuse(self, schema: Schema, keywords: set[str]) -> None:
        if found := sorted(schema.keys() & keywords):
            raise RequestError(
                f'a tool\'s "{found[0]}" cannot be enforced in the {self._format_name} form of a call. Leave it out.'
            )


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


def _is_simple(schema: Schema, kind: str, keyword: str) -> bool:
    """Whether it is of this type, and that keyword alone says what is in it."""
    has_more = choices(schema) or schema.keys() & (_ON_KEYS | _ON_ITEMS | _UNENFORCED)
    return schema.get("type") == kind and isinstance(schema.get(keyword), dict) and not has_more


def _is_bare(schema: Schema) -> bool:
    return schema.get("type") == "string" and not is_quoted(schema)
