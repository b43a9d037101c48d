"""Attention with a low-rank adapter on each projection of its input."""

from torch import Tensor

from specloom.blocks.attention.grouped_query import Attention, AttentionOptions
from specloom.blocks.core.builder import Builder
from specloom.blocks.core.options import Width
from specloom.blocks.core.parameters import Axis
from specloom.kernels import ops
from specloom.kernels.tracer import Tracer


class AdaptedAttentionOptions(AttentionOptions):
    adapter_rank: Width
    """Width within each adapter."""


class AdaptedAttention(Attention):
    """`attention`, with up(down(x)) added to each projection, so that layers which share the rest can still differ.

    Tensors: those of `attention`, and within `adapter`: `q_down`, `q_up`, and likewise for `k`, `v` and `gate`.
    """

    options_type = AdaptedAttentionOptions

    def __init__(self, options: AdaptedAttentionOptions, builder: Builder) -> None:
        builder = builder.alone()
        super().__init__(options, builder)
        rank = Axis("adapter_rank", options.adapter_rank)
        builder = builder.within("adapter")
        self.down = builder.matrix({f"{role}_down": rank for role in self.widths}, builder.input)
        self.ups = [builder.matrix({f"{role}_up": Axis("heads", width)}, rank) for role, width in self.widths.items()]

    def project(self, tracer: Tracer, x: Tensor) -> dict[str, Tensor]:
        parts = super().project(tracer, x)
        narrow = tracer.linear(x, self.down).chunk(len(parts), dim=1)
        for part, low, up in zip(parts.values(), narrow, self.ups, strict=True):
            tracer.run(ops.Add(part, tracer.linear(low, up), part))
        return parts
