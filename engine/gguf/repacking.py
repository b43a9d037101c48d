"""From the blocks of each of GGUF's types, [rows, n], to the bytes of each part of packed rows. Nothing is lost.

Streamed experts pass through here, so the rearranging moves whole words where it can.
"""

from functools import cache

import numpy as np
import torch

from specloom.kernels.bit_fields import EACH_BYTE, pack_planes

Parts = dict[str, np.ndarray]


def q8_0(blocks: np.ndarray, parts: Parts) -> None:
    _copy(blocks, parts, "scales", "codes")
    parts["codes"] ^= 0x80  # signed codes to unsigned ones


def unchanged(blocks: np.ndarray, parts: Parts) -> None:
    _copy(blocks, parts, *parts)


def q4_1(blocks: np.ndarray, parts: Parts) -> None:
    _copy(blocks, parts, "scales", "codes")
    _negate(blocks, parts, "minima")


def q5_0(blocks: np.ndarray, parts: Parts) -> None:
    _copy(blocks, parts, "scales")
    codes = parts["codes"].view([("low", "V16"), ("high", "u4")])
    codes["low"] = blocks["low"]
    codes["high"] = _planes(blocks["high"], 1)[..., 0]


def q5_1(blocks: np.ndarray, parts: Parts) -> None:
    q5_0(blocks, parts)
    _negate(blocks, parts, "minima")


def q2_k(blocks: np.ndarray, parts: Parts) -> None:
    _copy(blocks, parts, "outer", "outer_minima")
    _put(parts["scales"], _nibbles(blocks["both"] & 15))
    _put(parts["minima"], _nibbles(blocks["both"] >> 4))
    _two_bits(blocks["low"], parts["codes"].view("u4"))


def q3_k(blocks: np.ndarray, parts: Parts) -> None:
    _copy(blocks, parts, "outer")
    *lows, tops = np.moveaxis(blocks["scales"], -1, 0).copy()  # of 6 bits, with 32 added
    for word in range(4):
        low = lows[word % 2] >> word // 2 * 4 & 0x0F * EACH_BYTE
        parts["scales"].view("u4")[:, word::4] = low | (tops >> 2 * word & 3 * EACH_BYTE) << 4
    parts["scales"] -= 32
    codes = parts["codes"].view([("low", "2u4"), ("high", "u4")])
    _two_bits(blocks["low"], codes["low"])
    _high_bits(blocks["high"], codes["high"].reshape(*blocks.shape, 8))


def q4_k(blocks: np.ndarray, parts: Parts) -> None:
    _span_scales(blocks, parts)
    _low_bits(blocks["low"], parts["codes"].view("V16"), 1)


def q5_k(blocks: np.ndarray, parts: Parts) -> None:
    _span_scales(blocks, parts)
    codes = parts["codes"].view([("low", "V16"), ("high", "u4")])
    _low_bits(blocks["low"], codes["low"], 1)
    _high_bits(blocks["high"], codes["high"].reshape(*blocks.shape, 8))


def q6_k(blocks: np.ndarray, parts: Parts) -> None:
    _copy(blocks, parts, "outer", "scales")
    codes = parts["codes"].view([("low", "V16"), ("high", "2u4")])
    _low_bits(blocks["low"], codes["low"], 2)
    _two_bits(blocks["high"], codes["high"])


def q1_0(blocks: np.ndarray, parts: Parts) -> None:
    _copy(blocks, parts, "scales")
    _put(parts["codes"], _planes(blocks["codes"], 1))


def q2_0(blocks: np.ndarray, parts: Parts) -> None:
    _put(parts["codes"], _planes(blocks["codes"], 2))
    _one_is_zero(blocks, parts)


def tq2_0(blocks: np.ndarray, parts: Parts) -> None:
    _two_bits(blocks["low"], parts["codes"].view("u4"))
    _one_is_zero(blocks, parts)


