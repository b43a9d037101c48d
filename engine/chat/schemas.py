"""What a JSON schema lets a value be."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from specloom.engine.chat.values import Allowance, read_value

Schema = dict[str, Any]

_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_WORDS = {"true": True, "false": False, "null": None, "none": None}
_MAX_ALTERNATIVES = 1000  # they multiply, so only so many are followed
_DATA = {"const", "default", "enum", "examples"}
_BY_NAME = {"$defs", "definitions", "dependentSchemas", "patternProperties", "properties"}

MAX_WORK = 2**21  # keywords and values that are copied or read in following alternatives


def work_allowance() -> Allowance:
    return Allowance(
        MAX_WORK, f"tools: following their alternatives takes more than the limit of {MAX_WORK:,} steps. Simplify them."
    )


def alternatives(schema: Any, root: Schema, work: Allowance) -> list[Schema]:
    """The alternatives in `schema`, each with at most one `type`, and with references into `root` followed."""
    found: list[Schema] = []
    pending = [_merged(work, schema)]
    seen = set()
    for _ in range(_MAX_ALTERNATIVES):
        if not pending:
            break
        one = pending.pop()
        if isinstance(reference := one.pop("$ref", None), str):
            if reference not in seen:
                pending.append(_merged(work, _target(reference, root, work), one))
            seen.add(reference)
        elif isinstance(parts := one.pop("allOf", None), list):
            pending.append(_merged(work, *parts, one))
        elif isinstance(parts := one.pop("anyOf", None) or one.pop("oneOf", None), list):
            pending += [_merged(work, one, part) for part in reversed(parts[:_MAX_ALTERNATIVES])]
        elif one.pop("nullable", None) is True:
            pending += [{"type": "null"}, one]
        elif isinstance(kinds := one.get("type"), list):
            pending += [_merged(work, one, {"type": kind}) for kind in reversed(kinds)]
        elif kinds is None and (values := choices(one)):
            pending.append(_merged(work, one, {"type": list(dict.fromkeys(map(type_of, values)))}))
        else:
            found.append(one)
    return found


def choices(schema: Schema) -> list[Any]:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else []


def type_of(value: Any) -> str:
    return _TYPES.get(type(value), "null")


def admits(options: list[Schema], value: Any) -> bool:
    """Whether one of the schemas allows `value`, going by `type` and `enum` alone."""
    kinds = [None, type_of(value)]
    if type(value) is int:
        kinds.append("number")
    return any(one.get("type") in kinds and value in (choices(one) or [value]) for one in options)


def is_quoted(schema: Schema) -> bool:
    """Whether the grammar writes this string as JSON. Only then can it enforce a pattern or a format."""
    return not choices(schema) and bool(schema.keys() & {"pattern", "format"})


def parse_argument(text: str, options: list[Schema]) -> Any:
    """The value that `text` stands for. It stays text where the schema allows nothing better."""
    only_text = all(one.get("type") == "string" and not is_quoted(one) for one in options)
    if only_text or any(text in choices(one) for one in options):
        return text
    with suppress(ValueError):
        word = text.strip().lower()
        value = _WORDS[word] if word in _WORDS else read_value(text)
        if isinstance(value, str):
            return value if any(map(is_quoted, options)) else text
        if admits(options, value):
            return value
        if isinstance(value, float) and value.is_integer() and admits(options, int(value)):
            return int(value)
    return text


def objects(node: Any, depth: int = 1) -> Iterator[tuple[Schema, int]]:
    """Every object in `node`, and how many objects deep it lies."""
    if isinstance(node, dict):
        yield node, depth
        for child in node.values():
            yield from objects(child, depth + 1)
    elif isinstance(node, list):
        for child in node:
            yield from objects(child, depth)


def subschemas(node: Any) -> Iterator[Schema]:
    """`node` and every schema in it. Unlike `objects`, it takes no example or table of names for a schema."""
    if isinstance(node, list):
        for item in node:
            yield from subschemas(item)
    elif isinstance(node, dict):
        yield node
        for key, value in node.items():
            if key in _BY_NAME and isinstance(value, dict):
                yield from subschemas(list(value.values()))
            elif key not in _DATA:
                yield from subschemas(value)


def references(node: Any) -> list[tuple[Schema, int]]:
    return [(part, depth) for part, depth in objects(node) if isinstance(part.get("$ref"), str)]


def _merged(work: Allowance, *schemas: Any) -> Schema:
    result: Schema = {}
    work.spend(len(schemas))
    for schema in schemas:
        if not isinstance(schema, dict):
            continue
        for key, value in schema.items():
            if key == "properties" and isinstance(value, dict) and isinstance(result.get(key), dict):
                value = result[key] | value
            elif key == "required" and isinstance(value, list) and isinstance(result.get(key), list):
                value = result[key] + value
            work.spend(1 + len(value) if isinstance(value, dict | list) else 1)
            result[key] = value
    return result


def _target(reference: str, root: Schema, work: Allowance) -> Any:
    """What a `$ref` points to. None if it leads nowhere, or out of the schema."""
    work.spend(len(reference))
    start, *path = unquote(reference).split("/")
    node: Any = root if start == "#" else None
    for key in path:
        if isinstance(node, list):
            work.spend(len(node))
            node = {str(index): item for index, item in enumerate(node)}
        node = node.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
    return node
