"""GGUF's tensor types: the fields of a block of each, and the scheme whose rows hold exactly the same weights."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor

from specloom.engine.gguf import repacking
from specloom.errors import CheckpointError
from specloom.kernels.cpu import library
from specloom.kernels.schemes import Scheme
from specloom.weights.tensors import FLOAT_TYPES

_PLAIN_TYPES = {**FLOAT_TYPES, "I32": torch.int32}
_NATIVE_TYPES = ("Q8_0", "Q4_0", "Q5_0", "Q4_K", "Q5_K", "Q6_K")  # the native kernels repack these in one pass
_NATIVE_PARTS = ("outer", "outer_minima", "scales", "minima", "codes")


@dataclass(frozen=True)
class Packing:
    number: int  # of the type
    name: str
    columns: int  # weights in a block
    scheme: Scheme
    fill: Callable[[np.ndarray, repacking.Parts], None]
    fields: np.dtype  # of a block in the file

    @property
    def multiplier(self) -> str | None:
        """The part with a float32 for each row, if there is one. It is 1, but for a scale in a tensor of its own."""
        return next((name for name, part in self.scheme.parts(self.columns).items() if not part.columns), None)

    def repack(self, raw: np.ndarray, columns: int, rows: np.ndarray) -> None:
        """From the bytes of whole rows, into `rows`, which are contiguous and zeros."""
        blocks = raw.view(self.fields).reshape(len(rows), -1)
        parts = self.scheme.parts(columns)
        if self.name in _NATIVE_TYPES and (native := _native()):
            starts = np.array([parts[name].start if name in parts else 0 for name in _NATIVE_PARTS], np.int64)
            native(self.number, blocks.ctypes.data, *blocks.shape, rows.ctypes.data, rows.shape[1], starts.ctypes.data)
        else:
            self.fill(blocks, {name: rows[:, part.start : part.stop] for name, part in parts.items()})


@dataclass(frozen=True)
class BlockType:
    name: str
    columns: int  # weights in a block
    size: int  # its bytes
    packing: Packing | None  # None for plain numbers

    @property
    def quantized(self) -> bool:
        return self.packing is not None

    def nbytes(self, weights: int) -> int:
        return weights // self.columns * self.size

    def decode(self, raw: np.ndarray) -> Tensor:
        """The weights of whole blocks, in one dimension."""
        if not self.packing:
            return torch.from_numpy(raw).view(_PLAIN_TYPES[self.name])
        scheme = self.packing.scheme
        weights = raw.size // self.size * self.columns
        if not weights:
            return torch.empty(0)
        row = np.zeros((1, scheme.row_bytes(weights)), np.uint8)
        self.packing.repack(raw, weights, row)
        return scheme.decode(torch.from_numpy(row), weights)[0]


def block_type(number: int, tensor: str) -> BlockType:
    if found := _TYPES.get(number):
        return found
    name = next((kind.name for kind in gguf.GGMLQuantizationType if kind == number), f"number {number:,}")
    raise CheckpointError(
        f"{tensor} has the type {name}, which cannot be decoded. Use a file of another quantisation, such as Q4_K_M."
    )


@cache
def _native() -> Callable[..., None] | None:
    try:
        return library.load("portable").repack
    except (OSError, AttributeError):  # not built, or built from other sources
        return None


def _packed(number: int, name: str, columns: int, scheme: Scheme, fill: Any, **fields: str) -> Packing:
    return Packing(number, name, columns, scheme, fill, np.dtype(list(fields.items())))


def _spanned(code: Any, group: int, scale: Any = "int8", minima: bool = False) -> Scheme:
    return Scheme(code, group, scale, outer="span", minima=minima)


_PACKINGS = (
    _packed(2, "Q4_0", 32, Scheme("int4"), repacking.unchanged,
            scales="u2", codes="V16"),
    _packed(3, "Q4_1", 32, Scheme("int4", minima=True), repacking.q4_1,
            scales="u2", minima="u2", codes="V16"),
    _packed(6, "Q5_0", 32, Scheme("int5"), repacking.q5_0,
            scales="u2", high="2u2", low="V16"),
    _packed(7, "Q5_1", 32, Scheme("int5", minima=True), repacking.q5_1,
            scales="u2", minima="u2", high="2u2", low="V16"),
    _packed(8, "Q8_0", 32, Scheme("int8"), repacking.q8_0,
            scales="u2", codes="V32"),
    _packed(10, "Q2_K", 256, _spanned("int2", 16, "uint4", minima=True), repacking.q2_k,
            both="16u1", low="(2,2,4)u4", outer="u2", outer_minima="u2"),
    _packed(11, "Q3_K", 256, _spanned("int3", 16), repacking.q3_k,
            high="8u4", low="(2,2,4)u4", scales="3u4", outer="u2"),
    _packed(12, "Q4_K", 256, _spanned("int4", 32, minima=True), repacking.q4_k,
            outer="u2", outer_minima="u2", scales="3u4", low="(4,2)V16"),
    _packed(13, "Q5_K", 256, _spanned("int5", 32, minima=True), repacking.q5_k,
            outer="u2", outer_minima="u2", scales="3u4", high="8u4", low="(4,2)V16"),
    _packed(14, "Q6_K", 256, _spanned("int6", 16), repacking.q6_k,
            low="(4,2)V16", high="(2,2,4)u4", scales="V16", outer="u2"),
    _packed(16, "IQ2_XXS", 256, _spanned("iq2_xxs", 32, "odd4"), repacking.iq2_xxs,
            outer="u2", pairs="(8,2)u4"),
    _packed(17, "IQ2_XS", 256, _spanned("iq2_xs", 16, "odd4"), repacking.iq2_xs,
            outer="u2", halves="32u2", scales="V8"),
    _packed(18, "IQ3_XXS", 256, _spanned("iq3_xxs", 32, "odd4"), repacking.iq3_xxs,
            outer="u2", codes="V64", mixed="8u4"),
    _packed(19, "IQ1_S", 256, _spanned("iq1", 32, "odd4"), repacking.iq1_s,
            outer="u2", codes="V32", mixed="8u2"),
    _packed(20, "IQ4_NL", 32, Scheme("iq4"), repacking.unchanged,
            scales="u2", codes="V16"),
    _packed(21, "IQ3_S", 256, _spanned("iq3_s", 32, "odd4"), repacking.signed_grid,
            outer="u2", codes="V64", high="V8", signs="16u2", scales="V4"),
    _packed(22, "IQ2_S", 256, _spanned("iq2_s", 16, "odd4"), repacking.signed_grid,
            outer="u2", codes="V32", signs="16u2", high="V8", scales="V8"),
    _packed(23, "IQ4_XS", 256, _spanned("iq4", 32), repacking.iq4_xs,
            outer="u2", tops="u2", lows="u4", codes="V128"),
    _packed(29, "IQ1_M", 256, _spanned("iq1", 16, "odd4"), repacking.iq1_m,
            codes="V32", high="V16", mixed="4u2"),
    _packed(34, "TQ1_0", 256, Scheme("int2", 256), repacking.tq1_0,
            first="32u1", second="16u1", third="4u1", scales="u2"),
    _packed(35, "TQ2_0", 256, Scheme("int2", 256), repacking.tq2_0,
            low="(2,2,4)u4", scales="u2"),
    _packed(39, "MXFP4", 32, Scheme("e2m1", 32, "e8m0"), repacking.unchanged,
            scales="u1", codes="V16"),
    _packed(40, "NVFP4", 64, Scheme("e2m1", 16, "e4m3", outer="row"), repacking.nvfp4,
            scales="4u1", groups="(2,2)u8"),
    _packed(41, "Q1_0", 128, Scheme("sign", 128), repacking.q1_0,
            scales="u2", codes="8u2"),
    _packed(42, "Q2_0", 64, Scheme("int2", 64), repacking.q2_0,
            scales="u2", codes="8u2"),
    _packed(43, "F8_E4M3", 1, Scheme("e4m3", 0, "float32"), repacking.f8_e4m3,
            codes="u1"),
)  # fmt: skip
_TYPES = {each.number: BlockType(each.name, each.columns, each.fields.itemsize, each) for each in _PACKINGS}
_TYPES |= {
    gguf.GGMLQuantizationType[name].value: BlockType(name, 1, dtype.itemsize, None)
    for name, dtype in _PLAIN_TYPES.items()
}
