"""A further input for each layer, made from the token alone, and the block that takes it in."""

from torch import Tensor

from specloom.blocks.activation import ActivationField
from specloom.blocks.base import Block
from specloom.blocks.norm import OptionalNorm
from specloom.blocks.options import OptionError, Options, Scale, Width
from specloom.blocks.parameters import Axis
from specloom.blocks.site import Site
from specloom.kernels import ops
from specloom.kernels.step import Step


class LayerInputsOptions(Options):
    """A vector for each layer: a row of a second table, plus a projection of the token's embedding.

    Tensors: `layer_table`, `layer_projection`, `layer_projection_norm`.
    """

    width: Width
    """Size of each layer's vector."""
    table_scale: Scale = 1.0
    """Multiplies the row."""
    projection_scale: Scale = 1.0
    """Multiplies the projection."""
    norm: OptionalNorm = None
    """A norm on each layer's share of the projection, after that."""
    scale: Scale = 1.0
    """Multiplies their sum."""


class LayerInputs:
    def __init__(self, options: LayerInputsOptions, vocabulary: Axis, layers: int, site: Site) -> None:
        self.options = options
        self.axis = Axis("layers", layers, options.width, ("embedding.per_layer.width",))
        self.table = site.matrix({"layer_table": vocabulary}, self.axis)
        self.projection = site.matrix({"layer_projection": self.axis}, site.hidden)
        self.norm = options.norm and site.norm("layer_projection_norm", self.axis, options.norm, shared=True)
        site.inventory.shared[LayerInputs] = self

    def forward(self, step: Step, embedded: Tensor) -> None:
        """Leaves every layer's vectors in the step, for `of`."""
        options = self.options
        with step.scope():
            projected = step.linear(embedded, self.projection)
            step.run(ops.Add(projected, None, projected, x_scale=options.projection_scale))
            if self.norm:
                self.norm.forward(step, projected, out=projected)
            step.run(ops.Embed(self.table.layout, step.batch.tokens, projected, options.table_scale, accumulate=True))
            step.keep(self, tuple(projected.shape), lambda out: ops.Add(projected, None, out, x_scale=options.scale))

    def of(self, step: Step, layer: int) -> Tensor:
        return step.kept(self).narrow(1, layer * self.axis.unit, self.axis.unit)


class GatedLayerInputOptions(Options):
    activation: ActivationField
    """Applied to `gate`."""


class GatedLayerInput(Block[GatedLayerInputOptions]):
    """down(activation(gate(x)) * this layer's vector from `embedding.per_layer`). Tensors: `gate`, `down`."""

    options_type = GatedLayerInputOptions
    plan_role = "mlp"
    declares_split = True

    def __init__(self, options: GatedLayerInputOptions, site: Site) -> None:
        if LayerInputs not in site.inventory.shared:
            raise OptionError("this block needs embedding.per_layer", "block")
        self.inputs: LayerInputs = site.inventory.shared[LayerInputs]
        self.layer, self.activation = site.place.layer or 0, options.activation.kernel
        width = Axis("width", self.inputs.options.width)
        self.gate = site.matrix({"gate": width}, site.hidden)
        self.down = site.matrix({"down": site.hidden}, width)

    def forward(self, step: Step, x: Tensor) -> Tensor:
        inner = step.activate(self.activation, step.linear(x, self.gate), self.inputs.of(step, self.layer))
        return step.linear(step.mark("activation", inner), self.down)
