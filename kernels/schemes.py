"""Quantised weights in memory. Every file format is read into rows of one general form:

    w[c] = outer[c // span] * scales[c // group] * (value(codes[c]) - zeros[c // group])
           - outer_minima[c // span] * minima[c // group]

A packed row is bytes that hold all of its own scales, so slicing, permuting and fusing rows cannot
part a weight from them. The row is the parts that its scheme has, in the order of `Scheme.parts`,
little-endian, each padded with zeros to whole 32-bit words.

Codes come in blocks of 32 columns, the last padded with zeros. A block of b-bit codes is b words.
8-bit codes lie in order. Of the others, byte j of the first 16 holds the low four bits of column j
and, above them, those of column j + 16. Column 4 s + j has a fifth bit at bit s of byte 16 + j, or a
fifth and a sixth from bit 2 (s % 4) of byte 16 + 4 (s // 4) + j.
"""

from dataclasses import dataclass
from functools import cache
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 32  # columns
SPAN = 256  # columns that share an outer scale, where a row has several

Code = Literal["int4", "int5", "int6", "int8", "e2m1", "e4m3"]
ScaleType = Literal["float32", "bfloat16", "float16", "e4m3", "e8m0", "int8"]

BITS: dict[Code, int] = {"int4": 4, "int5": 5, "int6": 6, "int8": 8, "e2m1": 4, "e4m3": 8}
SCALE_TYPES: dict[ScaleType, torch.dtype] = {
    "float32": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "e4m3": torch.float8_e4m3fn,
    "e8m0": torch.uint8,  # 2 ** (byte - 127)
    "int8": torch.int8,
}
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # the top bit of a code is its sign


class Part(NamedTuple):
    start: int  # bytes into the row
    length: int  # values
    dtype: torch.dtype

    @property
    def stop(self) -> int:
        return self.start + self.length * self.dtype.itemsize


