"""Blocks of one or two matrices, or none."""

from torch import Tensor

from specloom.blocks.core.block import Block
from specloom.blocks.core.builder import Builder, whole
from specloom.blocks.core.norm import OptionalNorm
from specloom.blocks.core.options import Options, Width
from specloom.blocks.core.parameters import Axis
from specloom.kernels import ops
from specloom.kernels.tracer import Tracer


class IdentityOptions(Options):
    pass


class Identity(Block[IdentityOptions]):
    """Its input. With a sublayer's `output` it saves the stream, and with its `input` it adds a saved value."""

    options_type = IdentityOptions
    row_wise = True
    declares_split = True

    def __init__(self, options: IdentityOptions, builder: Builder) -> None:
        pass

    def forward(self, tracer: Tracer, x: Tensor) -> Tensor:
        out = tracer.new(*x.shape)
        tracer.run(ops.Add(x, None, out))
        return out


class LinearOptions(Options):
    pass


class Linear(Block[LinearOptions]):
    """One square projection. Tensors: `projection`."""

    options_type = LinearOptions
    plan_role = "mlp"
    row_wise = True
    declares_split = True

    def __init__(self, options: LinearOptions, builder: Builder) -> None:
        self.projection = builder.matrix({"projection": builder.hidden}, builder.hidden)

    def forward(self, tracer: Tracer, x: Tensor) -> Tensor:
        return tracer.linear(x, self.projection)


class LowRankResidualOptions(Options):
    rank: Width
    """Width between the two projections."""
    out_norm: OptionalNorm = None
    """A norm on the result of the projections."""


class LowRankResidual(Block[LowRankResidualOptions]):
    """x + out_norm(up(down(x))), a learned augmented residual (LAuReL). Tensors: `down`, `up`, `out_norm`."""

    options_type = LowRankResidualOptions
    gates = ("down", "up")
    row_wise = True
    declares_split = True

    def __init__(self, options: LowRankResidualOptions, builder: Builder) -> None:
        rank = Axis("rank", options.rank)
        self.down = builder.matrix({"down": rank}, builder.hidden)
        self.up = builder.matrix({"up": builder.hidden}, rank)
        self.norm = options.out_norm and builder.norm("out_norm", whole(builder.hidden), options.out_norm)

    def forward(self, tracer: Tracer, x: Tensor) -> Tensor:
        out = tracer.linear(tracer.linear(x, self.down), self.up)
        if self.norm:
            self.norm.forward(tracer, out, out=out)
        tracer.run(ops.Add(x, out, out))
        return out
