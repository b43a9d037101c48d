"""The gate on the outputs of attention's heads."""

from typing import Annotated, Literal

import torch.nn.functional as F
from torch import Tensor

from specloom.blocks.core.builder import Builder
from specloom.blocks.core.options import Draw, Flag, Options
from specloom.blocks.core.parameters import Axis
from specloom.kernels import ops
from specloom.kernels.tracer import Tracer

GateSpan = Literal["per_channel", "per_head"]


class OutputGateOptions(Options):
    """Multiplies the heads' outputs by a function of a projection of the input. Its `over` alone will do."""

    over: Annotated[GateSpan, Draw("per_channel", "per_head")] = "per_channel"
    """One gate for each channel, or for each head."""
    function: Annotated[Literal["sigmoid", "softplus"], Draw("sigmoid", "softplus")] = "sigmoid"
    """What the projection goes through."""
    bias: Annotated[bool | None, Draw(False, True)] = None
    """Whether the projection has a bias. Left out, as the queries'."""
    head_bias: Flag = False
    """A learned term for each head, added to the projection. Its tensor is `gate_bias`."""


class OutputGate:
    def __init__(self, options: OutputGateOptions, heads: Axis, builder: Builder) -> None:
        self.function = options.function
        self.head_bias = builder.vector("gate_bias", heads) if options.head_bias else None

    def forward(self, tracer: Tracer, gate: Tensor, mixed: Tensor) -> Tensor:
        if self.head_bias:
            gate = tracer.formula("GateBias", _add_per_head, gate, self.head_bias.data)
        if self.function == "softplus":
            return tracer.activate(ops.Activation(), tracer.formula("Softplus", F.softplus, gate), mixed)
        return tracer.activate(ops.Activation("sigmoid"), gate, mixed)


def _add_per_head(x: Tensor, bias: Tensor) -> Tensor:
    return (x.unflatten(1, (len(bias), -1)) + bias[:, None]).flatten(1)
