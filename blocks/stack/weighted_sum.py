"""A residual sum whose terms are weighted by a learned vector."""

from typing import Annotated, Literal

import torch
from torch import Tensor

from specloom.blocks.core.builder import Builder
from specloom.blocks.core.options import Draw
from specloom.blocks.stack.residual import Branch, Connection, Residual, ResidualOptions
from specloom.kernels import ops
from specloom.kernels.tracer import Tracer


class WeightedSumOptions(ResidualOptions):
    streams: Annotated[Literal[1], Draw(1)] = 1
    """It has one stream."""
    form: Annotated[Literal["skip", "unit"], Draw("skip", "unit")] = "skip"
    """`skip` is gain * stream + branch. `unit` is sqrt(1 - g ** 2) * stream + g * branch, for g = sigmoid(gain)."""


class WeightedSum(Residual[WeightedSumOptions]):
    """Each sum has a learned weight for each channel. Tensors: `gain`, within a sublayer's `residual`."""

    options_type = WeightedSumOptions

    def connect(self, builder: Builder) -> Connection:
        return _WeightedConnection(self.options, builder)


class _WeightedConnection(Connection):
    def __init__(self, options: WeightedSumOptions, builder: Builder) -> None:
        self.form = options.form
        self.gain = builder.vector("gain", builder.hidden)

    def forward(self, tracer: Tracer, streams: Tensor, branch: Branch) -> None:
        stream = streams[:, 0]
        out = branch(stream)
        if self.form == "unit":
            tracer.run(ops.Formula("UnitSum", _unit_sum, (stream, out, self.gain.data), stream))
            return
        tracer.run(ops.Activate(ops.Activation(), self.gain.data.expand(stream.shape), stream, stream))
        tracer.run(ops.Add(stream, out, stream))


def _unit_sum(stream: Tensor, branch: Tensor, gain: Tensor) -> Tensor:
    share = gain.sigmoid()
    rest = torch.sigmoid(-gain)  # 1 - share, which would cancel where the gain is large
    return (rest * (1 + share)).sqrt() * stream + share * branch
