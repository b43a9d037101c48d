"""An indexer's scores. A program takes one row's heads of one group, and every so many tiles of its blocks."""

import triton.language as tl
from triton import cdiv, next_power_of_2

from specloom.kernels import ops
from specloom.kernels.triton.calls import Call, Calls, Target, kernel, view
from specloom.kernels.triton.common import NONE, PAGE_SIZE, at, at2, dot, get, inline, narrow

KEYS = 64  # in a tile
LARGEST_TILES = 96 * 1024  # bytes of the queries and one tile of keys, which must fit in shared memory


@inline
def candidates(position, BLOCK: tl.constexpr, POOLED: tl.constexpr):
    return (position + 1) // BLOCK if POOLED else position // BLOCK + 1


@kernel
def _score(
    out, q, weights, keys, key_scales, table, sequence_of, positions, splits,
    GROUP: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, POOLED: tl.constexpr, RECTIFIED: tl.constexpr,
    HEADS: tl.constexpr, COLUMNS: tl.constexpr, BLOCKS: tl.constexpr, MEMBERS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """A tile is MEMBERS keys from each of BLOCKS blocks."""
    row = tl.program_id(0)
    group = tl.program_id(1)
    own = tl.load(positions + row)
    pages = at(table, tl.load(sequence_of + row))
    count = candidates(own, BLOCK, POOLED)
    within = tl.arange(0, HEADS)[:, None]
    head = group * GROUP + within
    column = tl.arange(0, COLUMNS)[None, :]
    queries = tl.load(at2(q, row, head) + column, (within < GROUP) & (column < WIDTH), other=0.0)
    lane = tl.arange(0, BLOCKS * MEMBERS)
    for first in range(tl.program_id(2) * BLOCKS, count, splits * BLOCKS):
        best = tl.full((BLOCKS,), -float("inf"), tl.float32)
        for first_member in range(BLOCK - 1 if POOLED else 0, BLOCK, MEMBERS):
            member = first_member + lane % MEMBERS
            position = (first + lane // MEMBERS) * BLOCK + member
            seen = (member < BLOCK) & (position <= own)
            page = tl.load(pages + position // PAGE_SIZE, seen, other=NONE)
            offset = position % PAGE_SIZE * DEPTH // PAGE_SIZE
            held = page != NONE
            places = (at(keys, page) + offset * keys[3])[:, None] + column
            k = tl.load(places, held[:, None] & (column < WIDTH), other=0.0)
            if k.dtype != queries.dtype:
                k = narrow(k.to(tl.float32), queries.dtype)
            products = dot(queries, tl.trans(k), tl.full((HEADS, BLOCKS * MEMBERS), 0.0, tl.float32))
            if key_scales is not None:
                products *= get(at(key_scales, page) + offset, held)[None, :]
            if RECTIFIED:
                products = tl.where(products < 0, 0.0, products)
            if weights is not None:
                products *= get(at(weights, row) + head, within < GROUP)
            scores = tl.where(seen, tl.sum(products, 0), -float("inf"))
            best = tl.maximum(best, tl.max(tl.reshape(scores, (BLOCKS, MEMBERS)), 1))
        number = first + tl.arange(0, BLOCKS)
        tl.store(at2(out, row, group) + number, best, number < count)


def _tile(op: ops.ScorePages) -> tuple[int, int]:
    """The padded heads of a group, and their padded width."""
    _, heads, width = op.q.shape
    return max(16, next_power_of_2(heads // op.out.shape[1])), max(16, next_power_of_2(width))


def declines(op: ops.ScorePages) -> str | None:
    heads, columns = _tile(op)
    fits = (heads + KEYS) * columns * op.q.element_size() <= LARGEST_TILES
    return None if fits else "its heads are too wide for shared memory"


def plan(op: ops.ScorePages, target: Target) -> Calls:
    rows, groups, blocks = op.out.shape
    heads, columns = _tile(op)
    members = 1 if op.pooled else min(KEYS, next_power_of_2(op.block))
    splits = min(cdiv(blocks * members, KEYS), cdiv(2 * target.processors, rows * groups))
    call = Call(
        _score,
        (rows, groups, splits),
        *map(view, (op.out, op.q, op.weights, op.keys, op.key_scales, op.table)),
        op.sequence_of,
        op.positions,
        splits,
        GROUP=op.q.shape[1] // groups,
        WIDTH=op.q.shape[2],
        BLOCK=op.block,
        POOLED=op.pooled,
        RECTIFIED=op.rectified,
        HEADS=heads,
        COLUMNS=columns,
        BLOCKS=KEYS // members,
        MEMBERS=members,
        DEPTH=op.keys.shape[2],
        num_stages=1,
    )
    return [call]
