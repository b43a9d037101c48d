"""Streams that a branch reads through a low-rank gate on each of their columns."""

from torch import Tensor

from specloom.blocks.core.builder import Builder
from specloom.blocks.core.options import Width
from specloom.blocks.core.parameters import Axis
from specloom.blocks.stack.residual import Branch, Connection, Residual, ResidualOptions, summed
from specloom.kernels import ops
from specloom.kernels.tracer import Tracer

_SILU = ops.Activation("silu")
_SIGMOID = ops.Activation("sigmoid")


class GatedStreamsOptions(ResidualOptions):
    rank: Width
    """Width of the gate's bottleneck."""


class GatedStreams(Residual[GatedStreamsOptions]):
    """A residual rule. With x the n streams, each normalised, a branch reads the mean of x * gate.

    The gate is sigmoid(up(silu(down(x) / n))). Each stream gets the branch's output times 2 sigmoid(write(x) / n).
    The streams are merged as a branch reads them.
    Tensors: `norm`, `down`, `up`, and for each sublayer also `write`.
    """

    options_type = GatedStreamsOptions
    gates = ("down", "up", "write")

    def __init__(self, options: GatedStreamsOptions, builder: Builder) -> None:
        super().__init__(options, builder)
        self.last = _Gate(options, builder, writes=False)

    def connect(self, builder: Builder) -> Connection:
        return _Gate(self.options, builder, writes=True)

    def merge(self, tracer: Tracer, streams: Tensor) -> Tensor:
        return self.last.read(tracer, streams)[0]


class _Gate(Connection):
    def __init__(self, options: GatedStreamsOptions, builder: Builder, writes: bool) -> None:
        self.rank = options.rank
        rows = {"down": Axis("rank", options.rank)}
        if writes:
            rows["write"] = Axis("streams", options.streams)
        self.norm = builder.norm("norm", builder.streams)
        self.down = builder.matrix(rows, builder.streams)
        self.up = builder.matrix({"up": builder.streams}, rows["down"])

    def read(self, tracer: Tracer, streams: Tensor) -> tuple[Tensor, Tensor]:
        """The branch's input, and the logits for writing."""
        share = 1 / streams.shape[1]
        x = self.norm.forward(tracer, streams.flatten(1))
        low = tracer.linear(x, self.down)
        tracer.run(ops.Add(low, None, low, x_scale=share))
        gate = tracer.linear(tracer.activate(_SILU, low[:, : self.rank]), self.up)
        tracer.run(ops.Activate(_SIGMOID, gate, x, x))
        tracer.mark("gated", x)
        return summed(tracer, x.view(streams.shape), scale=share), low[:, self.rank :]

    def forward(self, tracer: Tracer, streams: Tensor, branch: Branch) -> None:
        x, logits = self.read(tracer, streams)
        gains = tracer.activate(_SIGMOID, logits)
        tracer.run(ops.Add(gains, None, gains, x_scale=2.0))
        tracer.mark("gains", gains)
        tracer.run(ops.MixStreams(streams, keep=True, branch=branch(x), gains=gains))
