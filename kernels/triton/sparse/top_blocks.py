"""The best blocks of each row, without a sort. It finds the lowest score that is chosen, four bits at a time."""

import triton.language as tl

from specloom.kernels import ops
from specloom.kernels.triton.calls import Call, Calls, Target, kernel, view
from specloom.kernels.triton.common import NONE, at2, get, inline
from specloom.kernels.triton.sparse.scoring import candidates

TILE = 512  # scores
LOCAL = tl.constexpr(2**32 - 1)  # the rank of a local block, which is above that of any score


@inline
def _ranks(scores, number, total, local):
    """Integers from 0 in the order of the scores, and -1 past the candidates. NaN counts as 0, and so does -0."""
    x = get(scores + number, number < total)
    bits = tl.where(tl.abs(x) > 0, x, 0.0).to(tl.int32, bitcast=True).to(tl.int64)
    ranks = tl.where(bits < 0, -1 - bits, bits + 2**31)
    return tl.where(number < total, tl.where(number < total - local, ranks, LOCAL), -1)


@kernel
def _top_blocks(
    out, scores, positions, count, local,
    BLOCK: tl.constexpr, POOLED: tl.constexpr, TAIL: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    group = tl.program_id(1)
    own = tl.load(positions + row)
    total = candidates(own, BLOCK, POOLED)
    source = at2(scores, row, group)
    chosen = at2(out, row, group)
    lane = tl.arange(0, TILE)

    lowest = tl.full((), 0, tl.int64)  # the highest rank that `count` blocks reach
    above = tl.full((), 0, tl.int32)  # how many blocks pass it
    if total > count:
        digit = tl.arange(0, 16).to(tl.int64)
        for place in range(8):
            bounds = lowest + (digit << (28 - 4 * place))
            reaching = tl.full((16,), 0, tl.int32)
            for first in range(0, total, TILE):
                ranks = _ranks(source, first + lane, total, local)
                reaching += tl.sum((ranks[None, :] >= bounds[:, None]).to(tl.int32), 1)
            lowest = tl.max(tl.where(reaching >= count, bounds, 0), 0)
            above = tl.maximum(above, tl.max(tl.where(reaching < count, reaching, 0), 0))

    written = tl.full((), 0, tl.int32)
    ties_left = count - above
    for first in range(0, total, TILE):
        ranks = _ranks(source, first + lane, total, local)
        ties = (ranks == lowest).to(tl.int32)
        taken = (ranks > lowest) | ((ranks == lowest) & (tl.cumsum(ties, 0) <= ties_left))
        tl.store(chosen + written + tl.cumsum(taken.to(tl.int32), 0) - 1, first + lane, taken)
        written += tl.sum(taken.to(tl.int32), 0)
        ties_left -= tl.sum(ties, 0)

    columns = count + 1 if TAIL else count
    for first in range(written, columns, TILE):
        rest = tl.full((TILE,), NONE, tl.int32)
        if TAIL:
            rest = tl.where(first + lane == written, tl.where((own + 1) % BLOCK != 0, total, NONE), rest)
        tl.store(chosen + first + lane, rest, first + lane < columns)


def plan(op: ops.TopBlocks, target: Target) -> Calls:
    rows, groups, _ = op.out.shape
    constants = {"BLOCK": op.block, "POOLED": op.pooled, "TAIL": op.tail, "TILE": TILE}
    arguments = (view(op.out), view(op.scores), op.positions, op.count, op.local)
    return [Call(_top_blocks, (rows, groups), *arguments, **constants)]
