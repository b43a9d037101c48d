"""A short convolution that is added to its own input."""

import torch
from torch import Tensor

from specloom.blocks.core.block import Block
from specloom.blocks.core.builder import Builder
from specloom.blocks.core.options import Flag, Options, Scale
from specloom.blocks.core.parameters import Axis
from specloom.blocks.recurrent.convolution import Convolution, Taps
from specloom.kernels import ops
from specloom.kernels.tracer import Tracer


class SkipConvolutionOptions(Options):
    conv_taps: Taps
    """Length of the causal convolution."""
    scale: Scale = 1.0
    """Multiplies the sum."""
    gain: Flag = False
    """So does a learned number."""


class SkipConvolution(Block[SkipConvolutionOptions]):
    """scale * (x + conv(x)), depthwise. It suits the named `output` of another sublayer. Tensors: `conv`, `gain`."""

    options_type = SkipConvolutionOptions
    declares_split = True

    def __init__(self, options: SkipConvolutionOptions, builder: Builder) -> None:
        self.convolution = FixedTaps(builder.hidden, options.conv_taps, options.scale, builder)
        self.gain = builder.vector("gain", Axis("number", 1)) if options.gain else None

    def forward(self, tracer: Tracer, x: Tensor) -> Tensor:
        out = self.convolution.forward(tracer, x, x)
        if self.gain:
            tracer.run(ops.Activate(ops.Activation(), self.gain.data.expand(len(x), 1), out, out))
        return out


class FixedTaps:
    def __init__(self, channels: Axis, taps: int, scale: float, builder: Builder) -> None:
        self.scale = scale
        self.convolution = Convolution(channels, taps, False, ops.Activation(), builder)

    def forward(self, tracer: Tracer, x: Tensor, source: Tensor) -> Tensor:
        out = self.convolution.forward(tracer, x)
        tracer.run(ops.Add(out, x, out, self.scale, self.scale))
        return out


class DynamicTaps:
    """A projection of `source` adds to the taps of each unit of channels. The newest input's tap is stored first."""

    def __init__(self, channels: Axis, taps: int, scale: float, builder: Builder) -> None:
        self.scale = scale
        self.fixed = builder.table("fixed_taps", Axis("conv_taps", taps), channels)
        rows = Axis(channels.name, channels.count, taps, ("conv_taps",))
        self.projection = builder.matrix({"dynamic_taps": rows}, builder.hidden)
        self.window = builder.slot(taps - 1, channels.size)

    def forward(self, tracer: Tracer, x: Tensor, source: Tensor) -> Tensor:
        dynamic = tracer.linear(source, self.projection).unflatten(1, (-1, len(self.fixed.data)))
        return tracer.recur("DynamicConvolution", self._advance, self.window, x, dynamic, weights=[self.fixed.data])

    def _advance(self, window: Tensor, x: Tensor, dynamic: Tensor, fixed: Tensor) -> tuple[Tensor, Tensor]:
        history = torch.cat([window, x])
        taps = fixed.T + dynamic.repeat_interleave(x.shape[1] // dynamic.shape[1], dim=1)  # [T, channels, taps]
        convolved = (history.unfold(0, len(fixed), 1).flip(-1) * taps).sum(-1)
        return self.scale * (x + convolved), history[len(x) :]
