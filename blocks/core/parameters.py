"""The parameters that blocks declare: tensors with named axes."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from specloom.kernels.layouts import Array, Joined, Matrix, Reordered
from specloom.kernels.schemes import Scheme

# How ranks divide an axis: into equal shards; the same, or else each unit on several ranks; into shards of any size.
Split = Literal["even", "repeated", "any"]


@dataclass(frozen=True)
class Axis:
    """`count` units, such as heads, of `unit` entries each. Nothing ever cuts through a unit."""

    name: str
    count: int
    unit: int = 1
    options: tuple[str, ...] = ()  # those that set its size, besides the one of its own name
    split: Split | None = field(default=None, compare=False)
    shard: "Shard | None" = None  # where this is what one rank holds of a longer axis

    @property
    def size(self) -> int:
        return self.count * self.unit

    @property
    def unsplit(self) -> "Axis":
        return self.shard.whole if self.shard else self

    @property
    def runs(self) -> tuple[range, ...]:
        """Its entries, as `unsplit` numbers them."""
        return self.shard.runs if self.shard else (range(self.size),)


class Shard(NamedTuple):
    whole: Axis
    runs: tuple[range, ...]


class ShardExtent(NamedTuple):
    """The part of a parameter that one rank keeps."""

    stack: range
    rows: tuple[range, ...]
    columns: range | None  # None for all


@dataclass(frozen=True)
class Place:
    """Where in a spec something sits: `path` within the weight map of a layer, or of the whole model."""

    layer: int | None = None
    path: tuple[str, ...] = ()
    block: str | None = None  # the block of the sublayer path[0], for what lies inside it

    def __str__(self) -> str:
        return ".".join(self.path if self.layer is None else ("layer", *self.path))

    def name_of(self, part: str) -> str:
        """Within its sublayer, such as `shared.up`."""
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
    handle: Matrix | Array | None = None  # what `write` fills
    held: ShardExtent | None = None  # None where this rank keeps all of it
    declared_by: str = ""  # the class and line, if a block of the user's declared it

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
