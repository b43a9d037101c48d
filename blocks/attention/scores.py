"""The core that every kind of attention shares: which keys are visible, and how they are scored."""

from dataclasses import replace
from typing import Annotated, Literal

import torch
from torch import Tensor

from specloom.blocks.attention.distance_buckets import DistanceBuckets
from specloom.blocks.attention.rope import Rope
from specloom.blocks.attention.select import Indexer, Selection, SelectOptions
from specloom.blocks.core.builder import Builder
from specloom.blocks.core.cache_layout import Pages
from specloom.blocks.core.inputs import SPANS, TILES, WINDOW_SPANS
from specloom.blocks.core.options import (
    Cap,
    Count,
    Draw,
    Flag,
    Offset,
    OptionError,
    Options,
    Positive,
    Real,
    Scale,
    part,
)
from specloom.blocks.core.parameters import Axis
from specloom.kernels import ops
from specloom.kernels.tracer import Tracer

Sight = Literal["earlier", "all", "tile"]


class AlibiOptions(Options):
    """Lowers each score in proportion to the distance of its key, with a slope for each head."""

    max_exponent: Annotated[Positive, Draw(8, 4)] = 8.0
    """The slopes fall geometrically, to 2 ** -max_exponent."""
    scaled: Flag = False
    """The term is multiplied by the scores' scale too."""
    bfloat16: Flag = False
    """Round each slope, and its product with the key's position, to bfloat16."""

    def slopes(self, heads: int) -> Tensor:
        """A series for the largest power of two of heads; the others take the points halfway between."""
        series = 1 << (heads.bit_length() - 1)
        steps = torch.cat([torch.arange(1, series + 1), torch.arange(heads - series) + 0.5]).double()
        return (2 ** (-self.max_exponent * steps / series)).float()


