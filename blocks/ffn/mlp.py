"""Feed-forward blocks."""

from statistics import NormalDist
from typing import Annotated, ClassVar

from pydantic import Field
from torch import Tensor

from specloom.blocks.core.activation import ActivationField
from specloom.blocks.core.block import Block
from specloom.blocks.core.builder import Builder, whole
from specloom.blocks.core.norm import OptionalNorm
from specloom.blocks.core.options import Draw, Flag, Options, Real, Scale, Width
from specloom.blocks.core.parameters import Axis
from specloom.kernels import ops
from specloom.kernels.tracer import Tracer


class MlpOptions(Options):
    width: Width
    """Size of the inner layer."""
    activation: ActivationField
    """Applied to `gate`, or to `up` where there is no gate."""
    gate_scale: Scale = 1.0
    """Multiplies the activation's input, bias included."""
    sparsity: Annotated[Real, Field(ge=0, lt=1), Draw(0.0, 0.5, 0.8)] = 0.0
    """The activation reads only how far each input lies above this quantile of a normal curve fitted to its row."""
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

    def __init__(self, options: MlpOptions, builder: Builder) -> None:
        spans_width = options.out_norm or options.sparsity
        width = (builder.alone() if spans_width else builder).split(Axis("width", options.width), "any")
        out_bias = options.bias if options.out_bias is None else options.out_bias
        self.activation = options.activation.kernel
        self.gate_scale = options.gate_scale
        self.deviations = NormalDist().inv_cdf(options.sparsity) if options.sparsity else None
        self.sparsity_name = builder.place.name_of("sparsity")
        self.activation_name = builder.place.name_of("activation")
        self.up = builder.matrix(dict.fromkeys(self.inputs, width), builder.hidden, options.bias)
        self.norm = options.out_norm and builder.norm("out_norm", whole(width), options.out_norm)
        self.down = builder.matrix({"down": builder.hidden}, width, out_bias)

    def forward(self, tracer: Tracer, x: Tensor) -> Tensor:
        gate, *up = tracer.linear(x, self.up).chunk(len(self.inputs), dim=-1)
        if self.gate_scale != 1:
            tracer.run(ops.Add(gate, None, gate, x_scale=self.gate_scale))
        if self.deviations is not None:
            gate = tracer.mark(self.sparsity_name, tracer.formula("Sparsity", self._above_quantile, gate))
        inner = tracer.mark(self.activation_name, tracer.activate(self.activation, gate, *up))
        if self.norm:
            self.norm.forward(tracer, inner, out=inner)
        return tracer.linear(inner, self.down)

    def _above_quantile(self, x: Tensor) -> Tensor:
        assert self.deviations is not None
        cutoff = x.mean(-1, keepdim=True) + self.deviations * x.std(-1, correction=0, keepdim=True)
        return (x - cutoff).relu()


class GatedMlp(Mlp):
    """down(activation(gate(x)) * up(x)). Tensors: `gate`, `up`, `down`, `out_norm`."""

    inputs = ("gate", "up")
