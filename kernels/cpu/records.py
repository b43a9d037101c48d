"""Operations as the structs of native/: eight-byte fields, in the order of the table below."""

import math
from array import array
from collections.abc import Callable, Iterable
from functools import cache
from struct import Struct
from typing import Any, get_args

import torch
from torch import Tensor

from specloom.kernels import ops
from specloom.kernels.batch import Batch
from specloom.kernels.cpu.panels import PANEL, Panels
from specloom.kernels.layouts import Joined, Layout
from specloom.kernels.schemes import BLOCK, SPAN, Code, ScaleType, Scheme

TYPES = (torch.float32, torch.bfloat16, torch.float16)  # of weights and pages, in the order of `Type`

_FUNCTIONS = get_args(ops.Function)
_INTEGER = Struct("q")
_REAL = Struct("d")
_HEADER = Struct("2q")
_PAIR = Struct("2d")
_CODES = (None, *get_args(Code))
_SCALE_TYPES = get_args(ScaleType)
_PARTS = ("outer", "outer_minima", "scales", "minima", "zeros", "codes")
_WEIGHT = Struct("6q")
_SCHEME = Struct("10q")
_BATCH = Struct("9q")
_ACTIVATION = Struct("q3d")
# By number of axes: an address, four sizes and four strides.
_VIEWS = [Struct("q" + f"{axes}q{8 * (4 - axes)}x" * 2) for axes in range(5)]
_ABSENT = _VIEWS[0].pack(0)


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
        fields = b"".join([pack(self, getattr(op, name)) for name, pack in _FIELDS[type(op)].items()])
        self._parts += _HEADER.pack(_KINDS[type(op)], len(fields)), fields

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


def _floats(records: Records, tensor: Tensor | None) -> bytes:
    return _ABSENT if tensor is None else records.view(tensor, torch.float32)


def _indices(records: Records, tensor: Tensor) -> bytes:
    return records.view(tensor, torch.int32)


def _pages(records: Records, tensor: Tensor) -> bytes:
    """The scales follow, and are what marks pages as int8."""
    kind = TYPES.index(tensor.dtype) if tensor.dtype in TYPES else 0
    return records.view(tensor, *TYPES, torch.int8) + _INTEGER.pack(kind)


def _weight(records: Records, layout: Layout) -> bytes:
    if not isinstance(layout, Panels):
        raise Declined(f"a weight has the layout {type(layout).__name__}, not Panels")
    sizes = layout.count, layout.rows, layout.columns, layout.panel_bytes
    fields = _WEIGHT.pack(records.address(layout.data), TYPES.index(layout.dtype), *sizes)
    return fields + _scheme(layout.scheme, layout.columns)


@cache
def _scheme(scheme: Scheme | None, columns: int) -> bytes:
    if scheme is None:
        return bytes(_SCHEME.size)
    if scheme.outer == "span" and 4 * scheme.group > SPAN:
        raise Declined("a span of its weights has fewer than four groups")
    parts = scheme.parts(columns)
    kinds = _CODES.index(scheme.code), _SCALE_TYPES.index(scheme.scale)
    starts = (parts[name].start * PANEL if name in parts else -1 for name in _PARTS)
    return _SCHEME.pack(*kinds, scheme.group or columns + -columns % BLOCK, scheme.outer == "span", *starts)


def _weight_pair(records: Records, layout: Layout) -> bytes:
    """Two segments of rows, of which the second may be empty."""
    if isinstance(layout, Joined) and len(layout.segments) == 2:
        return b"".join(_weight(records, segment) for segment in layout.segments)
    return _weight(records, layout) + bytes(_WEIGHT.size + _SCHEME.size)


def _batch(records: Records, batch: Batch) -> bytes:
    by_row = batch.positions, batch.horizons, batch.sequence_of, batch.save_slots
    by_sequence = batch.starts, batch.source_slots, batch.target_slots
    return _BATCH.pack(batch.shape.tokens, batch.shape.sequences, *map(records.address, by_row + by_sequence))


