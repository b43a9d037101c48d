"""Feed-forward blocks."""

from typing import Annotated, ClassVar

from torch import Tensor

from specloom.blocks.activation import ActivationField
from specloom.blocks.base import Block
from specloom.blocks.norm import OptionalNorm
from specloom.blocks.options import Draw, Flag, Options, Scale, Width
from specloom.blocks.parameters import Axis
from specloom.blocks.site import Site, whole
from specloom.kernels import ops
from specloom.kernels.step import Step


class MlpOptions(Options):
    width: Width
    """Size of the inner layer."""
    activation: ActivationField
    """Applied to `gate`, or to `up` where there is no gate."""
    gate_scale: Scale = 1.0
    """Multiplies the activation's input, bias included."""
    bias: Flag = False
    """Whether the projections have biases."""
    out_bias: Annotated[bool | None, Draw(False, True)] = None
    """Whether `down` has one, where that differs."""
    out_norm: OptionalNorm = None
    """A norm before `down`."""


class Mlp(Block[MlpOptions]):
    """down(activation(up(x))). Tensors: `up`, `down`, `out_norm`."""

    options_type = MlpOptions
    plan_role = "mlp"
    declares_split = True
    row_wise = True
    inputs: ClassVar[tuple[str, ...]] = ("up",)

    def __init__(self, options: MlpOptions, site: Site) -> None:
        width = (site.alone() if options.out_norm else site).split(Axis("width", options.width), "any")
        out_bias = options.bias if options.out_bias is None else options.out_bias
        self.activation, self.gate_scale = options.activation.kernel, options.gate_scale
        self.activation_name = site.place.name_of("activation")
        self.up = site.matrix(dict.fromkeys(self.inputs, width), site.hidden, options.bias)
        self.norm = options.out_norm and site.norm("out_norm", whole(width), options.out_norm)
        self.down = site.matrix({"down": site.hidden}, width, out_bias)

    def forward(self, step: Step, x: Tensor) -> Tensor:
        gate, *up = step.linear(x, self.up).chunk(len(self.inputs), dim=-1)
        if self.gate_scale != 1:
            step.run(ops.Add(gate, None, gate, x_scale=self.gate_scale))
        inner = step.mark(self.activation_name, step.activate(self.activation, gate, *up))
        if self.norm:
            self.norm.forward(step, inner, out=inner)
        return step.linear(inner, self.down)


class GatedMlp(Mlp):
    """down(activation(gate(x)) * up(x)). Tensors: `gate`, `up`, `down`, `out_norm`."""

    inputs = ("gate", "up")
