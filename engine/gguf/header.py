"""The header of one GGUF file. Every size that it claims is checked against the file before it is believed."""

import math
import struct
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from specloom.engine.gguf.blocks import BlockType, block_type
from specloom.errors import CheckpointError
from specloom.weights.text_files import refuse_pointer

MAGIC = b"GGUF"
MAX_HEADER_BYTES = 2**27
MAX_ENTRIES = 2**16  # keys, and tensors
MAX_ITEMS = 2**22  # in all the arrays together; the largest vocabularies need a quarter of it
MAX_NAME_BYTES = 256

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_FLOAT32 = 6
_TEXT = 8
_ARRAY = 9
_LENGTH = struct.Struct("<Q")


class File(Protocol):
    name: str  # in messages
    path: Path  # absolute: where it is, or will be once it is fetched
    size: int

    def read(self, offset: int, count: int) -> np.ndarray:
        """Exactly `count` bytes. Any number of threads may call it."""


@dataclass(frozen=True)
class Entry:
    """Where a tensor lies."""

    file: File
    offset: int  # from the start of the file
    shape: tuple[int, ...]  # outermost first, which is the reverse of the file's order
    type: BlockType

    @property
    def nbytes(self) -> int:
        return self.type.nbytes(math.prod(self.shape))


@dataclass(frozen=True)
class GgufHeader:
    metadata: dict[str, Any]
    tensors: dict[str, Entry]


def read_header(file: File) -> GgufHeader:
    cursor = _Cursor(file)
    _check_kind(cursor)
    tensor_count = cursor.count("tensors", 24, MAX_ENTRIES)
    key_count = cursor.count("keys", 13, MAX_ENTRIES)
    metadata: dict[str, Any] = {}
    for _ in range(key_count):
        key = cursor.name(metadata)
        metadata[key] = cursor.value(key)
    listed: dict[str, tuple[tuple[int, ...], int, int]] = {}
    for _ in range(tensor_count):
        name = cursor.name(listed)
        rank = cursor.number("I")
        if not 1 <= rank <= 4:
            raise cursor.damaged(f"{name} claims {rank:,} dimensions")
        shape = tuple(cursor.number("Q") for _ in range(rank))[::-1]
        type_number = cursor.number("I")
        offset = cursor.number("Q")
        listed[name] = shape, type_number, offset

    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
        raise cursor.damaged(f"general.alignment is {alignment!r:.40}, which is no power of two")
    start = -(-cursor.position // alignment) * alignment
    tensors = {}
    for name, (shape, type_number, offset) in listed.items():
        entry = Entry(file, start + offset, shape, block_type(type_number, f"{file.name}: {name}"))
        tensors[name] = entry
        if 0 in shape or shape[-1] % entry.type.columns:
            raise cursor.damaged(f"{name} is {list(shape)}, which is not whole blocks of {entry.type.name}")
        if offset % alignment:
            raise cursor.damaged(f"{name} does not start at a multiple of {alignment} bytes")
        end = entry.offset + entry.nbytes
        if end > file.size:
            raise CheckpointError(
                f"{file.name} is truncated: {name}, of shape {list(shape)}, ends at byte {end:,}, "
                f"but the file has {file.size:,}. Download or copy it again."
            )
    for (name, entry), (other, following) in pairwise(sorted(tensors.items(), key=lambda item: item[1].offset)):
        if entry.offset + entry.nbytes > following.offset:
            raise cursor.damaged(f"{name} and {other} overlap")
    return GgufHeader(metadata, tensors)


def _check_kind(cursor: "_Cursor") -> None:
    name = cursor.file.name
    start = cursor.data[:64]
    refuse_pointer(start, Path(name), CheckpointError)
    if not MAGIC.startswith(start[:4]):
        raise CheckpointError(f"{name} is not a GGUF file: it starts with {start[:8]!r}. Download or copy it again.")
    cursor.take(len(MAGIC))
    version = cursor.number("I")
    if version in (2 << 24, 3 << 24):
        raise CheckpointError(f"{name} is big-endian, which is not supported. Use the model's little-endian file.")
    if version not in (2, 3):
        raise CheckpointError(f"{name} is GGUF version {version:,}, and only 2 and 3 are supported. Use another file.")


class _Cursor:
    def __init__(self, file: File) -> None:
        self.file = file
        self.position = 0
        self.items = 0
        self.data = file.read(0, min(file.size, 2**20)).tobytes()

    def damaged(self, fault: str) -> CheckpointError:
        return CheckpointError(f"{self.file.name} is truncated or damaged: {fault}. Download or copy it again.")

    def reach(self, end: int) -> bytes:
        """The file's start, at least as far as `end`."""
        if end > self.file.size:
            raise self.damaged(f"its header runs to byte {end:,}, but the file has {self.file.size:,}")
        if end > MAX_HEADER_BYTES:
            raise self.damaged(f"its header is larger than the limit of {MAX_HEADER_BYTES:,} bytes")
        have = len(self.data)
        if end > have:
            stop = min(max(end, 2 * have), self.file.size, MAX_HEADER_BYTES)
            self.data += self.file.read(have, stop - have).tobytes()
        return self.data

    def take(self, count: int) -> bytes:
        start = self.position
        self.position += count
        return self.reach(self.position)[start : self.position]

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(f"<{code}")))[0]

    def count(self, what: str, least_bytes: int, limit: int) -> int:
        count = self.number("Q")
        if count * least_bytes > self.file.size - self.position:
            raise self.damaged(f"it claims {count:,} {what}, which its {self.file.size:,} bytes cannot hold")
        if count > limit:
            raise self.damaged(f"it claims {count:,} {what}, past the limit of {limit:,}")
        return count

    def name(self, taken: dict[str, Any]) -> str:
        name = self.take(self.count("bytes in a name", 1, MAX_NAME_BYTES)).decode(errors="surrogateescape")
        if not name or not name.isprintable():
            raise self.damaged(f"{name!r:.80} is not a name")
        if name in taken:
            raise self.damaged(f"{name} is given twice")
        return name

    def value(self, key: str) -> Any:
        kind = self.number("I")
        if kind != _ARRAY:
            (value,) = self._values(key, kind, 1)
            # The shortest decimal that rounds to it, as the config had it: 1e-06 and not 9.99999997e-07.
            return float(str(np.float32(value))) if kind == _FLOAT32 else value
        kind = self.number("I")
        count = self.count(f"entries in {key}", 1, MAX_ITEMS - self.items)
        self.items += count
        return self._values(key, kind, count)

    def _values(self, key: str, kind: int, count: int) -> list[Any]:
        if kind == _TEXT:
            return self._texts(count)
        if kind not in _NUMBERS:
            raise self.damaged(f"{key} has values of type {kind:,}")
        layout = f"<{count}{_NUMBERS[kind]}"
        return list(struct.unpack(layout, self.take(struct.calcsize(layout))))

    def _texts(self, count: int) -> list[str]:
        # Most of the time goes here, in half a million turns, so the loop calls nothing of ours.
        texts = []
        data = self.data
        end = self.position
        length_at = _LENGTH.unpack_from
        for _ in range(count):
            start = end + 8
            if start > len(data):
                data = self.reach(start)
            end = start + length_at(data, end)[0]
            if end > len(data):
                data = self.reach(end)
            texts.append(data[start:end].decode("utf-8", "replace"))
        self.position = end
        return texts
