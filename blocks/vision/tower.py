"""A vision tower: a stack of layers over the patches of one image."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from specloom.blocks.attention.rope import Rope
from specloom.blocks.core.cache_layout import CacheLayout
from specloom.blocks.core.inputs import ROTARY_SHIFTS, TILES
from specloom.blocks.core.norm import Norm
from specloom.blocks.core.weight_set import WeightSet
from specloom.blocks.stack.decoder import Tap
from specloom.blocks.stack.layer import Layer
from specloom.blocks.vision.grid import Grid, Patches
from specloom.blocks.vision.patches import PatchEmbedding
from specloom.blocks.vision.projector import Projector
from specloom.kernels import ops
from specloom.kernels.batch import PAGE_SIZE, Span
from specloom.kernels.tracer import Tracer


@dataclass(eq=False)
class Tower:
    weights: WeightSet
    cache_layout: CacheLayout
    patches: PatchEmbedding
    layers: Sequence[Layer]
    final_norm: Norm | None
    rope: Rope | None
    projector: Projector
    reads: Sequence[int]  # how many layers have run for each of the projector's inputs. None: it reads the end
    added: Mapping[int, Projector]  # by the layer whose output each reads, in order
    dropped: int  # rows at the start that the text model does not get

    @property
    def width(self) -> int:
        """That of the text model."""
        return self.projector.out.rows

    def tokens(self, height: int, width: int) -> int:
        """How many stand for so many patches."""
        return height * width // self.projector.per_cell + self.patches.leading - self.dropped

    def span(self, patches: Patches) -> tuple[Span, Tensor]:
        """What a step takes for these patches, and the rows of its result that are their tokens, in order."""
        options = self.patches.options
        grid = Grid(patches.height, patches.width, options.merge, options.tile)
        leading = self.patches.leading
        rows = len(grid.x) + leading
        inputs = self.patches.inputs(patches, grid)
        inputs[TILES] = torch.tensor([0, rows - 1]).expand(rows, 2) if leading else grid.tile_spans()
        if self.rope and self.rope.grid:
            axes = torch.stack([grid.x, grid.y] if self.rope.grid.columns_first else [grid.y, grid.x], dim=1)
            by_pair = self.patches.with_leading(axes).repeat_interleave(self.rope.width // 4, dim=1)
            inputs[ROTARY_SHIFTS] = by_pair - torch.arange(rows)[:, None]
        pages = {group: range(-(-rows // PAGE_SIZE)) for _, group in self.cache_layout.pages}
        order = self.patches.with_leading(grid.cells.argsort() + leading)
        return Span([0] * rows, 0, rows, pages, outputs=0, inputs=inputs), order[self.dropped :]

    def forward(self, tracer: Tracer, taps: Container[Tap] = ()) -> tuple[Tensor, dict[Tap, Tensor]]:
        """For each cell, the projector's row and then those of `added`, side by side. And the taps asked for."""
        stream = self.patches.forward(tracer)
        patches, hidden = stream.shape
        out = tracer.new(patches // self.projector.per_cell, (1 + len(self.added)) * self.width)
        main, *others = out.split(self.width, dim=1)
        added = dict(zip(self.added, others, strict=True))
        read = tracer.new(patches, len(self.reads) * hidden) if self.reads else stream
        tapped = {}

        def reached(done: int, tap: Tap) -> None:
            if tap in taps:
                tapped[tap] = tracer.keep(tap, tuple(stream.shape), lambda copy: ops.Add(stream, None, copy))
            for wanted, columns in zip(self.reads, read.split(hidden, dim=1), strict=False):
                if wanted == done:
                    tracer.run(ops.Add(stream, None, columns))

        reached(0, Tap(None, "embedding"))
        needed = max(*self.reads, 0, *(layer + 1 for layer in self.added)) if self.reads else len(self.layers)
        streams = stream.unsqueeze(1)
        for index, layer in enumerate(self.layers[:needed]):
            layer.forward(tracer, streams, lambda part, x: None)
            reached(index + 1, Tap(index, "output"))
            if index in added:
                with tracer.scope():
                    self.added[index].forward(tracer, stream, added[index])
        if self.final_norm:
            self.final_norm.forward(tracer, stream, out=stream)
            reached(len(self.layers) + 1, Tap(None, "final_norm"))
        self.projector.forward(tracer, read, main)
        return out, tapped
