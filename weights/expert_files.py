"""Experts where they lie in a checkpoint's files: reading them, and having the system read them early."""

import fcntl
import os
import struct
import sys
from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from specloom.errors import CheckpointError
from specloom.weights.plan import Fill
from specloom.weights.tensors import Tensors
from specloom.weights.transfer import transfer_matrix

Extent = tuple[Path, int, int]
_ADVICE = 2**17  # bytes: Linux cuts longer advice to the device's read-ahead, which may be this short
_F_RDADVISE = 44  # macOS


class StoredExperts:
    """Those of one block, given the fills of their weights and biases."""

    def __init__(self, fills: Sequence[Fill], count: int, tensors: Tensors) -> None:
        self._tensors = tensors
        self._fills: list[list[Fill]] = [[] for _ in range(count)]
        for fill in fills:
            for expert in range(count) if fill.index is None else [fill.index]:
                self._fills[expert].append(fill)
        self.extents = [list(self._extents(expert)) for expert in range(count)]
        self.sizes = [sum(length for _, _, length in extents) for extents in self.extents]  # bytes
        self._marks = {path: _mark(path) for path in {path for each in self.extents for path, _, _ in each}}
        bands = {part.band for fill in fills for part in fill.parts}
        self._reordered = [band for band in bands if band and band.reordered]

    def read(self, expert: int, slot: int) -> None:
        for band in self._reordered:  # an expert with no order of its own must not inherit one
            band.reorder(slot, torch.arange(band.matrix.columns))
        for fill in self._fills[expert]:
            transfer_matrix(replace(fill, index=slot), expert if fill.index is None else 0, self._tensors)

    def require_unchanged(self) -> None:
        for path, mark in self._marks.items():
            if (now := _mark(path)) != mark:
                how = "removed" if now is None else "cut short" if mark and now[0] < mark[0] else "changed"
                raise CheckpointError(
                    f"{path} was {how} after the model was loaded, but its experts are still read from it. "
                    "Load the model again, and leave its files alone while it runs."
                )

    def _extents(self, expert: int) -> Iterable[Extent]:
        for fill in self._fills[expert]:
            for path, start, length in self._tensors.stored[fill.name].extents:
                if each := length // fill.count:
                    yield path, start + each * expert * (fill.index is None), each


def _mark(path: Path) -> tuple[int, int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ino


class ReadAhead:
    """Brings experts into the system's page cache in the background.

    They take no slot until they are needed, so a wrong guess evicts nothing, and no core copies them in vain.
    """

    def __init__(self) -> None:
        self._pending: deque[Extent] = deque()
        # Advice blocks while the disk's queue is full. The thread starts when needed, and ends with this object.
        self._thread = ThreadPoolExecutor(1, "specloom-read-ahead")

    def want(self, experts: Iterable[Sequence[Extent]]) -> None:
        """These, in order, take the place of any that are still waiting."""
        self._pending.clear()
        opened: dict[Path, int] = {}
        with suppress(OSError, RuntimeError):  # the read itself will report a fault; an ending process has no threads
            try:
                for extents in experts:
                    path, start, length = extents[0]
                    if path not in opened:
                        opened[path] = os.open(path, os.O_RDONLY)
                    if not in_page_cache(opened[path], start + length // 2):
                        self._pending.extend(extents)
            finally:
                for descriptor in opened.values():
                    os.close(descriptor)
            if self._pending:
                self._thread.submit(_advise, self._pending)


def in_page_cache(descriptor: int, position: int) -> bool:
    """False also where the system cannot say."""
    try:
        return hasattr(os, "RWF_NOWAIT") and os.preadv(descriptor, [bytearray(1)], position, os.RWF_NOWAIT) == 1
    except OSError:
        return False


def _advise(pending: deque[Extent]) -> None:
    with suppress(IndexError, OSError):
        while True:
            path, start, length = pending.popleft()
            with open(path, "rb", buffering=0) as file:
                if sys.platform == "darwin":
                    fcntl.fcntl(file, _F_RDADVISE, struct.pack("qi4x", start, length))
                else:
                    for first in range(start, start + length, _ADVICE):
                        size = min(_ADVICE, start + length - first)
                        os.posix_fadvise(file.fileno(), first, size, os.POSIX_FADV_WILLNEED)
