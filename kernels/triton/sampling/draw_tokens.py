"""One program for each draw. It sorts nothing: top-k and top-p each find their lowest score by bisection."""

import triton.language as tl
from triton import next_power_of_2

from specloom.kernels import ops
from specloom.kernels.triton.calls import Call, Calls, Target, kernel, view
from specloom.kernels.triton.common import NONE, at, get, inline, unless_none

TILE = 4096  # tokens
INFINITY = tl.constexpr(float("inf"))


@inline
def _load(scores, token, width):
    return tl.load(scores + token, token < width, other=-INFINITY)


@inline
def _weights(x, peak, temperature, least):
    return tl.where(x >= least, tl.exp((x - peak) / temperature), 0.0)


@inline
def _score(scores, source, mask, masks, width, TILE: tl.constexpr):
    for first in range(0, width, TILE):
        token = first + tl.arange(0, TILE)
        words = tl.load(at(masks, mask) + token // 32, unless_none(mask, token < width), other=-1)
        allowed = ((words >> (token % 32)) & 1) != 0
        tl.store(scores + token, tl.where(allowed, get(source + token, token < width), -INFINITY), token < width)


@inline
def _adjust(scores, adjusted, adjustments, begin, end, TILE: tl.constexpr):
    for first in range(begin, end, TILE):
        entry = first + tl.arange(0, TILE)
        own = entry < end
        place = scores + tl.load(adjusted + entry, own, other=0)
        x = get(place, own) + get(at(adjustments, entry), own)
        penalty = get(at(adjustments, entry) + 1, own)
        tl.store(place, tl.where(x > 0, x / penalty, x * penalty) - get(at(adjustments, entry) + 2, own), own)


@inline
def _extremes(scores, width, TILE: tl.constexpr):
    """The highest score, the first token that has it, and the lowest finite score. NaN counts as infinite."""
    peaks = tl.full((TILE,), -INFINITY, tl.float32)
    places = tl.full((TILE,), 0, tl.int32)
    lowest = tl.full((TILE,), INFINITY, tl.float32)
    for first in range(0, width, TILE):
        token = first + tl.arange(0, TILE)
        x = _load(scores, token, width)
        x = tl.where(x == x, x, INFINITY)
        places = tl.where(x > peaks, token, places)
        peaks = tl.maximum(peaks, x)
        lowest = tl.minimum(lowest, tl.where(x > -INFINITY, x, INFINITY))
    peak = tl.max(peaks, 0)
    return peak, tl.min(tl.where(peaks == peak, places, width), 0), tl.min(lowest, 0)


@inline
def _threshold(scores, width, wanted, low, peak, temperature, WEIGHED: tl.constexpr, TILE: tl.constexpr):
    """The highest score for which those that reach it count or weigh `wanted`, or else `low`."""
    high = peak
    while low < high:
        middle = low * 0.5 + high * 0.5
        pivot = tl.where(middle > low, middle, high)
        amounts = tl.full((TILE,), 0.0, tl.float32)
        above = tl.full((TILE,), INFINITY, tl.float32)
        below = tl.full((TILE,), -INFINITY, tl.float32)
        for first in range(0, width, TILE):
            x = _load(scores, first + tl.arange(0, TILE), width)
            amounts += _weights(x, peak, temperature, pivot) if WEIGHED else (x >= pivot).to(tl.float32)
            above = tl.minimum(above, tl.where(x >= pivot, x, INFINITY))
            below = tl.maximum(below, tl.where(x >= pivot, -INFINITY, x))
        enough = tl.sum(amounts, 0) >= wanted
        low = tl.where(enough, tl.min(above, 0), low)
        high = tl.where(enough, high, tl.max(below, 0))
    return low


@inline
def _total(scores, width, peak, temperature, least, min_p, TILE: tl.constexpr):
    sums = tl.full((TILE,), 0.0, tl.float32)
    for first in range(0, width, TILE):
        weights = _weights(_load(scores, first + tl.arange(0, TILE), width), peak, temperature, least)
        sums += tl.where(weights >= min_p, weights, 0.0)
    return tl.sum(sums, 0)


@inline
def _passing(scores, width, peak, temperature, least, min_p, target, TILE: tl.constexpr):
    """The last token with some weight that has no more than `target` before it."""
    chosen = tl.full((), NONE, tl.int32)
    before = tl.full((), 0.0, tl.float32)
    for first in range(0, width, TILE):
        if before <= target:
            token = first + tl.arange(0, TILE)
            weights = _weights(_load(scores, token, width), peak, temperature, least)
            weights = tl.where(weights >= min_p, weights, 0.0)
            reached = (weights > 0) & (before + (tl.cumsum(weights, 0) - weights) <= target)
            chosen = tl.maximum(chosen, tl.max(tl.where(reached, token, NONE), 0))
            before += tl.sum(weights, 0)
    return chosen


@kernel
def _draw_tokens(
    out, scratch, logits, logit_rows, settings, top_k, starts, adjusted, adjustments, mask_of, masks, width,
    TILE: tl.constexpr,
):  # fmt: skip
    draw = tl.program_id(0)
    scores = at(scratch, draw)
    _score(scores, at(logits, tl.load(logit_rows + draw)), tl.load(mask_of + draw), masks, width, TILE)
    tl.debug_barrier()  # each stage reads what other threads of this program wrote
    _adjust(scores, adjusted, adjustments, tl.load(starts + draw), tl.load(starts + draw + 1), TILE)
    tl.debug_barrier()
    peak, token, least = _extremes(scores, width, TILE)
    temperature = tl.load(at(settings, draw))
    top_p = tl.load(at(settings, draw) + 1)
    min_p = tl.load(at(settings, draw) + 2)
    uniform = tl.load(at(settings, draw) + 3)
    count = tl.load(top_k + draw)
    if tl.abs(peak) == INFINITY:
        token = tl.full((), NONE, tl.int32)
    elif temperature > 0:
        if count > 0:
            least = _threshold(scores, width, count.to(tl.float32), least, peak, temperature, False, TILE)
        if top_p < 1:
            wanted = top_p * _total(scores, width, peak, temperature, least, 0.0, TILE)
            least = _threshold(scores, width, wanted, least, peak, temperature, True, TILE)
        target = uniform * _total(scores, width, peak, temperature, least, min_p, TILE)
        token = _passing(scores, width, peak, temperature, least, min_p, target, TILE)
    tl.store(out + draw, token)


def plan(op: ops.DrawTokens, target: Target) -> Calls:
    draws = len(op.out)
    width = op.logits.shape[1]
    tile = min(TILE, max(32, next_power_of_2(width)))
    call = Call(
        _draw_tokens,
        (draws,),
        op.out,
        view(target.scratch(0, draws, width)),
        view(op.logits),
        op.logit_rows,
        view(op.settings),
        op.top_k,
        op.starts,
        op.adjusted,
        view(op.adjustments),
        op.mask_of,
        view(op.masks),
        width,
        TILE=tile,
        num_warps=max(1, tile // 256),
    )
    return [call]
