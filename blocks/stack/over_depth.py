"""Attention over depth: a sublayer's input is a softmax mixture of what earlier runs of layers have summed."""

from dataclasses import dataclass
from typing import Annotated, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from specloom.blocks.core.block import Block
from specloom.blocks.core.builder import Builder, whole
from specloom.blocks.core.named_values import Value
from specloom.blocks.core.norm import NormOverride
from specloom.blocks.core.options import Count, Draw, Flag, Offset, OptionError, Options, Width
from specloom.blocks.core.parameters import Axis
from specloom.kernels import ops
from specloom.kernels.tracer import Tracer

SOURCE_EPS = 1e-6


@dataclass(frozen=True)
class _Sources:
    values: tuple[Value, ...] = ()


def _sources(name: str, builder: Builder) -> tuple[Value, ...]:
    return (builder.values.find(name, _Sources) or _Sources()).values


class DepthAttentionOptions(Options):
    over: Annotated[Literal["current", "rewound"], Draw("current")] = "current"
    """The sources so far and the block's input, or the sources that the latest `depth_rewind` set aside."""
    close: Flag = False
    """The input then becomes a source. The stream should start anew, with a `skip_scale` of 0."""
    further: tuple[str, ...] = ()
    """Names for the results of more queries. The first query's result is the block's output."""
    rows: Count | None = None
    """How many queries `query` holds, if several sublayers name the same tensor."""
    first_row: Offset = 0
    """Where this block's queries then start."""


class DepthAttention(Block[DepthAttentionOptions]):
    """Attention residuals: a learned query weighs the sources, each normalised. With no source yet, it is its input.

    Tensors: `query`.
    """

    options_type = DepthAttentionOptions
    declares_split = True

    def __init__(self, options: DepthAttentionOptions, builder: Builder) -> None:
        width = builder.hidden.size
        self.with_input = options.over == "current"
        self.sources = _sources(options.over, builder)
        if not (self.sources or self.with_input):
            raise OptionError("no earlier sublayer is a depth_rewind", "over")
        self.rows = slice(options.first_row, options.first_row + 1 + len(options.further))
        rows = Axis("rows", options.rows or self.rows.stop)
        if self.rows.stop > rows.size:
            raise OptionError(f"its queries end at row {self.rows.stop} of {rows.size}", "rows", "first_row")
        self.queries = builder.table("query", rows, builder.hidden) if self.sources else None
        self.further = [builder.values.declare(name, width) for name in options.further]
        self.closed = None
        if options.close:
            earlier = _sources("current", builder)
            self.closed = Value(("source", builder.place), (width,))
            builder.values.put("current", _Sources((*earlier, self.closed)))

    def forward(self, tracer: Tracer, x: Tensor) -> Tensor:
        if self.queries:
            sources = [source.buffer(tracer) for source in self.sources]
            if self.with_input:
                sources.append(x)
            mixed = tracer.new(len(x), 1 + len(self.further), x.shape[1])
            tracer.run(ops.Formula("DepthAttention", _attend, (self.queries.data[self.rows], *sources), mixed))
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


class DepthRewindOptions(Options):
    to: Offset
    """The source to go back to, from 0."""


class DepthRewind(Block[DepthRewindOptions]):
    """Starts another pass over some layers. Its output is an earlier source of `depth_attention`, to take the
    stream's place. Only the sources before that one remain. Those after it, and the input, are set aside.
    """

    options_type = DepthRewindOptions
    declares_split = True

    def __init__(self, options: DepthRewindOptions, builder: Builder) -> None:
        sources = _sources("current", builder)
        if options.to >= len(sources):
            raise OptionError(f"there are only {len(sources)} sources", "to")
        self.start = sources[options.to]
        self.last = Value(("source", builder.place), (builder.hidden.size,))
        builder.values.put("current", _Sources(sources[: options.to]))
        builder.values.put("rewound", _Sources((*sources[options.to + 1 :], self.last)))

    def forward(self, tracer: Tracer, x: Tensor) -> Tensor:
        self.last.write(tracer, x)
        return _copy(tracer, self.start.buffer(tracer))


class MessageGateOptions(Options):
    message: str
    """The named value to take in."""
    rank: Width
    """Width of the gates' bottleneck."""


class MessageGate(Block[MessageGateOptions]):
    """(1 - tanh(forget(z))) * x + tanh(take(z)) * message, where z is `down` of the two, each normalised.

    Tensors: `down`, `forget`, `take`.
    """

    options_type = MessageGateOptions
    gates = ("down", "forget", "take")
    declares_split = True

    def __init__(self, options: MessageGateOptions, builder: Builder) -> None:
        hidden = builder.hidden
        self.message = builder.values.get(options.message, Value, "message")
        if self.message.shape != (hidden.size,):
            raise OptionError(f'"{options.message}" does not have the shape of the stream', "message")
        rank = Axis("rank", options.rank)
        self.norm = builder.norm("norms", whole(hidden), NormOverride(weight=False, bias=False))
        self.down = builder.matrix({"down": rank}, Axis(hidden.name, 2, hidden.size))
        self.up = builder.matrix({"forget": hidden, "take": hidden}, rank)

    def forward(self, tracer: Tracer, x: Tensor) -> Tensor:
        message = self.message.buffer(tracer)
        both = tracer.new(len(x), 2 * x.shape[1])
        for own, half in zip((x, message), both.chunk(2, dim=1), strict=True):
            self.norm.forward(tracer, own, out=half)
        forget, take = tracer.linear(tracer.linear(both, self.down), self.up).chunk(2, dim=1)
        tanh = ops.Activation("tanh")
        out = tracer.activate(tanh, take, message)
        tracer.run(ops.Add(out, tracer.activate(tanh, forget, x), out, y_scale=-1.0))
        tracer.run(ops.Add(out, x, out))
        return out
