"""The operations of a template that can cost far more than the size of their arguments.

One call cannot be interrupted, so each of these has an estimate, in characters, that is checked before it runs. An
estimate takes the meter and then the operation's own arguments, with a method's object first.
"""

import re
from collections.abc import Callable
from typing import Any

from specloom.engine.chat.metering import ITEM, MAX_BITS, MAX_CALL_DEPTH, Meter, refuse

Estimate = Callable[..., int]

_COMPARISONS = 256  # that take as long as making one character
_DIGITS = re.compile(r"\d+")
_FIELDS = re.compile(r"%(?:\(|[-#0 +]*[\d*.]+)|\{[^{}:]*:")  # the starts of those that may have a width


def _largest_number(arguments: Any) -> int:
    return max((abs(value) for value in arguments if isinstance(value, int)), default=0)


def _widened(meter: Meter, value: Any, *arguments: Any, **named: Any) -> int:
    return _largest_number([*arguments, *named.values()])


def _rounded(meter: Meter, value: Any, *arguments: Any, **named: Any) -> int:
    return _widened(meter, value, *arguments, **named) ** 2


def _filled(meter: Meter, value: Any, *arguments: Any, **named: Any) -> int:
    return ITEM * _widened(meter, value, *arguments, **named)


def _multiplied(meter: Meter, left: Any, right: Any) -> int:
    if isinstance(left, int | float):
        return 0 if isinstance(right, int | float) else int(left) * meter.size(right)
    return meter.size(left) * _largest_number([right])


def _raised(meter: Meter, base: Any, exponent: Any) -> int:
    if isinstance(base, int) and isinstance(exponent, int) and (abs(base).bit_length() - 1) * exponent > MAX_BITS:
        refuse(f"computes with a number past its limit of {MAX_BITS} bits")
    return 0


def _replaced(meter: Meter, text: Any, old: Any, new: Any, count: Any = None) -> int:
    if isinstance(text, bytes):
        return len(text) * meter.size(new)
    found = str(text).count(str(old))
    return meter.size(new) * (min(found, count) if isinstance(count, int) and count >= 0 else found)


def _joined(meter: Meter, items: list[Any], d: Any = "", attribute: Any = None) -> int:
    return len(items) * meter.size(d)


def _indented(meter: Meter, text: Any, width: Any = 4, first: Any = False, blank: Any = False) -> int:
    return (len(str(text).splitlines()) + 1) * (width if isinstance(width, int) else meter.size(width))


def _as_json(
    meter: Meter,
    x: Any,
    ensure_ascii: Any = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: Any = False,
) -> int:
    """The separators and indentation. An indent of a few spaces costs too little to be counted."""
    width = indent if isinstance(indent, int) else len(indent or "")
    each = sum(map(len, separators or ())) + (MAX_CALL_DEPTH * width if width > ITEM else 0)
    return each * (meter.size(x) // ITEM + 1)


def _formatted(meter: Meter, pattern: Any, *arguments: Any, **named: Any) -> int:
    """Each field may print the largest argument, or be as wide as any number in the pattern or the arguments."""
    if isinstance(pattern, int | float):
        return 0
    pattern = str(pattern)
    values = [*arguments, *named.values()]
    for value in arguments:
        if isinstance(value, dict):
            values += value.values()
        elif isinstance(value, tuple):
            values += value
    width = 0
    for field in _FIELDS.finditer(pattern):
        meter.check_time()
        width = max(width, _width(pattern, field, values))
    return (pattern.count("%") + pattern.count("{")) * (width + max(map(meter.size, values), default=0))


def _width(pattern: str, field: re.Match[str], values: list[Any]) -> int:
    rule = field[0]
    if rule == "%(":  # its name may hold brackets, so its width may be anywhere
        rule = pattern[field.end() :]
    elif rule.endswith(":"):
        rule = pattern[field.end() :].partition("}")[0]
    if "{" in rule and field[0] != "%(":
        refuse("formats with a field within a field, whose width has no limit")
    widths = [int(digits[:20]) if len(digits) <= 20 else 10**20 for digits in _DIGITS.findall(rule)]
    return max([*widths, _largest_number(values) if "*" in rule else 0])


def _each_character(meter: Meter, text: Any, *arguments: Any, **named: Any) -> int:
    return meter.size(text) * max([_widened(meter, text, *arguments, **named), 8])


def _translated(meter: Meter, text: Any, table: Any, *_: Any) -> int:
    entries = table.values() if isinstance(table, dict) else table
    if not isinstance(table, dict | list | tuple):
        entries = ()
    return meter.size(text) * max((len(entry) for entry in entries if isinstance(entry, str)), default=1)


def _searched(meter: Meter, text: Any, *arguments: Any, **named: Any) -> int:
    """A search may compare every character of the text with every character of its argument."""
    return meter.size(text) * sum(map(meter.size, [*arguments, *named.values()])) // _COMPARISONS


def _quadratic(meter: Meter, *arguments: Any, **named: Any) -> int:
    return sum(map(meter.size, [*arguments, *named.values()])) ** 2 // ITEM


def _summed(meter: Meter, items: list[Any], attribute: Any = None, start: Any = 0) -> int:
    return 0 if isinstance(start, int | float) else len(items) * meter.size([items, start]) // _COMPARISONS


def _recoded(meter: Meter, text: Any, encoding: Any = "utf-8", errors: Any = None) -> int:
    return 0 if encoding in ("utf-8", "utf8", "ascii") else _quadratic(meter, text)


OPERATORS: dict[str, Estimate] = {"*": _multiplied, "**": _raised, "%": _formatted}
# These three apply `%` to whatever they are given.
TESTS: dict[str, Estimate] = dict.fromkeys(["divisibleby", "even", "odd"], _formatted)
FILTERS: dict[str, Estimate] = {
    "batch": _filled,
    "center": _widened,
    "format": _formatted,
    "indent": _indented,
    "join": _joined,
    "replace": _replaced,
    "round": _rounded,
    "slice": _filled,
    "sum": _summed,
    "tojson": _as_json,
    "trim": _searched,
    **dict.fromkeys(["pprint", "striptags", "urlize", "wordwrap"], _quadratic),
}
METHODS: dict[str, Estimate] = {
    "expandtabs": _each_character,
    "join": lambda meter, separator, items: _joined(meter, items, separator),
    "replace": _replaced,
    "striptags": _quadratic,
    "translate": _translated,
    **dict.fromkeys(["center", "ljust", "rjust", "to_bytes", "zfill"], _widened),
    **dict.fromkeys(["decode", "encode"], _recoded),
    **dict.fromkeys(["format", "format_map"], _formatted),
    **dict.fromkeys(["lstrip", "rfind", "rindex", "rpartition", "rsplit", "rstrip", "strip"], _searched),
}
