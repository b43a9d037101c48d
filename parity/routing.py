"""How near a model's routers came to choosing otherwise."""

import torch
from torch import Tensor

from specloom.engine.model import Model
from specloom.kernels.batch import PAGE_SIZE, Shape, Span
from specloom.kernels.ops import Route
from specloom.kernels.reference import ReferenceBackend
from specloom.kernels.reference.experts import eligible, group_ranks, scores_and_choices


def closest_choice(model: Model, tokens: list[int]) -> float:
    """The smallest gap between a score that was chosen and one that was not, as a share of the former.

    `model` must be idle: this borrows its first pages.
    """
    runner, backend = model._engine.runner, ReferenceBackend()
    span = Span(tokens, 0, len(tokens), dict.fromkeys(runner.bounds.pages, range(-(-len(tokens) // PAGE_SIZE))))
    step, _, _ = runner.trace(Shape.of([span]))
    step.batch.fill([span])
    gaps = [float("inf")]
    for op in step.ops:
        backend.lower([op])()
        if isinstance(op, Route):
            choices = scores_and_choices(op)[1]
            gaps += [_gap(group_ranks(op, choices), op.top_groups), _gap(eligible(op, choices), op.ids.shape[1])]
    return min(gaps)


def _gap(scores: Tensor, chosen: int) -> float:
    if chosen == scores.shape[1]:
        return float("inf")
    last, next_best = scores.topk(chosen + 1).values[:, -2:].T
    return float(torch.nan_to_num((last - next_best) / last.abs(), nan=0.0).min())
