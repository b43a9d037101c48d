"""What the factory injects into blocks, so that they know neither where experts lie nor of ranks."""

from collections.abc import Iterator
from typing import Protocol

from torch import Tensor

from specloom.kernels.layouts import Array, Matrix
from specloom.kernels.step import Step


class ExpertSource(Protocol):
    def passes(self, step: Step, ids: Tensor) -> Iterator[tuple[Tensor, Matrix, Matrix]]:
        """(slot table, up stack, down stack) for each pass; together they cover the experts in `ids`."""


class Collective(Protocol):
    def all_reduce(self, step: Step, x: Tensor) -> Tensor:
        """The sum of `x` over the ranks that each hold a share of a branch."""


class ResidentExperts:
    """Every expert is in memory, at the slot of its own number."""

    def __init__(self, slots: Array, up: Matrix, down: Matrix) -> None:
        self._slots, self._up, self._down = slots, up, down

    def passes(self, step: Step, ids: Tensor) -> Iterator[tuple[Tensor, Matrix, Matrix]]:
        yield self._slots.data, self._up, self._down


class SingleRank:
    def all_reduce(self, step: Step, x: Tensor) -> Tensor:
        return x
