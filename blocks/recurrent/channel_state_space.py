"""A selective state space with a decay for each entry of its state, as in Mamba-1."""

from typing import Annotated

from torch import Tensor

from specloom.blocks.core.activation import SILU, ActivationField
from specloom.blocks.core.block import Block
from specloom.blocks.core.builder import Builder, whole
from specloom.blocks.core.norm import OptionalNorm
from specloom.blocks.core.options import Count, Draw, Flag, Options, Width
from specloom.blocks.core.parameters import Axis
from specloom.blocks.recurrent.convolution import Convolution, Taps
from specloom.kernels import ops
from specloom.kernels.tracer import Tracer


class ScanOptions(Options):
    width: Width
    """Channels, each with a state of `state_size` numbers."""
    state_size: Annotated[Count, Draw(7, 10, 16, 3)]
    """Width of `b`, which writes to the state, and of `c`, which reads it."""
    step_rank: Annotated[Count, Draw(6, 9, 17)]
    """Width of the latent vector that the channels' steps in time come from."""
    conv_taps: Taps
    """Length of the causal convolution over x."""
    conv_bias: Flag = False
    """Whether the convolution has a bias."""
    activation: ActivationField = SILU
    """Applied after the convolution."""
    bias: Flag = False
    """Whether `x`, `gate` and `out` have biases. `step` always has one."""


class ChannelStateSpaceOptions(ScanOptions):
    selection_norm: OptionalNorm = None
    """A norm on each of `step_latent`, `b` and `c`."""


class ChannelStateSpace(Block[ChannelStateSpaceOptions]):
    """A selective scan, after a short convolution and before a SiLU gate. The convolved x gives the steps, b and c.

    Tensors: `x`, `gate`, `conv`, `step_latent`, `b`, `c`, `step_norm`, `b_norm`, `c_norm`, `step`, `log_rate`,
    `feedthrough`, `out`.
    """

    options_type = ChannelStateSpaceOptions
    plan_role = "attention"
    declares_split = True
    gates = ("step_latent", "b", "c", "step")

    def __init__(self, options: ChannelStateSpaceOptions, builder: Builder) -> None:
        channels = builder.split(Axis("width", options.width), "any")
        latent = Axis("step_rank", options.step_rank)
        depth = Axis("state_size", options.state_size)
        self.widths = [latent.size, depth.size, depth.size]
        self.collective = builder.collective if channels.shard else None

        self.inputs = builder.matrix({"x": channels, "gate": channels}, builder.hidden, options.bias)
        activation = options.activation.kernel
        self.convolution = Convolution(channels, options.conv_taps, options.conv_bias, activation, builder)
        self.selection = builder.matrix({"step_latent": latent, "b": depth, "c": depth}, channels)
        normed = {"step_norm": latent, "b_norm": depth, "c_norm": depth} if options.selection_norm else {}
        self.norms = [builder.norm(role, whole(axis), options.selection_norm) for role, axis in normed.items()]
        self.step = builder.matrix({"step": channels}, latent, bias=True)
        self.log_rate = builder.vector("log_rate", channels, depth)
        self.feedthrough = builder.vector("feedthrough", channels)
        self.out = builder.matrix({"out": builder.hidden}, channels, options.bias)
        self.state = builder.slot(depth.size, channels.size)

    def forward(self, tracer: Tracer, x: Tensor) -> Tensor:
        inner, gate = tracer.linear(x, self.inputs).chunk(2, dim=-1)
        inner = self.convolution.forward(tracer, inner)
        latent, b, c = self._select(tracer, inner)
        step = tracer.linear(latent, self.step)
        mixed = tracer.new(*inner.shape)
        weights = (self.log_rate.data, self.feedthrough.data)
        tracer.run(ops.ChannelScan(tracer.batch, inner, b, c, step, *weights, self.state.data, mixed))
        tracer.mark("recurrence", mixed)
        return tracer.linear(tracer.mark("output_gate", tracer.activate(SILU.kernel, gate, mixed)), self.out)

    def _select(self, tracer: Tracer, inner: Tensor) -> list[Tensor]:
        """The latent vector of the steps, b and c."""
        selected = tracer.linear(inner, self.selection)
        if self.collective:  # each rank has projected only its own channels
            selected = self.collective.all_reduce(tracer, selected)
        parts = list(selected.split(self.widths, dim=-1))
        for norm, part in zip(self.norms, parts, strict=False):
            norm.forward(tracer, part, out=part)
        return parts
