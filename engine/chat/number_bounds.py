"""A schema's numbers, brought within what llguidance can hold. A bound only ever moves inwards.

llguidance reads every number as a double, and builds a range from 64-bit integers.
"""

import math
from typing import Any, TypeGuard

from specloom.engine.chat.schemas import Schema
from specloom.errors import RequestError

LARGEST = 2**63 - 1
SMALLEST_FRACTION = 1e-30

_EXACT = 2**53  # a double holds every integer up to it
_NEEDS_OTHER_END = 10**18  # llguidance cannot leave a range open beyond it
_LONGEST = 2**31 - 1  # characters, items or properties: more than any answer has
_SIDES = ((1, "maximum", "exclusiveMaximum"), (-1, "minimum", "exclusiveMinimum"))


def narrow(schema: Schema, name: str) -> None:
    """Change the bounds of `schema` in place. Its subschemas are left alone."""
    for key in ("maxLength", "maxItems", "maxProperties"):
        if _is_number(schema.get(key)) and schema[key] > _LONGEST:
            del schema[key]
    for sign, inclusive, exclusive in _SIDES:
        bound = schema.get(exclusive)
        if _is_number(bound) and not _is_ordinary(bound):
            del schema[exclusive]
            inner = int(bound) - sign if abs(bound) >= _EXACT else math.nextafter(bound, -sign * math.inf)
            _tighten(schema, inclusive, sign, inner)
        bound = schema.get(inclusive)
        if _is_number(bound) and not _is_ordinary(bound):
            schema[inclusive] = sign * _at_most(sign * bound, schema.get("type") == "integer", sign, name)
    for sign, inclusive, _ in _SIDES:
        other = schema.get("minimum" if sign > 0 else "maximum")
        if _is_number(other) and sign * other >= _NEEDS_OTHER_END and inclusive not in schema:
            schema[inclusive] = sign * _at_most(LARGEST, schema.get("type") == "integer", sign, name)
    _check_choices(schema, name)


def _at_most(bound: float, integer: bool, sign: int, name: str) -> float:
    """The largest number up to `bound` that llguidance takes as it is."""
    if bound < -LARGEST:
        raise RequestError(f"{name}: only numbers within ±{LARGEST:,} can be enforced, and none fits. Widen the range.")
    if abs(bound) < SMALLEST_FRACTION:
        return 0 if bound > 0 else -SMALLEST_FRACTION
    if integer and sign > 0 and bound >= LARGEST:
        return LARGEST  # its double is one more, which llguidance saturates
    bound = min(bound, LARGEST)
    double = float(bound)
    if double > bound:
        double = math.nextafter(double, -math.inf)
    # A range of fractions is built from the double's shortest decimal form, which may lie above it.
    if not integer:
        double = math.nextafter(double, -math.inf)
    return int(double)  # written with an exponent, it could be read as its neighbour


def _tighten(schema: Schema, key: str, sign: int, bound: float) -> None:
    if not _is_number(schema.get(key)) or sign * bound < sign * schema[key]:
        schema[key] = bound


def _check_choices(schema: Schema, name: str) -> None:
    """Drop each value of an enum that a double would round, since the model would write another number for it."""
    values = schema.get("enum")
    if isinstance(values, list) and any(map(_is_exact, values)):
        schema["enum"] = list(filter(_is_exact, values))
    elif isinstance(values, list) and values:
        raise RequestError(f"{name}: the numbers of an enum are too large to be enforced exactly. Make them strings.")
    if not _is_exact(schema.get("const")):
        raise RequestError(f"{name}: the number in a const is too large to be enforced exactly. Make it a string.")


def _is_exact(value: Any) -> bool:
    if isinstance(value, dict | list):
        return all(map(_is_exact, value.values() if isinstance(value, dict) else value))
    return not _is_number(value) or value == LARGEST or (abs(value) < LARGEST and float(value) == value)


def _is_ordinary(bound: float) -> bool:
    return bound == 0 or SMALLEST_FRACTION <= abs(bound) < _EXACT


def _is_number(value: Any) -> TypeGuard[float]:
    return type(value) in (int, float)
