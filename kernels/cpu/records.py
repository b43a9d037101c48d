"""Packs operations into the structs of abi.py, for the native kernels to read."""

import math
from array import array
from collections.abc import Callable, Iterable
from functools import cache
from operator import attrgetter, itemgetter
from struct import Struct
from typing import Any

import numpy as np
import torch
from torch import Tensor

from specloom.kernels import ops
from specloom.kernels.batch import NONE, Batch
from specloom.kernels.codebooks import codebook
from specloom.kernels.cpu import abi
from specloom.kernels.cpu.panels import Panels
from specloom.kernels.layouts import Joined, Layout
from specloom.kernels.schemes import BLOCK, SPAN, Scheme

TYPES = tuple(getattr(torch, name) for name in abi.ENUMS["Type"])  # of weights and of the KV cache

_INTEGER = Struct("q")
_REAL = Struct("d")
_PAIR = Struct("2d")
_HEADER = Struct("2q")  # an operation's kind, and the bytes of its fields
# By number of axes: an address, four sizes and four strides. Unused axes are padded with zeros.
_VIEWS = [Struct("q" + f"{axes}q{8 * (4 - axes)}x" * 2) for axes in range(5)]
_ABSENT = _VIEWS[0].pack(0)
_SCHEME_PARTS = ("outer", "outer_minima", "scales", "minima", "zeros", "high", "signs", "codes")


class Declined(ValueError):
    """The native kernels cannot run an operation. The message is the reason."""


class Records:
    def __init__(self, listed: Iterable[ops.Op]) -> None:
        self._parts: list[bytes] = []
        self.on_meta = False
        for op in listed:
            self._add(op)

    def words(self) -> "array[int]":
        return array("q", b"".join(self._parts))

    def _add(self, op: ops.Op) -> None:
        if type(op) not in _FIELDS:
            raise Declined("it has no native kernel")
        if isinstance(op, ops.Attend) and op.keys.dtype != op.values.dtype:
            raise Declined("its keys and values differ in type")
        fields = b"".join([pack(self, value_of(op)) for value_of, pack in _FIELDS[type(op)]])
        self._parts.append(_HEADER.pack(_KINDS[type(op)], len(fields)))
        self._parts.append(fields)

    def address(self, tensor: Tensor) -> int:
        if not tensor.is_cpu:
            if not tensor.is_meta:
                raise Declined(f"a tensor is on {tensor.device}")
            self.on_meta = True
        return tensor.data_ptr()

    def view(self, tensor: Tensor, *dtypes: torch.dtype) -> bytes:
        if tensor.dtype not in dtypes:
            raise Declined(f"a tensor is {tensor.dtype}, not {' or '.join(map(str, dtypes))}")
        shape = tensor.shape
        return _VIEWS[len(shape)].pack(self.address(tensor), *shape, *tensor.stride())


class _Operand:
    """Packs one struct of `abi.OPERANDS`. Values go by name, so the table alone decides their order."""

    def __init__(self, name: str) -> None:
        fields = abi.OPERANDS[name]
        self._struct = Struct("".join(map(_format, fields.values())))
        self._in_order = itemgetter(*fields)
        self.zeros = bytes(self._struct.size)

    def pack(self, **values: Any) -> bytes:
        return self._struct.pack(*self._in_order(values))


def _format(c_type: str) -> str:
    """For the struct module. A nested struct is given as bytes that are already packed."""
    if c_type in abi.OPERANDS:
        return f"{len(_Operand(c_type).zeros)}s"
    if c_type in ("Floats", "Indices", "View<void>"):
        return f"{len(_ABSENT)}s"
    return "d" if c_type == "double" else "q"


_SCHEME = _Operand("Scheme")
_WEIGHT = _Operand("Weight")
_BATCH = _Operand("Batch")
_ACTIVATION = _Operand("Activation")
_KV_PAGES = _Operand("KvPages")


def _floats(records: Records, tensor: Tensor | None) -> bytes:
    return _ABSENT if tensor is None else records.view(tensor, torch.float32)


def _kv_pages(records: Records, pages_and_scales: tuple[Tensor, Tensor | None]) -> bytes:
    pages, scales = pages_and_scales
    return _KV_PAGES.pack(
        view=records.view(pages, *TYPES, torch.int8),
        type=TYPES.index(pages.dtype) if pages.dtype in TYPES else 0,
        scales=_floats(records, scales),
    )