@dataclass(frozen=True)
class Scheme:
    """Integer codes are unsigned. Unless `zeros` or `minima` say otherwise, the middle one means zero."""

    code: Code
    group: int = BLOCK  # columns that share a scale: a multiple of 16, or 0 for the whole row
    scale: ScaleType = "float16"
    zeros: bool = False  # each group has its own code for zero
    outer: Literal["row", "span"] | None = None  # a float32 for the row, or a float16 for each span
    minima: bool = False  # the lowest code stands for minus the group's minimum, a uint8 times its span's float16

    def __post_init__(self) -> None:
        sound = self.code in BITS and self.scale in SCALE_TYPES and self.outer in (None, "row", "span")
        sound = sound and type(self.group) is int and self.group >= 0 and self.group % 16 == 0
        sound = sound and type(self.zeros) is type(self.minima) is bool
        sound = sound and (self.outer != "span" or (self.group > 0 and SPAN % self.group == 0))
        sound = sound and (not self.minima or (self.outer == "span" and not self.zeros))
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
    def zero(self) -> int:
        """What is taken from every code, where the groups have no zeros of their own."""
        return 0 if self.minima or not self.integer else 1 << (self.bits - 1)

    def parts(self, columns: int) -> dict[str, Part]:
        return _parts(self, columns)

    def row_bytes(self, columns: int) -> int:
        return self.parts(columns)["codes"].stop

    def view(self, rows: Tensor, columns: int, name: str) -> Tensor:
        """One part of packed rows, in place. The codes stay packed."""
        part = self.parts(columns)[name]
        return rows[..., part.start : part.stop].view(part.dtype)

    def pack(self, codes: Tensor, **others: Tensor) -> Tensor:
        """Rows from uint8 [n, columns] and the other parts, which are broadcast over rows and groups."""
        count, columns = codes.shape
        parts = self.parts(columns)
        if others.keys() | {"codes"} != parts.keys():
            raise ValueError(f"{self!r} has the parts {', '.join(parts)}")
        rows = codes.new_zeros(count, self.row_bytes(columns))
        self.view(rows, columns, "codes").copy_(_pack_codes(codes, self.bits))
        for name, values in others.items():
            target = self.view(rows, columns, name)
            (target[:, : values.shape[-1]] if values.dim() and values.shape[-1] > 1 else target).copy_(values)
        return rows

    def unpack(self, rows: Tensor, columns: int) -> dict[str, Tensor]:
        """The arguments of `pack`."""
        parts = {name: self.view(rows, columns, name) for name in self.parts(columns)}
        return parts | {"codes": _unpack_codes(parts["codes"], self.bits)[:, :columns]}

    def decode(self, rows: Tensor, columns: int) -> Tensor:
        """float32 [n, columns]."""
        parts = {name: self.view(rows, columns, name) for name in self.parts(columns)}
        codes = _unpack_codes(parts["codes"], self.bits)
        scales = torch.exp2(parts["scales"] - 127.0) if self.scale == "e8m0" else parts["scales"].float()
        groups = scales.shape[1]
        group = self.group or codes.shape[1]

        def by_group(name: str) -> Tensor:
            each = SPAN // group if self.outer == "span" else groups
            return parts[name].float().repeat_interleave(each, 1)[:, :groups]

        values = _values(F.pad(codes, (0, groups * group - codes.shape[1])), self.code).unflatten(1, (groups, group))
        if self.integer:
            values -= parts["zeros"][..., None] if self.zeros else self.zero
        values *= (scales * by_group("outer") if self.outer else scales)[..., None]
        if self.minima:
            values -= (parts["minima"] * by_group("outer_minima"))[..., None]
        return values.flatten(1)[:, :columns]

    def cuts_at(self, column: int, count: int | None = None) -> bool:
        """Whether the columns from this one, or `count` of them, make rows of this scheme with the same scales."""
        units = (self.group or 1, SPAN if self.outer == "span" else 1)
        return all(column % unit == 0 or (count is not None and column % unit + count <= unit) for unit in units)

    def slice_columns(self, rows: Tensor, columns: int, first: int, count: int) -> Tensor:
        """The same weights, exactly, for columns from `first`, at which the scheme must cut."""
        if not self.cuts_at(first, count):
            raise ValueError(f"column {first} is inside a group of {self!r}")
        units = dict.fromkeys(("scales", "zeros", "minima"), self.group) | {"codes": 1}
        units |= dict.fromkeys(("outer", "outer_minima"), SPAN if self.outer == "span" else 0)
        parts = self.unpack(rows, columns)
        for name, values in parts.items():
            if unit := units[name]:
                parts[name] = values[:, first // unit : -(-(first + count) // unit)]
        return self.pack(**parts)


@cache
def _parts(scheme: Scheme, columns: int) -> dict[str, Part]:
    blocks = -(-columns // BLOCK)
    groups = -(-blocks * BLOCK // scheme.group) if scheme.group else 1
    spans = -(-columns // SPAN)
    outer = {None: (0, torch.float32), "row": (1, torch.float32), "span": (spans, torch.float16)}[scheme.outer]
    # The scales come first, so that reading ahead through memory fetches them before the codes that need them.
    lengths = {
        "outer": outer,
        "outer_minima": (spans * scheme.minima, torch.float16),
        "scales": (groups, SCALE_TYPES[scheme.scale]),
        "minima": (groups * scheme.minima, torch.uint8),
        "zeros": (groups * scheme.zeros, torch.uint8),
        "codes": (blocks * 4 * scheme.bits, torch.uint8),
    }
    parts = {}
    start = 0
    for name, (length, dtype) in lengths.items():
        if length:
            parts[name] = Part(start, length, dtype)
            start = -(-parts[name].stop // 4) * 4
    return parts


def _values(codes: Tensor, code: Code) -> Tensor:
    if code == "e4m3":
        return codes.view(torch.float8_e4m3fn).float()
    if code == "e2m1":
        return torch.tensor([*E2M1, *(-value for value in E2M1)], device=codes.device)[codes.int()]
    return codes.float()


def _pack_codes(codes: Tensor, bits: int) -> Tensor:
    padded = F.pad(codes, (0, -codes.shape[1] % BLOCK)).contiguous()
    if bits == 8:
        return padded
    words = padded.view(torch.int32).unflatten(1, (-1, 8))  # four columns each
    low = words & 0x0F0F0F0F
    planes = [low[..., :4] | low[..., 4:] << 4]
    if extra := bits - 4:
        high = (words >> 4 & 0x01010101 * (2**extra - 1)).unflatten(2, (extra, -1))
        planes.append((high << _shifts(extra, codes.device)).sum(3, dtype=torch.int32))
    return torch.cat(planes, 2).flatten(1).view(torch.uint8)


def _unpack_codes(packed: Tensor, bits: int) -> Tensor:
    if bits == 8:
        return packed
    blocks = packed.view(torch.int32).unflatten(1, (-1, bits))
    words = torch.cat([blocks[..., :4], blocks[..., :4] >> 4], 2) & 0x0F0F0F0F
    if extra := bits - 4:
        high = blocks[..., 4:, None] >> _shifts(extra, packed.device) & 0x01010101 * (2**extra - 1)
        words |= high.flatten(2) << 4
    return words.flatten(1).view(torch.uint8)


def _shifts(step: int, device: torch.device) -> Tensor:
    return torch.arange(0, 8, step, dtype=torch.int32, device=device)