def _activation(_: Records, activation: ops.Activation) -> bytes:
    limit = math.inf if activation.limit is None else activation.limit
    return _ACTIVATION.pack(_FUNCTIONS.index(activation.function), activation.slope, limit, activation.offset)


def _integer(_: Records, value: int | None) -> bytes:
    return _INTEGER.pack(value or 0)


def _real(_: Records, value: float | None) -> bytes:
    return _REAL.pack(value or 0.0)


def _pair(_: Records, values: tuple[float, float]) -> bytes:
    return _PAIR.pack(*values)


def _is_softmax(_: Records, scoring: str) -> bytes:
    return _INTEGER.pack(scoring == "softmax")


_Pack = Callable[[Records, Any], bytes]


def _fields(*runs: tuple[_Pack, str]) -> dict[str, _Pack]:
    return {name: pack for pack, names in runs for name in names.split()}


_FIELDS: dict[type[ops.Op], dict[str, _Pack]] = {
    ops.Activate: _fields((_activation, "activation"), (_floats, "x y out")),
    ops.Add: _fields((_floats, "x y out"), (_real, "x_scale y_scale")),
    ops.Angles: _fields(
        (_batch, "batch"),
        (_floats, "frequencies"),
        (_pair, "scales"),
        (_integer, "threshold"),
        (_floats, "out"),
    ),
    ops.Attend: _fields(
        (_batch, "batch"),
        (_indices, "table"),
        (_floats, "q"),
        (_pages, "keys"),
        (_floats, "key_scales"),
        (_pages, "values"),
        (_floats, "value_scales out"),
        (_real, "scale"),
        (_integer, "window chunk"),
        (_real, "soft_cap"),
        (_floats, "slopes sinks"),
    ),
    ops.Convolve: _fields(
        (_batch, "batch"), (_floats, "x weight bias"), (_activation, "activation"), (_floats, "state out")
    ),
    ops.DeltaRule: _fields(
        (_batch, "batch"), (_floats, "q k v decay beta log_rate decay_bias state out"), (_real, "beta_scale")
    ),
    ops.Embed: _fields(
        (_weight, "table"),
        (_indices, "ids"),
        (_floats, "out"),
        (_real, "scale"),
        (_integer, "offset accumulate"),
    ),
    ops.Experts: _fields(
        (_floats, "x"),
        (_indices, "ids"),
        (_floats, "weights"),
        (_indices, "slots"),
        (_weight_pair, "up"),
        (_floats, "up_bias"),
        (_weight, "down"),
        (_floats, "down_bias"),
        (_activation, "activation"),
        (_floats, "inner outer out"),
        (_integer, "weight_input accumulate"),
    ),
    ops.Gather: _fields((_floats, "x"), (_indices, "rows"), (_floats, "out")),
    ops.Limit: _fields((_floats, "x"), (_real, "bound"), (_integer, "soft")),
    ops.Linear: _fields((_floats, "x"), (_weight, "weight"), (_floats, "bias out")),
    ops.Norm: _fields(
        (_floats, "x weight bias"),
        (_real, "eps"),
        (_floats, "out"),
        (_integer, "center"),
        (_floats, "gate"),
        (_activation, "gate_activation"),
        (_integer, "gate_first"),
    ),
    ops.Reorder: _fields((_floats, "x"), (_indices, "columns"), (_floats, "out")),
    ops.Rotate: _fields((_floats, "x angles"), (_integer, "interleaved")),
    ops.Route: _fields(
        (_floats, "logits"),
        (_indices, "ids"),
        (_floats, "weights"),
        (_is_softmax, "scoring"),
        (_floats, "bias"),
        (_integer, "groups top_groups group_best renormalize"),
        (_real, "eps scale"),
    ),
    ops.Scan: _fields(
        (_batch, "batch"), (_floats, "x b c step log_rate step_bias skip state out"), (_pair, "step_range")
    ),
    ops.WritePages: _fields(
        (_batch, "batch"), (_indices, "table"), (_floats, "x"), (_pages, "pages"), (_floats, "scales")
    ),
}
_KINDS = {kind: number for number, kind in enumerate(_FIELDS)}
