"""Reading safetensors in slices.

The reads are positional and not mapped: mapped pages would count towards the process's memory
beside the weights that they are copied into.
"""

import json
import math
import os
import weakref
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from specloom.errors import CheckpointError
from specloom.weights.tensors import FLOAT_TYPES, Extent, Stored
from specloom.weights.text_files import refuse_pointer

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
MAX_OPEN_FILES = 64  # a model may have more shards than a process has descriptors

TYPES = FLOAT_TYPES | {
    "BOOL": torch.uint8,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.uint8,  # 2 ** (byte - 127)
}


class SafetensorsFiles:
    """Any number of threads may read at once."""

    def __init__(self, paths: Sequence[Path], origin: str) -> None:
        self.origin = origin
        self.stored: dict[str, Stored] = {}
        self.metadata: dict[Path, dict[str, Any]] = {}  # each file's __metadata__
        self._open = lru_cache(MAX_OPEN_FILES)(_OpenFile)
        for path in paths:
            try:
                self._add(path)
            except OSError as cause:
                raise CheckpointError(f"{path} cannot be read: {cause.strerror}.") from None

    def read(self, name: str, first: int, count: int) -> Tensor:
        """In the stored type, which may be any of TYPES."""
        return self.read_into(name, first, torch.empty(count, dtype=TYPES[self.stored[name].dtype]))

    def read_into(self, name: str, first: int, data: Tensor) -> Tensor:
        """Fill `data`, a contiguous host tensor of the stored type, with the elements from `first`."""
        stored = self.stored[name]
        path, start, _ = stored.extents[0]
        if data.dtype != TYPES[stored.dtype] or not 0 <= first <= math.prod(stored.shape) - data.numel():
            raise ValueError(f"{name} does not have {data.numel()} elements of {data.dtype} from {first}")
        rest = data.view(-1).view(torch.uint8).numpy().data
        position = start + first * data.itemsize
        try:
            file = self._open(path)
            while rest:
                done = os.preadv(file.descriptor, [rest[: 2**30]], position)
                if not done:
                    raise CheckpointError(f"{path} was cut short while {name} was being read.")
                rest = rest[done:]
                position += done
        except OSError as cause:
            raise CheckpointError(f"{path} cannot be read: {cause.strerror}.") from None
        return data

    def close(self) -> None:
        """Let go of the files, so that a deleted one frees its space. A later read opens them again."""
        self._open.cache_clear()

    def _header(self, path: Path) -> tuple[dict[str, Any], int, int]:
        """The header, the byte at which the data starts, and the size of the file."""
        return _read_header(path)

    def _add(self, path: Path) -> None:
        header, data_start, size = self._header(path)
        metadata = header.pop("__metadata__", None)
        absolute = path.absolute()  # reads may outlast a chdir
        self.metadata[path] = metadata if isinstance(metadata, dict) else {}
        for name, entry in header.items():
            dtype, shape, begin, end = _entry(name, entry, path)
            if data_start + end > size:
                raise CheckpointError(
                    f"{path} is truncated: {name} ends at byte {data_start + end:,}, "
                    f"but the file has {size:,}. Download or copy it again."
                )
            if name in self.stored:
                raise CheckpointError(f"{name} is in both {self.stored[name].file} and {path}.")
            extent = Extent(absolute, data_start + begin, end - begin)
            self.stored[name] = Stored(shape, dtype, str(path), extents=(extent,))
        spans = sorted((entry["data_offsets"], name) for name, entry in header.items())
        for ((_, end), name), ((begin, _), following) in pairwise(spans):
            if begin < end:
                raise CheckpointError(f"{path} is damaged: {name} and {following} overlap.")


class _OpenFile:
    """Closed with its last reference, and so never under a thread that is reading it."""

    def __init__(self, path: Path) -> None:
        self.descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)


def _read_header(path: Path) -> tuple[dict[str, Any], int, int]:
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        start = file.read(64)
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


def _entry(name: str, entry: Any, path: Path) -> tuple[str, tuple[int, ...], int, int]:
    try:
        dtype = entry["dtype"]
        shape = tuple(entry["shape"])
        begin, end = entry["data_offsets"]
        sound = isinstance(dtype, str) and all(type(n) is int and n >= 0 for n in (*shape, begin, end))
    except (KeyError, TypeError, ValueError):
        sound = False
    if not sound or (dtype in TYPES and end - begin != math.prod(shape) * TYPES[dtype].itemsize):
        raise CheckpointError(f"{path} is damaged: the header's entry for {name} does not add up.")
    return dtype, shape, begin, end
