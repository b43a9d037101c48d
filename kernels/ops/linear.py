"""Matmuls and look-ups."""

from dataclasses import dataclass

from torch import Tensor

from specloom.kernels.layouts import Layout
from specloom.kernels.ops.base import Op

__all__ = ["Embed", "Gather", "Linear", "Reorder"]


@dataclass(eq=False)
class Embed(Op):
    """out = scale * table[ids + offset], or out += that."""

    table: Layout
    ids: Tensor  # [T]
    out: Tensor  # [T, columns]
    scale: float = 1.0
    offset: int = 0
    accumulate: bool = False

    def __post_init__(self) -> None:
        self._expect(self.ids, len(self.out))
        self._expect(self.out, len(self.ids), self.table.columns)


@dataclass(eq=False)
class Gather(Op):
    """out = x[rows]."""

    x: Tensor  # [T, width]
    rows: Tensor  # [R]
    out: Tensor  # [R, width]

    def __post_init__(self) -> None:
        self._expect(self.x, len(self.x), self.out.shape[1])
        self._expect(self.rows, len(self.out))
        self._expect(self.out, len(self.rows), self.x.shape[1])


@dataclass(eq=False)
class Reorder(Op):
    """out = x[:, columns]."""

    x: Tensor  # [T, width]
    columns: Tensor  # [width]
    out: Tensor  # as x; not x

    def __post_init__(self) -> None:
        self._expect(self.columns, self.x.shape[-1])
        for tensor in (self.x, self.out):
            self._expect(tensor, len(self.x), len(self.columns))


@dataclass(eq=False)
class Linear(Op):
    """out[:, g] = x[:, g] @ weight[g].T + bias[g], for each matrix g of the stack (mostly one)."""

    x: Tensor  # [T, count, columns]
    weight: Layout
    bias: Tensor | None  # [count, rows]
    out: Tensor  # [T, count, rows]

    def __post_init__(self) -> None:
        self._expect(self.x, len(self.x), self.weight.count, self.weight.columns)
        self._expect(self.bias, self.weight.count, self.weight.rows)
        self._expect(self.out, len(self.x), self.weight.count, self.weight.rows)