def _weight(records: Records, layout: Layout | None) -> bytes:
    if layout is None:
        return _WEIGHT.zeros
    if not isinstance(layout, Panels):
        raise Declined(f"a weight has the layout {type(layout).__name__}, not Panels")
    return _WEIGHT.pack(
        data=records.address(layout.data),
        type=TYPES.index(layout.dtype),
        count=layout.count,
        rows=layout.rows,
        columns=layout.columns,
        panel_bytes=layout.panel_bytes,
        scheme=_scheme(layout.scheme, layout.columns),
    )


@cache
def _scheme(scheme: Scheme | None, columns: int) -> bytes:
    if scheme is None:
        return _SCHEME.zeros
    if scheme.outer == "span" and 4 * scheme.group > SPAN:
        raise Declined("a span of its weights has fewer than four groups")
    parts = scheme.parts(columns)
    starts = {name: parts[name].start * abi.PANEL if name in parts else NONE for name in _SCHEME_PARTS}
    padded_row = columns + -columns % BLOCK
    book = codebook(scheme.code)
    unit, levels = _levels(scheme.code)
    return _SCHEME.pack(
        code=abi.ENUMS["Code"].index(scheme.code),
        scale_type=abi.ENUMS["ScaleType"].index(scheme.scale),
        group=scheme.group or padded_row,
        spanned=scheme.outer == "span",
        unit=unit,
        levels=levels.ctypes.data,
        grid=book.words.ctypes.data if book and scheme.grid else 0,
        **starts,
    )


@cache  # which also keeps the table alive
def _levels(code: str) -> tuple[float, np.ndarray]:
    """The `unit` and the `levels` of abi.py's Scheme."""
    book = codebook(code)
    levels = book.levels if book else np.zeros(16, np.float32)
    eighths = 8 * levels
    if not book or (eighths % 1).any():
        return 1.0, levels
    unit = np.gcd.reduce(eighths.astype(int)) / 8
    return float(unit), np.tile((levels / unit).astype(np.int8), 4)


def _batch(records: Records, batch: Batch) -> bytes:
    return _BATCH.pack(
        rows=batch.shape.tokens,
        sequences=batch.shape.sequences,
        positions=records.address(batch.positions),
        horizons=records.address(batch.horizons),
        sequence_of=records.address(batch.sequence_of),
        save_slots=records.address(batch.save_slots),
        starts=records.address(batch.starts),
        source_slots=records.address(batch.source_slots),
        target_slots=records.address(batch.target_slots),
    )


def _activation(_: Records, activation: ops.Activation) -> bytes:
    return _ACTIVATION.pack(
        function=abi.ENUMS["Function"].index(activation.function),
        slope=activation.slope,
        limit=math.inf if activation.limit is None else activation.limit,
        offset=activation.offset,
        limit_after=activation.limit_after,
        silu_cap=activation.silu_cap or 0.0,
        up_cap=activation.up_cap or 0.0,
    )


def _up_segments(op: ops.Experts) -> tuple[Layout, Layout | None]:
    """There are two where the gate and up matrices are stored differently."""
    if isinstance(op.up, Joined) and len(op.up.segments) == 2:
        return op.up.segments[0], op.up.segments[1]
    return op.up, None


# How a field of each C++ type is packed.
_PACKERS: dict[str, Callable[[Records, Any], bytes]] = {
    "i64": lambda _, value: _INTEGER.pack(value or 0),
    "double": lambda _, value: _REAL.pack(value or 0.0),
    "Pair": lambda _, values: _PAIR.pack(*values),
    "Scoring": lambda _, name: _INTEGER.pack(abi.ENUMS["Scoring"].index(name)),
    "Indices": lambda records, tensor: _ABSENT if tensor is None else records.view(tensor, torch.int32),
    "Floats": _floats,
    "KvPages": _kv_pages,
    "Weight": _weight,
    "Batch": _batch,
    "Activation": _activation,
}

# The fields that are not simply the operation's attribute of the same name.
_SOURCES: dict[tuple[type[ops.Op], str], Callable[[Any], Any]] = {
    (ops.Experts, "up"): lambda op: _up_segments(op)[0],
    (ops.Experts, "more_up"): lambda op: _up_segments(op)[1],
}
PAGE_SCALES = {"keys": "key_scales", "values": "value_scales", "pages": "scales"}  # they travel with their pages


def _source(kind: type[ops.Op], name: str, c_type: str) -> Callable[[Any], Any]:
    if c_type == "KvPages" and name in PAGE_SCALES:
        return attrgetter(name, PAGE_SCALES[name])
    return _SOURCES.get((kind, name), attrgetter(name))


_FIELDS = {
    kind: [(_source(kind, name, c_type), _PACKERS[c_type]) for name, c_type in fields.items()]
    for kind, fields in abi.OPERATIONS.items()
}
_KINDS = {kind: number for number, kind in enumerate(abi.OPERATIONS)}
