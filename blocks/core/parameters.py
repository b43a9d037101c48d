"""What blocks declare: tensors with named axes, and the memory that sequences need."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from specloom.kernels.backend import Backend
from specloom.kernels.batch import PageGroup
from specloom.kernels.layouts import Array, Joined, Layout, Matrix, Reordered
from specloom.kernels.protocols import ExpertSource
from specloom.kernels.schemes import Scheme

# How ranks divide an axis: into equal shares; the same, or else each unit on several ranks; into shares of any size.
Split = Literal["even", "repeated", "any"]


@dataclass(frozen=True)
class Axis:
    """`count` units, such as heads, of `unit` entries each. Nothing ever cuts through a unit."""

    name: str
    count: int
    unit: int = 1
    options: tuple[str, ...] = ()  # those that set its size, besides the one of its own name
    split: Split | None = field(default=None, compare=False)
    share: "Shard | None" = None  # where this is what one rank holds of a longer axis

    @property
    def size(self) -> int:
        return self.count * self.unit

    @property
    def unsplit(self) -> "Axis":
        return self.share.whole if self.share else self

    @property
    def runs(self) -> tuple[range, ...]:
        """Its entries, as `unsplit` numbers them."""
        return self.share.runs if self.share else (range(self.size),)


class Shard(NamedTuple):
    whole: Axis
    runs: tuple[range, ...]


class Held(NamedTuple):
    """The part of a parameter that one rank keeps."""

    stack: range
    rows: tuple[range, ...]
    columns: range | None  # None for all


@dataclass(frozen=True)
class Place:
    """Where in a spec something sits: `path` within the weight map of a layer, or of the whole model."""

    layer: int | None = None
    path: tuple[str, ...] = ()
    block: str | None = None  # the block of the step path[0], for what lies inside it

    def __str__(self) -> str:
        return ".".join(self.path if self.layer is None else ("layer", *self.path))

    def name_of(self, part: str) -> str:
        """Within its step, such as `shared.up`."""
        return ".".join((*self.path[1:], part))


Storage = Scheme | torch.dtype | None  # None is the model's own type


@dataclass(eq=False)
class Band:
    """The rows of a matrix that one role has. How they are stored is chosen before they are allocated."""

    matrix: Matrix
    first: int
    rows: int
    storage: Storage = None
    reordered: bool = False  # whether its columns keep an order of their own, which `reorder` is then told

    def write(self, index: int, first: int, values: Tensor) -> None:
        """Packed rows if its storage is a scheme, and otherwise plain ones."""
        self.matrix.layout.write(index, self.first + first, values)

    def reorder(self, index: int, order: Tensor) -> None:
        layout, _ = Joined(self.matrix.segments).locate(self.first)
        assert isinstance(layout, Reordered)
        layout.order[index].copy_(order)

    def nbytes(self, dtype: torch.dtype) -> int:
        storage = self.storage or dtype
        columns = self.matrix.columns
        row = storage.row_bytes(columns) if isinstance(storage, Scheme) else columns * storage.itemsize
        return self.matrix.count * (self.rows * row + 4 * columns * self.reordered)


@dataclass(eq=False)
class Parameter:
    """One tensor as the mathematics sees it, however a checkpoint stores it or a block fuses it."""

    place: Place
    role: str
    kind: Literal["weight", "bias"]
    rows: Axis
    columns: Axis | None
    stack: Axis | None
    write: Callable[[int, int, Tensor], None]  # (index in the stack, first row, whole units of rows)
    plus: float = 0.0  # what `write` adds to each value
    trained: bool = True  # false for a buffer, which is not counted among the parameters
    tied_to: "Parameter | None" = None
    band: Band | None = None  # only a parameter that has one can stay quantised
    held: Held | None = None  # None where this rank keeps all of it

    @property
    def scheme(self) -> Scheme | None:
        """That of the packed rows which `write` takes, if it takes those."""
        return self.band.storage if self.band and isinstance(self.band.storage, Scheme) else None

    @property
    def axes(self) -> tuple[Axis, ...]:
        return tuple(axis for axis in (self.stack, self.rows, self.columns) if axis is not None)

    @property
    def numel(self) -> int:
        return math.prod(axis.size for axis in self.axes)


@dataclass(eq=False)
class Pages(Array):
    scales: Tensor | None = field(default=None, repr=False)  # float32 [pages, heads, PAGE_SIZE], if they are int8


@dataclass(eq=False)
class Mixture:
    """The routed experts of one block."""

    place: Place  # of their parameters
    up: Matrix
    down: Matrix
    source: ExpertSource | None = None  # None while all of them are in `up` and `down`
    prefetch: bool = False  # whether the source is told what the next mixture is likely to choose


@dataclass
class Inventory:
    """Everything that the blocks of one model have declared."""

    parameters: list[Parameter] = field(default_factory=list)
    matrices: dict[Matrix, bool] = field(default_factory=dict)  # whether each has a bias
    bands: dict[Matrix, list[Band]] = field(default_factory=dict)
    vectors: list[Array] = field(default_factory=list)
    constants: dict[Hashable, tuple[Array, Tensor]] = field(default_factory=dict)
    pages: list[tuple[Pages, PageGroup]] = field(default_factory=list)  # shapes are those of one page
    slots: list[Array] = field(default_factory=list)  # shapes are those of one slot
    mixtures: list[Mixture] = field(default_factory=list)
    thresholds: set[int] = field(default_factory=set)  # a sequence that outgrows one is computed anew
    shared: dict[Hashable, Any] = field(default_factory=dict)  # what one part leaves for later ones to find
    selects: bool = False  # whether some block picks a few of many by score, which rounding can flip

    @property
    def num_parameters(self) -> int:
        return sum(p.numel for p in self.parameters if p.trained and p.tied_to is None)

    def weight_bytes(self, dtype: torch.dtype) -> int:
        large = sum(band.nbytes(dtype) for matrix in self.matrices for band in self.bands[matrix])
        small = sum(m.count * m.rows for m, bias in self.matrices.items() if bias)
        return large + 4 * (small + sum(math.prod(v.shape) for v in self.vectors))

    def store_like(self, twin: "Inventory") -> None:
        """Choose the storage that the same model, built apart, has chosen."""
        for own, others in zip(self.bands.values(), twin.bands.values(), strict=True):
            for band, other in zip(own, others, strict=True):
                band.storage = other.storage
                band.reordered = other.reordered
        for mixture, loaded in zip(self.mixtures, twin.mixtures, strict=True):
            mixture.source = loaded.source

    def resident(self) -> "Inventory":
        """Without the matrices of streamed experts."""
        streamed = {matrix for m in self.mixtures if m.source for matrix in (m.up, m.down)}
        return replace(self, matrices={m: bias for m, bias in self.matrices.items() if m not in streamed})

    def allocate(self, backend: Backend, dtype: torch.dtype, device: torch.device) -> None:
        """Give every weight handle its storage, for `Parameter.write` to fill."""
        for matrix, bias in self.matrices.items():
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
