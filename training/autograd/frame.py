"""What the differentiable form of an operation reads and writes."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol

import torch
from torch import Tensor, UntypedStorage

from specloom.errors import RequestError
from specloom.kernels import ops
from specloom.kernels.layouts import Layout
from specloom.training.autograd.buffers import Buffer, Piece
from specloom.training.autograd.sequences import Sequences

# The type of activations in a trace. It only sets them apart from buffers that must be float32.
ACTIVATIONS = torch.bfloat16


class Weights(Protocol):
    """The module's parameters, in the forms that operations take."""

    def small(self, storage: UntypedStorage) -> Tensor | None:
        """The values of a vector, a table or a constant. None for any other buffer."""

    def project(self, x: Tensor, *layouts: Layout) -> list[Tensor]:
        """`x` times each role of these matrices, with any bias. A stack takes [..., count, columns]."""

    def look_up(self, table: Layout, ids: Tensor) -> Tensor: ...

    def by_expert(self, x: Tensor, stack: Layout, counts: list[int]) -> list[Tensor]:
        """As `project`, where each matrix of the stack takes the next so many rows."""


@dataclass
class Frame:
    sequences: Sequences
    weights: Weights
    dtype: torch.dtype  # the module's
    rows: Mapping[UntypedStorage, int]  # of each buffer of the trace
    writers: Mapping[UntypedStorage, ops.Op]  # of each set of pages
    score_dropout: float = 0.0
    held: dict[UntypedStorage, Buffer] = field(default_factory=dict)

    def read(self, view: Tensor) -> Tensor:
        if not view.is_meta:
            return view.to(self.sequences.batch.tokens.device)
        storage = view.untyped_storage()
        if storage in self.held:
            values, self.held[storage] = self.held[storage].read(view)
            return values
        small = self.weights.small(storage)
        if small is None:
            raise RequestError("this part reads what an earlier part leaves, so it cannot be called alone.")
        if not small.is_floating_point():
            small = small.flatten().view(view.dtype)
        return whole(small, 1).read(view)[0]

    def optional(self, view: Tensor | None) -> Tensor | None:
        return None if view is None else self.read(view)

    def write(self, view: Tensor, values: Tensor) -> None:
        """Activations are no wider than the module's type. Under autocast they may be narrower."""
        if values.numel() != view.numel():
            raise RequestError(f"a hook or a function gave the shape {list(values.shape)} for {list(view.shape)}.")
        if view.dtype != ACTIVATIONS:
            values = values.to(view.dtype)
        elif values.dtype.itemsize > self.dtype.itemsize or not values.is_floating_point():
            values = values.to(self.dtype)
        storage = view.untyped_storage()
        rows = self.rows[storage]
        buffer = self.held.get(storage) or Buffer(rows, storage.nbytes() // view.itemsize // rows)
        self.held[storage] = buffer.write(view, values)

    def store(self, pages: Tensor, x: Tensor) -> None:
        """No later step reads the pages, so they are just this step's rows."""
        self.held[pages.untyped_storage()] = whole(x, len(x))

    def stored(self, pages: Tensor) -> Tensor:
        buffer = self.held.get(pages.untyped_storage())
        if buffer is None:
            raise RequestError("this part reads an earlier part's keys, so it cannot be called alone.")
        return buffer.pieces[0].values

    def batched(self, x: Tensor) -> Tensor:
        """[rows, ...] as a submodule takes it: [batch, length, ...]."""
        return x.unflatten(0, (self.sequences.height, -1))

    def holding(self, held: dict[UntypedStorage, Buffer]) -> "Frame":
        return replace(self, held=held)


def whole(values: Tensor, rows: int) -> Buffer:
    columns = values.numel() // rows
    return Buffer(rows, columns, (Piece(0, columns, values),))
