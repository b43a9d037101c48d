"""GGUF's tensor types. Six are repacked, without loss, into the rows of a scheme. The `gguf` package decodes all.

The rearranging moves whole words, and never spreads codes out to a byte each: streamed experts pass through it.
Where the native kernels are built, they do it in one pass.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import gguf
import numpy as np
import torch
from torch import Tensor

from specloom.errors import CheckpointError
from specloom.kernels.cpu import library
from specloom.kernels.schemes import Scheme
from specloom.weights.tensors import FLOAT_TYPES

_EACH_BYTE = 0x01010101
_NATIVE_PARTS = ("outer", "outer_minima", "scales", "minima", "codes")
_SPAN_SCALES = [("outer", "u2"), ("outer_minima", "u2"), ("scales", "3u4")]
_SPAN_LOW = ("low", "(4,2)V16")


@dataclass(frozen=True)
class Packing:
    number: int  # of the type
    scheme: Scheme
    fields: np.dtype  # of a block in the file
    fill: Callable[[np.ndarray, dict[str, np.ndarray]], None]  # from blocks [rows, n] to the bytes of each part

    def repack(self, raw: np.ndarray, columns: int, rows: np.ndarray) -> None:
        """From the bytes of whole rows, into `rows`, which are contiguous."""
        blocks = raw.view(self.fields).reshape(len(rows), -1)
        parts = self.scheme.parts(columns)
        if native := _native():
            starts = np.array([parts[name].start if name in parts else 0 for name in _NATIVE_PARTS], np.int64)
            native(self.number, blocks.ctypes.data, *blocks.shape, rows.ctypes.data, rows.shape[1], starts.ctypes.data)
        else:
            self.fill(blocks, {name: rows[:, part.start : part.stop] for name, part in parts.items()})


@dataclass(frozen=True)
class BlockType:
    name: str
    columns: int  # weights in a block
    size: int  # its bytes
    packing: Packing | None

    @property
    def quantized(self) -> bool:
        return self.name not in FLOAT_TYPES

    def nbytes(self, weights: int) -> int:
        return weights // self.columns * self.size

    def decode(self, raw: np.ndarray) -> Tensor:
        if not self.quantized:
            return torch.from_numpy(raw).view(FLOAT_TYPES[self.name])
        return torch.from_numpy(gguf.dequantize(raw, gguf.GGMLQuantizationType[self.name]))


def block_type(number: int, tensor: str) -> BlockType:
    if found := _block_type(number):
        return found
    name = next((kind.name for kind in gguf.GGMLQuantizationType if kind == number), f"number {number:,}")
    raise CheckpointError(
        f"{tensor} has the type {name}, which cannot be decoded. Use a file of another quantisation, such as Q4_K_M."
    )


@cache
def _block_type(number: int) -> BlockType | None:
    try:
        kind = gguf.GGMLQuantizationType(number)
        columns, size = gguf.GGML_QUANT_SIZES[kind]
        found = BlockType(kind.name, columns, size, _PACKINGS.get(kind))
        found.decode(np.zeros(found.size, np.uint8))
    except (ValueError, NotImplementedError):
        return None
    return found


@cache
def _native() -> Callable[..., None] | None:
    try:
        return library.load("portable").repack
    except (OSError, AttributeError):  # not built, or built from other sources
        return None


def _q8_0(blocks: np.ndarray, parts: dict[str, np.ndarray]) -> None:
    _copy(blocks, parts, "scales", "codes")
    parts["codes"] ^= 0x80  # signed codes to unsigned ones


def _q4_0(blocks: np.ndarray, parts: dict[str, np.ndarray]) -> None:
    _copy(blocks, parts, "scales", "codes")


def _q5_0(blocks: np.ndarray, parts: dict[str, np.ndarray]) -> None:
    _copy(blocks, parts, "scales")
    codes = parts["codes"].view([("low", "V16"), ("high", "u4")])
    first, second = _fifth_bits()
    codes["low"] = blocks["low"]
    codes["high"] = first.take(blocks["first"]) | second.take(blocks["second"])


def _q4_k(blocks: np.ndarray, parts: dict[str, np.ndarray]) -> None:
    _span_scales(blocks, parts)
    _low_bits(blocks["low"], parts["codes"].view("V16"), 1)


def _q5_k(blocks: np.ndarray, parts: dict[str, np.ndarray]) -> None:
    _span_scales(blocks, parts)
    codes = parts["codes"].view([("low", "V16"), ("high", "u4")])
    _low_bits(blocks["low"], codes["low"], 1)
    _high_bits(blocks["high"], codes["high"].reshape(*blocks.shape, 8))


def _q6_k(blocks: np.ndarray, parts: dict[str, np.ndarray]) -> None:
    _copy(blocks, parts, "outer", "scales")
    codes = parts["codes"].view([("low", "V16"), ("high", "2u4")])
    _low_bits(blocks["low"], codes["low"], 2)
    _high_bits(blocks["high"], codes["high"].reshape(*blocks.shape, 2, 4, 2).swapaxes(-1, -2))


def _copy(blocks: np.ndarray, parts: dict[str, np.ndarray], *names: str) -> None:
    for name in names:
        parts[name].view(blocks[name].dtype)[...] = blocks[name]


def _span_scales(blocks: np.ndarray, parts: dict[str, np.ndarray]) -> None:
    """Eight scales and eight minima of 6 bits. The last four of each keep their top bits above the first four."""
    _copy(blocks, parts, "outer", "outer_minima")
    scales, minima, rest = np.moveaxis(blocks["scales"], -1, 0).copy()
    for name, first, low in (("scales", scales, rest), ("minima", minima, rest >> 4)):
        words = parts[name].view("u4")
        words[:, 0::2] = first & 0x3F * _EACH_BYTE
        words[:, 1::2] = low & 0x0F * _EACH_BYTE | first >> 2 & 0x30 * _EACH_BYTE


def _low_bits(source: np.ndarray, target: np.ndarray, apart: int) -> None:
    """In the file, 32 bytes hold one block in their low halves, and the block `apart` later in their high ones."""
    halves = np.moveaxis(source, -1, 0).copy()  # columns 0 to 15, and 16 to 31
    first, second = halves.reshape(2, -1).view("u4")
    _exchange(first, second, 4)
    target = target.reshape(len(target), -1, 2, apart)
    for side, half in enumerate(halves):
        for place in range(apart):
            target[:, :, side, place] = half.reshape(len(target), -1, apart)[:, :, place]


def _high_bits(source: np.ndarray, target: np.ndarray) -> None:
    """On the last axis: from word s with a field for each block b in its bytes, to word b with a field for each s."""
    words = np.moveaxis(source, -1, 0).copy()
    distance = len(words) // 2
    while distance:
        pairs = words.reshape(-1, 2, distance * words[0].size)
        _exchange(pairs[:, 0], pairs[:, 1], distance * 8 // len(words))
        distance //= 2
    for index, word in enumerate(words):
        for half in np.ndindex(word.shape[2:]):  # numpy is slow where the innermost axis is short
            target[(..., *half, index)] = word[(..., *half)]


def _exchange(first: np.ndarray, second: np.ndarray, width: int) -> None:
    """In place, swap the upper of each pair of bit fields in `first` with the lower one in `second`."""
    difference = first >> width
    difference ^= second
    difference &= 0xFF // (2**width + 1) * _EACH_BYTE
    second ^= difference
    difference <<= width
    first ^= difference


@cache
def _fifth_bits() -> tuple[np.ndarray, np.ndarray]:
    """Where a scheme wants the fifth bits of columns 0 to 15, and of 16 to 31, for every value of them."""
    bits = np.arange(2**16, dtype=np.uint32)
    first = np.bitwise_or.reduce([(bits >> column & 1) << (column % 4 * 8 + column // 4) for column in range(16)])
    return first, first << 4


_TYPES = gguf.GGMLQuantizationType
_PACKINGS = {
    number: Packing(number, scheme, np.dtype(fields), fill)
    for number, scheme, fields, fill in (
        (_TYPES.Q8_0, Scheme("int8"), [("scales", "u2"), ("codes", "V32")], _q8_0),
        (_TYPES.Q4_0, Scheme("int4"), [("scales", "u2"), ("codes", "V16")], _q4_0),
        (_TYPES.Q5_0, Scheme("int5"), [("scales", "u2"), ("first", "u2"), ("second", "u2"), ("low", "V16")], _q5_0),
        (_TYPES.Q4_K, Scheme("int4", 32, "int8", outer="span", minima=True), [*_SPAN_SCALES, _SPAN_LOW], _q4_k),
        (
            _TYPES.Q5_K,
            Scheme("int5", 32, "int8", outer="span", minima=True),
            [*_SPAN_SCALES, ("high", "8u4"), _SPAN_LOW],
            _q5_k,
        ),
        (
            _TYPES.Q6_K,
            Scheme("int6", 16, "int8", outer="span"),
            [_SPAN_LOW, ("high", "(2,2,4)u4"), ("scales", "V16"), ("outer", "u2")],
            _q6_k,
        ),
    )
}
