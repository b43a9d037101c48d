"""A feed-forward block whose activation is learned."""

import torch
import torch.nn.functional as F
from torch import Tensor

from specloom.blocks.base import Block
from specloom.blocks.options import Flag, Options, Width
from specloom.blocks.parameters import Axis
from specloom.blocks.site import Site
from specloom.kernels.step import Step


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

    def __init__(self, options: XieluMlpOptions, site: Site) -> None:
        width, one = site.split(Axis("width", options.width), "any"), Axis("number", 1)
        self.up = site.matrix({"up": width}, site.hidden, options.bias)
        self.down = site.matrix({"down": site.hidden}, width, options.bias)
        self.numbers = [site.vector(role, one) for role in ("above", "below")]
        self.numbers += [site.vector(role, one, trained=False) for role in ("slope", "ceiling")]

    def forward(self, step: Step, x: Tensor) -> Tensor:
        inner = step.formula("Xielu", _xielu, step.linear(x, self.up), *(number.data for number in self.numbers))
        return step.linear(step.mark("activation", inner), self.down)


def _xielu(x: Tensor, above: Tensor, below: Tensor, slope: Tensor, ceiling: Tensor) -> Tensor:
    curve = (slope + F.softplus(below)) * (x.minimum(ceiling).expm1() - x)
    return slope * x + torch.where(x > 0, F.softplus(above) * x.square(), curve)
