"""Residual rules on one stream, which weigh each of its columns."""

from typing import Annotated, Literal

from torch import Tensor

from specloom.blocks.core.builder import Builder, whole
from specloom.blocks.core.options import Draw, Scale
from specloom.blocks.stack.residual import Branch, Connection, Residual, ResidualOptions
from specloom.kernels import ops
from specloom.kernels.layouts import Array
from specloom.kernels.tracer import Tracer


class OneStreamOptions(ResidualOptions):
    streams: Annotated[Literal[1], Draw(1)] = 1
    """This rule has one stream."""


class AffineSum(Residual[OneStreamOptions]):
    """A residual rule: (stream + skip_shift) * skip_gain + (branch + branch_shift) * branch_gain.

    Tensors, for each sublayer: those four vectors.
    """

    options_type = OneStreamOptions

    def connect(self, builder: Builder) -> Connection:
        return _AffineSum(builder)


class _AffineSum(Connection):
    def __init__(self, builder: Builder) -> None:
        self.skip = [builder.vector(role, builder.hidden) for role in ("skip_shift", "skip_gain")]
        self.branch = [builder.vector(role, builder.hidden) for role in ("branch_shift", "branch_gain")]

    def forward(self, tracer: Tracer, streams: Tensor, branch: Branch) -> None:
        stream = streams[:, 0]
        out = branch(stream)
        _shift_and_scale(tracer, out, *self.branch)
        _shift_and_scale(tracer, stream, *self.skip)
        tracer.run(ops.Add(stream, out, stream))


def _shift_and_scale(tracer: Tracer, x: Tensor, shift: Array, gain: Array) -> None:
    tracer.run(ops.Add(x, shift.data.expand(x.shape), x))
    tracer.run(ops.Activate(ops.Activation(), gain.data.expand(x.shape), x, x))


class InterpolationOptions(OneStreamOptions):
    rate_scale: Scale = 1.0
    """Multiplies the learned rate."""


class Interpolation(Residual[InterpolationOptions]):
    """A residual rule, as in a normalised transformer (nGPT): x + |rate| * (branch(x) - x), with x = norm(stream).

    Tensors, for each sublayer: `norm`, `rate`.
    """

    options_type = InterpolationOptions

    def connect(self, builder: Builder) -> Connection:
        return _Interpolation(self.options, builder)


class _Interpolation(Connection):
    def __init__(self, options: InterpolationOptions, builder: Builder) -> None:
        self.rate_scale = abs(options.rate_scale)
        self.norm = builder.norm("norm", whole(builder.hidden))
        self.rate = builder.vector("rate", builder.hidden)

    def forward(self, tracer: Tracer, streams: Tensor, branch: Branch) -> None:
        x = self.norm.forward(tracer, streams[:, 0], out=streams[:, 0])
        change = branch(x)
        tracer.run(ops.Add(change, x, change, y_scale=-1.0))
        tracer.run(ops.Activate(ops.Activation(), self._absolute_rate(tracer).expand(x.shape), change, change))
        tracer.run(ops.Add(x, change, x, y_scale=self.rate_scale))

    def _absolute_rate(self, tracer: Tracer) -> Tensor:
        """[1, hidden], as 2 relu(rate) - rate, which every backend has kernels for."""
        rate = self.rate.data[None]
        out = tracer.new(*rate.shape, dtype=rate.dtype)
        tracer.run(ops.Activate(ops.Activation("relu"), rate, None, out))
        tracer.run(ops.Add(out, rate, out, x_scale=2.0, y_scale=-1.0))
        return out
