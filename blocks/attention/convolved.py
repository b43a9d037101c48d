"""Compressed convolutional attention: queries and keys pass through two short convolutions."""

from typing import Annotated

import torch
import torch.nn.functional as F
from torch import Tensor

from specloom.blocks.attention.grouped_query import Heads
from specloom.blocks.attention.rope import Rope, RopeOptions
from specloom.blocks.attention.scores import Scorer, ScorerOptions
from specloom.blocks.core.block import Block
from specloom.blocks.core.builder import Builder
from specloom.blocks.core.options import Count, Draw, Flag, OptionError
from specloom.blocks.core.parameters import Axis
from specloom.kernels.tracer import Tracer

Taps = Annotated[Count, Draw(2, 3, 4)]
LEAST_LENGTH = torch.finfo(torch.float32).eps  # a shorter query or key is not scaled up any further


class ConvolvedAttentionOptions(ScorerOptions):
    heads: Heads
    """Query heads."""
    kv_heads: Annotated[Count, Draw(1, 2, 3)]
    """Key and value heads; they must divide `heads`."""
    head_dim: Annotated[Count, Draw(8, 16, 12, 24)]
    """Width of a head."""
    channel_taps: Taps
    """Length of the first convolution, which keeps channels apart."""
    head_taps: Taps
    """Length of the second, which mixes the channels of each head."""
    bias: Flag = False
    """Whether the projections have biases. The convolutions always do."""
    rope: RopeOptions | None = None
    """Rotary positions."""


class ConvolvedAttention(Block[ConvolvedAttentionOptions]):
    """Grouped-query attention whose queries and keys are convolved over time, and half of whose values lag a token.

    The mean of each query and its key is added to the convolved query, and the mean of those to the convolved key.
    Both are then scaled to a root mean square of 1, and each key head by a learned gain.

    Tensors: `q`, `k`, `v`, `v_delayed`, `channel_conv`, `head_conv`, `key_gain`, `out`.
    """

    options_type = ConvolvedAttentionOptions
    plan_role = "attention"
    declares_split = True

    def __init__(self, options: ConvolvedAttentionOptions, builder: Builder) -> None:
        self.options = options
        if options.heads % options.kv_heads:
            raise OptionError(f"{options.kv_heads} key heads do not divide {options.heads} heads", "kv_heads", "heads")
        if options.kv_heads * options.head_dim % 2:
            raise OptionError("the values cannot be halved", "kv_heads", "head_dim")
        q = Axis("heads", options.heads, options.head_dim, ("head_dim",))
        k = Axis("kv_heads", options.kv_heads, options.head_dim, ("head_dim",))
        half = Axis("kv_heads", k.size // 2, options=("head_dim",))
        channels = Axis("heads", q.size + k.size, options=("kv_heads", "head_dim"))
        self.widths = [channels.size, half.size, half.size]

        # The delayed values take their bias after the delay, so that the first token's are that bias.
        rows = {"q": q, "k": k, "v": half, "v_delayed": half}
        self.inputs = builder.matrix(rows, builder.hidden, ("q", "k", "v") if options.bias else ())
        self.delayed_bias = builder.vector("v_delayed", half, kind="bias") if options.bias else None
        head_taps = Axis("head_taps", options.head_taps)
        self.weights = [
            builder.table("channel_conv", channels, Axis("channel_taps", options.channel_taps)),
            builder.vector("channel_conv", channels, kind="bias"),
            builder.table("head_conv", Axis("head_dim", options.head_dim), head_taps, stack=channels),
            builder.vector("head_conv", channels, kind="bias"),
            builder.vector("key_gain", Axis("kv_heads", options.kv_heads)),
            *([self.delayed_bias] if self.delayed_bias else []),
        ]
        self.out = builder.matrix({"out": builder.hidden}, q, options.bias)
        self.history = builder.slot(max(1, options.channel_taps + options.head_taps - 2), sum(self.widths))
        self.rope = options.rope and Rope(options.rope, options.head_dim, builder)
        self.scorer = Scorer(options, Axis("heads", options.heads), options.head_dim**-0.5, builder)
        self.keys = self.scorer.pages(options.kv_heads, options.head_dim)
        self.values = self.scorer.pages(options.kv_heads, options.head_dim)

    def forward(self, tracer: Tracer, x: Tensor) -> Tensor:
        options = self.options
        weights = [array.data for array in self.weights]
        mixed = tracer.recur("convolved", self._convolved, self.history, tracer.linear(x, self.inputs), weights=weights)
        heads = mixed.unflatten(1, (-1, options.head_dim))
        q, k, v = heads.split([options.heads, options.kv_heads, options.kv_heads], dim=1)
        if self.rope:
            self.rope.rotate(tracer, q)
            self.rope.rotate(tracer, k)
        self.scorer.write(tracer, k, self.keys)
        self.scorer.write(tracer, v, self.values)
        return tracer.linear(self.scorer.attend(tracer, q, self.keys, self.values).flatten(1), self.out)

    def _convolved(
        self,
        history: Tensor,
        projected: Tensor,
        channel_conv: Tensor,
        channel_bias: Tensor,
        head_conv: Tensor,
        head_bias: Tensor,
        key_gain: Tensor,
        delayed_bias: Tensor | float = 0.0,
    ) -> tuple[Tensor, Tensor]:
        """The queries, keys and values side by side. `history` is the last rows of `projected` that came before."""
        options = self.options
        tokens = len(projected)
        rows = torch.cat([history, projected])
        qk, v, delayed = rows.split(self.widths, dim=1)
        convolved = F.conv1d(qk.T, channel_conv[:, None], channel_bias, groups=len(channel_conv))
        convolved = F.conv1d(convolved, head_conv, head_bias, groups=options.heads + options.kv_heads).T[-tokens:]

        plain_q, plain_k = self._by_group(qk[-tokens:])
        q, k = self._by_group(convolved)
        means = (plain_q + plain_k) / 2
        q = _unit_rms(q + means)
        k = _unit_rms(k + means.mean(2, keepdim=True)) * key_gain[:, None, None]
        parts = [q.flatten(1), k.flatten(1), v[-tokens:], delayed[-tokens - 1 : -1] + delayed_bias]
        return torch.cat(parts, dim=1), rows[tokens:]

    def _by_group(self, qk: Tensor) -> tuple[Tensor, Tensor]:
        """Queries as [tokens, kv_heads, group, head_dim], and keys as [tokens, kv_heads, 1, head_dim]."""
        options = self.options
        q, k = qk.unflatten(1, (-1, options.head_dim)).split([options.heads, options.kv_heads], dim=1)
        return q.unflatten(1, (options.kv_heads, -1)), k[:, :, None]


def _unit_rms(x: Tensor) -> Tensor:
    return F.normalize(x, dim=-1, eps=LEAST_LENGTH) * x.shape[-1] ** 0.5
