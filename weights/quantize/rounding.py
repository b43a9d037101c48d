"""Rounding weights to a scheme.

Below 8 bits, each group tries a few scales and keeps the one with the least squared error. Only elementwise
arithmetic and maxima are used, so the bytes depend on neither the number of threads nor how the rows are sliced.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from specloom.errors import CheckpointError
from specloom.kernels.schemes import E2M1, SPAN, Code, Scheme

FORMATS = {
    "int8": Scheme("int8"),
    "int6": Scheme("int6", 16, "int8", outer="span"),
    "int4": Scheme("int4"),
    "fp8": Scheme("e4m3", 0, "float32"),
    "nvfp4": Scheme("e2m1", 16, "e4m3", outer="row"),
}

# The values at which a group's largest weight is tried. Integers have one more code below zero than above.
_PEAKS: dict[Code, tuple[float, ...]] = {
    "int6": (-32, -31, -30, -29, -28, -27),
    "int4": (-8, -8.25, -8.5, -7.75, -7.5, -7.25, -7, -6.75),
    "e2m1": (6, 6.5, 5.5, 5, 4.4, 4),
}
_E4M3_MAX = 448.0
_CHUNK = 2**17  # weights worked on at once, which stay in the cache through all the tries


def quantize(values: Tensor, scheme: Scheme, name: str = "a tensor") -> Tensor:
    """Packed rows from [n, columns], in one of `FORMATS`. Each row depends on itself alone."""
    if scheme not in FORMATS.values():
        raise ValueError(f"weights cannot be rounded to {scheme!r}")
    columns = values.shape[1]
    rows = torch.empty(len(values), scheme.row_bytes(columns), dtype=torch.uint8, device="cpu")
    height = max(1, _CHUNK // columns)
    for first in range(0, len(values), height):
        chunk = values[first : first + height].to("cpu", torch.float32)
        if not (largest := chunk.abs().max()).isfinite():
            raise CheckpointError(f"{name} holds NaN or infinity, so it cannot be quantised. Its source is damaged.")
        parts = _searched(chunk, scheme) if scheme.bits < 8 else _plain(chunk, scheme)
        if not all(part.isfinite().all() for part in parts.values() if part.dtype == torch.float16):
            raise CheckpointError(
                f"{name} holds {float(largest):.3g}, which overflows the float16 scales of {scheme.code}. "
                "Give its role fp8, nvfp4 or bf16 in the plan."
            )
        rows[first : first + height] = scheme.pack(**parts)
    return rows


def _plain(values: Tensor, scheme: Scheme) -> dict[str, Tensor]:
    """The largest weight sets the scale. For int8 that is GGUF's Q8_0 exactly, which a search does not improve on."""
    if not scheme.integer:
        scales = values.abs().amax(1, keepdim=True) / _E4M3_MAX
        return {"codes": _to_e4m3(values * _inverse(scales)).view(torch.uint8), "scales": scales}
    groups = _grouped(values, scheme.group)
    scales = groups.abs().amax(2) / 127
    steps = groups * _inverse(scales)[..., None]
    codes = (2 * steps).trunc_().sub_(steps.trunc_()).add_(scheme.zero)  # halves round away from zero
    return {"codes": codes.to(torch.uint8).flatten(1)[:, : values.shape[1]], "scales": scales.half()}


def _searched(values: Tensor, scheme: Scheme) -> dict[str, Tensor]:
    columns = values.shape[1]
    # [group, rows, groups]: with a group's weights outermost, its sums and maxima are elementwise.
    groups = _grouped(values, scheme.group).permute(2, 0, 1).contiguous()
    low = groups.amin(0)
    high = groups.amax(0)
    peak = torch.where(-low > high, low, high) if scheme.integer else torch.maximum(-low, high)
    wanted = peak / torch.tensor(_PEAKS[scheme.code], dtype=torch.float32, device="cpu")[:, None, None]
    tries, outer, parts = _storable(wanted, scheme)

    sizes = tries * outer
    errors = torch.empty_like(tries)
    steps = torch.empty_like(groups)
    for inverse, error in zip(_inverse(sizes), errors, strict=True):
        torch.mul(groups, inverse, out=steps)
        error.copy_(_sum(steps.sub_(_nearest(steps, scheme)).square_()))
    errors.sqrt_().mul_(sizes.abs()).masked_fill_(sizes == 0, torch.inf).nan_to_num_(torch.inf, torch.inf)
    best = tries.gather(0, errors.min(0, keepdim=True).indices)[0]

    nearest = _nearest(groups * _inverse(best * outer), scheme)
    if scheme.integer:
        codes = nearest.add_(scheme.zero)
    else:
        codes = torch.bucketize(nearest.abs(), nearest.new_tensor(E2M1)) + 8 * (nearest < 0)
    codes = codes.to(torch.uint8).permute(1, 2, 0).flatten(1)[:, :columns]
    return parts | {"codes": codes, "scales": best.half() if scheme.scale == "float16" else best}


def _storable(wanted: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor | float, dict[str, Tensor]]:
    """The nearest scales that the scheme can hold, what multiplies each, and the part that stores that."""
    if scheme.outer is None:
        return wanted.half().float(), 1.0, {}
    largest = wanted.abs().amax(0)
    if scheme.outer == "row":
        outer = largest.amax(1, keepdim=True) / _E4M3_MAX
        return _to_e4m3(wanted * _inverse(outer)).float(), outer, {"outer": outer}
    count = largest.shape[1]
    each = SPAN // scheme.group
    exact = F.pad(largest, (0, -count % each)).unflatten(1, (-1, each)).amax(2) / 127
    stored = exact.half()
    stored.view(torch.int16).add_(stored < exact)  # upwards, since small float16 values lie far apart
    outer = stored.float().repeat_interleave(each, 1)[:, :count]
    return (wanted * _inverse(outer)).round_().clamp_(-127, 127), outer, {"outer": stored}


def _nearest(steps: Tensor, scheme: Scheme) -> Tensor:
    if scheme.integer:
        return steps.round().clamp_(-scheme.zero, scheme.zero - 1)
    # E2M1's values lie half of their power of two apart, and that power is a float32's exponent bits.
    gap = steps.abs().clamp_(1, E2M1[-1]).view(torch.int32).bitwise_and_(0x7F800000).view(torch.float32).mul_(0.5)
    return (steps / gap).round_().mul_(gap).clamp_(-E2M1[-1], E2M1[-1])


def _grouped(values: Tensor, group: int) -> Tensor:
    return F.pad(values, (0, -values.shape[1] % group)).unflatten(1, (-1, group))


def _to_e4m3(values: Tensor) -> Tensor:
    return values.clamp(-_E4M3_MAX, _E4M3_MAX).to(torch.float8_e4m3fn)


def _inverse(scales: Tensor) -> Tensor:
    return scales.reciprocal().nan_to_num_(0, 0, 0)


def _sum(terms: Tensor) -> Tensor:
    """Over the first axis, in place. `Tensor.sum` picks its order of additions by the shape."""
    while (half := len(terms) // 2) > 0:
        terms = terms[:half].add_(terms[half:])
    return terms[0]
