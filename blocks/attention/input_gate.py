"""A gate on what a later sublayer reads."""

from typing import Annotated

from torch import Tensor

from specloom.blocks.core.block import Block
from specloom.blocks.core.builder import Builder
from specloom.blocks.core.options import Count, Draw, Options
from specloom.blocks.core.parameters import Axis
from specloom.kernels import ops
from specloom.kernels.tracer import Tracer


class LowRankGateOptions(Options):
    rank: Annotated[Count, Draw(5, 3, 17)]
    """Width of the gate's bottleneck."""


class LowRankGate(Block[LowRankGateOptions]):
    """x * sigmoid(up(silu(down(x)))). With `norm: before` and an `output`, it is a gated norm for a later sublayer.

    Tensors: `down`, `up`.
    """

    options_type = LowRankGateOptions
    gates = ("down", "up")
    row_wise = True
    declares_split = True

    def __init__(self, options: LowRankGateOptions, builder: Builder) -> None:
        narrow = Axis("rank", 1, options.rank)
        self.down = builder.matrix({"down": narrow}, builder.hidden)
        self.up = builder.matrix({"up": builder.hidden}, narrow)

    def forward(self, tracer: Tracer, x: Tensor) -> Tensor:
        low = tracer.activate(ops.Activation("silu"), tracer.linear(x, self.down))
        return tracer.activate(ops.Activation("sigmoid"), tracer.linear(low, self.up), x)
