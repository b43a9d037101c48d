"""Reading safetensors in slices.

The reads are positional and not mapped: mapped pages would count towards the process's memory
beside the weights that they are copied into.
"""

import json
import math
import os
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from specloom.errors import CheckpointError
from specloom.weights.tensors import FLOAT_TYPES, Stored
from specloom.weights.text_files import refuse_pointer

MAX_HEADER_BYTES = 100_000_000  # the format's own limit


class SafetensorsFiles:
    def __init__(self, paths: Sequence[Path], origin: str) -> None:
        self.origin = origin
        self.stored: dict[str, Stored] = {}
        self._starts: dict[str, tuple[Path, int]] = {}
        for path in paths:
            try:
                self._add(path)
            except OSError as cause:
                raise CheckpointError(f"{path} cannot be read: {cause.strerror}.") from None

    def read(self, name: str, first: int, count: int) -> Tensor:
        (path, start), dtype = self._starts[name], FLOAT_TYPES[self.stored[name].dtype]
        data = torch.empty(count, dtype=dtype)
        with path.open("rb") as file:
            file.seek(start + first * dtype.itemsize)
            if file.readinto(data.view(torch.uint8).numpy().data) != count * dtype.itemsize:
                raise CheckpointError(f"{path} was cut short while {name} was being read.")
        return data

    def _add(self, path: Path) -> None:
        header, data_start, size = _read_header(path)
        header.pop("__metadata__", None)
        for name, entry in header.items():
            stored, begin, end = _entry(name, entry, path)
            if data_start + end > size:
                raise CheckpointError(
                    f"{path} is truncated: {name} ends at byte {data_start + end:,}, "
                    f"but the file has {size:,}. Download or copy it again."
                )
            if name in self.stored:
                raise CheckpointError(f"{name} is in both {self.stored[name].file} and {path}.")
            self.stored[name], self._starts[name] = stored, (path, data_start + begin)
        spans = sorted((entry["data_offsets"], name) for name, entry in header.items())
        for ((_, end), name), ((begin, _), following) in pairwise(spans):
            if begin < end:
                raise CheckpointError(f"{path} is damaged: {name} and {following} overlap.")


def _read_header(path: Path) -> tuple[dict[str, Any], int, int]:
    with path.open("rb") as file:
        size, start = os.fstat(file.fileno()).st_size, file.read(64)
        refuse_pointer(start, path, CheckpointError)
        length = int.from_bytes(start[:8], "little")
        if size > 8 and (length > MAX_HEADER_BYTES or start[8:9] != b"{"):
            raise CheckpointError(f"{path} is not a safetensors file: it does not start with a header.")
        if size <= 8 or 8 + length > size:
            raise CheckpointError(f"{path} is truncated within its header. Download or copy it again.")
        file.seek(8)
        try:
            return json.loads(file.read(length)), 8 + length, size
        except (ValueError, RecursionError):
            raise CheckpointError(f"{path} is damaged: its header is not JSON.") from None


def _entry(name: str, entry: Any, path: Path) -> tuple[Stored, int, int]:
    try:
        dtype, shape, (begin, end) = entry["dtype"], tuple(entry["shape"]), entry["data_offsets"]
        sound = isinstance(dtype, str) and all(type(n) is int and n >= 0 for n in (*shape, begin, end))
    except (KeyError, TypeError, ValueError):
        sound = False
    if not sound or (dtype in FLOAT_TYPES and end - begin != math.prod(shape) * FLOAT_TYPES[dtype].itemsize):
        raise CheckpointError(f"{path} is damaged: the header's entry for {name} does not add up.")
    return Stored(shape, dtype, str(path)), begin, end
