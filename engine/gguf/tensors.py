"""The tensors of a GGUF model, in one file or several. Reads are positional and not mapped, and may be concurrent."""

import copy
import math
import os
import weakref
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from specloom.engine.gguf.header import Entry, File, read_header
from specloom.errors import CheckpointError
from specloom.weights.tensors import Extent, Stored

_SLICE_BYTES = 2**19  # rearranged at once, so that every pass over them stays within a core's cache
_LONGEST_VECTOR = 2**16


class LocalFile:
    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self.path = path.absolute()
        if not os.path.isfile(path):  # opening a pipe would wait for ever
            raise CheckpointError(f"{path} is not a file.")
        try:
            self._descriptor = os.open(path, os.O_RDONLY)
        except OSError as cause:
            raise CheckpointError(f"{path} cannot be read: {cause.strerror}.") from None
        weakref.finalize(self, os.close, self._descriptor)
        self.size = os.fstat(self._descriptor).st_size

    def read(self, offset: int, count: int) -> np.ndarray:
        data = np.empty(count, np.uint8)
        done = 0
        try:
            while done < count:
                more = os.preadv(self._descriptor, [data[done : done + 2**30].data], offset + done)
                if not more:
                    raise CheckpointError(f"{self.name} was cut short while it was being read.")
                done += more
        except OSError as cause:
            raise CheckpointError(f"{self.name} cannot be read: {cause.strerror}.") from None
        return data


class GgufTensors:
    def __init__(self, files: Sequence[File], origin: str) -> None:
        self.origin = origin
        headers = [read_header(file) for file in files]
        self.metadata = headers[0].metadata
        self.entries: dict[str, Entry] = {}
        for index, (file, header) in enumerate(zip(files, headers, strict=True)):
            number = header.metadata.get("split.no", 0)
            count = header.metadata.get("split.count") or 1
            if (number, count) != (index, len(files)):
                raise CheckpointError(
                    f"{file.name}: split.no = {number!r:.20} and split.count = {count!r:.20} do not fit its name. The "
                    "parts of a split model must keep their names, which end like -00001-of-00003.gguf."
                )
            for name in header.tensors.keys() & self.entries.keys():
                raise CheckpointError(f"{name} is in both {self.entries[name].file.name} and {file.name}.")
            self.entries |= header.tensors
        for header in headers:
            count = header.metadata.get("split.tensors.count", len(self.entries))
            if count != len(self.entries):
                raise CheckpointError(
                    f"{origin} has {len(self.entries):,} tensors, but split.tensors.count is {count!r:.20}. "
                    "Check that its parts belong together."
                )
        weights: Counter[str] = Counter()
        for entry in self.entries.values():
            weights[entry.type.name] += math.prod(entry.shape)
        self.main_type = max(weights, key=weights.__getitem__, default="F32")
        self.stored = {name: self._stored(entry) for name, entry in self.entries.items()}
        self._numbers: dict[str, float] = {}
        self._integers: dict[str, Tensor] = {}

    def with_numbers(self, keys: Sequence[str], layers: int) -> "GgufTensors":
        """A view in which each layer's number under these keys of the metadata is a tensor, `blk.N.key`."""
        view = copy.copy(self)
        view._numbers = {}
        for key in keys:
            values = self.metadata.get(key)
            values = values if isinstance(values, list) else [values] * layers
            if len(values) != layers or not all(isinstance(value, float) for value in values):
                raise CheckpointError(f"{self.origin}: {key} must hold a number for each of its {layers} layers.")
            view._numbers |= {f"blk.{layer}.{key}": value for layer, value in enumerate(values)}
        view.stored = self.stored | dict.fromkeys(view._numbers, Stored((1,), "F32", self.origin))
        return view

    def with_integers(self, names: Sequence[str]) -> "GgufTensors":
        """A view in which the lists under these keys of the architecture's metadata are tensors of those names."""
        view = copy.copy(self)
        view._integers = {}
        for name in names:
            key = f"{self.metadata['general.architecture']}.{name}"
            values = self.metadata.get(key, [])
            if not isinstance(values, list) or not all(type(value) is int and 0 <= value < 2**63 for value in values):
                raise CheckpointError(f"{self.origin}: {key} must be a list of whole numbers, from 0 to 2**63 - 1.")
            if values:
                view._integers[name] = torch.tensor(values, dtype=torch.int64)
        stored = {name: Stored((len(values),), "I64", self.origin) for name, values in view._integers.items()}
        view.stored = self.stored | stored
        return view

    def read(self, name: str, first: int, count: int) -> Tensor:
        if name in self._numbers:
            return torch.tensor([self._numbers[name]], dtype=torch.float32)
        if name in self._integers:
            return self._integers[name][first : first + count]
        entry = self.entries[name]
        kind = entry.type
        within = first % kind.columns
        blocks = -(-(within + count) // kind.columns)
        raw = entry.file.read(entry.offset + kind.nbytes(first), blocks * kind.size)
        return kind.decode(raw)[within : within + count]

    def read_packed(self, name: str, first: int, count: int) -> Tensor:
        entry = self.entries[name]
        packing = entry.type.packing
        columns = entry.shape[-1]
        assert packing is not None
        rows = np.zeros((count, packing.scheme.row_bytes(columns)), np.uint8)
        width = entry.type.nbytes(columns)
        slices = max(1, round(count * width / _SLICE_BYTES))
        stride = -(-count // slices) or 1
        for start in range(0, count, stride):
            target = rows[start : start + stride]
            raw = entry.file.read(entry.offset + (first + start) * width, len(target) * width)
            packing.repack(raw, columns, target)
        return torch.from_numpy(rows)

    def column_order(self, name: str) -> Tensor:
        return torch.arange(self.entries[name].shape[-1])

    def vector(self, name: str) -> list[float] | None:
        """The values of a short one-dimensional tensor, which stands for a setting."""
        shape = self.entries[name].shape if name in self.entries else ()
        if len(shape) != 1 or shape[0] > _LONGEST_VECTOR:
            return None
        return self.read(name, 0, shape[0]).tolist()

    def _stored(self, entry: Entry) -> Stored:
        kind = entry.type
        file = entry.file
        scheme = kind.packing.scheme if kind.packing else None
        exact = kind.name == "F32" and self.main_type != "F32"
        extents = (Extent(file.path, entry.offset, entry.nbytes),)
        return Stored(entry.shape, kind.name, file.name, kind.quantized, scheme, extents=extents, exact=exact)
