"""From logits to tokens."""

import torch
from torch import Tensor

from specloom.kernels import ops
from specloom.kernels.batch import NONE


def draw_tokens(op: ops.DrawTokens) -> None:
    for draw, (temperature, top_p, min_p, uniform) in enumerate(op.settings.tolist()):
        scores = scores_of(op, draw)
        highest, token = scores.max(0)  # a NaN counts as the highest
        if highest.isfinite() and temperature:
            totals = weights_of(scores, temperature, int(op.top_k[draw]), top_p, min_p).cumsum(0)
            token = torch.searchsorted(totals, uniform * totals[-1], right=True)
        op.out[draw] = token if highest.isfinite() else NONE


def scores_of(op: ops.DrawTokens, draw: int) -> Tensor:
    scores = op.logits[int(op.logit_rows[draw])].to(torch.float32, copy=True)
    own = slice(*op.starts[draw : draw + 2].tolist())
    tokens = op.adjusted[own].long()
    bias, penalty, cost = op.adjustments[own].unbind(1)
    biased = scores[tokens] + bias
    scores[tokens] = torch.where(biased > 0, biased / penalty, biased * penalty) - cost
    if (mask := int(op.mask_of[draw])) == NONE:
        return scores
    bits = op.masks[mask, :, None] >> torch.arange(32, device=scores.device) & 1
    return scores.masked_fill(bits.flatten()[: len(scores)] == 0, -torch.inf)


def weights_of(scores: Tensor, temperature: float, top_k: int, top_p: float, min_p: float) -> Tensor:
    weights = ((scores - scores.max()) / temperature).exp().double()
    if 0 < top_k < len(scores):
        weights *= scores >= scores.topk(top_k).values[-1]
    if top_p < 1:
        ranked, order = scores.sort(descending=True)
        totals = weights[order].cumsum(0)
        weights *= scores >= ranked[torch.searchsorted(totals, top_p * totals[-1])]
    return weights * (weights >= min_p)


FUNCTIONS: ops.Table[None] = {ops.DrawTokens: draw_tokens}
