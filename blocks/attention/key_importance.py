"""Attention in which each key has an importance of its own, whatever the query."""

from typing import Annotated

import torch
import torch.nn.functional as F
from torch import Tensor

from specloom.blocks.attention.grouped_query import Heads
from specloom.blocks.attention.rope import Rope, RopeOptions
from specloom.blocks.attention.select import top_blocks
from specloom.blocks.core.block import Block
from specloom.blocks.core.builder import Builder
from specloom.blocks.core.options import Count, Draw, Flag, OptionError, Options
from specloom.blocks.core.parameters import Axis
from specloom.kernels import ops
from specloom.kernels.batch import PAGE_SIZE
from specloom.kernels.tracer import Tracer


class ImportanceAttentionOptions(Options):
    heads: Heads
    """Query heads."""
    kv_heads: Annotated[Count, Draw(1, 2, 3, 4, 6)]
    """Key and value heads; they must divide `heads`."""
    head_dim: Annotated[Count, Draw(8, 16, 12, 24, 40)]
    """Width of a head."""
    bias: Flag = False
    """Whether the projections have biases."""
    rope: RopeOptions
    """Rotary positions."""
    budget: Annotated[Count, Draw(12, 4, 6, 24, span=True, ample=240)]
    """A query sees only so many keys: the most important up to its own. A tie goes to the earlier."""


class ImportanceAttention(Block[ImportanceAttentionOptions]):
    """Dynamic mask attention. A key's importance, exp(rate * softplus(importance(v))), is added to its scores.

    Each head's queries and keys are normalised.

    Tensors: `q`, `k`, `v`, `q_norm`, `k_norm`, `importance`, `rate`, `out`.
    """

    options_type = ImportanceAttentionOptions
    plan_role = "attention"
    gates = ("importance",)
    declares_split = True

    def __init__(self, options: ImportanceAttentionOptions, builder: Builder) -> None:
        if options.heads % options.kv_heads:
            raise OptionError(f"{options.kv_heads} key heads do not divide {options.heads} heads", "kv_heads", "heads")
        self.options = options
        q = Axis("heads", options.heads, options.head_dim, ("head_dim",))
        kv = Axis("kv_heads", options.kv_heads, options.head_dim, ("head_dim",))
        each = Axis("kv_heads", options.kv_heads)
        self.inputs = builder.matrix({"q": q, "k": kv, "v": kv}, builder.hidden, options.bias)
        self.q_norm = builder.norm("q_norm", q, shared=True)
        self.k_norm = builder.norm("k_norm", kv, shared=True)
        self.importance = builder.matrix({"importance": each}, kv, options.bias)
        self.rate = builder.vector("rate", each)
        self.out = builder.matrix({"out": builder.hidden}, q, options.bias)
        self.rope = Rope(options.rope, options.head_dim, builder)

        # A key has its importance as a further channel, and a query has 1 there.
        self.keys = builder.pages(kv.count, kv.unit + 1)
        self.values = builder.pages(kv.count, kv.unit)
        # It is stored apart too, for all heads together. A row of the identity then reads one head's.
        self.importances = builder.pages(1, kv.count)
        builder.cache_layout.budgets.add(options.budget)

    def forward(self, tracer: Tracer, x: Tensor) -> Tensor:
        options = self.options
        heads = tracer.linear(x, self.inputs).unflatten(1, (-1, options.head_dim))
        q, k, v = heads.split([options.heads, options.kv_heads, options.kv_heads], dim=1)
        for norm, own in ((self.q_norm, q), (self.k_norm, k)):
            self.rope.rotate(tracer, norm.forward(tracer, own, out=own))
        projected = tracer.linear(v.flatten(1), self.importance)
        importance = tracer.mark("importance", tracer.formula("Importance", _importance, projected, self.rate.data))

        wide_q = tracer.new(len(x), options.heads, options.head_dim + 1)
        wide_k = tracer.new(len(x), options.kv_heads, options.head_dim + 1)
        tracer.run(ops.Formula("WidenQueries", _widened_queries, (q,), wide_q))
        tracer.run(ops.Formula("WidenKeys", _widened_keys, (k, importance), wide_k))
        batch = tracer.batch
        table = batch.page_tables[None]
        for entry, pages in ((wide_k, self.keys), (v, self.values), (importance[:, None], self.importances)):
            tracer.run(ops.WritePages(batch, table, entry, pages.data, pages.scales))

        mixed = tracer.new(*q.shape)
        selects = batch.shape.table_width * PAGE_SIZE > options.budget
        attend = ops.Attend(
            batch,
            table,
            wide_q,
            self.keys.data,
            self.values.data,
            mixed,
            scale=1.0,
            key_scales=self.keys.scales,
            value_scales=self.values.scales,
            chosen=self._choose(tracer, importance) if selects else None,
            bfloat16_model=tracer.bfloat16_model,
        )
        tracer.run(attend)
        return tracer.linear(tracer.mark("scores", mixed).flatten(1), self.out)

    def _choose(self, tracer: Tracer, importance: Tensor) -> Tensor:
        tokens, kv_heads = importance.shape
        identities = tracer.new(tokens, kv_heads, kv_heads)
        tracer.run(ops.Formula("Identities", _identities, (importance,), identities))
        chosen = tracer.new(tokens, kv_heads, self.options.budget, dtype=torch.int32)
        top_blocks(tracer, identities, self.importances, chosen, rectified=False)
        return chosen


def _importance(projected: Tensor, rate: Tensor) -> Tensor:
    return (rate * F.softplus(projected)).exp()


def _widened_queries(q: Tensor) -> Tensor:
    return F.pad(q * q.shape[-1] ** -0.5, (0, 1), value=1.0)


def _widened_keys(k: Tensor, importance: Tensor) -> Tensor:
    return torch.cat([k, importance[..., None]], dim=-1)


def _identities(rows: Tensor) -> Tensor:
    return torch.ones_like(rows).diag_embed()
