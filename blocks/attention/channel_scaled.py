"""Attention with learned scales on its channels, as in a normalised transformer (nGPT)."""

from torch import Tensor

from specloom.blocks.attention.grouped_query import Attention, AttentionOptions
from specloom.blocks.core.builder import Builder
from specloom.blocks.core.options import OptionError, Scale
from specloom.blocks.core.parameters import Axis
from specloom.kernels import ops
from specloom.kernels.layouts import Array
from specloom.kernels.tracer import Tracer


class ChannelScaledAttentionOptions(AttentionOptions):
    query_gain_scale: Scale = 1.0
    """Multiplies `query_gain`, before it is squared."""
    gate_gain_scale: Scale = 1.0
    """Multiplies `gate_gain`, before it is squared."""


class ChannelScaledAttention(Attention):
    """`attention`, with the square of one learned vector on the rotated queries, and of another on the gate's logits.

    Tensors: those of `attention`, `query_gain` and `gate_gain`.
    """

    options_type = ChannelScaledAttentionOptions

    def __init__(self, options: ChannelScaledAttentionOptions, builder: Builder) -> None:
        if not options.output_gate:
            raise OptionError("this block needs an output gate", "output_gate")
        builder = builder.alone()
        super().__init__(options, builder)
        self.query_gain = builder.vector("query_gain", Axis("heads", self.widths["q"]))
        self.gate_gain = builder.vector("gate_gain", Axis("heads", self.widths["gate"]))
        self.query_gain_scale = options.query_gain_scale
        self.gate_gain_scale = options.gate_gain_scale

    def project(self, tracer: Tracer, x: Tensor) -> dict[str, Tensor]:
        parts = super().project(tracer, x)
        _times_square(tracer, parts["gate"], self.gate_gain, self.gate_gain_scale)
        tracer.mark("gate_gain", parts["gate"])
        return parts

    def _positioned(self, tracer: Tracer, role: str, x: Tensor) -> Tensor:
        heads = super()._positioned(tracer, role, x)
        if role == "q":
            _times_square(tracer, x, self.query_gain, self.query_gain_scale)
            tracer.mark("query_gain", x)
        return heads


def _times_square(tracer: Tracer, x: Tensor, gain: Array, scale: float) -> None:
    """In place. The gain is scaled first and in float32, since its square alone may be too small for 16 bits."""
    scaled = tracer.new(1, x.shape[1], dtype=gain.data.dtype)
    tracer.run(ops.Add(gain.data[None], None, scaled, x_scale=scale))
    tracer.run(ops.Activate(ops.Activation(), scaled, scaled, scaled))
    tracer.run(ops.Activate(ops.Activation(), scaled.expand(x.shape), x, x))
