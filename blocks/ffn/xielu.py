"""A feed-forward block whose activation is learned."""

import torch
import torch.nn.functional as F
from torch import Tensor

from specloom.blocks.core.block import Block
from specloom.blocks.core.builder import Builder
from specloom.blocks.core.options import Flag, Options, Width
from specloom.blocks.core.parameters import Axis
from specloom.kernels.tracer import Tracer


class XieluMlpOptions(Options):
    width: Width
    """Size of the inner layer."""
    bias: Flag = False
    """Whether the projections have biases."""


class XieluMlp(Block[XieluMlpOptions]):
    """down(xielu(up(x))): a line, plus a square above zero and the integral of an ELU below it.

    Tensors: `up`, `down`; the numbers `above` and `below`, which weight the two sides; the buffers `slope`,
    of the line, and `ceiling`, on the exponent.
    """

    options_type = XieluMlpOptions
    plan_role = "mlp"
    declares_split = True
    row_wise = True

    def __init__(self, options: XieluMlpOptions, builder: Builder) -> None:
        width = builder.split(Axis("width", options.width), "any")
        one = Axis("number", 1)
        self.up = builder.matrix({"up": width}, builder.hidden, options.bias)
        self.down = builder.matrix({"down": builder.hidden}, width, options.bias)
        self.numbers = [builder.vector(role, one) for role in ("above", "below")]
        self.numbers += [builder.vector(role, one, trained=False) for role in ("slope", "ceiling")]

    def forward(self, tracer: Tracer, x: Tensor) -> Tensor:
        inner = tracer.formula("Xielu", _xielu, tracer.linear(x, self.up), *(number.data for number in self.numbers))
        return tracer.linear(tracer.mark("activation", inner), self.down)


def _xielu(x: Tensor, above: Tensor, below: Tensor, slope: Tensor, ceiling: Tensor) -> Tensor:
    curve = (slope + F.softplus(below)) * (x.minimum(ceiling).expm1() - x)
    return slope * x + torch.where(x > 0, F.softplus(above) * x.square(), curve)
