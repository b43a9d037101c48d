"""Gated DeltaNet: linear attention whose state is corrected towards each new value."""

from typing import Annotated

from torch import Tensor

from specloom.blocks.activation import SILU, ActivationField
from specloom.blocks.base import Block
from specloom.blocks.convolution import Convolution, Taps
from specloom.blocks.norm import NormOverride
from specloom.blocks.options import Count, Draw, OptionError, Options, Positive
from specloom.blocks.parameters import Axis
from specloom.blocks.shares import end_to_end
from specloom.blocks.site import Site
from specloom.kernels import ops
from specloom.kernels.step import Step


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

    def __init__(self, options: GatedDeltaNetOptions, site: Site) -> None:
        self.options = options
        if options.value_heads % options.key_heads:
            message = f"{options.key_heads} key heads do not divide {options.value_heads} value heads"
            raise OptionError(message, "key_heads", "value_heads")
        keys = site.split(Axis("key_heads", options.key_heads, options.key_dim, ("key_dim",)), "repeated")
        values = site.split(Axis("value_heads", options.value_heads, options.value_dim, ("value_dim",)))
        heads = site.split(Axis("value_heads", options.value_heads))
        sizes = ("key_heads", "key_dim", "value_heads", "value_dim")
        channels = end_to_end("channels", [keys, keys, values], sizes)
        self.qkv_widths = [keys.size, keys.size, values.size]
        self.widths = [channels.size, values.size, heads.size, heads.size]

        rows = {"q": keys, "k": keys, "v": values, "gate": values, "beta": heads, "decay": heads}
        self.inputs = site.matrix(rows, site.hidden)
        self.convolution = Convolution(channels, options.conv_taps, False, options.activation.kernel, site)
        self.log_rate, self.decay_bias = site.vector("log_rate", heads), site.vector("decay_bias", heads)
        self.norm = site.norm("out_norm", values, options.out_norm, shared=True)
        self.out = site.matrix({"out": site.hidden}, values)
        self.state = site.slot(heads.count, options.key_dim, options.value_dim)

    def forward(self, step: Step, x: Tensor) -> Tensor:
        qkv, gate, beta, decay = step.linear(x, self.inputs).split(self.widths, dim=-1)
        q, k, v = self.convolution.forward(step, qkv).split(self.qkv_widths, dim=-1)
        q, k = (heads.unflatten(1, (-1, self.options.key_dim)) for heads in (q, k))
        v = v.unflatten(1, (-1, self.options.value_dim))
        mixed = step.new(*v.shape)
        rates, beta_scale = (self.log_rate.data, self.decay_bias.data), self.options.beta_scale
        step.run(ops.DeltaRule(step.batch, q, k, v, decay, beta, *rates, self.state.data, mixed, beta_scale))
        step.mark("recurrence", mixed)
        self.norm.forward(step, mixed, out=mixed, gate=gate)
        return step.linear(mixed.flatten(1), self.out)
