"""How weights lie in memory, and the handles through which blocks reach them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import torch
from torch import Tensor


class Layout(ABC):
    """A stack of `count` matrices, each [rows, columns], stored as some backend likes it.

    An ordinary weight is a stack of one; experts and per-head weights are taller stacks.
    """

    def __init__(self, count: int, rows: int, columns: int, dtype: torch.dtype) -> None:
        self.count, self.rows, self.columns, self.dtype = count, rows, columns, dtype

    @abstractmethod
    def write(self, index: int, first_row: int, values: Tensor) -> None:
        """Store `values`, [n, columns] of any float type and strides, as rows of matrix `index`."""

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
        """The one segment, for operations that cannot work segment by segment."""
        (only,) = self.segments
        return only


@dataclass(eq=False)
class Array:
    """Handle to a tensor that a block declares and that is placed later: a small weight, or state."""

    shape: tuple[int, ...]
    data: Tensor = field(init=False, repr=False)
