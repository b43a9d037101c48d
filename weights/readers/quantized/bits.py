"""Small unsigned integers out of the bytes that hold them."""

import torch
import torch.nn.functional as F
from torch import Tensor

_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of a word's eight values lies


def fields(words: Tensor, bits: int) -> Tensor:
    """uint8 [n, fields] from [n, words], each row a little-endian stream in which a field may straddle two words."""
    data = words.contiguous().view(-1).view(torch.uint8).view(len(words), -1)
    if bits == 8:
        return data
    if bits == 4:
        wide = data.to(torch.int16)
        return wide.bitwise_or_(wide << 4).bitwise_and_(0x0F0F).view(torch.uint8)
    starts = torch.arange(data.shape[1] * 8 // bits, dtype=torch.int32) * bits
    padded = F.pad(data, (0, 1)).int()
    pairs = padded[:, :-1] | padded[:, 1:] << 8
    return (pairs[:, starts // 8] >> starts % 8 & 2**bits - 1).to(torch.uint8)


def awq_fields(words: Tensor) -> Tensor:
    """uint8 [8 n, columns] from int32 [columns, n]."""
    turned = transposed(words)
    values = torch.empty(len(turned), 8, len(words), dtype=torch.uint8)
    for place, nibble in enumerate(_AWQ_NIBBLES):
        values[:, place] = turned >> 4 * nibble  # the cast keeps the low byte
    return values.bitwise_and_(15).flatten(0, 1)


def transposed(words: Tensor) -> Tensor:
    """torch has a blocked transpose, but only for a contiguous matrix."""
    return words.contiguous().T.contiguous()
