"""Reading a tile of a weight, dense or packed. Every matmul and look-up goes through `read`.

Packed codes are loaded as words and widened in registers. `schemes.py` gives the bytes of a row.
"""

import math
from dataclasses import dataclass

import triton.language as tl
from triton import cdiv, next_power_of_2

from specloom.kernels.layouts import Dense, Layout, Packed
from specloom.kernels.schemes import BLOCK, SPAN
from specloom.kernels.triton.common import dot, inline, narrow

Readable = Dense | Packed


@dataclass(frozen=True)
class Values:
    """A part of a packed row other than its codes."""

    start: int  # bytes into the row
    words: int
    kind: str
    size: int  # bytes of each
    columns: int | None  # how many columns each value applies to; None for the whole row


@dataclass(frozen=True)
class Form:
    """All that a kernel knows of a weight's rows when it is compiled. Dense ones need only the first two."""

    depth: int  # columns of a row
    step: int  # columns of a tile
    unit: int = 0  # a run of this many columns of a tile always has the same scales
    codes: int | None = None  # bytes into the row
    bits: int = 0
    integer: bool = False
    zero: int = 0
    scales: Values | None = None
    zeros: Values | None = None
    minima: Values | None = None
    outer: Values | None = None
    outer_minima: Values | None = None

    @staticmethod
    def of(weight: Layout, step: int) -> "Form":
        if (scheme := weight.scheme) is None:
            return Form(weight.columns, step)
        parts = scheme.parts(weight.columns)
        values = {}
        for name in parts.keys() - {"codes"}:
            start, length, dtype = parts[name]
            kind = scheme.scale if name == "scales" else str(dtype).removeprefix("torch.")
            unit = SPAN if name.startswith("outer") else scheme.group
            columns = None if length == 1 else unit
            values[name] = Values(start, cdiv(length * dtype.itemsize, 4), kind, dtype.itemsize, columns)
        unit = math.gcd(scheme.group, step)
        codes = parts["codes"].start
        return Form(weight.columns, step, unit, codes, scheme.bits, scheme.integer, scheme.zero, **values)


def readable(weight: Layout) -> Readable:
    assert isinstance(weight, Readable)
    return weight


def rows_of(weight: Readable, rows: slice) -> Readable:
    """Those rows of each matrix, in place."""
    data = weight.data[:, rows]
    return Packed(data, weight.columns, weight.scheme, weight.dtype) if isinstance(weight, Packed) else Dense(data)


def step_for(depth: int, most: int) -> int:
    """Columns of a tile: whole blocks of codes."""
    return min(max(BLOCK, next_power_of_2(depth)), most)


@inline
def _small_float(code, BITS: tl.constexpr):
    """e2m1 or e4m3. Its fields are moved to those of a float32, and a multiplication corrects the exponent's bias.

    That serves subnormals too. GPUs before sm_89 have no instruction for e4m3.
    """
    if BITS == 4:
        value = (code << 28 >> 6 & -0x7E400000).to(tl.float32, bitcast=True) * 2.0**126  # 0x81C00000
    else:
        value = (code << 24 >> 4 & -0x78100000).to(tl.float32, bitcast=True) * 2.0**120  # 0x87F00000
        value = tl.where(tl.abs(value) > 448, float("nan"), value)
    return value


@inline
def _words(start, index, COUNT: tl.constexpr):
    return tl.load(start.to(tl.pointer_type(tl.int32)) + index, index < COUNT, other=0)


@inline
def _codes(rows, index, FORM: tl.constexpr):
    """int32 [rows, step]. A quad is four columns, one in each byte of a word."""
    HEIGHT: tl.constexpr = rows.shape[0]
    BLOCKS: tl.constexpr = FORM.step // 32
    WORDS: tl.constexpr = (FORM.depth + 31) // 32 * FORM.bits
    start = rows + FORM.codes
    if FORM.bits == 8:
        quads = _words(start, index * (8 * BLOCKS) + tl.arange(0, 8 * BLOCKS)[None, :], WORDS)
    else:
        word = index * (4 * BLOCKS) + tl.arange(0, 4 * BLOCKS)[None, :]
        if FORM.bits > 4:
            word += word // 4 * (FORM.bits - 4)
        both = tl.reshape(_words(start, word, WORDS), (HEIGHT, BLOCKS, 4))
        early = both & 0x0F0F0F0F  # the first 16 columns of a block
        late = both >> 4 & 0x0F0F0F0F  # the last 16
        if FORM.bits > 4:
            fifth = (index * BLOCKS + tl.arange(0, BLOCKS)[None, :]) * FORM.bits + 4
            shift = tl.arange(0, 4)[None, None, :] * (FORM.bits - 4)
            tops = _words(start, fifth, WORDS)[:, :, None] >> shift
            if FORM.bits == 5:
                early |= tops << 4 & 0x10101010
                late |= tops & 0x10101010
            else:
                early |= tops << 4 & 0x30303030
                late |= _words(start, fifth + 1, WORDS)[:, :, None] >> shift << 4 & 0x30303030
        quads = tl.reshape(tl.permute(tl.join(early, late), (0, 1, 3, 2)), (HEIGHT, 8 * BLOCKS))
    # What is joined stays in one thread's registers.
    codes = tl.join(tl.join(quads, quads >> 16), tl.join(quads >> 8, quads >> 24))
    return tl.reshape(codes, (HEIGHT, 32 * BLOCKS)) & 0xFF


