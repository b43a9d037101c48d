"""Telling whether the source of a conversion is still what it was."""

import zlib
from collections.abc import Callable
from pathlib import Path

from specloom.errors import CheckpointError
from specloom.weights.adapters.files import CONFIG, Adapter
from specloom.weights.readers.checkpoint import Checkpoint

_PIECE = 2**22  # bytes


class Fingerprint:
    """Between runs it goes by content, so that a source may be moved or restored. Within a run, by the files' times."""

    def __init__(self, checkpoint: Checkpoint, adapter: Adapter | None = None) -> None:
        self._commit = checkpoint.revision if checkpoint.on_hub else None
        paths = [] if self._commit else checkpoint.weight_files()
        if adapter:
            paths += [adapter.path, adapter.checkpoint.folder / CONFIG]
        self._marks = {path: _mark(path) for path in paths}
        self.size = sum(mark[0] for mark in self._marks.values() if mark)

    def take(self, advance: Callable[[int], None]) -> dict[str, str]:
        sums = {path.name: checksum(path, advance) for path in self._marks}
        return {"commit": self._commit, **sums} if self._commit else sums

    def require_unchanged(self) -> None:
        for path, mark in self._marks.items():
            if _mark(path) != mark:
                raise CheckpointError(f"{path} changed while it was being converted. Put it back as it was.")


def _mark(path: Path) -> tuple[int, ...] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def checksum(path: Path, advance: Callable[[int], None]) -> str:
    crc = 0
    try:
        with path.open("rb") as file:
            while piece := file.read(_PIECE):
                crc = zlib.crc32(piece, crc)
                advance(len(piece))
    except OSError as cause:
        raise CheckpointError(f"{path} cannot be read: {cause.strerror}.") from None
    return f"crc32:{crc:08x}"
