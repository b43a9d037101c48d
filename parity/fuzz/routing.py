"""Finding near-ties in a model's routers and indexers, where rounding alone could pick another expert or key."""

import torch
from torch import Tensor

from specloom.engine.model import Model, engine_of
from specloom.kernels.ops import Route, TopBlocks
from specloom.kernels.reference import ReferenceBackend
from specloom.kernels.reference.experts import eligible, group_ranks, scores_and_choices
from specloom.kernels.reference.sparse import ranked
from specloom.parity.locate.single_step import trace_sequence


def closest_choices(model: Model, tokens: list[int]) -> Tensor:
    """For each token, the smallest gap between a chosen score and an unchosen one, as a fraction of the chosen.

    `model` must be idle, since this overwrites the first pages of its KV cache.
    """
    step = trace_sequence(engine_of(model).runner, tokens)
    backend = ReferenceBackend()
    gaps = torch.full((len(tokens),), torch.inf)
    for op in step.ops:
        backend.lower([op])()
        if isinstance(op, Route):
            choices = scores_and_choices(op)[1]
            gaps = gaps.minimum(_gap(group_ranks(op, choices), op.top_groups))
            gaps = gaps.minimum(_gap(eligible(op, choices), op.ids.shape[1]))
        elif isinstance(op, TopBlocks):
            rows = op.positions.long().cpu()
            gaps[rows] = gaps[rows].minimum(_key_gap(ranked(op), op.count))
    return gaps


def _key_gap(scores: Tensor, chosen: int) -> Tensor:
    """An indexer's terms cancel, so its rounding error is a fraction of the row's largest score, not of the chosen."""
    if chosen >= scores.shape[2]:
        return torch.full((len(scores),), torch.inf)
    last, next_best = scores.topk(chosen + 1).values[..., -2:].unbind(2)
    largest = scores.nan_to_num(posinf=0, neginf=0).abs().amax(2).clamp(min=1e-30)
    gaps = torch.where(next_best == -torch.inf, torch.inf, (last - next_best) / largest)
    return gaps.amin(1).cpu()


def _gap(scores: Tensor, chosen: int) -> Tensor:
    if chosen == scores.shape[1]:
        return torch.full((len(scores),), torch.inf)
    last, next_best = scores.topk(chosen + 1).values[:, -2:].T
    return torch.nan_to_num((last - next_best) / last.abs(), nan=0.0).cpu()
