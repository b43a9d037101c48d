"""The interfaces that keep blocks unaware of expert streaming and of tensor parallelism."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from specloom.kernels.layouts import Matrix
from specloom.kernels.tracer import Tracer


class ExpertSource(Protocol):
    """The experts of one block, which take turns in the slots of two stacks."""

    up: Matrix
    down: Matrix
    slots: Tensor  # [experts]: each one's place in the stacks during a pass, or NONE

    def serve(self, ids: Tensor, guesses: Tensor | None, one_pass: Callable[[], None]) -> None:
        """Call `one_pass` until each expert in `ids` has had a slot in exactly one call, the lowest first.

        `guesses` are the experts that the next block is likely to need.
        """


class Collective(Protocol):
    rank: int
    size: int

    def all_reduce(self, tracer: Tracer, x: Tensor) -> Tensor:
        """The sum of `x` over the ranks that each hold a shard of a branch."""

    def gather(self, tracer: Tracer, x: Tensor, widths: list[int]) -> Tensor:
        """On the first rank, the columns of every rank's `x` side by side. `widths` says how many each has."""


class SingleRank:
    rank = 0
    size = 1

    def gather(self, tracer: Tracer, x: Tensor, widths: list[int]) -> Tensor:
        return x

    def all_reduce(self, tracer: Tracer, x: Tensor) -> Tensor:
        return x
