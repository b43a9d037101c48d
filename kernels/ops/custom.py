"""An operation with state whose only definition is a block's own PyTorch function."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from specloom.kernels.batch import Batch
from specloom.kernels.ops.base import Op

__all__ = ["Recur"]


@dataclass(eq=False)
class Recur(Op):
    """out[rows], state = function(state, *(x[rows] for x in inputs), *weights).

    `rows` are some consecutive tokens of one sequence, and the result must not depend on where they are cut.
    The state follows the protocol of recurrent.py. Floating-point inputs arrive as float32.
    """

    label: str
    function: Callable[..., tuple[Tensor, Tensor]]
    batch: Batch
    inputs: Sequence[Tensor]  # each [T, ...]
    weights: Sequence[Tensor]
    state: Tensor  # [slots, ...]
    out: Tensor  # [T, ...]

    def __post_init__(self) -> None:
        rows = self.batch.shape.tokens
        self._require(all(len(x) == rows for x in (*self.inputs, self.out)), "each input needs a row for each token")
        self._require(len(self.state) == self.batch.bounds.slots, "the state must come from `builder.slot`")

    @property
    def name(self) -> str:
        return self.label
