"""The matmuls of experts that are not all in memory."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from specloom.kernels.backend import HostOp, Launch
from specloom.kernels.ops import Experts, Op
from specloom.kernels.protocols import ExpertSource


@dataclass(eq=False)
class StreamedExperts(HostOp):
    """`inner`, once for each pass that the source needs to bring the chosen experts through its slots."""

    inner: Experts
    source: ExpertSource
    guesses: Tensor | None  # [T, k]: what the next mixture is likely to choose
    clear: bool  # whether the sum starts from zero

    def __post_init__(self) -> None:
        self._require(self.inner.accumulate, "every pass must add to the last")

    def lower(self, lower: Callable[[Op], Launch]) -> Launch:
        one_pass = lower(self.inner)

        def launch() -> None:
            if self.clear:
                self.inner.out.zero_()
            self.source.serve(self.inner.ids, self.guesses, one_pass)

        return launch
