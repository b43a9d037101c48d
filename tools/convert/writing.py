"""Writing a converted checkpoint's weights. Every byte has its place beforehand, so they may come in any order."""

import errno
import json
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from specloom.blocks.core.integers import Integers
from specloom.blocks.core.parameters import Parameter
from specloom.blocks.stack.decoder import Decoder
from specloom.errors import CheckpointError
from specloom.kernels.layouts import require_packed
from specloom.tools.convert.receipts import Receipts
from specloom.weights.readers.converted import FORMAT_VERSION, name_of

_TYPE_NAMES = {
    torch.int64: "I64",
    torch.float32: "F32",
    torch.int32: "I32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.uint8: "U8",
}
_ALIGNMENT = 64  # of the data, in bytes


class WrongContents(Exception):
    """A file does not hold what would be written to it."""


class Writer:
    """Takes over the parameters of `stacks`, whose storage is chosen: what is written to them goes to a file.

    `exact` gives the type of a matrix that has no storage of its own.
    """

    def __init__(self, stacks: Sequence[Decoder], exact: Callable[[Parameter], torch.dtype]) -> None:
        self._tensors: dict[str, tuple[torch.dtype, tuple[int, ...]]] = {}
        self._packed: dict[str, dict[str, Any]] = {}
        self._held: list[str] = []
        self._descriptor = -1
        self._receipts: Receipts | None = None  # None while it only compares
        for stack in stacks:
            for parameter in stack.weights.parameters:
                if parameter.tied_to:
                    parameter.write = parameter.tied_to.write
                else:
                    self._take_over(parameter, stack, exact)

        metadata = {"format": "specloom", "specloom_format_version": str(FORMAT_VERSION)}
        header: dict[str, Any] = {"__metadata__": metadata | {"packed": _json(self._packed), "held": _json(self._held)}}
        end = 0
        # The widest types come first, so that each tensor is aligned with no gaps, which safetensors forbids.
        for name, (dtype, shape) in sorted(self._tensors.items(), key=lambda item: -item[1][0].itemsize):
            begin = end
            end = end + math.prod(shape) * dtype.itemsize
            header[name] = {"dtype": _TYPE_NAMES[dtype], "shape": shape, "data_offsets": [begin, end]}
        text = _json(header).encode()
        text += b" " * (-(8 + len(text)) % _ALIGNMENT)
        self.header = len(text).to_bytes(8, "little") + text
        self.size = len(self.header) + end
        self._starts = {name: len(self.header) + header[name]["data_offsets"][0] for name in self._tensors}

    @contextmanager
    def into(self, path: Path, receipts: Receipts) -> Iterator[None]:
        """Keeps what the file already holds."""
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        self._receipts = receipts
        try:
            _reserve(self._descriptor, self.size)
            self._put(memoryview(self.header), 0)
            yield
        finally:
            os.close(self._descriptor)
            self._descriptor = -1

    @contextmanager
    def against(self, path: Path) -> Iterator[None]:
        """Writes nothing, and raises `WrongContents` at the first bytes that the file does not already hold."""
        self._descriptor = os.open(path, os.O_RDONLY)
        self._receipts = None
        try:
            if os.fstat(self._descriptor).st_size != self.size:
                raise WrongContents
            self._put(memoryview(self.header), 0)
            yield
        finally:
            os.close(self._descriptor)
            self._descriptor = -1

    def flush(self) -> None:
        os.fsync(self._descriptor)

    def _take_over(self, parameter: Parameter, stack: Decoder, exact: Callable[[Parameter], torch.dtype]) -> None:
        band = parameter.band
        scheme = parameter.scheme
        names = [name_of(parameter, stack)]
        shape = [axis.size for axis in parameter.axes]
        if band and band.reordered and parameter.stack:  # each matrix has an order of its own
            names = [name_of(parameter, stack, index) for index in range(shape.pop(0))]
        dtype = exact(parameter) if parameter.columns else torch.float32
        if isinstance(parameter, Integers):
            dtype = torch.int64
        elif scheme:
            self._packed |= {name: {"columns": shape[-1], **asdict(scheme)} for name in names}
            dtype = torch.uint8
            shape[-1] = scheme.row_bytes(shape[-1])
        elif band and isinstance(band.storage, torch.dtype):
            dtype = band.storage
            self._held += names
        self._tensors |= dict.fromkeys(names, (dtype, tuple(shape)))
        parameter.write = partial(self._write, parameter, names)
        if band and band.reordered:
            self._tensors |= {f"{name}.order": (torch.int32, (band.matrix.columns,)) for name in names}
            band.reorder = lambda index, order: self._store(f"{names[index]}.order", 0, order)  # type: ignore[method-assign]

    def _write(self, parameter: Parameter, names: list[str], index: int, first: int, values: Tensor) -> None:
        if parameter.scheme and parameter.columns:
            require_packed(values, parameter.scheme, parameter.columns.size)
        name, row = (names[index], first) if len(names) > 1 else (names[0], index * parameter.rows.size + first)
        self._store(name, row * math.prod(values.shape[1:]), values)

    def _store(self, name: str, first: int, values: Tensor) -> None:
        """`first` counts elements."""
        data = values.to(self._tensors[name][0]).flatten().contiguous()
        if data.dtype == torch.float16 and values.dtype != data.dtype and data.isinf().any():
            raise CheckpointError(f"{name} has values too large for fp16. Give its role bf16 in the plan.")
        self._put(data.view(torch.uint8).numpy().data, self._starts[name] + first * data.itemsize)

    def _put(self, data: memoryview, position: int) -> None:
        while data:
            piece = data[: 2**30]
            if self._receipts:
                done = os.pwrite(self._descriptor, piece, position)
                self._receipts.add(piece[:done], position)
            else:
                done = len(piece)
                if os.pread(self._descriptor, done, position) != piece.tobytes():
                    raise WrongContents
            data = data[done:]
            position = position + done


def _json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


def _reserve(descriptor: int, size: int) -> None:
    """Where the system can, the space is taken at once, and in long runs that read quickly."""
    os.ftruncate(descriptor, size)
    try:
        if allocate := getattr(os, "posix_fallocate", None):
            allocate(descriptor, 0, size)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
            raise
