"""The tensor types in which a GGUF file is written: which one a tensor gets, and its bytes."""

from collections.abc import Callable

import torch
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from specloom.blocks.core.parameters import Storage
from specloom.errors import CheckpointError
from specloom.kernels.schemes import BLOCK, SPAN
from specloom.weights.quantize.rounding import FORMATS, quantize

# For each format of a plan, the types that stand for it. The first whose blocks fill a row is taken.
TYPES: dict[Storage, tuple[Type, ...]] = {
    torch.float32: (Type.F32,),
    torch.float16: (Type.F16,),
    torch.bfloat16: (Type.BF16,),
    FORMATS["int8"]: (Type.Q8_0,),
    FORMATS["int6"]: (Type.Q6_K, Type.Q8_0),
    FORMATS["int4"]: (Type.Q4_K, Type.Q4_0),
}

_PLAIN = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16, Type.I32: torch.int32}
_STEPS = (15.0, 14.4, 14.7, 15.3, 15.6, 16.0, 16.5)  # into which a group's range is cut, in the tries of Q4_K
_CHUNK = 2**17  # weights worked on at once, which stay in the cache through all the tries


def fitting_type(storage: Storage, columns: int) -> Type | None:
    return next((kind for kind in TYPES[storage] if columns % GGML_QUANT_SIZES[kind][0] == 0), None)


def size_of(kind: Type, weights: int) -> int:
    columns, size = GGML_QUANT_SIZES[kind]
    return weights // columns * size


def encode(rows: Tensor, kind: Type, name: str) -> Tensor:
    """The bytes of [n, columns]."""
    if kind in _PLAIN:
        values = rows.to(_PLAIN[kind]).flatten().contiguous()
        if kind == Type.F16 and (values.isinf() & rows.flatten().isfinite()).any():
            raise CheckpointError(f"{name} has values too large for F16. Pass --quantize bf16.")
        return values.view(torch.uint8)
    chunks = rows.reshape(-1, GGML_QUANT_SIZES[kind][0]).split(_CHUNK // GGML_QUANT_SIZES[kind][0])
    return torch.cat([_joined(_BLOCKS[kind](chunk.float(), name)) for chunk in chunks]).flatten()


def _joined(fields: list[Tensor]) -> Tensor:
    """[blocks, bytes] from the fields of the blocks, in order."""
    return torch.cat([field.flatten(1).contiguous().view(torch.uint8) for field in fields], 1)


def _rounded(blocks: Tensor, format: str, name: str) -> dict[str, Tensor]:
    """The codes and scales that `quantize` chooses."""
    return FORMATS[format].unpack(quantize(blocks, FORMATS[format], name), blocks.shape[1])


def _nibbles(codes: Tensor, apart: int) -> Tensor:
    """Each byte holds the low four bits of a code and, above them, those of the code `apart` later."""
    pairs = codes.unflatten(1, (-1, 2, apart)) & 15
    return pairs[:, :, 0] | pairs[:, :, 1] << 4


def _q8_0(blocks: Tensor, name: str) -> list[Tensor]:
    parts = _rounded(blocks, "int8", name)
    return [parts["scales"], parts["codes"] ^ 0x80]  # unsigned codes to signed ones


def _q4_0(blocks: Tensor, name: str) -> list[Tensor]:
    parts = _rounded(blocks, "int4", name)
    return [parts["scales"], _nibbles(parts["codes"], 16)]


def _q6_k(blocks: Tensor, name: str) -> list[Tensor]:
    parts = _rounded(blocks, "int6", name)
    top = parts["codes"].unflatten(1, (2, 4, BLOCK)) >> 4
    high = top[:, :, 0] | top[:, :, 1] << 2 | top[:, :, 2] << 4 | top[:, :, 3] << 6
    return [_nibbles(parts["codes"], 64), high, parts["scales"], parts["outer"]]


def _q4_k(blocks: Tensor, name: str) -> list[Tensor]:
    """A weight is its group's scale times its code, less the group's minimum."""
    groups = blocks.view(-1, SPAN // BLOCK, BLOCK)
    (scales, outer), (minima, outer_minima) = map(_six_bits, _fitted(groups))
    if not (outer.isfinite().all() and outer_minima.isfinite().all() and blocks.isfinite().all()):
        raise CheckpointError(f"{name} holds NaN, infinity or values too large for Q4_K. Check its source.")
    codes = _codes(groups, (scales * outer.float())[..., None], (minima * outer_minima.float())[..., None])
    # The last four scales and minima share bytes, and keep their top bits above the first four.
    first = [values[:, :4] | values[:, 4:] >> 4 << 6 for values in (scales, minima)]
    last = scales[:, 4:] & 15 | minima[:, 4:] << 4
    return [outer, outer_minima, *first, last, _nibbles(codes.to(torch.uint8).flatten(1), BLOCK)]


def _fitted(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Each group's scale and minimum. Every try rounds the weights, and fits both to its codes by least squares."""
    minima = -groups.amin(-1, keepdim=True).clamp(max=0)
    width = groups.amax(-1, keepdim=True) + minima
    mean = groups.mean(-1, keepdim=True)
    tries = [(width / 15, minima)]
    for steps in _STEPS:
        codes = _codes(groups, width / steps, minima)
        middle = codes.mean(-1, keepdim=True)
        codes -= middle
        scales = (codes * groups).sum(-1, keepdim=True) / codes.square().sum(-1, keepdim=True)
        scales = scales.nan_to_num(0, 0, 0).clamp(min=0)
        tries.append((scales, (scales * middle - mean).clamp(min=0)))
    errors = [(_codes(groups, scale, low) * scale - low - groups).square().sum(-1) for scale, low in tries]
    best = torch.stack(errors, -1).argmin(-1, keepdim=True)
    all_scales, all_minima = (torch.cat(column, -1) for column in zip(*tries, strict=True))
    return all_scales.gather(-1, best)[..., 0], all_minima.gather(-1, best)[..., 0]


def _codes(groups: Tensor, scales: Tensor, minima: Tensor) -> Tensor:
    return ((groups + minima) * scales.reciprocal().nan_to_num(0, 0, 0)).round_().clamp_(0, 15)


def _six_bits(values: Tensor) -> tuple[Tensor, Tensor]:
    """[blocks, groups] as whole numbers up to 63, and the float16 that multiplies those of a block."""
    exact = values.amax(1, keepdim=True) / 63
    outer = exact.half()
    outer.view(torch.int16).add_(outer < exact)  # upwards, since small float16 values lie far apart
    return (values / outer.float()).nan_to_num(0).round().to(torch.uint8), outer


_BLOCKS: dict[Type, Callable[[Tensor, str], list[Tensor]]] = {
    Type.Q8_0: _q8_0,
    Type.Q4_0: _q4_0,
    Type.Q6_K: _q6_k,
    Type.Q4_K: _q4_k,
}
