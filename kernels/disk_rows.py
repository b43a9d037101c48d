"""Looking up rows of a table that stays in its files."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from specloom.kernels.backend import HostOp, Launch
from specloom.kernels.layouts import Layout
from specloom.kernels.ops import Embed, Op
from specloom.kernels.reference import ReferenceBackend


class DiskRows(Layout):
    """It takes no memory. Loading gives it `read`, in place of its values."""

    read: Callable[[list[int]], Tensor]  # distinct rows in ascending order, as [rows, columns] on the host

    def write(self, index: int, first_row: int, values: Tensor) -> None:
        raise ValueError("a table that stays on disk cannot be written")

    def matrix(self, index: int = 0) -> Tensor:
        return self.take(torch.arange(self.rows))

    def take(self, rows: Tensor) -> Tensor:
        distinct, places = rows.cpu().unique(return_inverse=True)
        if distinct[0] < 0 or distinct[-1] >= self.rows:
            raise IndexError(f"a row is outside [0, {self.rows})")
        return self.read(distinct.tolist())[places].to(rows.device)


@dataclass(eq=False)
class ReadRows(HostOp):
    """`inner`, whose table is a `DiskRows`."""

    inner: Embed

    def lower(self, lower: Callable[[Op], Launch]) -> Launch:
        return ReferenceBackend().lower([self.inner])


def look_up(table: Layout, rows: Tensor, out: Tensor) -> Op:
    """out = table[rows], wherever the table is."""
    embed = Embed(table, rows, out)
    return ReadRows(embed) if isinstance(table, DiskRows) else embed
