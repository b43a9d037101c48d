"""The layout in which the native kernels multiply weights."""

import contextlib
import math
import mmap

import torch
import torch.nn.functional as F
from torch import Tensor

from specloom.errors import ResourceError
from specloom.kernels.layouts import Layout

PANEL = 16  # rows
_HUGE_PAGE = 2 << 20  # bytes
_PIECE = 1 << 20  # values that `write` converts at a time


class Panels(Layout):
    """Sixteen rows at a time, transposed: a vector load gives one column's weight for many outputs.

    `data` is [count, panels, columns / run, PANEL, run]. The run is 2 in bfloat16, so that a 32-bit
    lane holds the pair that a dot-product instruction takes, and otherwise 1. Zeros pad the rows to
    whole panels and the columns to an even number.
    """

    def __init__(self, count: int, rows: int, columns: int, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(count, rows, columns, dtype)
        run = 2 if dtype == torch.bfloat16 else 1
        self.data = _zeros((count, -(-rows // PANEL), (columns + columns % 2) // run, PANEL, run), dtype, device)

    def write(self, index: int, first_row: int, values: Tensor) -> None:
        end = first_row + len(values)
        if values.shape[1:] != (self.columns,) or first_row < 0 or end > self.rows:
            raise ValueError(f"{list(values.shape)} at row {first_row} is outside [{self.rows}, {self.columns}]")
        row = first_row
        while row < end:
            panel, lane = divmod(row, PANEL)
            lanes = min(PANEL - lane, end - row)
            panels = 1 if lanes < PANEL else max(1, min(end - row, _PIECE // self.columns) // PANEL)
            piece = values[row - first_row :][: panels * lanes].detach().to(self.dtype)
            piece = F.pad(piece, (0, 1)) if self.columns % 2 else piece
            source = piece.reshape(panels, lanes, -1, self.data.shape[-1]).transpose(1, 2)
            target = self.data[index, panel : panel + panels, :, lane : lane + lanes]
            # One run at a time would make the copy's inner loop two values long.
            for half in range(source.shape[-1]):
                target[..., half].copy_(source[..., half])
            row += panels * lanes

    def matrix(self, index: int = 0) -> Tensor:
        return self.data[index].transpose(1, 2).flatten(2).flatten(0, 1)[: self.rows, : self.columns]

    def take(self, rows: Tensor) -> Tensor:
        if rows.is_cpu and bool(((rows < 0) | (rows >= self.rows)).any()):
            raise IndexError(f"a row is outside [0, {self.rows})")
        return self.data[0, rows // PANEL, :, rows % PANEL].flatten(-2)[..., : self.columns]


def _zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Large tensors go on huge pages where the system has them, and use memory only once written."""
    size = math.prod(shape) * dtype.itemsize
    if device.type == "meta" or size < _HUGE_PAGE:
        return torch.zeros(shape, dtype=dtype, device=device)
    try:
        region = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise ResourceError(f"there is no room for {size / 2**30:.1f} GiB of weights: {error}") from error
    raw = torch.frombuffer(region, dtype=torch.uint8)
    start = -raw.data_ptr() % _HUGE_PAGE
    if hasattr(mmap, "MADV_HUGEPAGE"):
        # The tail stays on small pages, so that no memory is wasted. Some kernels refuse the advice.
        with contextlib.suppress(OSError):
            region.madvise(mmap.MADV_HUGEPAGE, start, size - size % _HUGE_PAGE)
    return raw[start : start + size].view(dtype).view(shape)
