"""Which rows of a learned table give each patch its position."""

import math
from typing import Literal

import torch
from torch import Tensor

from specloom.blocks.core.options import Count, Options
from specloom.blocks.vision.grid import Grid
from specloom.errors import RequestError


class PatchPositionOptions(Options):
    """A learned vector for a patch's place in its image. Its tensor is `positions`."""

    rows: Count
    """Rows of the table."""
    lookup: Literal["in_order", "nearest", "bilinear", "by_axis"] = "in_order"
    """`in_order` has a row for each patch, so every image has one size.

    `nearest` and `bilinear` take the table as a square, and stretch it over the image.
    `by_axis` adds a row of the table's first half for the column, and one of its second half for the row.
    """

    @property
    def terms(self) -> int:
        return {"bilinear": 4, "by_axis": 2}.get(self.lookup, 1)

    def check(self, height: int, width: int, leading: int) -> None:
        """`leading` rows come before the patches."""
        if self.lookup == "in_order" and (height != width or height * width + leading != self.rows):
            side = math.isqrt(self.rows - leading)
            raise RequestError(f"the image has {height} by {width} patches, but the tower takes {side} by {side}.")
        if self.lookup == "by_axis" and max(height, width) > self.rows // 2:
            raise RequestError(f"the image has {height} by {width} patches, but a side may have {self.rows // 2}.")

    def terms_of(self, grid: Grid, leading: int) -> list[tuple[Tensor, Tensor | None]]:
        """For each term of the sum: a row for each patch, and any weights."""
        side = math.isqrt(self.rows)
        if self.lookup == "in_order":
            return [(grid.order + leading, None)]
        if self.lookup == "by_axis":
            return [(grid.x, None), (grid.y + self.rows // 2, None)]
        if self.lookup == "nearest":
            return [(_nearest(grid.y, grid.height, side) * side + _nearest(grid.x, grid.width, side), None)]
        return [
            (y * side + x, (y_weight * x_weight)[:, None])
            for y, y_weight in _neighbours(grid.y, grid.height, side)
            for x, x_weight in _neighbours(grid.x, grid.width, side)
        ]


def _nearest(places: Tensor, size: int, side: int) -> Tensor:
    # In float32, as models were trained: rounding puts some places that lie on an edge in the row before it.
    edges = torch.arange(1 / side, 1.0, 1 / side, dtype=torch.float32)
    fractions = places * (1 / torch.tensor(size, dtype=torch.float32))
    return torch.bucketize(fractions, edges, right=True)


def _neighbours(places: Tensor, size: int, side: int) -> list[tuple[Tensor, Tensor]]:
    """The image's corners lie on the table's."""
    exact = places.float() * (side - 1) / max(size - 1, 1)
    before = exact.long()
    past = exact - before
    return [(before, 1 - past), ((before + 1).clamp(max=side - 1), past)]
