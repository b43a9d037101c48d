"""How values of fewer than eight bits lie in the bytes of a packed row. Words have 32 bits and are little-endian.

*Fields* lie in order, from the low bits of each byte up.

*Planes* hold blocks of 32 columns, so that a shift and a mask of one word give four columns, one in each byte.
A block of b-bit values is b words: a plane of their low bits, and then one of any that are left over.
Column 4 s + j lies in byte j of a word:

    in a plane of   word     from bit
    8 bits          s        0
    4 bits          s % 4    4 (s // 4)
    2 bits          s // 4   2 (s % 4)
    1 bit           0        s
"""

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 32  # columns
PLANES = {1: (1,), 2: (2,), 3: (2, 1), 4: (4,), 5: (4, 1), 6: (4, 2), 8: (8,)}
EACH_BYTE = 0x01010101


def pack_fields(values: Tensor, bits: int) -> Tensor:
    if bits == 8:
        return values
    padded = F.pad(values, (0, -values.shape[1] % (8 // bits)))
    return (padded.unflatten(1, (-1, 8 // bits)) << _shifts(bits, values)).sum(2, dtype=torch.uint8)


def unpack_fields(packed: Tensor, bits: int) -> Tensor:
    return packed if bits == 8 else (packed[..., None] >> _shifts(bits, packed) & 2**bits - 1).flatten(1)


def pack_planes(values: Tensor, bits: int) -> Tensor:
    padded = F.pad(values, (0, -values.shape[1] % BLOCK)).contiguous()
    if bits == 8:
        return padded
    words = padded.view(torch.int32).unflatten(1, (-1, 8))  # four columns each
    planes = []
    below = 0
    for width in PLANES[bits]:
        fields = words >> below & EACH_BYTE * (2**width - 1)
        if width == 4:
            planes.append(fields[..., :4] | fields[..., 4:] << 4)
        else:
            planes.append((fields.unflatten(2, (width, -1)) << _shifts(width, words)).sum(3, dtype=torch.int32))
        below += width
    return torch.cat(planes, 2).flatten(1).view(torch.uint8)


def unpack_planes(packed: Tensor, bits: int) -> Tensor:
    if bits == 8:
        return packed
    low, *high = packed.view(torch.int32).unflatten(1, (-1, bits)).split(PLANES[bits], 2)
    words = _spread(low)
    if high:
        words |= _spread(high[0]) << low.shape[2]
    return words.flatten(1).view(torch.uint8)


def _spread(plane: Tensor) -> Tensor:
    """From [n, blocks, width] to [n, blocks, 8]."""
    width = plane.shape[2]
    fields = torch.cat([plane, plane >> 4], 2) if width == 4 else (plane[..., None] >> _shifts(width, plane)).flatten(2)
    return fields & EACH_BYTE * (2**width - 1)


def _shifts(step: int, like: Tensor) -> Tensor:
    return torch.arange(0, 8, step, dtype=like.dtype, device=like.device)
