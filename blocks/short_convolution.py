"""A short convolution between two gates, as a mixer in its own right."""

from torch import Tensor

from specloom.blocks.base import Block
from specloom.blocks.convolution import Convolution, Taps
from specloom.blocks.options import Flag, Options
from specloom.blocks.site import Site
from specloom.kernels import ops
from specloom.kernels.step import Step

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

    def __init__(self, options: ShortConvolutionOptions, site: Site) -> None:
        channels = site.split(site.hidden, "any")
        self.inputs = site.matrix(dict.fromkeys(("in_gate", "out_gate", "x"), channels), site.hidden, options.bias)
        self.convolution = Convolution(channels, options.conv_taps, options.bias, _LINEAR, site)
        self.out = site.matrix({"out": site.hidden}, channels, options.bias)

    def forward(self, step: Step, x: Tensor) -> Tensor:
        in_gate, out_gate, inner = step.linear(x, self.inputs).chunk(3, dim=-1)
        mixed = self.convolution.forward(step, step.activate(_LINEAR, in_gate, inner))
        return step.linear(step.activate(_LINEAR, out_gate, mixed), self.out)
