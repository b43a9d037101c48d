"""Drawing the next token of many requests in one operation, on the device that holds the logits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from specloom.kernels import ops
from specloom.kernels.backend import Backend, Program
from specloom.kernels.batch import NONE
from specloom.kernels.reference import ReferenceBackend
from specloom.kernels.tracer import Workspace

_ALIGNMENT = 4  # words. A GPU kernel would be compiled again for each other alignment
_TYPES = {"settings": torch.float32, "adjustments": torch.float32}  # the rest are int32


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
    """A step usually draws as the one before did, so the launch is kept."""

    def __init__(self, backend: Backend, device: torch.device) -> None:
        self._backend = backend.using(Workspace(device))  # its own, so that a larger batch moves no step's buffers
        self._latest: tuple[tuple[object, ...], Operands, Program] | None = None

    def tokens(self, logits: Tensor, draws: Sequence[Draw]) -> list[int]:
        """NONE for a draw whose logits are not finite."""
        room = Room.of(draws)
        key = logits.data_ptr(), logits.shape, logits.stride(), logits.dtype, room
        if self._latest is None or self._latest[0] != key:
            operands = Operands(logits, room)
            self._latest = key, operands, Program([operands.op], self._backend, ReferenceBackend())
        _, operands, program = self._latest
        operands.fill(draws)
        program.run()
        return operands.op.out.tolist()


class Room(NamedTuple):
    draws: int
    adjustments: int  # a power of two, since penalties add one at most steps
    masks: int

    @staticmethod
    def of(draws: Sequence[Draw]) -> "Room":
        adjustments = sum(len(draw.adjusted) for draw in draws)
        return Room(len(draws), 1 << adjustments.bit_length(), sum(draw.mask is not None for draw in draws))


class Operands:
    """The tensors of one ops.DrawTokens. They lie in one buffer, which reaches a device in one transfer."""

    def __init__(self, logits: Tensor, room: Room) -> None:
        shapes = {
            "logit_rows": (room.draws,),
            "settings": (room.draws, 4),
            "top_k": (room.draws,),
            "starts": (room.draws + 1,),
            "adjusted": (room.adjustments,),
            "adjustments": (room.adjustments, 3),
            "mask_of": (room.draws,),
            "masks": (room.masks, -(-logits.shape[1] // 32)),
            "out": (room.draws,),
        }
        sizes = [math.prod(shape) for shape in shapes.values()]
        *offsets, total = accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0)
        self._staged = torch.zeros(total, dtype=torch.int32, device="cpu")
        self._buffer = self._staged.to(logits.device)

        def views(buffer: Tensor) -> dict[str, Tensor]:
            return {
                name: buffer[offset : offset + size].view(_TYPES.get(name, torch.int32)).view(shape)
                for (name, shape), offset, size in zip(shapes.items(), offsets, sizes, strict=True)
            }

        self._arrays = {name: view.numpy() for name, view in views(self._staged).items()}
        self.op = ops.DrawTokens(logits, **views(self._buffer))

    def fill(self, draws: Sequence[Draw]) -> None:
        arrays = self._arrays
        start = 0
        masks = 0
        for index, draw in enumerate(draws):
            end = start + len(draw.adjusted)
            arrays["logit_rows"][index] = draw.row
            arrays["settings"][index] = draw.settings
            arrays["top_k"][index] = draw.top_k
            arrays["starts"][index + 1] = end
            arrays["adjusted"][start:end] = draw.adjusted
            arrays["adjustments"][start:end] = draw.adjustments
            arrays["mask_of"][index] = NONE if draw.mask is None else masks
            if draw.mask is not None:
                arrays["masks"][masks] = draw.mask
                masks += 1
            start = end
        if self._buffer is not self._staged:
            self._buffer.copy_(self._staged)
