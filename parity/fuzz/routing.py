"""Finding near-ties in a model's routers, where rounding alone could pick another expert."""

import torch
from torch import Tensor

from specloom.engine.model import Model, engine_of
from specloom.kernels.ops import Route
from specloom.kernels.reference import ReferenceBackend
from specloom.kernels.reference.experts import eligible, group_ranks, scores_and_choices
from specloom.parity.locate.single_step import trace_sequence


def closest_choices(model: Model, tokens: list[int]) -> Tensor:
    """For each token, the smallest gap between a chosen score and an unchosen one, as a fraction of the chosen.

    `model` must be idle, since this overwrites the first pages of its KV cache.
    """
    step = trace_sequence(engine_of(model).runner, tokens)
    backend = ReferenceBackend()
    gaps = [torch.full((len(tokens),), torch.inf)]
    for op in step.ops:
        backend.lower([op])()
        if isinstance(op, Route):
            choices = scores_and_choices(op)[1]
            gaps += [_gap(group_ranks(op, choices), op.top_groups), _gap(eligible(op, choices), op.ids.shape[1])]
    return torch.stack(gaps).amin(0)


def _gap(scores: Tensor, chosen: int) -> Tensor:
    if chosen == scores.shape[1]:
        return torch.full((len(scores),), torch.inf)
    last, next_best = scores.topk(chosen + 1).values[:, -2:].T
    return torch.nan_to_num((last - next_best) / last.abs(), nan=0.0).cpu()