class TemperatureOptions(Options):
    """Multiplies each query by 1 + gain * log(1 + (position + offset) // period)."""

    gain: Annotated[Real, Draw(0.3, 0.1, 0.8)]
    """How fast it grows."""
    period: Annotated[Count, Draw(4, 3, 16, span=True)]
    """Positions between its steps."""
    offset: Annotated[Offset, Draw(0, 1)] = 0
    """Added to the position."""
    form: Annotated[Literal["log", "power"], Draw("log", "power")] = "log"
    """`power` multiplies by (1 + (position + offset) / period) ** gain instead, which has no steps."""

    def applied(self, q: Tensor, positions: Tensor) -> Tensor:
        if self.form == "power":
            return q * ((1 + (positions + self.offset) / self.period) ** self.gain)[:, None, None]
        return q * (1 + self.gain * ((positions + self.offset) // self.period).float().log1p())[:, None, None]


class ScoreOptions(Options):
    """Shapes the scores before the softmax."""

    scale: Annotated[Positive | None, Draw(0.3, 0.15, 0.55)] = None
    """Multiplies q . k. Left out, 1 / sqrt(head_dim)."""
    factor: Scale = 1.0
    """Multiplies that scale."""
    temperature: TemperatureOptions | None = None
    """A further factor that grows with the query's position."""
    soft_cap: Cap = None
    """Scores become cap * tanh(scores / cap)."""
    alibi: Annotated[AlibiOptions | None, part(), Draw(False, True)] = None
    """A penalty on distance."""
    sinks: Flag = False
    """A learned score for each head that joins the softmax and has no value."""


class ScorerOptions(Options):
    window: Annotated[Count | None, Draw(None, 4, 2, 7, 16, 17, span=True)] = None
    """How many keys a query sees, its own included. Left out, all before it."""
    chunk: Annotated[Count | None, Draw(None, 4, 7, 16, span=True)] = None
    """A query sees only the keys of its own run of this many positions."""
    scores: ScoreOptions = ScoreOptions()
    """Shapes the scores before the softmax."""


class SparseScorerOptions(ScorerOptions):
    select: SelectOptions | None = None
    """A query sees only the keys that an indexer picks."""


class Scorer:
    def __init__(
        self, options: ScorerOptions, heads: Axis, scale: float, builder: Builder, sees: Sight = "earlier"
    ) -> None:
        self.options = options
        self.sees = sees
        self.buckets: DistanceBuckets | None = None
        self.builder = builder
        scores = options.scores
        self.scale = (scores.scale or scale) * scores.factor
        self.group = min(filter(None, (options.window, options.chunk)), default=None)
        if sees != "earlier":
            if options.chunk or scores.alibi:
                raise OptionError("a chunk and alibi are for earlier keys alone", "sees", "chunk", "scores.alibi")
            self.group = None
            builder.cache_layout.both_ways = True
        self.sinks = builder.vector("sinks", heads) if scores.sinks else None
        self.indexer: Indexer | None = None
        self.selection: Selection | None = None
        self.slopes = None
        if alibi := scores.alibi:
            self.slope_scale = self.scale if alibi.scaled else 1.0
            folded = 1.0 if alibi.bfloat16 else self.slope_scale  # rounding comes before the scale
            (own,) = heads.runs
            count = heads.unsplit.count
            self.slopes = builder.constant((alibi, count, own, folded), lambda: alibi.slopes(count)[own] * folded)

    def declare_selection(self, select: SelectOptions | None, source: Axis, kv_heads: Axis, rope: Rope | None) -> None:
        """Builds the indexer that `select` asks for, or finds the earlier one. Its queries come from `source`."""
        if select is None:
            return
        if self.sees != "earlier":
            raise OptionError("an indexer picks among earlier keys alone", "select", "sees")
        if self.group or self.slopes:
            message = "an indexer cannot be combined with a window, a chunk or alibi"
            raise OptionError(message, "select", "window", "chunk", "scores.alibi")
        if not select.reuse:
            self.indexer = Indexer(select, source, kv_heads, rope, self.builder)
        self.selection = self.builder.values.get("selection", Selection, "select.reuse")
        if self.selection.blocks.shape[0] not in (1, kv_heads.count):
            raise OptionError("the earlier layer chose keys for other key heads", "select.reuse", "kv_heads")

    def select(self, tracer: Tracer, x: Tensor, source: Tensor) -> None:
        """Comes before `attend`. The indexer's keys come from `x`."""
        if self.indexer:
            with tracer.scope():
                self.indexer.forward(tracer, x, source)

    def sees_all(self, tracer: Tracer) -> bool:
        """Whether each query of this step sees every key up to its own."""
        return self.group is None and not (self.selection and self.selection.needed(tracer))

    def pages(self, heads: int, width: int) -> Pages:
        return self.builder.pages(heads, width, self.group)

    def write(self, tracer: Tracer, x: Tensor, pages: Pages) -> None:
        tracer.run(ops.WritePages(tracer.batch, tracer.batch.page_tables[self.group], x, pages.data, pages.scales))

    def attend(self, tracer: Tracer, q: Tensor, keys: Pages, values: Pages, width: int | None = None) -> Tensor:
        """With a `width`, only so many channels of each value count."""
        out = tracer.new(*q.shape[:2], width or values.shape[-1])
        self.attend_heads(tracer, q, tracer.batch.page_tables[self.group], keys, values, out)
        return tracer.mark("scores", out)

    def attend_heads(
        self,
        tracer: Tracer,
        q: Tensor,
        table: Tensor,
        keys: Pages,
        values: Pages,
        out: Tensor,
        heads: slice = slice(None),
    ) -> None:
        """For those `heads` of `q` and `out` alone, over pages that `table` lists."""
        scores = self.options.scores
        q = q[:, heads]
        if scores.temperature:
            q = tracer.formula("Temperature", scores.temperature.applied, q, tracer.batch.positions)
        attend = ops.Attend(
            tracer.batch,
            table,
            q,
            keys.data,
            values.data[..., : out.shape[2]],
            out[:, heads],
            self.scale,
            window=self.options.window,
            chunk=self.options.chunk,
            soft_cap=scores.soft_cap,
            slopes=self.slopes.data[heads] if self.slopes else None,
            sinks=self.sinks.data[heads] if self.sinks else None,
            key_scales=keys.scales,
            value_scales=values.scales,
            both_ways=self.sees == "all",
            spans=self._spans(tracer),
            bfloat16_model=tracer.bfloat16_model,
        )
        if self.buckets:
            attend = replace(attend, distance_bias=self.buckets.biases(tracer), bias_ahead=self.buckets.ahead)
        if (selection := self.selection) and selection.needed(tracer):
            attend = replace(attend, chosen=selection.blocks.buffer(tracer), block=selection.block)
        if scores.alibi and scores.alibi.bfloat16:
            attend = ops.AttendRounded(**vars(attend), slope_scale=self.slope_scale)
        tracer.run(attend)

    def _spans(self, tracer: Tracer) -> Tensor | None:
        if self.sees == "tile":
            name = TILES
        elif self.options.window and tracer.has(WINDOW_SPANS):
            name = WINDOW_SPANS
        elif tracer.has(SPANS):
            name = SPANS
        else:
            return None
        return tracer.given(name, 2, dtype=torch.int32)
