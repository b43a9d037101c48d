"""A DeltaNet whose state decays at a rate of its own for each channel of a key, as in Kimi delta attention."""

from typing import Annotated

from pydantic import Field
from torch import Tensor

from specloom.blocks.core.activation import SILU, ActivationField
from specloom.blocks.core.block import Block
from specloom.blocks.core.builder import Builder
from specloom.blocks.core.norm import NormOverride
from specloom.blocks.core.options import Count, Draw, Options, Real
from specloom.blocks.core.parameters import Axis
from specloom.blocks.core.sharding import end_to_end
from specloom.blocks.recurrent.convolution import Convolution, Taps
from specloom.kernels import ops
from specloom.kernels.layouts import Matrix
from specloom.kernels.tracer import Tracer

Rank = Annotated[Count | None, Draw(None, 7, 18)]


class ChannelDeltaNetOptions(Options):
    heads: Annotated[Count, Draw(4, 2, 6, 3)]
    """Heads, each with a state of [head_dim, head_dim]."""
    head_dim: Annotated[Count, Draw(8, 5, 16, 19)]
    """Width of a query, key or value head."""
    conv_taps: Taps
    """Length of the causal convolution over q, k and v."""
    activation: ActivationField = SILU
    """Applied after the convolution."""
    decay_rank: Rank = None
    """Width of a latent vector that `decay` comes from. Left out, it comes from the input."""
    gate_rank: Rank = None
    """The same for `gate`."""
    log_decay_floor: Annotated[Annotated[Real, Field(lt=0)] | None, Draw(None, -5.0, -0.7)] = None
    """The log of a token's decay is floor * sigmoid(rate * decay). Left out, it is -rate * softplus(decay)."""
    out_norm: NormOverride = NormOverride()
    """The norm on each head's output."""


class ChannelDeltaNet(Block[ChannelDeltaNetOptions]):
    """The delta rule with a decay for each channel, after a short convolution and before a norm and a sigmoid gate.

    Tensors: `q`, `k`, `v`, `beta`, `decay_latent`, `decay`, `gate_latent`, `gate`, `conv`, `log_rate`, `decay_bias`,
    `out_norm`, `out`.
    """

    options_type = ChannelDeltaNetOptions
    plan_role = "attention"
    declares_split = True
    gates = ("beta", "decay_latent")

    def __init__(self, options: ChannelDeltaNetOptions, builder: Builder) -> None:
        self.options = options
        heads = builder.split(Axis("heads", options.heads))
        inner = builder.split(Axis("heads", options.heads, options.head_dim, ("head_dim",)))
        channels = end_to_end("channels", [inner] * 3, ("heads", "head_dim"))

        rows = {"q": inner, "k": inner, "v": inner}
        self.from_latent: dict[str, Matrix] = {}
        for role, rank in (("gate", options.gate_rank), ("decay", options.decay_rank)):
            if rank:
                latent = rows[f"{role}_latent"] = Axis(f"{role}_rank", rank)
                self.from_latent[role] = builder.matrix({role: inner}, latent)
            else:
                rows[role] = inner
        rows["beta"] = heads
        self.widths = [channels.size, *(axis.size for axis in list(rows.values())[3:])]

        self.inputs = builder.matrix(rows, builder.hidden)
        self.convolution = Convolution(channels, options.conv_taps, False, options.activation.kernel, builder)
        self.log_rate = builder.vector("log_rate", heads)
        self.decay_bias = builder.vector("decay_bias", inner)
        self.norm = builder.norm("out_norm", inner, options.out_norm, shared=True)
        self.out = builder.matrix({"out": builder.hidden}, inner)
        self.state = builder.slot(heads.count, options.head_dim, options.head_dim)

    def forward(self, tracer: Tracer, x: Tensor) -> Tensor:
        by_head = (-1, self.options.head_dim)
        qkv, gate, decay, beta = tracer.linear(x, self.inputs).split(self.widths, dim=-1)
        q, k, v = self.convolution.forward(tracer, qkv).unflatten(1, by_head).chunk(3, dim=1)
        decay = self._widen(tracer, "decay", decay).unflatten(1, by_head)
        mixed = tracer.new(*v.shape)
        rates = (self.log_rate.data, self.decay_bias.data.view(by_head))
        floor = self.options.log_decay_floor
        tracer.run(ops.ChannelDeltaRule(tracer.batch, q, k, v, decay, beta, *rates, self.state.data, mixed, floor))
        tracer.mark("recurrence", mixed)
        gate = self._widen(tracer, "gate", gate)
        self.norm.forward(tracer, mixed, out=mixed, gate=gate, gate_activation=ops.Activation("sigmoid"))
        return tracer.linear(mixed.flatten(1), self.out)

    def _widen(self, tracer: Tracer, role: str, projected: Tensor) -> Tensor:
        return tracer.linear(projected, self.from_latent[role]) if role in self.from_latent else projected
