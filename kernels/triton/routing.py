"""Scoring the experts and choosing the best."""

import triton.language as tl
from triton import cdiv, next_power_of_2

from specloom.kernels import ops
from specloom.kernels.triton.calls import Call, Calls, Target, kernel, view
from specloom.kernels.triton.common import at, get, inline, row_sums, sigmoid, softplus

MOST_EXPERTS = 4096


@inline
def _best(choices, free, expert):
    """Each row's highest choice among the free experts, and the first that has it. NaN ranks last."""
    choices = tl.where(free & (choices == choices), choices, -float("inf"))
    highest = tl.max(choices, 1, keep_dims=True)
    return highest, tl.min(tl.where(free & (choices == highest), expert, 2**30), 1, keep_dims=True)


@inline
def _in_best_groups(
    choices, real, expert, GROUPS: tl.constexpr, SIZE: tl.constexpr, TOP: tl.constexpr, BEST: tl.constexpr
):
    ranks = tl.full(choices.shape, 0.0, tl.float32)  # each expert holds its group's
    for group in range(GROUPS):
        free = real & (expert // SIZE == group)
        for _ in range(BEST):
            highest, chosen = _best(choices, free, expert)
            ranks += tl.where(expert // SIZE == group, highest, 0.0)
            free &= expert != chosen
    barred = real
    for _ in range(TOP):
        barred &= expert // SIZE != _best(ranks, barred, expert)[1] // SIZE
    return real & ~barred


@kernel
def _route(
    ids, weights, rows, logits, bias, eps, scale,
    EXPERTS: tl.constexpr, K: tl.constexpr, SCORING: tl.constexpr, RENORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, GROUP_BEST: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, PLACES: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    expert = tl.arange(0, COLUMNS)[None, :]
    place = tl.arange(0, PLACES)[None, :]
    free = tl.broadcast_to(expert < EXPERTS, (ROWS, COLUMNS))
    scores = get(at(logits, row) + expert, (row < rows) & free)
    if SCORING == "softmax":
        scores = tl.where(free, scores, -float("inf"))
        scores = tl.exp(scores - tl.max(scores, 1, keep_dims=True))
        scores /= row_sums(scores)
    elif SCORING == "sqrt_softplus":
        scores = tl.sqrt_rn(softplus(scores))
    else:
        scores = sigmoid(scores)
    choices = scores
    if bias is not None:
        choices += get(bias + expert, expert < EXPERTS)
    if TOP_GROUPS < GROUPS:
        free = _in_best_groups(choices, free, expert, GROUPS, EXPERTS // GROUPS, TOP_GROUPS, GROUP_BEST)

    chosen_ids = tl.full((ROWS, PLACES), 0, tl.int32)
    chosen_scores = tl.full((ROWS, PLACES), 0.0, tl.float32)
    for index in range(K):
        chosen = _best(choices, free, expert)[1]
        score = tl.sum(tl.where(expert == chosen, scores, 0.0), 1, keep_dims=True)
        chosen_ids = tl.where(place == index, chosen, chosen_ids)
        chosen_scores = tl.where(place == index, score, chosen_scores)
        free &= expert != chosen
    if RENORMALIZE:
        chosen_scores /= row_sums(chosen_scores) + eps
    tl.store(at(ids, row) + place, chosen_ids, (row < rows) & (place < K))
    tl.store(at(weights, row) + place, chosen_scores * scale, (row < rows) & (place < K))


def route(op: ops.Route, target: Target) -> Calls:
    rows, experts = op.logits.shape
    k = op.ids.shape[1]
    height = max(1, 128 // next_power_of_2(experts))
    call = Call(
        _route,
        (cdiv(rows, height),),
        view(op.ids),
        view(op.weights),
        rows,
        view(op.logits),
        op.bias,
        float(op.eps),
        float(op.scale),
        EXPERTS=experts,
        K=k,
        SCORING=op.scoring,
        RENORMALIZE=op.renormalize,
        GROUPS=op.groups,
        TOP_GROUPS=op.top_groups,
        GROUP_BEST=op.group_best,
        ROWS=height,
        COLUMNS=next_power_of_2(experts),
        PLACES=next_power_of_2(k),
        num_warps=1 if experts <= 512 else 4,  # within one warp, a reduction needs no barrier
    )
    return [call]
