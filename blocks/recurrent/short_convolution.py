"""A short convolution between two gates, as a mixer in its own right."""

from torch import Tensor

from specloom.blocks.core.block import Block
from specloom.blocks.core.builder import Builder
from specloom.blocks.core.options import Flag, Options
from specloom.blocks.recurrent.convolution import Convolution, Taps
from specloom.kernels import ops
from specloom.kernels.tracer import Tracer

_LINEAR = ops.Activation("identity")


class ShortConvolutionOptions(Options):
    conv_taps: Taps
    """Length of the causal convolution."""
    bias: Flag = False
    """Whether the projections and the convolution have biases."""


class ShortConvolution(Block[ShortConvolutionOptions]):
    """out(out_gate * conv(in_gate * x)), with no activation. Tensors: `in_gate`, `out_gate`, `x`, `conv`, `out`."""

    options_type = ShortConvolutionOptions
    plan_role = "attention"
    declares_split = True

    def __init__(self, options: ShortConvolutionOptions, builder: Builder) -> None:
        channels = builder.split(builder.hidden, "any")
        self.inputs = builder.matrix(
            dict.fromkeys(("in_gate", "out_gate", "x"), channels), builder.hidden, options.bias
        )
        self.convolution = Convolution(channels, options.conv_taps, options.bias, _LINEAR, builder)
        self.out = builder.matrix({"out": builder.hidden}, channels, options.bias)

    def forward(self, tracer: Tracer, x: Tensor) -> Tensor:
        in_gate, out_gate, inner = tracer.linear(x, self.inputs).chunk(3, dim=-1)
        mixed = self.convolution.forward(tracer, tracer.activate(_LINEAR, in_gate, inner))
        return tracer.linear(tracer.activate(_LINEAR, out_gate, mixed), self.out)
