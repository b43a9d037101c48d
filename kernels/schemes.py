"""Quantised weights in memory. Every file format is read into rows of one general form:

    w[c] = outer[c // span] * scales[c // group] * (value(codes[c]) - zeros[c // group])
           - outer_minima[c // span] * minima[c // group]

A packed row is bytes that hold all of its own scales, so slicing, permuting and fusing rows cannot
part a weight from them. The row is the parts that its scheme has, in the order of `Scheme.parts`,
little-endian, each padded with zeros to whole 32-bit words.

Codes come in blocks of 32 columns, the last padded with zeros. They lie in the planes of `bit_fields.py`, and any
other values of under eight bits in its fields. A code that is no integer or e4m3 has its value in `codebooks.py`.

With a grid, `codes` has the low byte of each entry's number, and `high` the rest. `signs` is a plane of one bit.
"""

from dataclasses import dataclass
from functools import cache
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from specloom.kernels.bit_fields import BLOCK as BLOCK
from specloom.kernels.bit_fields import pack_fields, pack_planes, unpack_fields, unpack_planes
from specloom.kernels.codebooks import E2M1 as E2M1
from specloom.kernels.codebooks import GRIDS, Grid, codebook

SPAN = 256  # columns that share an outer scale, where a row has several

Code = Literal[
    "int2", "int3", "int4", "int5", "int6", "int8", "e2m1", "e4m3", "sign", "nf4", "fp4", "iq4",
    "iq3_s", "iq3_xxs", "iq2_s", "iq2_xs", "iq2_xxs", "iq1",
]  # fmt: skip
ScaleType = Literal["float32", "bfloat16", "float16", "e4m3", "e8m0", "int8", "uint4", "odd4"]

# For each column, in the part called `codes`.
BITS: dict[Code, int] = {"int2": 2, "int3": 3, "int4": 4, "int5": 5, "int6": 6, "int8": 8, "e2m1": 4, "e4m3": 8}
BITS |= {"sign": 1, "nf4": 4, "fp4": 4, "iq4": 4}
BITS |= {"iq3_s": 2, "iq3_xxs": 2, "iq2_s": 1, "iq2_xs": 1, "iq2_xxs": 1, "iq1": 1}
SCALE_TYPES: dict[ScaleType, torch.dtype] = {
    "float32": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "e4m3": torch.float8_e4m3fn,
    "e8m0": torch.uint8,  # 2 ** (byte - 127)
    "int8": torch.int8,
    "uint4": torch.uint8,
    "odd4": torch.uint8,  # 2 * field + 1
}
_PLAIN_FLOATS = ("float32", "bfloat16", "float16")


