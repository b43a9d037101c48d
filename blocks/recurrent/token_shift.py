"""Blocks whose projections each read a blend of a token and the one before it, as in RWKV-4."""

from collections.abc import Mapping

import torch
from torch import Tensor

from specloom.blocks.core.activation import ActivationField
from specloom.blocks.core.block import Block
from specloom.blocks.core.builder import Builder
from specloom.blocks.core.options import Options, Width
from specloom.blocks.core.parameters import Axis
from specloom.kernels import ops
from specloom.kernels.tracer import Tracer

_LINEAR = ops.Activation("identity")
_SIGMOID = ops.Activation("sigmoid")


class ShiftedProjections:
    """For each role, a projection of mix * x + (1 - mix) * the previous x. The role's mix is the tensor `ROLE_mix`."""

    def __init__(self, rows: Mapping[str, Axis], builder: Builder) -> None:
        hidden = builder.hidden
        # The blend is x + (mix - 1) * (x - the previous x), so one difference serves every role.
        self.mixes = [builder.vector(f"{role}_mix", hidden, plus=-1.0) for role in rows]
        self.matrices = [builder.matrix({role: axis}, hidden) for role, axis in rows.items()]
        self.taps = builder.constant(
            ("difference taps", hidden.size), lambda: torch.tensor([[-1.0], [1.0]]).repeat(1, hidden.size)
        )
        self.previous = builder.slot(1, hidden.size)

    def forward(self, tracer: Tracer, x: Tensor) -> list[Tensor]:
        difference = tracer.new(*x.shape)
        tracer.run(ops.Convolve(tracer.batch, x, self.taps.data, None, _LINEAR, self.previous.data, difference))
        projected = []
        for mix, matrix in zip(self.mixes, self.matrices, strict=True):
            blend = tracer.activate(_LINEAR, mix.data.expand(x.shape), difference)
            tracer.run(ops.Add(blend, x, blend))
            projected.append(tracer.linear(tracer.mark("token_shift", blend), matrix))
        return projected


class DecayingAverageOptions(Options):
    width: Width
    """Channels of `k`, `v` and `gate`."""


class DecayingAverage(Block[DecayingAverageOptions]):
    """In each channel, the mean of the values so far, weighted by exp(k) and a decay, before a sigmoid gate.

    The present token's weight is exp(k + bonus). Each projection reads a blend of the token and the one before it.
    Tensors: `k`, `v`, `gate`, `k_mix`, `v_mix`, `gate_mix`, `log_rate`, `bonus`, `out`.
    """

    options_type = DecayingAverageOptions
    plan_role = "attention"
    declares_split = True

    def __init__(self, options: DecayingAverageOptions, builder: Builder) -> None:
        channels = builder.split(Axis("width", options.width), "any")
        self.inputs = ShiftedProjections(dict.fromkeys(("k", "v", "gate"), channels), builder)
        self.per_channel = [builder.vector(role, channels) for role in ("log_rate", "bonus")]
        self.out = builder.matrix({"out": builder.hidden}, channels)
        self.state = builder.slot(2, channels.size)

    def forward(self, tracer: Tracer, x: Tensor) -> Tensor:
        k, v, gate = self.inputs.forward(tracer, x)
        weights = [vector.data for vector in self.per_channel]
        mixed = tracer.recur("recurrence", _average, self.state, k, v, tracer.batch.positions, weights=weights)
        return tracer.linear(tracer.mark("output_gate", tracer.activate(_SIGMOID, gate, mixed)), self.out)


def _average(
    state: Tensor, k: Tensor, v: Tensor, positions: Tensor, log_rate: Tensor, bonus: Tensor
) -> tuple[Tensor, Tensor]:
    """The state is the mean so far and the logarithm of its total weight, neither of which can overflow."""
    mean, log_total = state
    log_total = log_total.masked_fill(positions[0] == 0, -torch.inf)
    rate = log_rate.exp()
    outs = []
    for key, value in zip(k, v, strict=True):
        outs.append(mean.lerp(value, torch.sigmoid(key + bonus - log_total)))
        decayed = log_total - rate
        mean = mean.lerp(value, torch.sigmoid(key - decayed))
        log_total = torch.logaddexp(decayed, key)
    return torch.stack(outs), torch.stack([mean, log_total])


class ShiftedMlpOptions(Options):
    width: Width
    """Size of the inner layer."""
    activation: ActivationField
    """Applied to `up`."""


class ShiftedMlp(Block[ShiftedMlpOptions]):
    """sigmoid(gate(x)) * down(activation(up(x))). `up` and `gate` each read a blend of a token and the one before it.

    Tensors: `up`, `gate`, `up_mix`, `gate_mix`, `down`.
    """

    options_type = ShiftedMlpOptions
    plan_role = "mlp"
    declares_split = True

    def __init__(self, options: ShiftedMlpOptions, builder: Builder) -> None:
        width = builder.split(Axis("width", options.width), "any")
        self.activation = options.activation.kernel
        self.inputs = ShiftedProjections({"up": width, "gate": builder.hidden}, builder)
        self.down = builder.matrix({"down": builder.hidden}, width)

    def forward(self, tracer: Tracer, x: Tensor) -> Tensor:
        up, gate = self.inputs.forward(tracer, x)
        inner = tracer.mark("activation", tracer.activate(self.activation, up))
        return tracer.mark("output_gate", tracer.activate(_SIGMOID, gate, tracer.linear(inner, self.down)))
