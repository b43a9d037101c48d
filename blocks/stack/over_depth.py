"""Attention over depth: a sublayer's input is a softmax mixture of what earlier runs of layers have summed."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from specloom.blocks.core.block import Block
from specloom.blocks.core.builder import Builder
from specloom.blocks.core.named_values import Value
from specloom.blocks.core.options import Flag, Options
from specloom.blocks.core.parameters import Axis
from specloom.kernels import ops
from specloom.kernels.tracer import Tracer

SOURCE_EPS = 1e-6


@dataclass(frozen=True)
class _Sources:
    values: tuple[Value, ...] = ()


class DepthAttentionOptions(Options):
    close: Flag = False
    """The input then becomes a source. The stream should start anew, with a `skip_scale` of 0."""
    further: tuple[str, ...] = ()
    """Names for the results of more queries. The first query's result is the block's output."""


class DepthAttention(Block[DepthAttentionOptions]):
    """Attention residuals: a learned query weighs the earlier sources and the input, each normalised.

    With no source yet, it passes its input on.

    Tensors: `query`.
    """

    options_type = DepthAttentionOptions
    declares_split = True

    def __init__(self, options: DepthAttentionOptions, builder: Builder) -> None:
        width = builder.hidden.size
        self.sources = (builder.values.find("sources", _Sources) or _Sources()).values
        rows = Axis("further", 1 + len(options.further))
        self.queries = builder.table("query", rows, builder.hidden) if self.sources else None
        self.further = [builder.values.declare(name, width) for name in options.further]
        self.closed = None
        if options.close:
            self.closed = Value(("source", builder.place), (width,))
            builder.values.put("sources", _Sources((*self.sources, self.closed)))

    def forward(self, tracer: Tracer, x: Tensor) -> Tensor:
        if self.queries:
            sources = [source.buffer(tracer) for source in self.sources]
            mixed = tracer.new(len(x), 1 + len(self.further), x.shape[1])
            tracer.run(ops.Formula("DepthAttention", _attend, (self.queries.data, *sources, x), mixed))
            first, *others = mixed.unbind(1)
        else:
            first, *others = [x] * (1 + len(self.further))
        for value, result in zip(self.further, others, strict=True):
            value.write(tracer, result)
        if self.closed:
            self.closed.write(tracer, x)
        return _copy(tracer, first)


def _attend(queries: Tensor, *sources: Tensor) -> Tensor:
    """[tokens, queries, hidden]."""
    width = queries.shape[1]
    keys = F.rms_norm(torch.stack(sources, dim=1), (width,), eps=SOURCE_EPS)
    return (queries @ keys.mT * width**-0.5).softmax(-1) @ keys


def _copy(tracer: Tracer, x: Tensor) -> Tensor:
    out = tracer.new(*x.shape)
    tracer.run(ops.Add(x, None, out))
    return out
