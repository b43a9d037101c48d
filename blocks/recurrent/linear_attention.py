"""Linear attention in which each head forgets at a fixed rate, as in lightning attention."""

import math
from typing import Annotated

import torch
from torch import Tensor

from specloom.blocks.core.activation import SILU, ActivationField
from specloom.blocks.core.block import Block
from specloom.blocks.core.builder import Builder, whole
from specloom.blocks.core.norm import NormOverride
from specloom.blocks.core.options import Count, Draw, Options, Positive
from specloom.blocks.core.parameters import Axis
from specloom.kernels import ops
from specloom.kernels.tracer import Tracer


class DecayingLinearAttentionOptions(Options):
    heads: Annotated[Count, Draw(4, 2, 6, 3)]
    """Heads, each with a state of [head_dim, head_dim]."""
    head_dim: Annotated[Count, Draw(8, 6, 16, 20)]
    """Width of a query, key or value head."""
    activation: ActivationField = SILU
    """Applied to q, k and v."""
    rate_scale: Annotated[Positive, Draw(1.0, 0.6, 1.7)] = 1.0
    """Head h, counted from 1, keeps exp(-rate_scale * 2 ** (-8 * h / heads)) of its state at each token."""
    out_norm: NormOverride = NormOverride()
    """The norm across all the heads' outputs."""


class DecayingLinearAttention(Block[DecayingLinearAttentionOptions]):
    """q @ S, where S is a decaying sum of outer(k, v), before a norm and a sigmoid gate.

    Tensors: `q`, `k`, `v`, `gate`, `out_norm`, `out`.
    """

    options_type = DecayingLinearAttentionOptions
    plan_role = "attention"
    declares_split = True  # the norm spans every head, so each rank holds them all

    def __init__(self, options: DecayingLinearAttentionOptions, builder: Builder) -> None:
        self.options = options
        self.activation = options.activation.kernel
        heads = options.heads
        inner = Axis("heads", heads, options.head_dim, ("head_dim",))
        self.inputs = builder.matrix(dict.fromkeys(("q", "k", "v", "gate"), inner), builder.hidden)
        self.norm = builder.norm("out_norm", whole(inner), options.out_norm)
        self.out = builder.matrix({"out": builder.hidden}, inner)
        self.log_rate = builder.constant(("log rates", heads, options.rate_scale), self._log_rates)
        self.zeros = builder.constant(("zeros", heads), lambda: torch.zeros(heads))
        self.state = builder.slot(heads, options.head_dim, options.head_dim)

    def forward(self, tracer: Tracer, x: Tensor) -> Tensor:
        width = self.options.heads * self.options.head_dim
        qkv, gate = tracer.linear(x, self.inputs).split([3 * width, width], dim=-1)
        activated = tracer.mark("activation", tracer.activate(self.activation, qkv))
        q, k, v = activated.unflatten(1, (-1, self.options.head_dim)).chunk(3, dim=1)
        out = tracer.new(*v.shape)
        # This is the selective scan, with every step held to 1 and nothing fed through.
        zeros = self.zeros.data
        steps = zeros.expand(len(x), -1)
        weights = (self.log_rate.data, zeros, zeros)
        tracer.run(ops.Scan(tracer.batch, v, k, q, steps, *weights, self.state.data, out, step_range=(1.0, 1.0)))
        mixed = tracer.mark("recurrence", out.flatten(1))
        self.norm.forward(tracer, mixed, out=mixed, gate=gate, gate_activation=ops.Activation("sigmoid"))
        return tracer.linear(mixed, self.out)

    def _log_rates(self) -> Tensor:
        exponents = -8 * torch.arange(1, self.options.heads + 1, dtype=torch.float32) / self.options.heads
        return math.log(self.options.rate_scale) + math.log(2) * exponents
