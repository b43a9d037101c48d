"""Running a block's own recurrence over a ragged batch."""

from torch import Tensor

from specloom.kernels import ops
from specloom.kernels.reference.recurrent import carry


def recur(op: ops.Recur) -> None:
    inputs = [x.float() if x.is_floating_point() else x for x in op.inputs]

    def advance(rows: slice, state: Tensor) -> Tensor:
        out, state = op.function(state, *(x[rows] for x in inputs), *op.weights)
        op.out[rows] = out
        return state

    carry(op.batch, op.state, advance)


FUNCTIONS: ops.Table[None] = {ops.Recur: recur}
