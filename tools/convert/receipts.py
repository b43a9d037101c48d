"""Checksums of the pieces of a file, taken from memory as each is written, by which damage on the disk is found."""

import os
import struct
import zlib
from collections.abc import Callable
from pathlib import Path

_RECEIPT = struct.Struct("<QQI")  # position, length, CRC-32


class Receipts:
    """They are kept in the file at `path`, so that a later run can verify the work of one that was killed."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._unsaved: list[bytes] = []
        self.count = 0  # that are saved

    def add(self, data: memoryview, position: int) -> None:
        self._unsaved.append(_RECEIPT.pack(position, len(data), zlib.crc32(data)))

    def save(self) -> None:
        """Any that lie past `count` are of work that has been done again, and are dropped."""
        with self._path.open("ab") as file:
            file.truncate(self.count * _RECEIPT.size)
            file.write(b"".join(self._unsaved))
            file.flush()
            os.fsync(file.fileno())
        self.count += len(self._unsaved)
        self._unsaved.clear()

    def match(self, written: Path, count: int, advance: Callable[[int], None]) -> bool:
        """Whether the file still holds the first `count` pieces."""
        if not (self._path.is_file() and written.is_file()):
            return False
        saved = self._path.read_bytes()[: count * _RECEIPT.size]
        if len(saved) != count * _RECEIPT.size:
            return False
        latest = {(position, length): crc for position, length, crc in _RECEIPT.iter_unpack(saved)}
        size = written.stat().st_size
        with written.open("rb") as file:
            for (position, length), crc in sorted(latest.items()):
                if not position < position + length <= size:
                    return False
                file.seek(position)
                if zlib.crc32(file.read(length)) != crc:
                    return False
                advance(length)
        return True
