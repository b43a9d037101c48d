"""The real-gated linear recurrent unit, as in Griffin."""

from typing import Annotated

import torch
import torch.nn.functional as F
from torch import Tensor

from specloom.blocks.core.activation import ActivationField
from specloom.blocks.core.block import Block
from specloom.blocks.core.builder import Builder
from specloom.blocks.core.options import Count, Draw, OptionError, Options
from specloom.blocks.core.parameters import Axis
from specloom.blocks.recurrent.convolution import Convolution, Taps
from specloom.kernels import ops
from specloom.kernels.tracer import Tracer

DECAY_POWER = 8  # a token's decay is sigmoid(-rate) to at most this power


class GatedLruOptions(Options):
    width: Annotated[Count, Draw(24, 36, 60)]
    """Channels, each with a state of one number."""
    heads: Annotated[Count, Draw(4, 2, 6, 3)]
    """Groups of channels. A channel's two gates read only its own group."""
    conv_taps: Taps
    """Length of the causal convolution over x."""
    gate_activation: ActivationField
    """Applied to `gate`, which then multiplies the recurrence's output."""


class GatedLru(Block[GatedLruOptions]):
    """h = a * h + sqrt(1 - a ** 2) * input_gate * x, after a short convolution and before a gate.

    The decay is a = sigmoid(-rate) ** (8 * decay_gate). The first token is not scaled by the root.
    Every projection has a bias. Tensors: `x`, `gate`, `conv`, `input_gate`, `decay_gate`, `rate`, `out`.
    """

    options_type = GatedLruOptions
    plan_role = "attention"
    declares_split = True  # each rank holds it whole
    gates = ("input_gate", "decay_gate")

    def __init__(self, options: GatedLruOptions, builder: Builder) -> None:
        if options.width % options.heads:
            raise OptionError(f"{options.heads} heads do not divide {options.width} channels", "heads", "width")
        self.heads = Axis("heads", options.heads)
        self.gate_activation = options.gate_activation.kernel
        channels = Axis("width", options.width)
        group = Axis("width", options.width // options.heads, options=("heads",))
        self.inputs = builder.matrix({"x": channels, "gate": channels}, builder.hidden, bias=True)
        self.convolution = Convolution(channels, options.conv_taps, True, ops.Activation(), builder)
        self.gating = builder.matrix(dict.fromkeys(self.gates, group), group, bias=True, stack=self.heads)
        self.rate = builder.vector("rate", channels)
        self.out = builder.matrix({"out": builder.hidden}, channels, bias=True)
        self.state = builder.slot(options.heads, group.size)

    def forward(self, tracer: Tracer, x: Tensor) -> Tensor:
        inner, gate = tracer.linear(x, self.inputs).chunk(2, dim=-1)
        inner = self.convolution.forward(tracer, inner).unflatten(1, (self.heads.count, -1))
        inputs = (inner, *tracer.linear(inner, self.gating).chunk(2, dim=-1), tracer.batch.positions)
        mixed = tracer.recur("recurrence", _recur, self.state, *inputs, weights=[self.rate.data])
        gated = tracer.mark("output_gate", tracer.activate(self.gate_activation, gate, mixed.flatten(1)))
        return tracer.linear(gated, self.out)


def _recur(
    state: Tensor, x: Tensor, input_gate: Tensor, decay_gate: Tensor, positions: Tensor, rate: Tensor
) -> tuple[Tensor, Tensor]:
    log_decay = -DECAY_POWER * decay_gate.sigmoid() * F.softplus(rate).view_as(state)
    scale = torch.where(positions[:, None, None] == 0, 1.0, torch.sqrt(-torch.expm1(2 * log_decay)))
    states = []
    for decay, update in zip(log_decay.exp(), scale * input_gate.sigmoid() * x, strict=True):
        state = torch.addcmul(update, decay, state)
        states.append(state)
    return torch.stack(states), state
