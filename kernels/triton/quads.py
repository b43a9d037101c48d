"""Widening quads to float32. A quad is four columns' codes, one in each byte of a word.

A matmul of few rows is bound by these instructions, so each function works on as much of a word at once as it can.
They take int32 [rows, n], and give float32 [rows, n, 2, 2].
"""

import triton.language as tl

from specloom.kernels.triton.common import INTERPRETED, inline


@inline
def in_order(first, second, third, fourth):
    """What is joined stays in one thread's registers."""
    return tl.join(tl.join(first, third), tl.join(second, fourth))


@inline
def _into_float(quads, BYTE: tl.constexpr, PLACE: tl.constexpr, BITS: tl.constexpr):
    """The float32 with these bits, of which byte PLACE is taken from the quad."""
    if INTERPRETED:
        bits = (quads >> 8 * BYTE & 0xFF) << 8 * PLACE | BITS
    else:  # the compiler would take three instructions. Each digit of the selector picks one of the eight bytes
        SELECTOR: tl.constexpr = 0x3210 + ((4 + BYTE - PLACE) << 4 * PLACE)
        operands = [tl.full(quads.shape, BITS, tl.int32), quads, tl.full(quads.shape, SELECTOR, tl.int32)]
        bits = tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", operands, tl.int32, True, 1)
    return bits.to(tl.float32, bitcast=True)


@inline
def integers_above(quads, BASE: tl.constexpr):
    """BASE + code, which is 2**7 for codes of up to seven bits, or else 2**15. A conversion would take longer."""
    PLACE: tl.constexpr = 2 if BASE == 2**7 else 1
    BITS: tl.constexpr = 0x43000000 if BASE == 2**7 else 0x47000000
    return in_order(
        _into_float(quads, 0, PLACE, BITS),
        _into_float(quads, 1, PLACE, BITS),
        _into_float(quads, 2, PLACE, BITS),
        _into_float(quads, 3, PLACE, BITS),
    )


@inline
def low_float16(words):
    return words.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@inline
def e4m3_as_float16(words):
    """Bytes 1 and 3, as two float16 of 2**-8 times their values. GPUs before sm_89 have no instruction for this."""
    sizes = words >> 1 & 0x3F803F80
    not_numbers = sizes + 0x00800080 & 0x40004000  # where all seven bits are set
    return words & -0x7FFF8000 | sizes | not_numbers  # 0x80008000


@inline
def small_floats(quads, BITS: tl.constexpr):
    """2**-14 times e2m1 codes, or 2**-8 times e4m3 ones. Moving their fields to a float16's serves subnormals too."""
    if BITS == 4:
        tops = quads << 1 & 0x0E0E0E0E | quads << 4 & -0x7F7F7F80  # 0x80808080
        even = tops << 8 & -0x00FF0100  # 0xFF00FF00
        odd = tops & -0x00FF0100
    else:
        even = e4m3_as_float16(quads << 8)
        odd = e4m3_as_float16(quads)
    return in_order(low_float16(even), low_float16(odd), low_float16(even >> 16), low_float16(odd >> 16))
