"""Reading a tile of a weight, dense or packed. Every matmul and look-up goes through `read`.

Packed codes are loaded as words and widened in registers. `schemes.py` gives the bytes of a row.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from specloom.kernels.codebooks import codebook
from specloom.kernels.layouts import Dense, Layout, Packed
from specloom.kernels.schemes import BLOCK
from specloom.kernels.triton.common import dot, inline, narrow
from specloom.kernels.triton.quads import e4m3_as_float16, in_order, integers_above, low_float16, small_floats

Readable = Dense | Packed


@dataclass(frozen=True)
class Values:
    """A part of a packed row."""

    start: int  # bytes into the row
    words: int
    kind: str
    bits: int  # of each
    columns: int | None  # how many columns each value applies to; None for the whole row


@dataclass(frozen=True)
class Form:
    """All that a kernel knows of a weight's rows when it is compiled. Dense ones need only the first two."""

    depth: int  # columns of a row
    step: int  # columns of a tile
    unit: int = 0  # a run of this many columns of a tile always has the same scales
    codes: Values | None = None
    integer: bool = False
    zero: int = 0
    scales: Values | None = None
    zeros: Values | None = None
    minima: Values | None = None
    outer: Values | None = None
    outer_minima: Values | None = None
    high: Values | None = None
    signs: Values | None = None
    width: int = 1  # columns that have one code

    @staticmethod
    def of(weight: Layout, step: int) -> "Form":
        if (scheme := weight.scheme) is None:
            return Form(weight.columns, step)
        values: dict[str, Any] = {}
        for name, part in scheme.parts(weight.columns).items():
            kind = scheme.scale if name == "scales" else str(part.dtype).removeprefix("torch.")
            columns = None if part.length == 1 else part.columns
            values[name] = Values(part.start, cdiv(part.stop - part.start, 4), kind, part.bits, columns)
        unit = math.gcd(scheme.group, step)
        width = scheme.grid.width if scheme.grid else 1
        return Form(weight.columns, step, unit, integer=scheme.integer, zero=scheme.zero, width=width, **values)


def readable(weight: Layout) -> Readable:
    assert isinstance(weight, Readable)
    return weight


def book_of(weight: Layout, device: torch.device) -> Tensor | None:
    """For codes that are looked up, int32: the bits of their 16 levels, and then the words of any grid."""
    return _book(weight.scheme.code, device) if weight.scheme else None


@cache
def _book(code: str, device: torch.device) -> Tensor | None:
    book = codebook(code)
    if book is None or code == "e2m1":  # arithmetic is quicker
        return None
    words = [] if book.entries is None else [book.words]
    return torch.from_numpy(np.concatenate([book.levels.view(np.int32), *words])).to(device)


def rows_of(weight: Readable, rows: slice) -> Readable:
    """Those rows of each matrix, in place."""
    data = weight.data[:, rows]
    return Packed(data, weight.columns, weight.scheme, weight.dtype) if isinstance(weight, Packed) else Dense(data)


