"""Gated MLPs that change `gate` and `up` before the activation."""

from torch import Tensor

from specloom.blocks.core.activation import ActivationField
from specloom.blocks.core.block import Block
from specloom.blocks.core.builder import Builder, whole
from specloom.blocks.core.norm import OptionalNorm
from specloom.blocks.core.options import Flag, Options, Scale, Width
from specloom.blocks.core.parameters import Axis
from specloom.kernels import ops
from specloom.kernels.tracer import Tracer


class _GatedOptions(Options):
    width: Width
    """Size of the inner layer."""
    activation: ActivationField
    """Applied to `gate`."""
    bias: Flag = False
    """Whether `gate`, `up` and `down` have biases."""


class AdaptedMlpOptions(_GatedOptions):
    adapter_rank: Width
    """Width within the adapter."""


class AdaptedGatedMlp(Block[AdaptedMlpOptions]):
    """`gated_mlp`, with a low-rank term added to `gate` and `up`, so that layers which share the rest can still differ.

    Tensors: `gate`, `up`, `down`, and within `adapter`: `down`, whose result its `gate` and `up` widen.
    """

    options_type = AdaptedMlpOptions
    plan_role = "mlp"
    declares_split = True
    row_wise = True

    def __init__(self, options: AdaptedMlpOptions, builder: Builder) -> None:
        width = builder.split(Axis("width", options.width), "any")
        rank = Axis("adapter_rank", options.adapter_rank)
        self.activation = options.activation.kernel
        self.up = builder.matrix({"gate": width, "up": width}, builder.hidden, options.bias)
        adapter = builder.within("adapter")
        self.adapter = adapter.matrix({"down": rank}, builder.hidden)
        self.adapter_up = adapter.matrix({"gate": width, "up": width}, rank)
        self.down = builder.matrix({"down": builder.hidden}, width, options.bias)

    def forward(self, tracer: Tracer, x: Tensor) -> Tensor:
        both = tracer.linear(x, self.up)
        tracer.run(ops.Add(both, tracer.linear(tracer.linear(x, self.adapter), self.adapter_up), both))
        inner = tracer.mark("activation", tracer.activate(self.activation, *both.chunk(2, dim=1)))
        return tracer.linear(inner, self.down)


class ChannelScaledMlpOptions(_GatedOptions):
    gain_scale: Scale = 1.0
    """Multiplies both gains."""
    out_norm: OptionalNorm = None
    """A norm before `down`."""


class ChannelScaledGatedMlp(Block[ChannelScaledMlpOptions]):
    """`gated_mlp`, with a learned gain on each channel of `gate` and `up`, as in a normalised transformer (nGPT).

    Tensors: `gate`, `up`, `gate_gain`, `up_gain`, `out_norm`, `down`.
    """

    options_type = ChannelScaledMlpOptions
    plan_role = "mlp"
    declares_split = True
    row_wise = True

    def __init__(self, options: ChannelScaledMlpOptions, builder: Builder) -> None:
        width = (builder.alone() if options.out_norm else builder).split(Axis("width", options.width), "any")
        self.activation = options.activation.kernel
        self.gain_scale = options.gain_scale
        self.up = builder.matrix({"gate": width, "up": width}, builder.hidden, options.bias)
        self.gains = {role: builder.vector(role, width) for role in ("gate_gain", "up_gain")}
        self.norm = options.out_norm and builder.norm("out_norm", whole(width), options.out_norm)
        self.down = builder.matrix({"down": builder.hidden}, width, options.bias)

    def forward(self, tracer: Tracer, x: Tensor) -> Tensor:
        both = tracer.linear(x, self.up)
        tracer.run(ops.Add(both, None, both, x_scale=self.gain_scale))
        parts = both.chunk(2, dim=1)
        for part, (role, gain) in zip(parts, self.gains.items(), strict=True):
            tracer.run(ops.Activate(ops.Activation(), gain.data.expand(part.shape), part, part))
            tracer.mark(role, part)
        inner = tracer.mark("activation", tracer.activate(self.activation, *parts))
        if self.norm:
            self.norm.forward(tracer, inner, out=inner)
        return tracer.linear(inner, self.down)
