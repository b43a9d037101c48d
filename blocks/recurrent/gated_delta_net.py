"""Gated DeltaNet: linear attention whose state is corrected towards each new value."""

from typing import Annotated

from torch import Tensor

from specloom.blocks.core.activation import SILU, ActivationField
from specloom.blocks.core.block import Block
from specloom.blocks.core.builder import Builder
from specloom.blocks.core.norm import NormOverride
from specloom.blocks.core.options import Count, Draw, OptionError, Options, Positive
from specloom.blocks.core.parameters import Axis
from specloom.blocks.core.sharding import end_to_end
from specloom.blocks.recurrent.convolution import Convolution, Taps
from specloom.kernels import ops
from specloom.kernels.tracer import Tracer


class GatedDeltaNetOptions(Options):
    key_heads: Annotated[Count, Draw(2, 1, 3)]
    """Query and key heads; they must divide `value_heads`."""
    value_heads: Annotated[Count, Draw(4, 2, 6, 3)]
    """Value heads, each with a state of [key_dim, value_dim]."""
    key_dim: Annotated[Count, Draw(8, 5, 16)]
    """Width of a key head."""
    value_dim: Annotated[Count, Draw(6, 12, 19, 32)]
    """Width of a value head."""
    conv_taps: Taps
    """Length of the causal convolution over q, k and v."""
    activation: ActivationField = SILU
    """Applied after the convolution."""
    beta_scale: Annotated[Positive, Draw(1.0, 2.0)] = 1.0
    """The most that one token corrects the state by. Past 1, a correction can overshoot."""
    gate_activation: ActivationField = SILU
    """Applied to `gate`, which then multiplies the normalised output."""
    out_norm: NormOverride = NormOverride()
    """The gated norm on each head's output."""


class GatedDeltaNet(Block[GatedDeltaNetOptions]):
    """The gated delta rule, after a short convolution and before a gated norm.

    Tensors: `q`, `k`, `v`, `gate`, `beta`, `decay`, `conv`, `log_rate`, `decay_bias`, `out_norm`, `out`.
    """

    options_type = GatedDeltaNetOptions
    plan_role = "attention"
    declares_split = True
    gates = ("beta", "decay")

    def __init__(self, options: GatedDeltaNetOptions, builder: Builder) -> None:
        self.options = options
        self.gate_activation = options.gate_activation.kernel
        if options.value_heads % options.key_heads:
            message = f"{options.key_heads} key heads do not divide {options.value_heads} value heads"
            raise OptionError(message, "key_heads", "value_heads")
        keys = builder.split(Axis("key_heads", options.key_heads, options.key_dim, ("key_dim",)), "repeated")
        values = builder.split(Axis("value_heads", options.value_heads, options.value_dim, ("value_dim",)))
        heads = builder.split(Axis("value_heads", options.value_heads))
        sizes = ("key_heads", "key_dim", "value_heads", "value_dim")
        channels = end_to_end("channels", [keys, keys, values], sizes)
        self.qkv_widths = [keys.size, keys.size, values.size]
        self.widths = [channels.size, values.size, heads.size, heads.size]

        rows = {"q": keys, "k": keys, "v": values, "gate": values, "beta": heads, "decay": heads}
        self.inputs = builder.matrix(rows, builder.hidden)
        self.convolution = Convolution(channels, options.conv_taps, False, options.activation.kernel, builder)
        self.log_rate = builder.vector("log_rate", heads)
        self.decay_bias = builder.vector("decay_bias", heads)
        self.norm = builder.norm("out_norm", values, options.out_norm, shared=True)
        self.out = builder.matrix({"out": builder.hidden}, values)
        self.state = builder.slot(heads.count, options.key_dim, options.value_dim)

    def forward(self, tracer: Tracer, x: Tensor) -> Tensor:
        qkv, gate, beta, decay = tracer.linear(x, self.inputs).split(self.widths, dim=-1)
        q, k, v = self.convolution.forward(tracer, qkv).split(self.qkv_widths, dim=-1)
        q, k = (heads.unflatten(1, (-1, self.options.key_dim)) for heads in (q, k))
        v = v.unflatten(1, (-1, self.options.value_dim))
        mixed = tracer.new(*v.shape)
        rates = (self.log_rate.data, self.decay_bias.data)
        beta_scale = self.options.beta_scale
        tracer.run(ops.DeltaRule(tracer.batch, q, k, v, decay, beta, *rates, self.state.data, mixed, beta_scale))
        tracer.mark("recurrence", mixed)
        self.norm.forward(tracer, mixed, out=mixed, gate=gate, gate_activation=self.gate_activation)
        return tracer.linear(mixed.flatten(1), self.out)
