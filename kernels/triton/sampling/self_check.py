"""The draws of a self-check's `Sample`."""

from typing import Any

import torch

from specloom.kernels import ops
from specloom.kernels.batch import NONE

# Temperature, top_p, min_p and the uniform number; then top_k. Each keeps few tokens, so rounding cannot change one.
_SETTINGS = [(0.0, 1.0, 0.0, 0.5), (0.7, 1.0, 0.0, 0.3), (0.01, 0.6, 0.0, 0.8), (0.01, 1.0, 0.1, 0.6)]
_TOP_K = [0, 5, 0, 0]


def fields(op: ops.DrawTokens, sample: Any) -> dict[str, Any]:
    """The second draw has the first three tokens adjusted, and the last has a mask."""
    width = op.logits.shape[1]
    draws = len(_SETTINGS)
    logits = sample.random(torch.float32, draws, width)
    adjusted = min(3, width)
    out = op.out.new_zeros(draws)
    sample.results.append(out)
    return {
        "logits": (-logits.abs().sqrt()).to(op.logits.dtype),  # the highest lie far apart
        "logit_rows": op.out.new_tensor(range(draws)).flip(0),
        "settings": op.settings.new_tensor(_SETTINGS),
        "top_k": op.out.new_tensor(_TOP_K),
        "starts": op.out.new_tensor([0, 0, adjusted, adjusted, adjusted]),
        "adjusted": op.out.new_tensor(range(adjusted)),
        "adjustments": op.settings.new_tensor([(3.0, 1.5, 0.5)] * adjusted),
        "mask_of": op.out.new_tensor([NONE, NONE, NONE, 0]),
        "masks": op.out.new_full((1, op.masks.shape[1]), 0x55555555),
        "out": out,
    }
