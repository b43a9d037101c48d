"""What the latest few tokens add to the residual streams."""

from dataclasses import replace
from typing import Annotated

from pydantic import Field
from torch import Tensor

from specloom.blocks.core.block import Block
from specloom.blocks.core.builder import Builder
from specloom.blocks.core.norm import NormOverride
from specloom.blocks.core.options import Count, Draw, Options
from specloom.blocks.core.parameters import Axis
from specloom.blocks.ngram.hashed_table import HashedTable, HashedTableOptions
from specloom.kernels import ops
from specloom.kernels.layouts import Array
from specloom.kernels.tracer import Tracer

MATCH_FLOOR = 1e-6  # under the gate's square root, which is infinitely steep at 0


class NgramEmbeddingOptions(Options):
    table: HashedTableOptions
    """How n-grams pick rows."""
    conv_taps: Annotated[Count, Field(le=16), Draw(4, 2, 3)]
    """Weights of the causal convolution."""
    conv_dilation: Annotated[Count, Field(le=16), Draw(1, 3, 2)] = 1
    """Tokens from one of its taps to the next."""
    norms: NormOverride = NormOverride()
    """Those on each stream's query and key, and before the convolution."""


class NgramEmbedding(Block[NgramEmbeddingOptions]):
    """Rows of a hashed table give a value, which each stream takes as far as it matches its key: g + silu(conv(g)).

    With several streams, its sublayer is `direct`. A large table stays on disk.
    Tensors: `table`, `multipliers`, `sizes`, `offsets`, `k`, `v`, `q_norm`, `k_norm`, `conv_norm`, `conv`.
    """

    options_type = NgramEmbeddingOptions
    plan_role = "mlp"
    declares_split = True

    def __init__(self, options: NgramEmbeddingOptions, builder: Builder) -> None:
        streams = replace(builder.streams, count=builder.hidden.size // builder.streams.unit)
        self.width = streams.unit
        self.table = HashedTable(options.table, builder)
        rows = {"k": streams, "v": replace(streams, count=1)}
        self.inputs = builder.matrix(rows, Axis("table.width", options.table.width))
        self.q_norm = builder.norm("q_norm", streams, options.norms)
        self.k_norm = builder.norm("k_norm", streams, options.norms)
        self.conv_norm = builder.norm("conv_norm", streams, options.norms)
        self.taps = _dilated_taps(streams, options.conv_taps, options.conv_dilation, builder)
        self.window = builder.slot(self.taps.shape[0] - 1, streams.size)

    def forward(self, tracer: Tracer, x: Tensor) -> Tensor:
        k, v = tracer.linear(self.table.forward(tracer), self.inputs).split([x.shape[1], self.width], dim=1)
        q = self.q_norm.forward(tracer, x)
        self.k_norm.forward(tracer, k, out=k)
        gated = tracer.new(*x.shape)
        tracer.run(ops.MatchGate(self._apart(q), self._apart(k), v, MATCH_FLOOR, self._apart(gated)))
        tracer.mark("gated", gated)

        normed = self.conv_norm.forward(tracer, gated)
        out = tracer.new(*x.shape)
        silu = ops.Activation("silu")
        tracer.run(ops.Convolve(tracer.batch, normed, self.taps.data, None, silu, self.window.data, out))
        tracer.mark("conv", out)
        tracer.run(ops.Add(out, gated, out))
        return out

    def _apart(self, x: Tensor) -> Tensor:
        return x.unflatten(1, (-1, self.width))


def _dilated_taps(channels: Axis, taps: int, dilation: int, builder: Builder) -> Array:
    """With zeros between them, so that the plain convolution serves."""
    array = Array(((taps - 1) * dilation + 1, channels.size))
    builder.weights.vectors.append(array)

    def write(index: int, first: int, values: Tensor) -> None:
        array.data[::dilation, first : first + len(values)] = values.float().T

    builder.declare("conv", "weight", channels, Axis("conv_taps", taps), None, write, array)
    return array
