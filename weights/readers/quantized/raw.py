"""The tensors of a checkpoint as they are stored, read by rows or by columns."""

import math

import torch
from torch import Tensor

from specloom.weights.readers.safetensors_files import TYPES
from specloom.weights.tensors import Tensors

PANEL = 2**25  # bytes of one tensor's columns that are read ahead

_TORCH_NAMES = {str(dtype): name for name, dtype in TYPES.items() if name not in ("BOOL", "F8_E8M0")}
_TORCH_NAMES["torch.float8_e8m0fnu"] = "F8_E8M0"


class RawTensors:
    def __init__(self, files: Tensors) -> None:
        self.files = files
        self.stored = files.stored
        # One entry for each kind of tensor, replaced whole, so threads need no lock: (name, first column, values).
        self._panels: dict[str, tuple[str, int, Tensor]] = {}

    def dtype(self, name: str) -> str:
        """As safetensors names it, wherever the tensor is."""
        return _TORCH_NAMES.get(self.stored[name].dtype, self.stored[name].dtype)

    def whole(self, name: str) -> Tensor:
        return self.rows(name, 0, 1, math.prod(self.stored[name].shape))[0]

    def rows(self, name: str, first: int, count: int, width: int) -> Tensor:
        values = self.files.read(name, first * width, count * width).cpu()
        return values.view(TYPES[self.dtype(name)]).view(count, width)

    def columns(self, name: str, first: int, count: int) -> Tensor:
        """Of a matrix. They lie all through its bytes, so those that follow are kept for the next call."""
        kind = name.rpartition(".")[2]
        (height, width) = self.stored[name].shape
        held, start, panel = self._panels.get(kind) or (None, 0, torch.empty(0, 0))
        if held != name or not start <= first <= start + panel.shape[1] - count:
            dtype = TYPES[self.dtype(name)]
            start = first
            stop = min(width, first + max(count, PANEL // (height * dtype.itemsize)))
            if stop - start == width:
                panel = self.rows(name, 0, height, width)
            else:
                panel = torch.empty(height, stop - start, dtype=dtype)
                step = max(1, PANEL // (16 * width))
                for top in range(0, height, step):
                    panel[top : top + step] = self.rows(name, top, min(step, height - top), width)[:, start:stop]
        if first + count < width:
            self._panels[kind] = name, start, panel
        else:
            self._panels.pop(kind, None)
        return panel[:, first - start : first - start + count]
