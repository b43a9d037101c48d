"""How weights lie in memory, and the handles through which blocks reach them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from specloom.kernels.schemes import Scheme


class Layout(ABC):
    """A stack of `count` matrices, each [rows, columns], stored as some backend likes it.

    An ordinary weight is a stack of one; experts and per-head weights are taller stacks.
    """

    scheme: Scheme | None = None

    def __init__(self, count: int, rows: int, columns: int, dtype: torch.dtype) -> None:
        self.count = count
        self.rows = rows
        self.columns = columns
        self.dtype = dtype

    @abstractmethod
    def write(self, index: int, first_row: int, values: Tensor) -> None:
        """Store `values`, [n, columns] of any float type and strides, as rows of matrix `index`.

        A layout with a scheme takes that scheme's packed rows instead.
        """

    def writer(self, first_row: int, values: Tensor) -> Callable[[int], None]:
        """`write` to the matrix of any index, from a buffer that is refilled between calls."""
        return lambda index: self.write(index, first_row, values)

    @abstractmethod
    def matrix(self, index: int = 0) -> Tensor:
        """Matrix `index` as a plain [rows, columns] tensor, which may be a copy."""

    def take(self, rows: Tensor) -> Tensor:
        """The given rows of the first matrix."""
        return self.matrix()[rows]


class Dense(Layout):
    """Row-major, as torch and checkpoints have it."""

    def __init__(self, data: Tensor) -> None:
        count, rows, columns = data.shape
        super().__init__(count, rows, columns, data.dtype)
        self.data = data

    def write(self, index: int, first_row: int, values: Tensor) -> None:
        self.data[index, first_row : first_row + len(values)].copy_(values)

    def matrix(self, index: int = 0) -> Tensor:
        return self.data[index]


class HostRows(Dense):
    """A table of a GPU's model that stays in pinned host memory. Only the rows looked up cross the bus."""

    def take(self, rows: Tensor) -> Tensor:
        return self.data[0, rows.cpu()].to(rows.device)


class Packed(Layout):
    """Quantised rows, one after another. `dtype` is the model's: with float32, no matmul rounds its inputs."""

    scheme: Scheme

    def __init__(self, data: Tensor, columns: int, scheme: Scheme, dtype: torch.dtype) -> None:
        super().__init__(len(data), data.shape[1], columns, dtype)
        self.data = data  # uint8 [count, rows, row bytes]
        self.scheme = scheme

    def write(self, index: int, first_row: int, values: Tensor) -> None:
        require_packed(values, self.scheme, self.columns)
        self.data[index, first_row : first_row + len(values)].copy_(values)

    def matrix(self, index: int = 0) -> Tensor:
        return self.scheme.decode(self.data[index], self.columns)

    def take(self, rows: Tensor) -> Tensor:
        return self.scheme.decode(self.data[0, rows], self.columns)


def require_packed(values: Tensor, scheme: Scheme, columns: int) -> None:
    if values.dtype != torch.uint8 or values.shape[1:] != (scheme.row_bytes(columns),):
        raise ValueError(f"{values.dtype} {list(values.shape)} is not rows of {columns} columns in {scheme!r}")


class Reordered(Layout):
    """Columns in an order that cannot be undone without cutting through their groups.

    Column j of `inner[index]` multiplies input `order[index, j]`, so a matmul reorders its inputs.
    """

    def __init__(self, inner: Layout, order: Tensor) -> None:
        super().__init__(inner.count, inner.rows, inner.columns, inner.dtype)
        self.inner = inner
        self.order = order  # int32 [count, columns]
        self.scheme = inner.scheme

    def write(self, index: int, first_row: int, values: Tensor) -> None:
        self.inner.write(index, first_row, values)

    def matrix(self, index: int = 0) -> Tensor:
        return self.inner.matrix(index)[:, self.order[index].argsort()]


class Joined(Layout):
    """Segments of rows as one layout."""

    def __init__(self, segments: Sequence[Layout]) -> None:
        first = segments[0]
        super().__init__(first.count, sum(segment.rows for segment in segments), first.columns, first.dtype)
        self.segments = segments

    def write(self, index: int, first_row: int, values: Tensor) -> None:
        segment, row = self.locate(first_row)
        segment.write(index, row, values)

    def matrix(self, index: int = 0) -> Tensor:
        return torch.cat([segment.matrix(index).float() for segment in self.segments])

    def locate(self, row: int) -> tuple[Layout, int]:
        """The segment that has a row, and the row's number there."""
        for segment in self.segments[:-1]:
            if row < segment.rows:
                return segment, row
            row -= segment.rows
        return self.segments[-1], row


@dataclass(eq=False)
class Matrix:
    """Handle to a weight: row segments, each with a layout of its own. Empty until loaded."""

    rows: int
    columns: int
    count: int = 1
    segments: list[Layout] = field(default_factory=list)
    bias: Tensor | None = None  # float32 [count, rows]

    @property
    def layout(self) -> Layout:
        """All of the rows, for operations that cannot work segment by segment."""
        return self.segments[0] if len(self.segments) == 1 else Joined(self.segments)


@dataclass(eq=False)
class Array:
    """Handle to a tensor that a block declares and that is placed later: a small weight, or state."""

    shape: tuple[int, ...]
    data: Tensor = field(init=False, repr=False)
