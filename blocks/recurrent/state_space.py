"""A selective state space with one decay a head, as in Mamba-2."""

import math
from typing import Annotated

from torch import Tensor

from specloom.blocks.core.activation import SILU, ActivationField
from specloom.blocks.core.block import Block
from specloom.blocks.core.builder import Builder
from specloom.blocks.core.norm import NormOverride
from specloom.blocks.core.options import Count, Draw, Flag, OptionError, Options, Real, part
from specloom.blocks.core.parameters import Axis
from specloom.blocks.core.sharding import end_to_end
from specloom.blocks.recurrent.convolution import Convolution, Taps
from specloom.kernels import ops
from specloom.kernels.tracer import Tracer


class GatedNormOptions(NormOverride):
    """A norm over each group of heads, next to the gate."""

    before_gate: Flag = False
    """Normalise and then gate, and not the other way round."""


class StateSpaceOptions(Options):
    heads: Annotated[Count, Draw(4, 2, 6, 3, 12)]
    """Heads, each with a state of [state_size, head_dim]."""
    head_dim: Annotated[Count, Draw(8, 5, 16, 19)]
    """Width of a head."""
    state_size: Annotated[Count, Draw(7, 10, 16, 3)]
    """Width of `b`, which writes to the state, and of `c`, which reads it."""
    groups: Annotated[Count, Draw(1, 2, 3)] = 1
    """Groups of heads that share a `b` and a `c`; they must divide `heads`."""
    conv_taps: Taps
    """Length of the causal convolution over x, b and c."""
    conv_bias: Flag = False
    """Whether the convolution has a bias."""
    activation: ActivationField = SILU
    """Applied after the convolution."""
    bias: Flag = False
    """Whether the projections have biases."""
    out_bias: Annotated[bool | None, Draw(False, True)] = None
    """Whether `out` has one, where that differs."""
    projection_scales: Annotated[
        tuple[Real, Real, Real, Real, Real] | None, Draw([0.6, 1.3, 0.8, 1.7, 0.4], [1.4, 1.0, 1.2, 0.5, 0.9])
    ] = None
    """Multiply `gate`, `x`, `b`, `c` and `step`, in that order, as they leave the projection."""
    step_range: Annotated[tuple[Real, float] | None, Draw([0.0, math.inf], [0.4, 0.9], [0.6, math.inf])] = None
    """The least and the greatest step in time."""
    out_norm: Annotated[GatedNormOptions | None, part(), Draw(True, False)] = GatedNormOptions()
    """A norm over each group of heads, next to the gate."""


class StateSpace(Block[StateSpaceOptions]):
    """A selective scan, after a short convolution and before a SiLU gate and a norm.

    Tensors: `gate`, `x`, `b`, `c`, `step`, `conv`, `log_rate`, `step_bias`, `feedthrough`, `out_norm`, `out`.
    """

    options_type = StateSpaceOptions
    plan_role = "attention"
    declares_split = True
    gates = ("step",)

    def __init__(self, options: StateSpaceOptions, builder: Builder) -> None:
        self.options = options
        if options.heads % options.groups:
            raise OptionError(f"{options.groups} groups do not divide {options.heads} heads", "groups", "heads")
        self.step_range = options.step_range or (0.0, math.inf)
        if not self.step_range[0] <= self.step_range[1]:
            raise OptionError("the least step must come first, and then the greatest", "step_range")
        if options.out_norm and options.groups == 1:  # the norm spans every head
            builder = builder.alone()
        heads = builder.split(Axis("heads", options.heads))
        inner = builder.split(Axis("heads", options.heads, options.head_dim, ("head_dim",)))
        groups = builder.split(Axis("groups", options.groups, options.state_size, ("state_size",)), "repeated")
        channels = end_to_end("channels", [inner, groups, groups], ("heads", "head_dim", "groups", "state_size"))
        rows = {"gate": inner, "x": inner, "b": groups, "c": groups, "step": heads}
        self.widths = [axis.size for axis in rows.values()]

        self.inputs = builder.matrix(rows, builder.hidden, options.bias)
        self.convolution = Convolution(
            channels, options.conv_taps, options.conv_bias, options.activation.kernel, builder
        )
        self.per_head = [builder.vector(role, heads) for role in ("log_rate", "step_bias", "feedthrough")]
        span = Axis("groups", options.groups, inner.unsplit.size // options.groups, ("heads", "head_dim"))
        self.norm = options.out_norm and builder.norm("out_norm", builder.split(span), options.out_norm)
        out_bias = options.bias if options.out_bias is None else options.out_bias
        self.out = builder.matrix({"out": builder.hidden}, inner, out_bias)
        self.state = builder.slot(heads.count, options.state_size, options.head_dim)

    def forward(self, tracer: Tracer, x: Tensor) -> Tensor:
        projected = tracer.linear(x, self.inputs)
        gate, *_, time_step = parts = projected.split(self.widths, dim=-1)
        for columns, scale in zip(parts, self.options.projection_scales or (), strict=False):
            if scale != 1:
                tracer.run(ops.Add(columns, None, columns, x_scale=scale))
        convolved = self.convolution.forward(tracer, projected[:, self.widths[0] : -self.widths[-1]])
        mixed = self._scan(tracer, convolved, time_step)
        if self.norm and self.options.out_norm:
            self.norm.forward(tracer, mixed, out=mixed, gate=gate, gate_first=not self.options.out_norm.before_gate)
        else:
            mixed = tracer.mark("output_gate", tracer.activate(SILU.kernel, gate, mixed))
        return tracer.linear(mixed, self.out)

    def _scan(self, tracer: Tracer, convolved: Tensor, time_step: Tensor) -> Tensor:
        x, b, c = convolved.split(self.widths[1:-1], dim=-1)
        x = x.unflatten(1, (-1, self.options.head_dim))
        b, c = (groups.unflatten(1, (-1, self.options.state_size)) for groups in (b, c))
        log_rate, step_bias, feedthrough = (vector.data for vector in self.per_head)
        out = tracer.new(*x.shape)
        state = self.state.data
        tracer.run(
            ops.Scan(tracer.batch, x, b, c, time_step, log_rate, step_bias, feedthrough, state, out, self.step_range)
        )
        return tracer.mark("recurrence", out.flatten(1))
