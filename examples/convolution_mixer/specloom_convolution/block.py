"""A mixer that looks a few tokens back."""

from typing import Annotated

from torch import Tensor

from specloom.experimental import ActivationField, Axis, Block, Convolution, Count, Draw, Options, Site, Step, Width


class ConvolutionMixerOptions(Options):
    width: Width
    """Channels of the convolution."""
    taps: Annotated[Count, Draw(3, 2, 6)]
    """How many tokens it spans."""
    activation: ActivationField
    """Applied after it."""


class ConvolutionMixer(Block[ConvolutionMixerOptions]):
    """out(activation(conv(in(x)))). Tensors: `in`, `conv`, `out`."""

    options_type = ConvolutionMixerOptions

    def __init__(self, options: ConvolutionMixerOptions, site: Site) -> None:
        width = Axis("width", options.width)
        self.inputs = site.matrix({"in": width}, site.hidden)
        self.convolution = Convolution(width, options.taps, True, options.activation.kernel, site)
        self.out = site.matrix({"out": site.hidden}, width)

    def forward(self, step: Step, x: Tensor) -> Tensor:
        return step.linear(self.convolution.forward(step, step.linear(x, self.inputs)), self.out)
