"""Attention whose queries and output projections are those of experts."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from specloom.blocks.attention.rope import Rope, RopeOptions
from specloom.blocks.attention.scores import Scorer, ScorerOptions
from specloom.blocks.core.block import Block
from specloom.blocks.core.builder import Builder
from specloom.blocks.core.options import Count, Draw, Flag, Options
from specloom.blocks.core.parameters import Axis
from specloom.blocks.ffn.router import Router, RouterOptions
from specloom.kernels import ops
from specloom.kernels.tracer import Tracer


class ExpertAttentionOptions(Options):
    experts: Annotated[Count, Field(le=2**8), Draw(4, 6, 3, 8)]
    """How many experts there are."""
    router: RouterOptions
    """Chooses and weights them."""
    kv_heads: Annotated[Count, Field(le=2**16), Draw(2, 1, 3)]
    """Key and value heads, which all experts share. An expert has one query head for each."""
    head_dim: Annotated[Count, Draw(8, 16, 12, 24)]
    """Width of a head."""
    rope: RopeOptions | None = None
    """Rotary positions."""
    sum_bias: Flag = False
    """Whether the sum over experts has a bias."""


class ExpertAttention(Block[ExpertAttentionOptions]):
    """A mixture of attention heads: the weighted sum of what each chosen expert's queries find.

    Only the chosen experts attend, but every expert's projections are computed, so it suits a few experts.

    Tensors: `router`, `k`, `v`, `sum_bias`; and `q` and `out`, which are stacks.
    """

    options_type = ExpertAttentionOptions
    plan_role = "attention"
    declares_split = True

    def __init__(self, options: ExpertAttentionOptions, builder: Builder) -> None:
        self.options = options
        builder = builder.alone()
        experts = Axis("experts", options.experts)
        heads = Axis("kv_heads", options.kv_heads, options.head_dim, ("head_dim",))
        self.router = Router(options.router, experts, builder)
        self.q = builder.matrix({"q": heads}, builder.hidden, stack=experts)
        self.inputs = builder.matrix({"k": heads, "v": heads}, builder.hidden)
        self.out = builder.matrix({"out": builder.hidden}, heads, stack=experts)
        self.sum_bias = builder.vector("sum_bias", builder.hidden) if options.sum_bias else None
        self.rope = options.rope and Rope(options.rope, options.head_dim, builder)
        queries = Axis("heads", options.kv_heads * options.router.top_k)
        self.scorer = Scorer(ScorerOptions(), queries, options.head_dim**-0.5, builder)
        self.keys = self.scorer.pages(options.kv_heads, options.head_dim)
        self.values = self.scorer.pages(options.kv_heads, options.head_dim)

    def forward(self, tracer: Tracer, x: Tensor) -> Tensor:
        options = self.options
        ids, weights = self.router.forward(tracer, x)
        tracer.mark("router", weights)
        every_q = tracer.linear(x[:, None].expand(-1, options.experts, -1), self.q)
        q = tracer.new(len(x), options.kv_heads * options.router.top_k, options.head_dim)
        tracer.run(ops.Formula("ChosenQueries", self._chosen, (every_q, ids), q))
        k, v = tracer.linear(x, self.inputs).unflatten(1, (-1, options.head_dim)).chunk(2, dim=1)
        if self.rope:
            self.rope.rotate(tracer, q)
            self.rope.rotate(tracer, k)
        self.scorer.write(tracer, k, self.keys)
        self.scorer.write(tracer, v, self.values)
        mixed = self.scorer.attend(tracer, q, self.keys, self.values)

        by_expert = tracer.new(*every_q.shape)
        tracer.run(ops.Formula("WeightedHeads", self._by_expert, (mixed, ids, weights), by_expert))
        out = tracer.new(*x.shape)
        tracer.run(ops.Formula("SumExperts", lambda each: each.sum(1), (tracer.linear(by_expert, self.out),), out))
        if self.sum_bias:
            tracer.run(ops.Add(out, self.sum_bias.data.expand(out.shape), out))
        return out

    def _chosen(self, every_q: Tensor, ids: Tensor) -> Tensor:
        """[tokens, experts, width] to [tokens, heads, head_dim], where the heads of one key head are neighbours."""
        q = every_q.take_along_dim(ids.long()[..., None], dim=1)
        return q.unflatten(2, (self.options.kv_heads, -1)).transpose(1, 2).flatten(1, 2)

    def _by_expert(self, mixed: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """The other way, with each expert's weight, which is 0 if it was not chosen."""
        mixed = mixed.unflatten(1, (self.options.kv_heads, -1)).transpose(1, 2).flatten(2)
        is_chosen = ids[:, None] == torch.arange(self.options.experts, device=ids.device)[:, None]
        return (is_chosen * weights[:, None]) @ mixed