@inline
def _values(rows, index, PART: tl.constexpr, FORM: tl.constexpr):
    """float32 [rows, units, 1]. They too are loaded as words, since nothing smaller can be fetched ahead."""
    UNITS: tl.constexpr = FORM.step // FORM.unit
    if PART.columns is None:
        byte = tl.full((1, 1), 0, tl.int32)
    else:
        byte = (index * UNITS + tl.arange(0, UNITS)[None, :]) // (PART.columns // FORM.unit) * PART.size
    bits = _words(rows + PART.start, byte >> 2, PART.words) >> (byte & 3) * 8
    if PART.kind == "float32":
        values = bits.to(tl.float32, bitcast=True)
    elif PART.kind == "bfloat16":
        values = (bits << 16).to(tl.float32, bitcast=True)
    elif PART.kind == "float16":
        values = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    elif PART.kind == "e4m3":
        values = _small_float(bits, 8)
    elif PART.kind == "e8m0":  # the lowest is a subnormal
        values = tl.maximum((bits & 0xFF) << 23, 1 << 22).to(tl.float32, bitcast=True)
    elif PART.kind == "int8":
        values = (bits << 24 >> 24).to(tl.float32)
    else:
        tl.static_assert(PART.kind == "uint8")
        values = (bits & 0xFF).to(tl.float32)
    return values[:, :, None]


@inline
def _decoded(rows, index, FORM: tl.constexpr):
    HEIGHT: tl.constexpr = rows.shape[0]
    STEP: tl.constexpr = FORM.step
    UNIT: tl.constexpr = FORM.unit
    # Triton 3.6 passes an object to a function only if it is declared a constant.
    SCALES: tl.constexpr = FORM.scales
    ZEROS: tl.constexpr = FORM.zeros
    MINIMA: tl.constexpr = FORM.minima
    OUTER: tl.constexpr = FORM.outer
    OUTER_MINIMA: tl.constexpr = FORM.outer_minima
    codes = tl.reshape(_codes(rows, index, FORM), (HEIGHT, STEP // UNIT, UNIT))
    if FORM.integer:
        # These are the bits of 2**23 + code. A conversion would take several times as long as a difference.
        values = (codes | 0x4B000000).to(tl.float32, bitcast=True)
        values -= 2.0**23 + (FORM.zero if ZEROS is None else _values(rows, index, ZEROS, FORM))
    else:
        values = _small_float(codes, FORM.bits)
    scales = _values(rows, index, SCALES, FORM)
    if OUTER is not None:
        scales *= _values(rows, index, OUTER, FORM)
    values *= scales
    if MINIMA is not None:
        values -= _values(rows, index, MINIMA, FORM) * _values(rows, index, OUTER_MINIMA, FORM)
    return tl.reshape(values, (HEIGHT, STEP))


@inline
def read(rows, index, FORM: tl.constexpr):
    """Tile `index` of the rows that begin at `rows`, [n, 1]. Packed ones come as float32.

    Every row must exist. Columns past the end are finite.
    """
    if FORM.codes is None:
        column = index * FORM.step + tl.arange(0, FORM.step)[None, :]
        tile = tl.load(rows + column, column < FORM.depth, other=0.0)
    else:
        tile = _decoded(rows, index, FORM)
    return tile


@inline
def read_inputs(rows, live, index, FORM: tl.constexpr):
    """The activations that meet that tile, and zeros past their end."""
    column = index * FORM.step + tl.arange(0, FORM.step)[None, :]
    return tl.load(rows + column, live & (column < FORM.depth), other=0.0)


@inline
def multiply(inputs, rows, index, total, FORM: tl.constexpr):
    """total + inputs @ tile.T. The weights take the type of the inputs, unless they are stored as float32."""
    tile = read(rows, index, FORM)
    if FORM.codes is None and tile.dtype == tl.float32:
        inputs = inputs.to(tl.float32)
    elif tile.dtype != inputs.dtype:
        tile = narrow(tile.to(tl.float32), inputs.dtype)
    return dot(inputs, tl.trans(tile), total)


def operand_bytes(x_bytes: int, *weights: Layout) -> int:
    """The size of each number that `multiply` hands to `dot`."""
    return max(x_bytes, *(0 if weight.scheme else weight.dtype.itemsize for weight in weights))
