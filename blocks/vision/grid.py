"""An image's patches, and the order in which a tower takes them."""

from typing import NamedTuple

import torch
from torch import Tensor


class Patches(NamedTuple):
    """Those of one image, or of one of the pieces into which a processor has cut it."""

    values: Tensor  # [height * width, the values of a patch], row by row
    height: int
    width: int


class Grid:
    """The patches of a cell, which merge into one token, are adjacent. So are the cells of a tile."""

    def __init__(self, height: int, width: int, merge: int, tile: int | None) -> None:
        self.height = height
        self.width = width
        self._per_cell = merge * merge
        across = width // merge
        cells = torch.arange(height // merge * across)
        side = tile or len(cells)
        self._tiles, self.cells = (cells // across // side * across + cells % across // side).sort(stable=True)
        within = torch.arange(self._per_cell)
        # Of each of the tower's rows.
        self.y = (self.cells[:, None] // across * merge + within // merge).flatten()
        self.x = (self.cells[:, None] % across * merge + within % merge).flatten()

    @property
    def order(self) -> Tensor:
        """The patch in each of the tower's rows."""
        return self.y * self.width + self.x

    def tile_spans(self) -> Tensor:
        """[rows, 2]: the first and the last row of each one's tile."""
        sizes = self._tiles.unique_consecutive(return_counts=True)[1] * self._per_cell
        ends = sizes.cumsum(0)
        return torch.stack([ends - sizes, ends - 1], dim=1).repeat_interleave(sizes, dim=0)