def tq1_0(blocks: np.ndarray, parts: Parts) -> None:
    """A byte is a fraction of 256, whose first digits in base 3 are codes. A run of bytes gives one digit at a time."""
    runs = [(blocks["first"], 5), (blocks["second"], 5), (blocks["third"], 4)]
    fractions = np.concatenate([run * np.uint8(3**digit) for run, digits in runs for digit in range(digits)], -1)
    codes = (fractions > 85).view("u1") + (fractions > 170)
    parts["codes"][...] = pack_planes(torch.from_numpy(codes).flatten(1), 2).numpy()
    _one_is_zero(blocks, parts)


def iq4_xs(blocks: np.ndarray, parts: Parts) -> None:
    _copy(blocks, parts, "outer", "codes")
    lows = blocks["lows"].copy()  # of scales of 6 bits, with 32 added
    tops = blocks["tops"].copy()
    for index in range(8):
        parts["scales"][:, index::8] = lows >> 4 * index & 15 | (tops >> 2 * index & 3) << 4
    parts["scales"] -= 32


def signed_grid(blocks: np.ndarray, parts: Parts) -> None:
    _copy(blocks, parts, "outer", "scales", "high", "codes")
    _put(parts["signs"], _planes(blocks["signs"], 1))


def iq3_xxs(blocks: np.ndarray, parts: Parts) -> None:
    _copy(blocks, parts, "outer", "codes")
    _signs_and_scales(blocks["mixed"].copy(), parts)


def iq2_xxs(blocks: np.ndarray, parts: Parts) -> None:
    _copy(blocks, parts, "outer")
    _put(parts["codes"], blocks["pairs"][..., 0])
    _signs_and_scales(blocks["pairs"][..., 1].copy(), parts)


def iq2_xs(blocks: np.ndarray, parts: Parts) -> None:
    """Each 16 bits are an entry's number of nine bits, and seven signs."""
    _copy(blocks, parts, "outer", "scales")
    halves = blocks["halves"].copy()
    _put(parts["codes"], halves.astype("u1"))
    _put(parts["high"], np.packbits((halves >> 8 & 1).astype("u1"), -1, bitorder="little"))
    words = halves.view("u4")
    signs = words >> 9 & 0x7F | words >> 25 << 7
    _put(parts["signs"], _even_signs(signs[..., 0::2], signs[..., 1::2]))


def iq1_s(blocks: np.ndarray, parts: Parts) -> None:
    """A block's 16 bits are the tops of four entries' numbers, a scale, and the shift of all four."""
    _copy(blocks, parts, "outer", "codes")
    mixed = blocks["mixed"].copy()
    _put(parts["high"], _widened_threes(mixed) | (mixed >> 15) * 0x8888)
    _put(parts["scales"], _nibbles(mixed >> 12 & 7))


def iq1_m(blocks: np.ndarray, parts: Parts) -> None:
    """Each 16 bits are four scales, and a quarter of the outer one."""
    _copy(blocks, parts, "high", "codes")
    mixed = blocks["mixed"].copy()
    _put(parts["scales"], _widened_threes(mixed))
    _put(parts["outer"], _nibbles(mixed >> 12))


def nvfp4(blocks: np.ndarray, parts: Parts) -> None:
    """Eight bytes hold a group's first eight columns in their low halves, and its others in their high ones."""
    scales = blocks["scales"] & 0x7F
    _put(parts["scales"], scales * (scales != 0x7F))  # they have no sign, and e4m3's NaN stands for zero
    first, second = np.moveaxis(blocks["groups"], -1, 0).copy()
    _exchange(first.view("u4"), second.view("u4"), 4)
    _put(parts["codes"], np.stack([first, second], -1))
    parts["outer"].view("f4")[...] = 1


def f8_e4m3(blocks: np.ndarray, parts: Parts) -> None:
    parts["codes"][:, : blocks.shape[1]] = blocks["codes"]
    parts["scales"].view("f4")[...] = 1


def _copy(blocks: np.ndarray, parts: Parts, *names: str) -> None:
    for name in names:
        parts[name].view(blocks[name].dtype)[...] = blocks[name]


