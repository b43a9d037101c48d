"""JSON-like data from a caller or a model, within limits."""

import ast
import dataclasses
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from pydantic import BaseModel

from specloom.errors import RequestError

MAX_DEPTH = 64


def plain(value: Any, name: str, text: Callable[[str], str] = str.__str__, depth: int = 0) -> Any:
    """A copy made of dicts and lists, in which every string, key or value, has been through `text`."""
    if isinstance(value, str):
        return text(value)
    if depth > MAX_DEPTH:
        raise RequestError(f"{name}: the nesting is deeper than the limit of {MAX_DEPTH} levels.")
    if isinstance(value, BaseModel):
        value = value.model_dump()
    elif dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {text(k) if isinstance(k, str) else k: plain(v, name, text, depth + 1) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, name, text, depth + 1) for item in value]
    return value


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
