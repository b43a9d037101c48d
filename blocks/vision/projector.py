"""The end of a vision tower: from its patches to rows that the text model takes in place of tokens."""

from dataclasses import replace
from typing import Literal

from torch import Tensor

from specloom.blocks.core.activation import ActivationField
from specloom.blocks.core.builder import Builder, whole
from specloom.blocks.core.norm import OptionalNorm
from specloom.blocks.core.options import Count, Flag, Options, Scale
from specloom.blocks.core.parameters import Axis
from specloom.kernels import ops
from specloom.kernels.tracer import Tracer


class InnerLayerOptions(Options):
    """A dense layer and an activation. Its tensor is `up`."""

    width: Count
    """Its size."""
    activation: ActivationField
    """Follows the dense layer."""


class ProjectorOptions(Options):
    """Makes one row of each cell of patches, with the options applied in this order.

    Tensors: `norm`, `shift`, `gain`, `merged_norm`, `reduce`, `up`, `out`.
    """

    norm: OptionalNorm = None
    """A norm on each patch."""
    merge: Literal["side_by_side", "mean"] = "side_by_side"
    """How the patches of a cell become one row."""
    scale: Scale = 1.0
    """Multiplies that row."""
    standardize: Flag = False
    """Subtracts a stored vector, `shift`, and multiplies by another, `gain`."""
    merged_norm: OptionalNorm = None
    """A norm on the merged row."""
    reduce: Flag = False
    """A projection back to the tower's width, with no bias."""
    inner: InnerLayerOptions | None = None
    """Comes before `out`, which projects to the text model's width."""
    bias: Flag = False
    """Whether `up` and `out` have biases."""


class Projector:
    def __init__(self, options: ProjectorOptions, patch: Axis, per_cell: int, text: Axis, builder: Builder) -> None:
        self.options = options
        self.per_cell = per_cell
        self.norm = options.norm and builder.norm("norm", whole(patch), options.norm)
        columns = patch if options.merge == "mean" else replace(patch, count=patch.count * per_cell)
        if options.standardize:
            self.shift = builder.vector("shift", columns, trained=False)
            self.gain = builder.vector("gain", columns, trained=False)
        self.merged_norm = options.merged_norm and builder.norm("merged_norm", whole(columns), options.merged_norm)
        if options.reduce:
            self.reduce = builder.matrix({"reduce": builder.hidden}, columns)
            columns = builder.hidden
        if options.inner:
            inner = Axis("inner.width", options.inner.width)
            self.activation = options.inner.activation.kernel
            self.up = builder.matrix({"up": inner}, columns, options.bias)
            columns = inner
        self.out = builder.matrix({"out": text}, columns, options.bias)

    def forward(self, tracer: Tracer, x: Tensor, out: Tensor) -> None:
        """From [patches, width], which does not change, to [cells, the text model's width]."""
        options = self.options
        if self.norm:
            x = self.norm.forward(tracer, x)
        x = self._merged(tracer, x)
        if options.standardize:
            tracer.run(ops.Add(x, self.shift.data.expand(x.shape), x, y_scale=-1.0))
            tracer.run(ops.Activate(ops.Activation(), self.gain.data.expand(x.shape), x, x))
        if self.merged_norm:
            self.merged_norm.forward(tracer, x, out=x)
        if options.reduce:
            x = tracer.linear(x, self.reduce)
        if options.inner:
            x = tracer.activate(self.activation, tracer.linear(x, self.up))
        tracer.linear(x, self.out, out)

    def _merged(self, tracer: Tracer, x: Tensor) -> Tensor:
        cells = x.view(len(x) // self.per_cell, -1)
        terms = cells.chunk(self.per_cell if self.options.merge == "mean" else 1, dim=1)
        scale = self.options.scale / len(terms)
        merged = tracer.new(*terms[0].shape)
        tracer.run(ops.Add(terms[0], None, merged, x_scale=scale))
        for term in terms[1:]:
            tracer.run(ops.Add(merged, term, merged, y_scale=scale))
        return merged
