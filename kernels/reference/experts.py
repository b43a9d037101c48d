"""Routing, and the matmuls of the chosen experts."""

import torch
import torch.nn.functional as F
from torch import Tensor

from specloom.kernels import ops
from specloom.kernels.batch import NONE
from specloom.kernels.reference.linear import matmul
from specloom.kernels.reference.pointwise import apply


def scores_of(logits: Tensor, scoring: ops.Scoring) -> Tensor:
    if scoring == "sqrt_softplus":
        return F.softplus(logits).sqrt()
    return logits.softmax(-1) if scoring == "softmax" else logits.sigmoid()


def scores_and_choices(op: ops.Route) -> tuple[Tensor, Tensor]:
    """What weights each expert, and what ranks it."""
    scores = scores_of(op.logits.float(), op.scoring)
    return scores, scores if op.bias is None else scores + op.bias


def group_ranks(op: ops.Route, choices: Tensor) -> Tensor:
    return choices.unflatten(1, (op.groups, -1)).topk(op.group_best).values.sum(-1)


def eligible(op: ops.Route, choices: Tensor) -> Tensor:
    """`choices`, with -inf for the experts outside the best groups."""
    if op.top_groups == op.groups:
        return choices
    ranks = group_ranks(op, choices)
    barred = torch.ones_like(ranks, dtype=torch.bool).scatter(1, ranks.topk(op.top_groups).indices, False)
    return choices.unflatten(1, (op.groups, -1)).masked_fill(barred[..., None], -torch.inf).flatten(1)


def route(op: ops.Route) -> None:
    scores, choices = scores_and_choices(op)
    ids = eligible(op, choices).topk(op.ids.shape[1]).indices
    weights = scores.gather(1, ids)
    if op.renormalize:
        weights = weights / (weights.sum(-1, keepdim=True) + op.eps)
    op.ids.copy_(ids)
    op.weights.copy_(weights * op.scale)


def experts(op: ops.Experts) -> None:
    total = op.out.float().clone() if op.accumulate else torch.zeros_like(op.out, dtype=torch.float32)
    for expert in op.ids.unique().tolist():  # in order, so that streaming them in passes gives the same bits
        if (slot := int(op.slots[expert])) == NONE:
            continue
        rows, choice = torch.where(op.ids == expert)
        x = op.x[rows].float()
        weight = op.weights[rows, choice, None]
        inner = matmul(x * weight if op.weight_input else x, op.up, op.up_bias, slot)
        inner = apply(op.activation, *inner.chunk(2 if op.gated else 1, dim=-1))
        outer = matmul(inner, op.down, op.down_bias, slot).float()
        total.index_add_(0, rows, outer if op.weight_input else outer * weight)
    op.out.copy_(total)


FUNCTIONS: ops.Table[None] = {
    ops.Experts: experts,
    ops.Route: route,
}
