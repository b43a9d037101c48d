"""Rounding weights to a scheme."""

import torch
import torch.nn.functional as F
from torch import Tensor

from specloom.kernels.schemes import SCALE_TYPES, Scheme


def quantize(values: Tensor, scheme: Scheme) -> Tensor:
    """Packed rows from [n, columns]. Each row depends on itself alone."""
    if not scheme.integer or scheme.zeros or scheme.outer:
        raise ValueError(f"weights cannot be rounded to {scheme!r}")
    columns = values.shape[1]
    group = scheme.group or columns
    groups = F.pad(values.float(), (0, -columns % group)).unflatten(1, (-1, group))
    scales = (groups.abs().amax(2) / (scheme.zero - 1)).to(SCALE_TYPES[scheme.scale])
    codes = (groups / scales[..., None]).nan_to_num_(0, 0, 0).round_().add_(scheme.zero).clamp_(0, 2 * scheme.zero - 1)
    return scheme.pack(codes.to(torch.uint8).flatten(1)[:, :columns], scales=scales)
