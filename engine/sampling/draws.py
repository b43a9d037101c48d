"""Drawing the next token of many requests in one operation, on the device that holds the logits."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from specloom.kernels import ops
from specloom.kernels.backend import Backend, Program
from specloom.kernels.batch import NONE
from specloom.kernels.reference import ReferenceBackend
from specloom.kernels.tracer import Workspace

_ALIGNMENT = 4  # words. A GPU kernel would be compiled again for each other alignment


@dataclass(frozen=True)
class Draw:
    """One request's part of an ops.DrawTokens, which explains the fields."""

    row: int
    settings: tuple[float, float, float, float]
    top_k: int
    adjusted: np.ndarray
    adjustments: np.ndarray
    mask: np.ndarray | None


class Drawer:
    def __init__(self, backend: Backend, device: torch.device) -> None:
        self._backend = backend.using(Workspace(device))  # its own, so that a larger batch moves no step's buffers

    def tokens(self, logits: Tensor, draws: Sequence[Draw]) -> list[int]:
        """NONE for a draw whose logits are not finite."""
        op = operation(logits, draws)
        Program([op], self._backend, ReferenceBackend()).run()
        return op.out.tolist()


def operation(logits: Tensor, draws: Sequence[Draw]) -> ops.DrawTokens:
    masks = [draw.mask for draw in draws if draw.mask is not None]
    numbers = iter(range(len(masks)))
    fields = {
        "logit_rows": np.array([draw.row for draw in draws], np.int32),
        "settings": np.array([draw.settings for draw in draws], np.float32),
        "top_k": np.array([draw.top_k for draw in draws], np.int32),
        "starts": np.array([0, *accumulate(len(draw.adjusted) for draw in draws)], np.int32),
        "adjusted": np.concatenate([draw.adjusted for draw in draws]),
        "adjustments": np.concatenate([draw.adjustments for draw in draws]),
        "mask_of": np.array([NONE if draw.mask is None else next(numbers) for draw in draws], np.int32),
        "masks": np.array(masks, np.int32).reshape(len(masks), -(-logits.shape[1] // 32)),
        "out": np.empty(len(draws), np.int32),
    }
    return ops.DrawTokens(logits, **_on_device(fields, logits.device))


def _on_device(arrays: dict[str, np.ndarray], device: torch.device) -> dict[str, Tensor]:
    """In one transfer. Every entry must have four bytes."""
    on_host = {name: torch.from_numpy(array) for name, array in arrays.items()}
    if device.type == "cpu":
        return on_host
    *offsets, total = accumulate((array.size + -array.size % _ALIGNMENT for array in arrays.values()), initial=0)
    staged = np.empty(total, np.int32)
    for offset, array in zip(offsets, arrays.values(), strict=True):
        staged[offset : offset + array.size] = array.view(np.int32).ravel()
    moved = torch.from_numpy(staged).to(device)
    return {
        name: moved[offset : offset + x.numel()].view(x.dtype).view(x.shape)
        for offset, (name, x) in zip(offsets, on_host.items(), strict=True)
    }
