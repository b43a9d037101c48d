"""A further input for each layer, made from the token alone, and the block that takes it in."""

from typing import Annotated

import torch
from torch import Tensor

from specloom.blocks.core.activation import ActivationField
from specloom.blocks.core.block import Block
from specloom.blocks.core.builder import Builder
from specloom.blocks.core.norm import OptionalNorm
from specloom.blocks.core.options import Count, Draw, Flag, OptionError, Options, Scale, Width
from specloom.blocks.core.parameters import Axis
from specloom.kernels import ops
from specloom.kernels.tracer import Tracer


class LayerInputsOptions(Options):
    """A vector for each layer: a row of a second table, plus a projection of the token's embedding.

    Tensors: `layer_table`, `layer_projection`, `layer_projection_norm`.
    """

    width: Width
    """Size of each layer's vector."""
    rows: Annotated[Count | None, Draw(None, 20, 33)] = None
    """Only this many tokens, the first of the vocabulary, have a row. The others take the first row. Left out, all."""
    table_scale: Scale = 1.0
    """Multiplies the row."""
    projection_scale: Scale = 1.0
    """Multiplies the projection."""
    norm: OptionalNorm = None
    """A norm on each layer's share of the projection, after that."""
    scale: Scale = 1.0
    """Multiplies their sum."""


class LayerInputs:
    def __init__(self, options: LayerInputsOptions, vocabulary: Axis, layers: int, builder: Builder) -> None:
        self.options = options
        self.axis = Axis("layers", layers, options.width, ("embedding.per_layer.width",))
        self.rows = Axis("embedding.per_layer.rows", options.rows) if options.rows else vocabulary
        self.lacks_rows = self.rows.size < vocabulary.size
        self.table = builder.matrix({"layer_table": self.rows}, self.axis)
        self.projection = builder.matrix({"layer_projection": self.axis}, builder.hidden)
        self.norm = options.norm and builder.norm("layer_projection_norm", self.axis, options.norm, shared=True)
        builder.values.put("per_layer", self)

    def forward(self, tracer: Tracer, embedded: Tensor) -> None:
        """Leaves every layer's vectors with the tracer, for `of`."""
        options = self.options
        with tracer.scope():
            projected = tracer.linear(embedded, self.projection)
            tracer.run(ops.Add(projected, None, projected, x_scale=options.projection_scale))
            if self.norm:
                self.norm.forward(tracer, projected, out=projected)
            rows = tracer.batch.tokens
            if self.lacks_rows:
                rows = tracer.new(len(rows), dtype=torch.int32)
                tracer.run(ops.Formula("LayerTableRows", self._row_of, (tracer.batch.tokens,), rows))
            tracer.run(ops.Embed(self.table.layout, rows, projected, options.table_scale, accumulate=True))
            tracer.keep(self, tuple(projected.shape), lambda out: ops.Add(projected, None, out, x_scale=options.scale))

    def _row_of(self, tokens: Tensor) -> Tensor:
        return tokens.where(tokens < self.rows.size, 0)

    def of(self, tracer: Tracer, layer: int) -> Tensor:
        return tracer.kept(self).narrow(1, layer * self.axis.unit, self.axis.unit)


class GatedLayerInputOptions(Options):
    activation: ActivationField
    """Applied to `gate`."""
    input_gain: Flag = False
    """A learned vector, `input_gain`, multiplies the input first."""


class GatedLayerInput(Block[GatedLayerInputOptions]):
    """down(activation(gate(x)) * this layer's vector from `embedding.per_layer`). Tensors: `gate`, `down`."""

    options_type = GatedLayerInputOptions
    plan_role = "mlp"
    declares_split = True

    def __init__(self, options: GatedLayerInputOptions, builder: Builder) -> None:
        inputs = builder.values.find("per_layer", LayerInputs)
        if inputs is None:
            raise OptionError("this block needs embedding.per_layer", "block")
        self.inputs = inputs
        self.layer = builder.place.layer or 0
        self.activation = options.activation.kernel
        width = Axis("width", self.inputs.options.width)
        self.gain = builder.vector("input_gain", builder.hidden) if options.input_gain else None
        self.gate = builder.matrix({"gate": width}, builder.hidden)
        self.down = builder.matrix({"down": builder.hidden}, width)

    def forward(self, tracer: Tracer, x: Tensor) -> Tensor:
        if self.gain:
            x = tracer.mark("input_gain", tracer.activate(ops.Activation(), self.gain.data.expand(x.shape), x))
        inner = tracer.activate(self.activation, tracer.linear(x, self.gate), self.inputs.of(tracer, self.layer))
        return tracer.linear(tracer.mark("activation", inner), self.down)