def step_for(depth: int, most: int, *weights: Layout) -> int:
    """Columns of a tile: whole blocks of codes. Levels that are looked up take shared memory, so they get fewer."""
    if any(book_of(weight, torch.device("meta")) is not None for weight in weights):
        most = max(BLOCK, most // 2)
    return min(max(BLOCK, next_power_of_2(depth)), most)


@inline
def _words(start, index, COUNT: tl.constexpr):
    return tl.load(start.to(tl.pointer_type(tl.int32)) + index, index < COUNT, other=0)


@inline
def _fields(rows, places, PART: tl.constexpr):
    """Those values of a part, each in the low bits of an int32. Nothing smaller than a word can be fetched ahead."""
    bit = places * PART.bits
    return _words(rows + PART.start, bit >> 5, PART.words) >> (bit & 31)


@inline
def _plane(rows, index, FIRST: tl.constexpr, WIDTH: tl.constexpr, PART: tl.constexpr, FORM: tl.constexpr):
    """int32 [rows, step / 4], from the plane that starts at word FIRST of each block."""
    HEIGHT: tl.constexpr = rows.shape[0]
    BLOCKS: tl.constexpr = FORM.step // 32
    word = index * (WIDTH * BLOCKS) + tl.arange(0, WIDTH * BLOCKS)[None, :]
    if PART.bits > WIDTH:
        word += word // WIDTH * (PART.bits - WIDTH) + FIRST
    quads = _words(rows + PART.start, word, PART.words)
    if WIDTH == 4:  # the low halves are the first 16 columns of a block
        quads = tl.reshape(quads, (HEIGHT, BLOCKS, 4))
        quads = tl.permute(tl.join(quads, quads >> 4), (0, 1, 3, 2)) & 0x0F0F0F0F
    elif WIDTH < 4:
        quads = quads[:, :, None] >> tl.arange(0, 8 // WIDTH)[None, None, :] * WIDTH & (2**WIDTH - 1) * 0x01010101
    return tl.reshape(quads, (HEIGHT, 8 * BLOCKS))


@inline
def _quads(rows, index, PART: tl.constexpr, FORM: tl.constexpr):
    """int32 [rows, step / 4]. A quad is four columns, one in each byte of a word."""
    LOW: tl.constexpr = 2 if PART.bits == 3 else 4 if PART.bits == 5 or PART.bits == 6 else PART.bits
    quads = _plane(rows, index, 0, LOW, PART, FORM)
    if PART.bits > LOW:
        quads |= _plane(rows, index, LOW, PART.bits - LOW, PART, FORM) << LOW
    return quads


@inline
def _grid_quads(rows, book, index, FORM: tl.constexpr):
    """The same, of the numbers of levels."""
    CODES: tl.constexpr = FORM.codes
    HIGH: tl.constexpr = FORM.high
    SIGNS: tl.constexpr = FORM.signs
    ENTRIES: tl.constexpr = FORM.step // FORM.width
    places = index * ENTRIES + tl.arange(0, ENTRIES)[None, :]
    numbers = _fields(rows, places, CODES) & 0xFF
    if HIGH is not None:
        numbers |= (_fields(rows, places, HIGH) & 2**HIGH.bits - 1) << 8
    quads = tl.load(book + 16 + numbers)
    if FORM.width == 8:
        quads = tl.reshape(tl.join(quads, quads >> 4), (rows.shape[0], 2 * ENTRIES)) & 0x0F0F0F0F
    if SIGNS is not None:
        quads |= _quads(rows, index, SIGNS, FORM) << 3
    return quads


@inline
def _values(rows, index, PART: tl.constexpr, FORM: tl.constexpr):
    """float32 [rows, units, 1]."""
    UNITS: tl.constexpr = FORM.step // FORM.unit
    if PART.columns is None:
        places = tl.full((1, 1), 0, tl.int32)
    else:
        places = (index * UNITS + tl.arange(0, UNITS)[None, :]) // (PART.columns // FORM.unit)
    bits = _fields(rows, places, PART)
    if PART.kind == "float32":
        values = bits.to(tl.float32, bitcast=True)
    elif PART.kind == "bfloat16":
        values = (bits << 16).to(tl.float32, bitcast=True)
    elif PART.kind == "float16":
        values = low_float16(bits)
    elif PART.kind == "e4m3":
        values = low_float16(e4m3_as_float16(bits << 8)) * 2.0**8
    elif PART.kind == "e8m0":  # the lowest is a subnormal
        values = tl.maximum((bits & 0xFF) << 23, 1 << 22).to(tl.float32, bitcast=True)
    elif PART.kind == "int8":
        values = (bits << 24 >> 24).to(tl.float32)
    elif PART.kind == "odd4":
        values = (bits << 1 & 30 | 1).to(tl.float32)
    else:
        tl.static_assert(PART.kind == "uint8" or PART.kind == "uint4")
        values = (bits & 2**PART.bits - 1).to(tl.float32)
    return values[:, :, None]


@inline
def _decoded(rows, book, index, FORM: tl.constexpr, EXACT: tl.constexpr):
    HEIGHT: tl.constexpr = rows.shape[0]
    STEP: tl.constexpr = FORM.step
    UNIT: tl.constexpr = FORM.unit
    # Triton 3.6 passes an object to a function only if it is declared a constant.
    SCALES: tl.constexpr = FORM.scales
    ZEROS: tl.constexpr = FORM.zeros
    MINIMA: tl.constexpr = FORM.minima
    OUTER: tl.constexpr = FORM.outer
    OUTER_MINIMA: tl.constexpr = FORM.outer_minima
    CODES: tl.constexpr = FORM.codes
    quads = _quads(rows, index, CODES, FORM) if FORM.width == 1 else _grid_quads(rows, book, index, FORM)
    scales = _values(rows, index, SCALES, FORM)
    if OUTER is not None:
        scales *= _values(rows, index, OUTER, FORM)
    offsets = None
    if MINIMA is not None:
        offsets = -_values(rows, index, MINIMA, FORM)
        if OUTER_MINIMA is not None:
            offsets *= _values(rows, index, OUTER_MINIMA, FORM)
    if FORM.integer:
        BASE: tl.constexpr = 2**7 if CODES.bits < 8 else 2**15
        values = tl.reshape(integers_above(quads, BASE), (HEIGHT, STEP // UNIT, UNIT))
        zeros = BASE + (FORM.zero if ZEROS is None else _values(rows, index, ZEROS, FORM))
        if EXACT or CODES.bits == 8:
            values -= zeros
        else:  # each weight is then one fused multiply-add
            offsets = -zeros * scales if MINIMA is None else offsets - zeros * scales
    elif book is None:
        values = tl.reshape(small_floats(quads, CODES.bits), (HEIGHT, STEP // UNIT, UNIT))
        BIAS: tl.constexpr = 2.0**14 if CODES.bits == 4 else 2.0**8
        if EXACT:  # a scale above 2**113 would overflow
            values *= BIAS
        else:
            scales *= BIAS
    else:
        codes = tl.reshape(in_order(quads, quads >> 8, quads >> 16, quads >> 24), (HEIGHT, STEP // UNIT, UNIT))
        values = tl.load(book + (codes & 0xFF)).to(tl.float32, bitcast=True)
    values *= scales
    if offsets is not None:
        values += offsets
    return tl.reshape(values, (HEIGHT, STEP))


@inline
def read(rows, book, index, FORM: tl.constexpr, EXACT: tl.constexpr = True):
    """Tile `index` of the rows that begin at `rows`, [n, 1]. Packed ones come as float32.

    `book` is from `book_of`. Every row must exist. Columns past the end are finite.
    Unless EXACT, a weight may be off by 2**-16 of its scale, which is less than rounding to 16 bits moves it.
    """
    if FORM.codes is None:
        column = index * FORM.step + tl.arange(0, FORM.step)[None, :]
        tile = tl.load(rows + column, column < FORM.depth, other=0.0)
    else:
        tile = _decoded(rows, book, index, FORM, EXACT)
    return tile


@inline
def read_inputs(rows, live, index, FORM: tl.constexpr):
    """The activations that meet that tile, and zeros past their end."""
    column = index * FORM.step + tl.arange(0, FORM.step)[None, :]
    return tl.load(rows + column, live & (column < FORM.depth), other=0.0)


@inline
def _dealt(tile):
    """Reorders the columns. Four threads take turns at a row's quads, and each then has a quarter of the row.

    So a thread works out the scales of a quarter of the groups, and not of them all.
    """
    quarters = tl.reshape(tile, (tile.shape[0], 4, tile.shape[1] // 16, 4))
    return tl.reshape(tl.permute(quarters, (0, 2, 1, 3)), tile.shape)


@inline
def multiply(inputs, rows, book, index, total, FORM: tl.constexpr):
    """total + inputs @ tile.T. The weights take the type of the inputs, unless they are stored as float32."""
    NARROW: tl.constexpr = inputs.dtype != tl.float32
    tile = read(rows, book, index, FORM, not NARROW)
    if FORM.codes is None and tile.dtype == tl.float32:
        inputs = inputs.to(tl.float32)
    elif tile.dtype != inputs.dtype:
        tile = narrow(tile.to(tl.float32), inputs.dtype)
    if FORM.codes is not None and NARROW and inputs.shape[0] == 16:
        inputs = _dealt(inputs)
        tile = _dealt(tile)
    return dot(inputs, tl.trans(tile), total)


def operand_bytes(x_bytes: int, *weights: Layout) -> int:
    """The size of each number that `multiply` hands to `dot`."""
    return max(x_bytes, *(0 if weight.scheme else weight.dtype.itemsize for weight in weights))
