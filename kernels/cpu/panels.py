"""The layout in which the native kernels multiply weights."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from specloom.kernels.cpu.abi import PANEL
from specloom.kernels.cpu.arena import HUGE_PAGE, Arena
from specloom.kernels.cpu.library import Library
from specloom.kernels.cpu.threads import thread_count
from specloom.kernels.layouts import Layout, require_packed
from specloom.kernels.schemes import Scheme

_PIECE = 1 << 20  # values that `write` converts at a time


class Panels(Layout):
    """Sixteen rows at a time, transposed: a vector load gives one column's weight for many outputs.

    `data` is [count, panels, elements, PANEL]. An element is a 32-bit word of a row, so that a lane holds what a
    dot-product instruction takes: a float32, two bfloat16, or part of a packed row. In float16 it is one value.
    Zeros pad the rows to whole panels, and plain columns to an even number.
    """

    def __init__(
        self,
        shape: tuple[int, int, int],
        dtype: torch.dtype,
        scheme: Scheme | None,
        device: torch.device,
        library: Library,
        arena: Arena,
    ) -> None:
        super().__init__(*shape, dtype)
        self.scheme = scheme
        self._library = library
        element = torch.int16 if dtype == torch.float16 and not scheme else torch.int32
        size = scheme.row_bytes(self.columns) if scheme else (self.columns + self.columns % 2) * dtype.itemsize
        self.data = arena.zeros((self.count, -(-self.rows // PANEL), size // element.itemsize, PANEL), element, device)
        # No thread owns an expert, and a cache of them takes memory only as it fills.
        if self.count == 1 and self.data.nbytes >= HUGE_PAGE and not self.data.is_meta:
            library.touch(self.data.data_ptr(), self.data.nbytes, thread_count())

    @property
    def panel_bytes(self) -> int:
        return self.data.shape[2] * PANEL * self.data.itemsize

    def write(self, index: int, first_row: int, values: Tensor) -> None:
        self._require_inside(index, first_row, values)
        if self.data.is_meta:
            return
        _, panels, length, _ = self.data.shape
        matrix = self.data.data_ptr() + index * panels * self.panel_bytes
        step = max(1, len(values) if self.scheme else _PIECE // self.columns // PANEL * PANEL)
        for first in range(0, len(values), step):
            rows = self._as_stored(values[first : first + step])
            self._library.write_rows(matrix, first_row + first, len(rows), length, rows.data_ptr(), self.data.itemsize)

    def writer(self, first_row: int, values: Tensor) -> Callable[[int], None]:
        """Checks the arguments only once: after a large copy the CPU's caches are cold, and calls to torch are slow."""
        if not self.scheme or self.data.is_meta or self._as_stored(values) is not values:
            return super().writer(first_row, values)
        self._require_inside(0, first_row, values)
        matrices = range(self.data.data_ptr(), self.data.data_ptr() + self.data.nbytes, self.data[0].nbytes)
        rows = len(values)
        length = self.data.shape[2]
        itemsize = self.data.itemsize
        return lambda index: self._library.write_rows(
            matrices[index], first_row, rows, length, values.data_ptr(), itemsize
        )

    def matrix(self, index: int = 0) -> Tensor:
        return self._values(self.data[index].transpose(1, 2).flatten(0, 1)[: self.rows])

    def take(self, rows: Tensor) -> Tensor:
        if rows.is_cpu and bool(((rows < 0) | (rows >= self.rows)).any()):
            raise IndexError(f"a row is outside [0, {self.rows})")
        return self._values(self.data[0, rows // PANEL, :, rows % PANEL])

    def _require_inside(self, index: int, first_row: int, values: Tensor) -> None:
        if self.scheme:
            require_packed(values, self.scheme, self.columns)
        inside = 0 <= index < self.count and 0 <= first_row <= self.rows - len(values)
        if not inside or (not self.scheme and values.shape[1:] != (self.columns,)):
            raise ValueError(f"{list(values.shape)} at row {first_row} is outside [{self.rows}, {self.columns}]")

    def _as_stored(self, rows: Tensor) -> Tensor:
        if not self.scheme:
            rows = rows.detach().to("cpu", self.dtype)
            rows = F.pad(rows, (0, 1)) if self.columns % 2 else rows
        rows = rows.cpu().contiguous()
        return rows.clone() if rows.data_ptr() % self.data.itemsize else rows

    def _values(self, elements: Tensor) -> Tensor:
        elements = elements.clone(memory_format=torch.contiguous_format)
        if self.scheme:
            return self.scheme.decode(elements.view(torch.uint8), self.columns)
        return elements.view(self.dtype)[..., : self.columns]
