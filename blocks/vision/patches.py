"""The start of a vision tower: from pixels to the residual stream."""

from typing import Literal

import torch
from torch import Tensor

from specloom.blocks.core.builder import Builder, whole
from specloom.blocks.core.norm import OptionalNorm
from specloom.blocks.core.options import Count, Flag, OptionError, Options, Real
from specloom.blocks.core.parameters import Axis
from specloom.blocks.vision.grid import Grid, Patches
from specloom.blocks.vision.positions import PatchPositionOptions
from specloom.errors import RequestError
from specloom.kernels import ops
from specloom.kernels.tracer import Tracer

_PIXELS = "pixels"
_IS_CLASS = "is class"


class PatchOptions(Options):
    """Turns each square of pixels into a row. Tensors: `patches`, `class_token`, `positions`, `patch_norm`."""

    size: Count
    """Pixels along a patch's side."""
    pixels: Literal["images", "pieces", "sized_images", "cells", "placed_patches"] = "images"
    """How transformers' processor gives `pixel_values`.

    `images` are [images, channels, height, width], and `pieces` have a further axis for each prompt's images.
    `sized_images` are padded, and come with `image_sizes`.
    `cells` are flat patches, a cell at a time, with `image_grid_thw`.
    `placed_patches` are flat patches, padded for each image, with `image_position_ids`.
    """
    channels: Count = 3
    """Values in a pixel."""
    frames: Count = 1
    """A patch holds this many copies of its pixels, where a video would have its frames."""
    scale: Real = 1.0
    """Multiplies the pixels."""
    shift: Real = 0.0
    """Is then added to them."""
    bias: Flag = False
    """Whether the projection has a bias."""
    class_token: Flag = False
    """A learned row comes before the patches."""
    positions: PatchPositionOptions | None = None
    """Adds a learned vector for the place."""
    norm: OptionalNorm = None
    """A norm on the result."""
    merge: Count = 1
    """Patches along the side of a cell. The projector makes one token of each cell."""
    tile: Count | None = None
    """Cells along the side of a tile, for attention with `sees: tile`. Left out, the image is one tile."""

    @property
    def values(self) -> int:
        """In one patch."""
        return self.channels * self.frames * self.size * self.size


class PatchEmbedding:
    def __init__(self, options: PatchOptions, builder: Builder) -> None:
        if options.class_token and (options.bias or options.merge > 1 or options.tile):
            raise OptionError("a class token goes with no bias, no merging and no tiles", "patches.class_token")
        self.options = options
        self.leading = int(options.class_token)  # rows before those of the patches
        self.projection = builder.matrix({"patches": builder.hidden}, Axis("pixels", options.values), options.bias)
        self.class_token = builder.vector("class_token", builder.hidden) if options.class_token else None
        if options.positions:
            self.positions = builder.matrix({"positions": Axis("positions", options.positions.rows)}, builder.hidden)
        self.norm = options.norm and builder.norm("patch_norm", whole(builder.hidden), options.norm)

    def check(self, patches: Patches) -> None:
        options = self.options
        _, height, width = patches
        if min(height, width) < 1 or height % options.merge or width % options.merge:
            raise RequestError(f"{height} by {width} patches do not make whole cells of {options.merge} a side.")
        if patches.values.shape != (height * width, options.values):
            raise RequestError(f"a patch has {patches.values.shape[1]} values, but the tower takes {options.values}.")
        if options.positions:
            options.positions.check(height, width, self.leading)

    def inputs(self, patches: Patches, grid: Grid) -> dict[str, Tensor]:
        """What `forward` asks the tracer for."""
        options = self.options
        inputs = {_PIXELS: patches.values[grid.order] * options.scale + options.shift}
        for index, (rows, weights) in enumerate(
            options.positions.terms_of(grid, self.leading) if options.positions else ()
        ):
            inputs[f"position {index}"] = rows
            if weights is not None:
                inputs[f"weight {index}"] = weights
        inputs = {name: self.with_leading(values) for name, values in inputs.items()}
        if self.class_token:
            inputs[_IS_CLASS] = 1 - self.with_leading(torch.ones(len(grid.x), 1))
        return inputs

    def with_leading(self, x: Tensor) -> Tensor:
        """With a row of zeros for any class token."""
        return torch.cat([x.new_zeros(1, *x.shape[1:]), x]) if self.leading else x

    def forward(self, tracer: Tracer) -> Tensor:
        stream = tracer.linear(tracer.given(_PIXELS, self.options.values), self.projection)
        if self.class_token:
            _add_weighted(tracer, stream, self.class_token.data.expand(stream.shape), _IS_CLASS)
        for index in range(self.options.positions.terms if self.options.positions else 0):
            rows = tracer.given(f"position {index}", dtype=torch.int32)
            if not tracer.has(f"weight {index}"):
                tracer.run(ops.Embed(self.positions.layout, rows, stream, accumulate=True))
                continue
            with tracer.scope():
                term = tracer.new(*stream.shape)
                tracer.run(ops.Embed(self.positions.layout, rows, term))
                _add_weighted(tracer, stream, term, f"weight {index}")
        return self.norm.forward(tracer, stream, out=stream) if self.norm else stream


def _add_weighted(tracer: Tracer, stream: Tensor, term: Tensor, weights: str) -> None:
    with tracer.scope():
        weighted = tracer.activate(ops.Activation(), tracer.given(weights, 1, dtype=torch.float32), term)
        tracer.run(ops.Add(stream, weighted, stream))
