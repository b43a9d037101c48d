"""Reading a few rows of a table from where they lie in a checkpoint's files."""

import os
from bisect import bisect_right
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate, groupby
from pathlib import Path
from typing import cast

import torch
from torch import Tensor

from specloom.errors import CheckpointError
from specloom.weights.mapping.plan import Fill
from specloom.weights.quantize.rounding import quantize
from specloom.weights.quantize.storage import packed_as
from specloom.weights.tensors import PackedTensors, Tensors


def file_mark(path: Path) -> tuple[int, int, int] | None:
    """It changes when the file does."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ino


class StoredRows:
    """Gives the values that the table would have in memory, where it is held in `dtype` unless it is quantised."""

    def __init__(self, fills: Sequence[Fill], tensors: Tensors, dtype: torch.dtype) -> None:
        self._fills = fills
        self._tensors = tensors
        self._dtype = dtype
        self._starts = list(accumulate((fill.rows for fill in fills), initial=0))
        self._marks = {path: file_mark(path) for fill in fills for path in self._paths(fill)}

    def __call__(self, rows: list[int]) -> Tensor:
        shards = [
            (self._fills[index], [row - self._starts[index] for row in own])
            for index, own in groupby(rows, lambda row: bisect_right(self._starts, row) - 1)
        ]
        try:
            for fill, own in shards:
                self._announce(fill, own)
            return torch.cat([self._read(fill, own) for fill, own in shards])
        finally:  # afterwards, so that no change can slip in between; and it explains a failed read best
            self._require_unchanged({path for fill, _ in shards for path in self._paths(fill)})

    def _paths(self, fill: Fill) -> list[Path]:
        return [extent.path for extent in self._tensors.stored[fill.name].extents]

    def _announce(self, fill: Fill, rows: list[int]) -> None:
        """Lets the disk fetch all of the rows at once. The reads would wait for one after another."""
        if not hasattr(os, "posix_fadvise"):
            return
        path, start, length = max(self._tensors.stored[fill.name].extents, key=lambda extent: extent.length)
        width = max(1, length // fill.rows)
        with suppress(OSError), open(path, "rb", buffering=0) as file:  # the read itself reports a file at fault
            for row in rows:
                os.posix_fadvise(file.fileno(), start + row * width, width, os.POSIX_FADV_WILLNEED)

    def _read(self, fill: Fill, rows: list[int]) -> Tensor:
        tensors = self._tensors
        columns = fill.shape[-1]
        scheme = fill.parts[0].scheme
        if scheme and scheme == packed_as(fill, tensors):
            packed = [cast(PackedTensors, tensors).read_packed(fill.name, row, 1) for row in rows]
            return scheme.decode(torch.cat(packed), columns)
        values = torch.stack([tensors.read(fill.name, row * columns, columns) for row in rows])
        if scheme:
            name = f"{tensors.stored[fill.name].file}: {fill.name}"
            return scheme.decode(quantize(values, scheme, name), columns)
        return values.to(self._dtype)

    def _require_unchanged(self, paths: set[Path]) -> None:
        for path in paths:
            if file_mark(path) != self._marks[path]:
                raise CheckpointError(
                    f"{path} was changed or removed after the model was loaded, but the rows of a table are still "
                    "read from it. Load the model again, and leave its files alone while it runs."
                ) from None
