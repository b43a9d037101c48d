"""Differential attention: the difference of two attention maps over the same values."""

from typing import Annotated

import torch
from torch import Tensor

from specloom.blocks.attention.grouped_query import Heads
from specloom.blocks.attention.rope import Rope, RopeOptions
from specloom.blocks.attention.scores import Scorer, ScorerOptions
from specloom.blocks.core.block import Block
from specloom.blocks.core.builder import Builder
from specloom.blocks.core.norm import NormOverride
from specloom.blocks.core.options import Count, Draw, Flag, OptionError, Options, Real
from specloom.blocks.core.parameters import Axis
from specloom.kernels import ops
from specloom.kernels.tracer import Tracer

_LAMBDA_ROLES = ("lambda_q1", "lambda_k1", "lambda_q2", "lambda_k2")


class DifferentialAttentionOptions(Options):
    heads: Heads
    """Query heads. The first half makes the first map, and the second half the second."""
    kv_heads: Annotated[Count, Draw(2, 4, 6)]
    """Key heads, halved in the same way. A value is one head from each half, side by side."""
    head_dim: Annotated[Count, Draw(8, 16, 12, 24, 40)]
    """Width of a head."""
    bias: Flag = False
    """Whether the projections have biases."""
    rope: RopeOptions | None = None
    """Rotary positions."""
    lambda_init: Annotated[Real, Draw(0.2, 0.5, 0.8)]
    """Added to the weight of the second map. The result is multiplied by 1 - lambda_init."""


class DifferentialAttention(Block[DifferentialAttentionOptions]):
    """norm((first map - lambda * second map) @ v) for each pair of heads. The norm has no gain.

    lambda is exp(lambda_q1 . lambda_k1) - exp(lambda_q2 . lambda_k2) + lambda_init. Each rank holds the block whole.

    Tensors: `q`, `k`, `v`, `lambda_q1`, `lambda_k1`, `lambda_q2`, `lambda_k2`, `out`.
    """

    options_type = DifferentialAttentionOptions
    plan_role = "attention"
    declares_split = True

    def __init__(self, options: DifferentialAttentionOptions, builder: Builder) -> None:
        if options.kv_heads % 2:
            raise OptionError(f"{options.kv_heads} key heads cannot be halved", "kv_heads")
        if options.heads % options.kv_heads:
            raise OptionError(f"{options.kv_heads} key heads do not divide {options.heads} heads", "kv_heads", "heads")
        self.options = options
        width = options.head_dim
        q = Axis("heads", options.heads, width, ("head_dim",))
        kv = Axis("kv_heads", options.kv_heads, width, ("head_dim",))
        self.inputs = builder.matrix({"q": q, "k": kv, "v": kv}, builder.hidden, options.bias)
        self.lambdas = [builder.vector(role, Axis("head_dim", 1, width)) for role in _LAMBDA_ROLES]
        self.norm = builder.norm("out_norm", Axis("head_dim", 1, 2 * width), NormOverride(weight=False, bias=False))
        self.out = builder.matrix({"out": builder.hidden}, q, options.bias)
        self.rope = options.rope and Rope(options.rope, width, builder)
        self.scorer = Scorer(ScorerOptions(), Axis("heads", options.heads // 2), width**-0.5, builder)
        self.keys = [self.scorer.pages(options.kv_heads // 2, width) for _ in range(2)]
        self.values = self.scorer.pages(options.kv_heads // 2, 2 * width)

    def forward(self, tracer: Tracer, x: Tensor) -> Tensor:
        options = self.options
        heads = tracer.linear(x, self.inputs).unflatten(1, (-1, options.head_dim))
        q, k, v = heads.split([options.heads, options.kv_heads, options.kv_heads], dim=1)
        if self.rope:
            self.rope.rotate(tracer, q)
            self.rope.rotate(tracer, k)
        paired = tracer.formula("PairValues", _paired, v, shape=(len(x), options.kv_heads // 2, 2 * options.head_dim))
        self.scorer.write(tracer, paired, self.values)
        halves = []
        for queries, keys, pages in zip(q.chunk(2, dim=1), k.chunk(2, dim=1), self.keys, strict=True):
            self.scorer.write(tracer, keys, pages)
            halves.append(self.scorer.attend(tracer, queries, pages, self.values))
        vectors = [vector.data for vector in self.lambdas]
        mixed = tracer.mark("difference", tracer.formula("Difference", self._difference, *halves, *vectors))
        mixed = self.norm.forward(tracer, mixed, out=mixed).flatten(1)
        tracer.run(ops.Add(mixed, None, mixed, x_scale=1 - options.lambda_init))
        return tracer.linear(mixed, self.out)

    def _difference(self, first: Tensor, second: Tensor, q1: Tensor, k1: Tensor, q2: Tensor, k2: Tensor) -> Tensor:
        weight = (q1 * k1).sum().exp() - (q2 * k2).sum().exp() + self.options.lambda_init
        return first - weight * second


def _paired(v: Tensor) -> Tensor:
    return torch.cat(v.chunk(2, dim=1), dim=2)