def _put(part: np.ndarray, values: np.ndarray) -> None:
    part.view(values.dtype)[...] = values.reshape(len(part), -1)


def _negate(blocks: np.ndarray, parts: Parts, name: str) -> None:
    _put(parts[name], blocks[name] ^ 0x8000)  # a float16's sign


def _one_is_zero(blocks: np.ndarray, parts: Parts) -> None:
    """The file has scale * (code - 1), which is -scale * ((3 - code) - 2)."""
    _negate(blocks, parts, "scales")
    parts["codes"] ^= 0xFF


def _nibbles(values: np.ndarray) -> np.ndarray:
    return (values[..., 0::2] | values[..., 1::2] << 4).astype("u1")


def _widened_threes(halves: np.ndarray) -> np.ndarray:
    """The four lowest fields of three bits, as fields of four."""
    return np.bitwise_or.reduce([halves << field & 7 << 4 * field for field in range(4)])


def _signs_and_scales(words: np.ndarray, parts: Parts) -> None:
    """A block's word is four times seven signs, and then its scale."""
    _put(parts["signs"], _even_signs(words & 0x3FFF, words >> 14 & 0x3FFF))
    _put(parts["scales"], _nibbles(words >> 28))


def _span_scales(blocks: np.ndarray, parts: Parts) -> None:
    """Eight scales and eight minima of 6 bits. The last four of each keep their top bits above the first four."""
    _copy(blocks, parts, "outer", "outer_minima")
    scales, minima, rest = np.moveaxis(blocks["scales"], -1, 0).copy()
    for name, first, low in (("scales", scales, rest), ("minima", minima, rest >> 4)):
        words = parts[name].view("u4")
        words[:, 0::2] = first & 0x3F * EACH_BYTE
        words[:, 1::2] = low & 0x0F * EACH_BYTE | first >> 2 & 0x30 * EACH_BYTE


def _low_bits(source: np.ndarray, target: np.ndarray, apart: int) -> None:
    """In the file, 32 bytes hold one block in their low halves, and the block `apart` later in their high ones."""
    halves = np.moveaxis(source, -1, 0).copy()  # columns 0 to 15, and 16 to 31
    first, second = halves.reshape(2, -1).view("u4")
    _exchange(first, second, 4)
    target = target.reshape(len(target), -1, 2, apart)
    for side, half in enumerate(halves):
        for place in range(apart):
            target[:, :, side, place] = half.reshape(len(target), -1, apart)[:, :, place]


def _two_bits(source: np.ndarray, target: np.ndarray) -> None:
    """In the file, 32 bytes hold four blocks."""
    _high_bits(source, target.reshape(*source.shape[:2], 2, 4, 2).swapaxes(-1, -2))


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
    difference &= 0xFF // (2**width + 1) * EACH_BYTE
    second ^= difference
    difference <<= width
    first ^= difference


def _planes(halves: np.ndarray, bits: int) -> np.ndarray:
    """From 16-bit halves with their columns' fields in order, to the words of a plane."""
    table = _plane_table(bits)
    return table.take(halves[..., 0::2]) | table.take(halves[..., 1::2]) << 4


def _even_signs(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """A plane of signs, from the 14 that each half of a block stores."""
    table = _even_table()
    return table.take(first) | table.take(second) << 4


@cache
def _plane_table(bits: int) -> np.ndarray:
    """Where a plane wants the fields of a word's first half, for every value of it."""
    halves = np.arange(2**16, dtype=np.uint32)
    fields = [halves >> column * bits & 2**bits - 1 for column in range(16 // bits)]
    return np.bitwise_or.reduce([field << column % 4 * 8 + column // 4 * bits for column, field in enumerate(fields)])


@cache
def _even_table() -> np.ndarray:
    """Seven signs imply an eighth, which makes the number of negative ones even."""
    eights = np.array([seven | seven.bit_count() % 2 << 7 for seven in range(128)])
    return _plane_table(1)[(eights[:, None] << 8 | eights).ravel()]
