"""Sizes as users write them. It imports no torch."""

import re
from typing import Any

from specloom.errors import RequestError

SIZE = re.compile(r"\s*(\d{1,18}(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def parse_size(value: Any, name: str) -> int:
    """Bytes, from a count of them or from text such as 10GiB (powers of 1,024) or 10GB (of 1,000)."""
    match = SIZE.fullmatch(str(value)) if type(value) in (int, str) else None
    if match:
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        if size := int(float(number) * (1024 if binary else 1000) ** power):
            return size
    raise RequestError(f'{name} must be a size such as "10GiB" or "500MB", not {value!r:.40}.')
