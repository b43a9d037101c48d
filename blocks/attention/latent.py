"""Attention whose keys and values are projections of one narrow vector a token."""

from typing import Annotated

import torch
from torch import Tensor

from specloom.blocks.attention.grouped_query import Heads
from specloom.blocks.attention.output_gate import GateSpan, OutputGate, OutputGateOptions
from specloom.blocks.attention.rope import Rope, RopeOptions
from specloom.blocks.attention.scores import Scorer, SparseScorerOptions
from specloom.blocks.core.block import Block
from specloom.blocks.core.builder import Builder
from specloom.blocks.core.cache_layout import Pages
from specloom.blocks.core.norm import NormOverride, OptionalNorm
from specloom.blocks.core.options import Count, Draw, Flag, Offset, OptionError, Scale, part
from specloom.blocks.core.parameters import Axis
from specloom.kernels import ops
from specloom.kernels.batch import PAGE_SIZE, Shape
from specloom.kernels.tracer import Tracer

MOST_EXPANDED = 2**27  # bytes of keys and values that the plain form holds at once
PLAIN_GAIN = 1.25  # how many times fewer multiply-adds it must have, since it also moves more memory


class LatentAttentionOptions(SparseScorerOptions):
    heads: Heads
    """Heads of queries, keys and values alike."""
    kv_rank: Annotated[Count, Draw(14, 9, 32, 21)]
    """Width of the latent vector that the keys and values come from."""
    q_rank: Annotated[Count | None, Draw(18, None, 11, 34)] = None
    """Width of a latent vector that the queries come from. Left out, they come from the input."""
    q_from_both: Flag = False
    """The queries, and any gate, come from that vector after its norm and before it, side by side."""
    key_dim: Annotated[Count, Draw(10, 5, 16)]
    """Channels of a query or key head that carry no position."""
    rope_dim: Annotated[Offset, Draw(8, 4, 12, 16)]
    """Further channels, which `rope` rotates. Those of the key are shared by all heads."""
    value_dim: Annotated[Count, Draw(6, 13, 20)]
    """Width of a value head."""
    bias: Flag = False
    """Whether `q_latent`, `kv_latent`, `k_rope` and `out` have biases."""
    latent_norm: NormOverride = NormOverride()
    """The norm on each latent vector."""
    q_scale: Scale = 1.0
    """Multiplies the queries."""
    kv_scale: Scale = 1.0
    """Multiplies the latent vector of the keys and values, after its norm."""
    k_rope_norm: OptionalNorm = None
    """A norm on the key's shared channels, before they rotate."""
    rope: RopeOptions | None = None
    """Rotary positions."""
    output_gate: Annotated[OutputGateOptions | None, part(over=GateSpan), Draw(False, True)] = None
    """A gate on the heads' outputs. It has no bias unless it says so."""


