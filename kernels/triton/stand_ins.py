"""Random experts for the self-check. A model's own may still be on disk when its step is lowered."""

import math

import torch
from torch import Generator, Tensor

from specloom.kernels.codebooks import codebook
from specloom.kernels.layouts import Dense, Joined, Layout, Packed
from specloom.kernels.schemes import Scheme

SLOTS = 3
_DISTINCT = 257  # rows: a prime, so that an index that is wrong by a tile never lands on an equal row
_SHIFT = 16  # rows from one matrix to the next, which keeps them aligned as a model's are


def stack_like(like: Layout, generator: Generator, device: torch.device) -> Layout:
    """SLOTS matrices of its size and storage. They overlap, to take the room of one."""
    if isinstance(like, Joined):
        return Joined([stack_like(segment, generator, device) for segment in like.segments])
    if like.scheme:
        distinct = _packed_rows(like.scheme, like.columns, generator)
    else:
        distinct = (torch.randn(_DISTINCT, like.columns, generator=generator) / like.columns**0.5).to(like.dtype)
    rows = distinct.to(device)[torch.arange(like.rows + _SHIFT * (SLOTS - 1), device=device) % _DISTINCT]
    data = rows.unfold(0, like.rows, _SHIFT).mT
    return Packed(data, like.columns, like.scheme, like.dtype) if like.scheme else Dense(data)


def _packed_rows(scheme: Scheme, columns: int, generator: Generator) -> Tensor:
    """Scaled so that a matmul's outputs are about as large as its inputs."""
    parts = {}
    for name, part in scheme.parts(columns).items():
        shape = (_DISTINCT, part.length)
        if name in ("codes", "high", "signs"):
            parts[name] = torch.randint(2**part.bits, shape, generator=generator, dtype=torch.uint8)
        else:
            parts[name] = torch.randint(1, 8, shape, generator=generator).float()  # any type holds these
    if scheme.code == "e4m3":
        parts["codes"] &= 0xBF  # under 2, and never NaN
    book = codebook(scheme.code)
    largest = float(abs(book.levels).max()) if book else 2**scheme.bits if scheme.integer else 4
    size = 1 / largest / columns**0.5
    if scheme.zeros:
        parts["zeros"] = (parts["zeros"] + scheme.zero - 4).clamp(min=0)
    if scheme.scale == "e8m0":
        parts["scales"] += 123 + round(math.log2(size))
    elif scheme.outer:
        parts |= {name: values * size / 8 for name, values in parts.items() if name.startswith("outer")}
    else:
        parts |= {name: values * size for name, values in parts.items() if name in ("scales", "minima")}
    return scheme.pack(**parts)
