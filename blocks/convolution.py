"""The short causal convolution of recurrent mixers."""

from typing import Annotated

from torch import Tensor

from specloom.blocks.options import Count, Draw
from specloom.blocks.parameters import Axis
from specloom.blocks.site import Site
from specloom.kernels import ops
from specloom.kernels.step import Step

Taps = Annotated[Count, Draw(4, 2, 3, 5)]


class Convolution:
    """Depthwise. Its window of earlier inputs lives in the sequence's slot."""

    def __init__(self, channels: Axis, taps: int, bias: bool, activation: ops.Activation, site: Site) -> None:
        self.activation = activation
        self.weight = site.vector("conv", channels, Axis("conv_taps", taps))
        self.bias = site.vector("conv", channels, kind="bias") if bias else None
        self.window = site.slot(taps - 1, channels.size)

    def forward(self, step: Step, x: Tensor) -> Tensor:
        out, bias = step.new(*x.shape), self.bias.data if self.bias else None
        step.run(ops.Convolve(step.batch, x, self.weight.data, bias, self.activation, self.window.data, out))
        return step.mark("conv", out)
