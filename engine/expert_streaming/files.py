"""Reading experts from where they lie in a checkpoint's files."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

import torch

from specloom.engine.expert_streaming.slots import Places
from specloom.errors import CheckpointError
from specloom.kernels.layouts import Joined, Matrix
from specloom.weights.mapping.plan import Fill
from specloom.weights.readers.converted import ConvertedFile
from specloom.weights.stored_rows import file_mark
from specloom.weights.tensors import Extent, Tensors
from specloom.weights.thread_pool import run_together
from specloom.weights.transfer import transfer_matrix

WORTH_SHARING = 2**17  # bytes: smaller experts take longer to hand to another thread than to read
PIECE = 5 * 2**17  # bytes read at once, which a core's own cache holds until they are laid out


class Descriptors(dict[Path, int]):
    """Opens files as they are asked for, and closes them at the end."""

    def __missing__(self, path: Path) -> int:
        self[path] = os.open(path, os.O_RDONLY)
        return self[path]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for descriptor in self.values():
            os.close(descriptor)


@dataclass(eq=False, slots=True)
class _Piece:
    """Rows of every expert of a stack, which the file has just as their matrix takes them."""

    matrix: Matrix
    first: int
    shape: tuple[int, int]
    path: Path
    start: int  # bytes, for the first expert
    stride: int


class Staging(dict[_Piece, tuple[memoryview, Callable[[int], None]]]):
    """One buffer. For each piece, where to read it to and what then writes it to a slot."""

    def __init__(self) -> None:
        self._bytes = torch.empty(PIECE, dtype=torch.uint8)

    def __missing__(self, piece: _Piece) -> tuple[memoryview, Callable[[int], None]]:
        flat = self._bytes[: math.prod(piece.shape)]
        layout, first = Joined(piece.matrix.segments).locate(piece.first)
        self[piece] = flat.numpy().data, layout.writer(first, flat.view(piece.shape))
        return self[piece]


class StoredExperts:
    """Those of one block, given the fills of their weights and biases."""

    def __init__(self, fills: Sequence[Fill], count: int, tensors: Tensors) -> None:
        self._tensors = tensors
        self._pieces: list[_Piece] = []
        self._fills: list[list[Fill]] = [[] for _ in range(count)]  # those that have no pieces
        self.extents: list[list[Extent]] = [[] for _ in range(count)]
        for fill in fills:
            self._pieces += (pieces := list(_pieces(fill, tensors)))
            for index, expert in enumerate(range(count) if fill.index is None else [fill.index]):
                self._fills[expert] += [] if pieces else [fill]
                for path, start, length in tensors.stored[fill.name].extents:
                    if each := length // fill.count:
                        self.extents[expert].append(Extent(path, start + index * each, each))
        self._sizes = [sum(extent.length for extent in extents) for extents in self.extents]
        self._marks = {path: file_mark(path) for path in {extent.path for each in self.extents for extent in each}}
        bands = {part.band for fill in fills for part in fill.parts}
        self._reordered = [band for band in bands if band and band.reordered]

    def read(self, places: Places, spare: list[Staging]) -> int:
        """Into their slots, by way of any `spare` buffers. Returns the bytes read."""
        size = sum(self._sizes[expert] for expert in places)
        try:
            with Descriptors() as opened:
                descriptors = [opened[piece.path] for piece in self._pieces]
                reads = [partial(self._read, expert, slot, descriptors, spare) for expert, slot in places.items()]
                run_together(reads, 1 if size < WORTH_SHARING * len(reads) else None)
        except OSError as cause:
            raise CheckpointError(f"{self._tensors.origin} cannot be read: {cause.strerror}.") from None
        finally:  # afterwards, so that no change can slip in between; and it explains a failed read best
            self._require_unchanged()
        return size

    def _read(self, expert: int, slot: int, descriptors: list[int], spare: list[Staging]) -> None:
        for band in self._reordered:  # an expert with no order of its own must not inherit one
            band.reorder(slot, torch.arange(band.matrix.columns))
        for fill in self._fills[expert]:
            transfer_matrix(replace(fill, index=slot), expert if fill.index is None else 0, self._tensors)
        try:
            staging = spare.pop()
        except IndexError:
            staging = Staging()
        for piece, descriptor in zip(self._pieces, descriptors, strict=True):
            (rest, write) = staging[piece]
            position = piece.start + expert * piece.stride
            while rest:
                if not (done := os.preadv(descriptor, [rest], position)):
                    raise CheckpointError(f"{piece.path} was cut short while its experts were being read.")
                rest = rest[done:]
                position = position + done
            write(slot)
        spare.append(staging)

    def _require_unchanged(self) -> None:
        for path, mark in self._marks.items():
            if (now := file_mark(path)) != mark:
                how = "removed" if now is None else "cut short" if mark and now[0] < mark[0] else "changed"
                raise CheckpointError(
                    f"{path} was {how} after the model was loaded, but its experts are still read from it. "
                    "Load the model again, and leave its files alone while it runs."
                ) from None


def _pieces(fill: Fill, tensors: Tensors) -> Iterator[_Piece]:
    """Only of a converted checkpoint's packed stacks. The general transfer takes as long again as reading those."""
    stored = tensors.stored[fill.name]
    band = fill.parts[0].band
    if not (isinstance(tensors, ConvertedFile) and band and fill.index is None and not stored.reordered):
        return
    (path, start, length) = stored.extents[0]
    rows = band.rows
    width = length // (fill.count * rows)
    if stored.scheme and stored.scheme == band.storage and (most := PIECE // width // 64 * 64):  # whole tiles
        for first in range(0, rows, most):
            shape = min(most, rows - first), width
            yield _Piece(band.matrix, band.first + first, shape, path, start + first * width, rows * width)
