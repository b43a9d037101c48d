"""The short causal convolution of recurrent mixers."""

from typing import Annotated

from torch import Tensor

from specloom.blocks.core.builder import Builder
from specloom.blocks.core.options import Count, Draw
from specloom.blocks.core.parameters import Axis
from specloom.kernels import ops
from specloom.kernels.tracer import Tracer

Taps = Annotated[Count, Draw(4, 2, 3, 5)]


class Convolution:
    """Depthwise. Its window of earlier inputs lives in the sequence's slot.

    Plug-ins use it, so its arguments keep the names `site` and `step`.
    """

    def __init__(self, channels: Axis, taps: int, bias: bool, activation: ops.Activation, site: Builder) -> None:
        self.activation = activation
        self.weight = site.vector("conv", channels, Axis("conv_taps", taps))
        self.bias = site.vector("conv", channels, kind="bias") if bias else None
        self.window = site.slot(taps - 1, channels.size)

    def forward(self, step: Tracer, x: Tensor) -> Tensor:
        out = step.new(*x.shape)
        bias = self.bias.data if self.bias else None
        step.run(ops.Convolve(step.batch, x, self.weight.data, bias, self.activation, self.window.data, out))
        return step.mark("conv", out)