class LatentAttention(Block[LatentAttentionOptions]):
    """Multi-head latent attention. A token's memory is its latent vector and its rotary key, and no more.

    Decoding forms no keys or values: a head's query is taken back through `k` to meet the latent vectors, and their
    weighted sum goes on through `v`. A long run of one prompt forms them, a few heads at a time, which costs less.
    Scores are scaled by 1 / sqrt(key_dim + rope_dim).

    Tensors: `q_latent`, `q_norm`, `q`, `kv_latent`, `k_rope`, `kv_norm`, `k_rope_norm`, `k`, `v`, `gate`,
    `gate_bias`, `out`, `sinks`.
    With `select`, those that `attention` has. The indexer's queries come from the same vector as the attention's.
    """

    options_type = LatentAttentionOptions
    plan_role = "attention"
    gates = ("index_weights",)
    declares_split = True

    def __init__(self, options: LatentAttentionOptions, builder: Builder) -> None:
        self.options = options
        if options.rope and options.rope_dim % 2:
            raise OptionError(f"{options.rope_dim} channels cannot be rotated in pairs", "rope_dim")
        self.heads = builder.split(Axis("heads", options.heads))
        keys = builder.split(Axis("heads", options.heads, options.key_dim, ("key_dim",)))
        values = builder.split(Axis("heads", options.heads, options.value_dim, ("value_dim",)))
        queries = builder.split(
            Axis("heads", options.heads, options.key_dim + options.rope_dim, ("key_dim", "rope_dim"))
        )
        latent = Axis("kv_rank", 1, options.kv_rank)
        rows = {"kv_latent": latent}
        if options.rope_dim:
            rows["k_rope"] = Axis("rope_dim", 1, options.rope_dim)
        if options.q_rank:
            rows["q_latent"] = Axis("q_rank", 1, options.q_rank)
        self.entry_width = options.kv_rank + options.rope_dim

        self.inputs = builder.matrix(rows, builder.hidden, options.bias)
        self.q_norm = builder.norm("q_norm", rows["q_latent"], options.latent_norm) if options.q_rank else None
        source = rows.get("q_latent", builder.hidden)
        both = None
        if options.q_from_both:
            if not options.q_rank:
                raise OptionError("the queries have no latent vector", "q_from_both", "q_rank")
            both = Axis("q_rank", 2, options.q_rank)
        self.q = builder.matrix({"q": queries}, both or source)
        self.kv_norm = builder.norm("kv_norm", latent, options.latent_norm)
        self.k_rope_norm = None
        if options.k_rope_norm and options.rope_dim:
            self.k_rope_norm = builder.norm("k_rope_norm", rows["k_rope"], options.k_rope_norm)
        self.k = builder.per_head("k", keys, latent, transposed=True)
        self.v = builder.per_head("v", values, latent)
        self.gate = None
        if gate := options.output_gate:
            gated = values if gate.over == "per_channel" else self.heads
            self.gate_inputs = builder.matrix({"gate": gated}, both or builder.hidden, bool(gate.bias))
            self.gate = OutputGate(gate, self.heads, builder)
        self.out = builder.matrix({"out": builder.hidden}, values, options.bias)
        self.rope = Rope(options.rope, options.rope_dim, builder) if options.rope else None
        self.scorer = Scorer(options, self.heads, queries.unit**-0.5, builder)
        self.scorer.declare_selection(options.select, source, Axis("kv_heads", 1), self.rope)
        self.scorer.scale *= options.q_scale
        self.entries = self.scorer.pages(1, self.entry_width)
        builder.cache_layout.long_steps = True

    def forward(self, tracer: Tracer, x: Tensor) -> Tensor:
        projected = tracer.linear(x, self.inputs)
        self._store(tracer, projected[:, None, : self.entry_width])
        source = self.q_norm.forward(tracer, projected[:, self.entry_width :]) if self.q_norm else x
        self.scorer.select(tracer, x, source)
        gate_source = x
        if self.options.q_from_both:
            source = gate_source = _side_by_side(tracer, source, projected[:, self.entry_width :])
        q = tracer.linear(source, self.q).unflatten(1, (self.heads.count, -1))
        at_once = self._heads_to_expand(tracer)
        mixed = self._plain(tracer, q, at_once) if at_once else self._absorbed(tracer, q)
        values = tracer.mark("v", mixed).flatten(1)
        if self.gate:
            gate = tracer.linear(gate_source, self.gate_inputs)
            values = tracer.mark("output_gate", self.gate.forward(tracer, gate, values))
        return tracer.linear(values, self.out)

    def _store(self, tracer: Tracer, entry: Tensor) -> None:
        """`entry` is [tokens, 1, latent | rotary key]."""
        latent = entry[..., : self.options.kv_rank]
        rotary = entry[..., self.options.kv_rank :]
        self.kv_norm.forward(tracer, latent, out=latent)
        if self.options.kv_scale != 1:
            tracer.run(ops.Add(latent[:, 0], None, latent[:, 0], x_scale=self.options.kv_scale))
            tracer.mark("kv_scale", latent)
        if self.k_rope_norm:
            self.k_rope_norm.forward(tracer, rotary, out=rotary)
        if self.rope:
            self.rope.rotate(tracer, rotary)
        self.scorer.write(tracer, entry, self.entries)

    def _absorbed(self, tracer: Tracer, q: Tensor) -> Tensor:
        options = self.options
        queries = tracer.new(len(q), self.heads.count, self.entry_width)  # to match the entries in the pages
        tracer.linear(q[..., : options.key_dim], self.k, out=queries[..., : options.kv_rank])
        if options.rope_dim:
            rotary = q.flatten(0, 1)[:, options.key_dim :]
            tracer.run(ops.Add(rotary, None, queries.flatten(0, 1)[:, options.kv_rank :]))
        if self.rope:
            self.rope.rotate(tracer, queries[..., options.kv_rank :])
        mixed = self.scorer.attend(tracer, queries, self.entries, self.entries, options.kv_rank)
        return tracer.linear(mixed, self.v)

    def _plain(self, tracer: Tracer, q: Tensor, at_once: int) -> Tensor:
        tracer.fix_shape()  # `in_order` lies outside the workspace
        batch = tracer.batch
        if self.rope:
            self.rope.rotate(tracer, q[..., self.options.key_dim :])
        out = tracer.new(*q.shape[:2], self.options.value_dim)
        in_order = torch.arange(batch.shape.table_width, dtype=torch.int32, device=q.device)
        in_order = in_order.expand(batch.shape.sequences, -1)
        for first in range(0, self.heads.count, at_once):
            count = min(at_once, self.heads.count - first)
            with tracer.scope():
                keys = self._temporary_pages(tracer, count, q.shape[2])
                values = self._temporary_pages(tracer, count, out.shape[2])
                expand = ops.ExpandPages(
                    batch,
                    batch.page_tables[None],
                    self.entries.data,
                    self.k.layout,
                    self.v.layout,
                    first,
                    keys.data,
                    values.data,
                    self.entries.scales,
                )
                tracer.run(expand)
                self.scorer.attend_heads(tracer, q, in_order, keys, values, out, slice(first, first + count))
        return out

    def _temporary_pages(self, tracer: Tracer, heads: int, width: int) -> Pages:
        pages = Pages((heads, PAGE_SIZE, width))
        pages.data = tracer.new(tracer.batch.shape.table_width, *pages.shape, dtype=self.k.layout.dtype)
        return pages

    def _heads_to_expand(self, tracer: Tracer) -> int:
        """How many at a time the plain form takes, or 0 where the absorbed form is to be used.

        A step's shape does not say how its rows are divided. Among several sequences, one might have a single row.
        """
        if tracer.whole_sequences:
            return self.heads.count
        return tracer.choose(self._heads_at_once) if self.scorer.sees_all(tracer) else 0

    def _heads_at_once(self, shape: Shape) -> int:
        options = self.options
        if shape.sequences > 1:
            return 0
        # Multiply-adds for each head and each key.
        width = options.key_dim + options.rope_dim + options.value_dim
        plain = shape.tokens * width + options.kv_rank * (options.key_dim + options.value_dim)
        absorbed = shape.tokens * (self.entry_width + options.kv_rank)
        if PLAIN_GAIN * plain > absorbed:
            return 0
        return MOST_EXPANDED // (shape.table_width * PAGE_SIZE * width * self.k.layout.dtype.itemsize)


def _side_by_side(tracer: Tracer, first: Tensor, second: Tensor) -> Tensor:
    both = tracer.new(len(first), 2 * first.shape[1])
    for own, columns in zip((first, second), both.chunk(2, dim=1), strict=True):
        tracer.run(ops.Add(own, None, columns))
    return both
