"""JSON-like data from a caller or a model, within limits."""

import ast
import dataclasses
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from pydantic import BaseModel

from specloom.errors import RequestError

MAX_DEPTH = 64
MAX_VALUES = 2**19

_SCALARS = (type(None), bool, int, float)


class Allowance:
    """A limit on work. Spending past it raises a `RequestError` with the given message."""

    def __init__(self, amount: int, refusal: str) -> None:
        self._left = amount
        self._refusal = refusal

    def spend(self, amount: int) -> None:
        self._left -= amount
        if self._left < 0:
            raise RequestError(self._refusal)


def value_allowance(name: str) -> Allowance:
    return Allowance(MAX_VALUES, f"{name}: there are more values than the limit of {MAX_VALUES:,}. Send fewer.")


def plain(value: Any, name: str, text: Callable[[str], str] = str.__str__, values: Allowance | None = None) -> Any:
    """A copy made of dicts and lists, in which every string, key or value, has been through `text`."""
    allowance = values or value_allowance(name)

    def copy(value: Any, depth: int) -> Any:
        if isinstance(value, str):
            return text(value)
        if depth > MAX_DEPTH:
            raise RequestError(f"{name}: the nesting is deeper than the limit of {MAX_DEPTH} levels.")
        if type(value) in _SCALARS:
            return value
        if isinstance(value, list | tuple):
            allowance.spend(len(value))
            return [copy(item, depth + 1) for item in value]
        if isinstance(value, Mapping):
            allowance.spend(len(value))
            return {text(key) if isinstance(key, str) else key: copy(item, depth + 1) for key, item in value.items()}
        if isinstance(value, BaseModel):
            return copy(value.model_dump(), depth)
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return copy({field.name: getattr(value, field.name) for field in dataclasses.fields(value)}, depth)
        return value

    return copy(value, 0)


def without_objects(value: Any) -> Any:
    """`value` with any object that is not plain data replaced by its type's name, so no template calls its methods."""
    if type(value) is str or type(value) in _SCALARS:
        return value
    if isinstance(value, dict):
        return {without_objects(key): without_objects(item) for key, item in value.items()}
    if isinstance(value, list):
        return [without_objects(item) for item in value]
    if isinstance(value, np.generic):
        return without_objects(value.item())
    for kind in (int, float):
        if isinstance(value, kind):
            return kind(value)
    return f"<{type(value).__name__}>"


def as_json(value: Any, name: str, limit: int) -> Any:
    """A copy that is strictly JSON, of at most `limit` bytes."""
    try:
        written = _written(plain(value, name))
    except (TypeError, ValueError) as error:
        raise RequestError(f"{name} is not JSON: {error}.") from None
    if len(written) > limit:
        raise RequestError(f"{name} takes {len(written):,} bytes as JSON, past the limit of {limit:,}.")
    return json.loads(written)


def read_value(text: str) -> Any:
    """JSON, or the Python that models often write in its place. A ValueError if it is neither."""
    for read in (lambda: json.loads(text, strict=False), lambda: ast.literal_eval(text.strip())):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError, RequestError):
            return json.loads(_written(plain(read(), "a value")))
    raise ValueError("neither JSON nor a Python literal")


def _written(value: Any) -> bytes:
    """Fails on what no client could be sent: infinities, and halves of a surrogate pair."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
