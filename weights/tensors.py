"""What the loader needs of any checkpoint format."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from specloom.errors import CheckpointError
from specloom.kernels.schemes import Scheme

FLOAT_TYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class Extent(NamedTuple):
    path: Path  # absolute
    start: int  # bytes
    length: int


@dataclass(frozen=True)
class Stored:
    """A tensor as a checkpoint describes it."""

    shape: tuple[int, ...]
    dtype: str  # a key of FLOAT_TYPES, or the format's own name for another type
    file: str
    quantized: bool = False  # `dtype` then names a format that `read` decodes, and `shape` is that of the weights
    scheme: Scheme | None = None  # in which `read_packed` gives exactly the same weights, if any does
    reordered: bool = False  # whether packed rows have their columns in the order of `column_order`
    extents: tuple[Extent, ...] = field(default=(), compare=False)  # its bytes, with any scales; none if in memory
    exact: bool = False  # left in float32 among narrower tensors, on purpose, so it is not to be rounded
    upright: bool = False  # whether its rows are outputs even in a family that stores this matrix transposed
    fault: str | None = None  # why it cannot be read, which matters only if it is used


class Tensors(Protocol):
    origin: str  # names the whole checkpoint in messages

    @property
    def stored(self) -> Mapping[str, Stored]: ...

    def read(self, name: str, first: int, count: int) -> Tensor:
        """`count` elements of the flattened tensor. The caller must not change them."""


class PackedTensors(Tensors, Protocol):
    """A checkpoint in which some tensor has a scheme."""

    def read_packed(self, name: str, first: int, count: int) -> Tensor:
        """`count` packed rows, counted through all the matrices of a stack."""

    def column_order(self, name: str) -> Tensor:
        """Packed column j is column order[j] of what `read` gives."""


class TensorDict:
    """Tensors that are already in memory."""

    def __init__(self, tensors: Mapping[str, Tensor], origin: str) -> None:
        names = {dtype: name for name, dtype in FLOAT_TYPES.items()}
        self.origin = origin
        self._tensors = tensors
        self.stored: dict[str, Stored] = {}
        for name, tensor in tensors.items():
            if not (isinstance(name, str) and isinstance(tensor, Tensor)):
                raise CheckpointError(f"{origin}: {name!r} is a {type(tensor).__name__}, not a tensor.")
            if tensor.is_meta:
                raise CheckpointError(f"{origin}: {name} is on the meta device and has no values.")
            self.stored[name] = Stored(tuple(tensor.shape), names.get(tensor.dtype, str(tensor.dtype)), origin)

    def read(self, name: str, first: int, count: int) -> Tensor:
        return self._tensors[name].detach().reshape(-1)[first : first + count]