class Part(NamedTuple):
    start: int  # bytes into the row
    length: int  # values
    dtype: torch.dtype
    bits: int  # of each value
    columns: int  # that each value applies to, or 0 for the whole row

    @property
    def stop(self) -> int:
        return self.start + -(-self.length * self.bits // 8)


@dataclass(frozen=True)
class Scheme:
    """Integer codes are unsigned. Unless `zeros` or `minima` say otherwise, the middle one means zero."""

    code: Code
    group: int = BLOCK  # columns that share a scale: a multiple of 16, or 0 for the whole row
    scale: ScaleType = "float16"
    zeros: bool = False  # each group has its own code for zero
    outer: Literal["row", "span"] | None = None  # a float32 for the row, or a float16 for each span
    # The lowest code stands for minus the group's minimum. With spans, that is an unsigned integer times its span's
    # float16: a uint4 beside scales of four bits, and otherwise a uint8. Without, it is a float of the scales' type.
    minima: bool = False

    def __post_init__(self) -> None:
        sound = self.code in BITS and self.scale in SCALE_TYPES and self.outer in (None, "row", "span")
        sound = sound and type(self.group) is int and self.group >= 0 and self.group % 16 == 0
        sound = sound and type(self.zeros) is type(self.minima) is bool
        sound = sound and (self.outer != "span" or (self.group > 0 and SPAN % self.group == 0))
        has_type = self.outer == "span" or (self.outer is None and self.scale in _PLAIN_FLOATS)
        sound = sound and (not self.minima or (has_type and not self.zeros))
        if not sound or ((self.zeros or self.minima) and not self.integer):
            raise ValueError(f"{self!r} is not a scheme")

    def __str__(self) -> str:
        return f"{self.code}/{self.group or 'row'}"

    @property
    def bits(self) -> int:
        return BITS[self.code]

    @property
    def integer(self) -> bool:
        return self.code.startswith("int")

    @property
    def grid(self) -> Grid | None:
        return GRIDS.get(self.code)

    @property
    def zero(self) -> int:
        """What is taken from every code, where the groups have no zeros of their own."""
        return 0 if self.minima or not self.integer else 1 << (self.bits - 1)

    def parts(self, columns: int) -> dict[str, Part]:
        return _parts(self, columns)

    def row_bytes(self, columns: int) -> int:
        return self.parts(columns)["codes"].stop

    def view(self, rows: Tensor, columns: int, name: str) -> Tensor:
        """One part of packed rows, in place. Values of under eight bits stay packed."""
        part = self.parts(columns)[name]
        return rows[..., part.start : part.stop].view(part.dtype)

    def pack(self, codes: Tensor, **others: Tensor) -> Tensor:
        """Rows from uint8 [n, codes] and the other parts, which are broadcast over rows and groups."""
        count = len(codes)
        columns = codes.shape[1] * (self.grid.width if self.grid else 1)
        parts = self.parts(columns)
        if others.keys() | {"codes"} != parts.keys():
            raise ValueError(f"{self!r} has the parts {', '.join(parts)}")
        rows = codes.new_zeros(count, self.row_bytes(columns))
        packed = pack_planes(codes, parts["codes"].bits)
        self.view(rows, columns, "codes").copy_(packed[:, : parts["codes"].stop - parts["codes"].start])
        for name, values in others.items():
            part = parts[name]
            stored = self.view(rows, columns, name)
            target = stored if part.bits >= 8 else rows.new_zeros(count, part.length)
            (target[:, : values.shape[-1]] if values.dim() and values.shape[-1] > 1 else target).copy_(values)
            if part.bits < 8:
                stored.copy_((pack_planes if part.columns == 1 else pack_fields)(target, part.bits))
        return rows

    def unpack(self, rows: Tensor, columns: int) -> dict[str, Tensor]:
        """The arguments of `pack`."""
        parts = self._padded_parts(rows, columns)
        return parts | {"codes": parts["codes"][:, : -(-columns // self.parts(columns)["codes"].columns)]}

    def decode(self, rows: Tensor, columns: int) -> Tensor:
        """float32 [n, columns]."""
        parts = self._padded_parts(rows, columns)
        scales = torch.exp2(parts["scales"] - 127.0) if self.scale == "e8m0" else parts["scales"].float()
        if self.scale == "odd4":
            scales = 2 * scales + 1
        values = _values(parts, self.code)
        groups = scales.shape[1]
        group = self.group or values.shape[1]

        def by_group(name: str) -> Tensor:
            each = SPAN // group if self.outer == "span" else groups
            return parts[name].float().repeat_interleave(each, 1)[:, :groups]

        if missing := groups * group - values.shape[1]:
            values = F.pad(values, (0, missing))
        values = values.unflatten(1, (groups, group))
        if self.integer:
            values -= parts["zeros"][..., None] if self.zeros else self.zero
        values *= (scales * by_group("outer") if self.outer else scales)[..., None]
        if self.minima:
            values -= (parts["minima"] * by_group("outer_minima") if self.outer else parts["minima"])[..., None]
        return values.flatten(1)[:, :columns]

    def cuts_at(self, column: int, count: int | None = None) -> bool:
        """Whether the columns from this one, or `count` of them, make rows of this scheme with the same scales."""
        units = (self.group or 1, SPAN if self.outer == "span" else 1)
        if self.grid and column % self.grid.width:
            return False
        return all(column % unit == 0 or (count is not None and column % unit + count <= unit) for unit in units)

    def slice_columns(self, rows: Tensor, columns: int, first: int, count: int) -> Tensor:
        """The same weights, exactly, for columns from `first`, at which the scheme must cut."""
        if not self.cuts_at(first, count):
            raise ValueError(f"column {first} is inside a group of {self!r}")
        parts = self._padded_parts(rows, columns)
        for name, part in self.parts(columns).items():
            if unit := part.columns:
                parts[name] = parts[name][:, first // unit : -(-(first + count) // unit)]
        return self.pack(**parts)

    def _padded_parts(self, rows: Tensor, columns: int) -> dict[str, Tensor]:
        values = {}
        for name, part in self.parts(columns).items():
            values[name] = self.view(rows, columns, name)
            if part.bits < 8:
                unpack = unpack_planes if part.columns == 1 else unpack_fields
                values[name] = unpack(values[name], part.bits)[:, : part.length]
        return values


@cache
def _parts(scheme: Scheme, columns: int) -> dict[str, Part]:
    padded = columns + -columns % BLOCK
    grid = scheme.grid
    width = grid.width if grid else 1
    scale_type = SCALE_TYPES[scheme.scale]
    nibbles = scheme.scale in ("uint4", "odd4")
    scales = (scale_type, 4 if nibbles else 8 * scale_type.itemsize, scheme.group)
    spans = (torch.float16, 16, SPAN)
    # Each is a type, the bits of a value and its columns.
    # The scales come first, so that reading ahead through memory fetches them before the codes that need them.
    kinds = {
        "outer": {None: None, "row": (torch.float32, 32, 0), "span": spans}[scheme.outer],
        "outer_minima": spans if scheme.minima and scheme.outer else None,
        "scales": scales,
        "minima": scales if scheme.minima else None,
        "zeros": (torch.uint8, 8, scheme.group) if scheme.zeros else None,
        "high": (torch.uint8, grid.high, width) if grid and grid.high else None,
        "signs": (torch.uint8, 1, 1) if grid and grid.signed else None,
        "codes": (torch.uint8, scheme.bits * width, width),
    }
    if kinds["outer_minima"]:
        kinds["minima"] = (torch.uint8, 4 if nibbles else 8, scheme.group)
    parts = {}
    start = 0
    for name, kind in kinds.items():
        if kind:
            dtype, bits, unit = kind
            parts[name] = Part(start, -(-padded // unit) if unit else 1, dtype, bits, unit)
            start = -(-parts[name].stop // 4) * 4
    return parts


def _values(parts: dict[str, Tensor], code: Code) -> Tensor:
    codes = parts["codes"]
    book = codebook(code)
    if book is None:
        return (codes.view(torch.float8_e4m3fn) if code == "e4m3" else codes).float()
    if book.entries is not None:
        numbers = codes.int() | parts["high"].int() << 8 if "high" in parts else codes.int()
        codes = torch.from_numpy(book.entries).to(codes.device)[numbers].flatten(1)
    if "signs" in parts:
        codes = codes | parts["signs"] << 3
    return torch.from_numpy(book.levels).to(codes.device)[codes.int()]
