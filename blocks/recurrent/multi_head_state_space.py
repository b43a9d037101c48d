"""Several of Mamba-1's scans side by side, each of which selects from its own channels."""

from typing import Annotated

from torch import Tensor

from specloom.blocks.core.activation import SILU
from specloom.blocks.core.block import Block
from specloom.blocks.core.builder import Builder
from specloom.blocks.core.options import Count, Draw, OptionError
from specloom.blocks.core.parameters import Axis
from specloom.blocks.recurrent.channel_state_space import ScanOptions
from specloom.blocks.recurrent.convolution import Convolution
from specloom.kernels import ops
from specloom.kernels.tracer import Tracer


class MultiHeadStateSpaceOptions(ScanOptions):
    heads: Annotated[Count, Draw(2, 1, 3)]
    """Equal runs of channels, each with its own steps, `b` and `c`."""


class MultiHeadStateSpace(Block[MultiHeadStateSpaceOptions]):
    """`channel_state_space` with heads.

    Tensors: `x`, `gate`, `conv`, `feedthrough`, `out`. Stacked by head: `step_latent`, `b`, `c`, `step`, `log_rate`.
    """

    options_type = MultiHeadStateSpaceOptions
    plan_role = "attention"
    declares_split = True
    gates = ("step_latent", "b", "c", "step")

    def __init__(self, options: MultiHeadStateSpaceOptions, builder: Builder) -> None:
        if options.width % options.heads:
            raise OptionError(f"{options.heads} heads do not divide {options.width} channels", "heads", "width")
        channels = Axis("width", options.width)
        heads = Axis("heads", options.heads)
        head = Axis("width", options.width // options.heads, options=("heads",))
        latent = Axis("step_rank", options.step_rank)
        depth = Axis("state_size", options.state_size)
        self.widths = [latent.size, depth.size, depth.size]

        self.inputs = builder.matrix({"x": channels, "gate": channels}, builder.hidden, options.bias)
        activation = options.activation.kernel
        self.convolution = Convolution(channels, options.conv_taps, options.conv_bias, activation, builder)
        self.selection = builder.matrix({"step_latent": latent, "b": depth, "c": depth}, head, stack=heads)
        self.step = builder.matrix({"step": head}, latent, bias=True, stack=heads)
        self.log_rate = builder.table("log_rate", head, depth, stack=heads, transposed=True)
        self.feedthrough = builder.vector("feedthrough", Axis("heads", heads.size, head.size, ("width",)))
        self.out = builder.matrix({"out": builder.hidden}, channels, options.bias)
        self.states = [builder.slot(depth.size, head.size) for _ in range(heads.size)]

    def forward(self, tracer: Tracer, x: Tensor) -> Tensor:
        heads = len(self.states)
        inner, gate = tracer.linear(x, self.inputs).chunk(2, dim=-1)
        inner = self.convolution.forward(tracer, inner).unflatten(1, (heads, -1))
        latent, b, c = tracer.mark("selection", tracer.linear(inner, self.selection)).split(self.widths, dim=-1)
        step = tracer.linear(latent, self.step)
        mixed = tracer.new(*inner.shape)
        feedthrough = self.feedthrough.data.view(heads, -1)
        for head, state in enumerate(self.states):
            inputs = (inner[:, head], b[:, head], c[:, head], step[:, head])
            weights = (self.log_rate.data[head], feedthrough[head])
            tracer.run(ops.ChannelScan(tracer.batch, *inputs, *weights, state.data, mixed[:, head]))
        mixed = tracer.mark("recurrence", mixed.flatten(1))
        return tracer.linear(tracer.mark("output_gate", tracer.activate(SILU.kernel, gate, mixed)), self.out)
