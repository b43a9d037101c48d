"""The weights of one stack: handles that blocks declare, and that loading later gives storage."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from itertools import groupby

import torch
from torch import Tensor

from specloom.blocks.core.parameters import Band, Parameter, Place
from specloom.kernels.backend import Backend
from specloom.kernels.disk_rows import DiskRows
from specloom.kernels.layouts import Array, Layout, Matrix, Reordered
from specloom.kernels.protocols import ExpertSource
from specloom.kernels.schemes import Scheme


@dataclass(eq=False)
class Mixture:
    """The routed experts of one block."""

    place: Place  # of their parameters
    up: Matrix
    down: Matrix
    selects: bool  # whether its router picks a few experts of many by score, which rounding can flip
    source: ExpertSource | None = None  # None while all of them are in `up` and `down`
    prefetch: bool = False  # whether the source is told what the next mixture is likely to choose


@dataclass(eq=False)
class Table:
    """A matrix of which a step reads only a few rows, so that it need not be in memory."""

    band: Band
    streamable: bool = True  # whether its rows lie in files, as they are taken to until those are seen
    on_disk: bool = False


@dataclass
class WeightSet:
    """Every weight that the blocks of one stack have declared."""

    parameters: list[Parameter] = field(default_factory=list)
    matrices: dict[Matrix, bool] = field(default_factory=dict)  # whether each has a bias
    bands: dict[Matrix, list[Band]] = field(default_factory=dict)
    vectors: list[Array] = field(default_factory=list)
    constants: dict[Hashable, tuple[Array, Tensor]] = field(default_factory=dict)
    mixtures: list[Mixture] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)

    @property
    def num_parameters(self) -> int:
        return sum(p.numel for p in self.parameters if p.trained and p.tied_to is None)

    def nbytes(self, dtype: torch.dtype) -> int:
        large = sum(band.nbytes(dtype) for matrix in self.matrices for band in self.bands[matrix])
        small = sum(m.count * m.rows for m, bias in self.matrices.items() if bias)
        return large + 4 * (small + sum(math.prod(v.shape) for v in self.vectors))

    def store_like(self, twin: "WeightSet") -> None:
        """Choose the storage that the same model, built apart, has chosen."""
        for own, others in zip(self.bands.values(), twin.bands.values(), strict=True):
            for band, other in zip(own, others, strict=True):
                band.storage = other.storage
                band.reordered = other.reordered
        for mixture, loaded in zip(self.mixtures, twin.mixtures, strict=True):
            mixture.source = loaded.source
        for table, settled in zip(self.tables, twin.tables, strict=True):
            table.streamable = False
            table.on_disk = settled.on_disk

    def share(self, twin: "WeightSet") -> None:
        """Point every handle at the storage of the same model, built apart."""
        for matrix, loaded in zip(self.matrices, twin.matrices, strict=True):
            matrix.segments = loaded.segments
            matrix.bias = loaded.bias
        for vector, filled in zip(self.vectors, twin.vectors, strict=True):
            vector.data = filled.data
        for (constant, _), (placed, _) in zip(self.constants.values(), twin.constants.values(), strict=True):
            constant.data = placed.data

    def resident(self) -> "WeightSet":
        """Without the matrices of streamed experts, and the tables that stay on disk."""
        streamed = {matrix for m in self.mixtures if m.source for matrix in (m.up, m.down)}
        streamed |= {table.band.matrix for table in self.tables if table.on_disk}
        return replace(self, matrices={m: bias for m, bias in self.matrices.items() if m not in streamed})

    def allocate(self, backend: Backend, dtype: torch.dtype, device: torch.device) -> None:
        """Give every weight handle its storage, for `Parameter.write` to fill."""
        on_disk = {table.band.matrix: table.band for table in self.tables if table.on_disk}
        for matrix, band in on_disk.items():
            held = band.storage if isinstance(band.storage, torch.dtype) else dtype
            matrix.segments = [DiskRows(1, matrix.rows, matrix.columns, held)]
        for matrix, bias in self.matrices.items():
            if matrix in on_disk:
                continue
            runs = groupby(self.bands[matrix], lambda band: band if band.reordered else band.storage or dtype)
            matrix.segments = [_segment(list(run), backend, dtype, device) for _, run in runs]
            if bias:
                matrix.bias = torch.zeros(matrix.count, matrix.rows, dtype=torch.float32, device=device)
        for vector in self.vectors:
            vector.data = torch.zeros(vector.shape, dtype=torch.float32, device=device)
        for array, values in self.constants.values():
            array.data = values.to(device)


def _segment(bands: list[Band], backend: Backend, dtype: torch.dtype, device: torch.device) -> Layout:
    first = bands[0]
    count = first.matrix.count
    rows = sum(band.rows for band in bands)
    columns = first.matrix.columns
    if isinstance(first.storage, Scheme):
        layout = backend.allocate_packed(count, rows, columns, first.storage, dtype, device)
    else:
        layout = backend.allocate(count, rows, columns, first.storage or dtype, device)
    if first.reordered:
        return Reordered(layout, torch.arange(columns, dtype=torch.int32, device=device).repeat(count, 1))
    return layout
