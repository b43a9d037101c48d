"""Attention over a window of tokens and the keys of blocks, with an online softmax.

Each token has keys of its own, so a tile's rows are heads of one token. Its candidates are numbered: first the tokens
in its window, then its blocks. A short step divides them among several programs, and a second launch merges those.
"""

from typing import Any

import torch
import triton.language as tl
from triton import cdiv, next_power_of_2

from specloom.kernels import ops
from specloom.kernels.batch import PAGE_SIZE as PAGE_TOKENS
from specloom.kernels.triton.attention import LOWEST, MOST_SPLITS, _merge, _normalized
from specloom.kernels.triton.calls import Call, Calls, Target, kernel, short_runs, view
from specloom.kernels.triton.common import NONE, PAGE_SIZE, at, at2, at3, dot, get, inline, narrow, put

WIDEST_HEAD = 2048  # bytes of a padded key: the smallest tile must fit in shared memory


@inline
def _add_keys(
    queries, highest, total, mixed, pages, scales, own_table, position, seen, scale,
    DEPTH: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Takes the keys that are stored at these positions into the softmax."""
    column = tl.arange(0, COLUMNS)[None, :]
    page = tl.load(own_table + position // PAGE_SIZE, seen, other=NONE)
    place = position % PAGE_SIZE * DEPTH // PAGE_SIZE
    held = page != NONE
    starts = at(pages, page) + place * pages[3]
    keys = tl.load(starts[:, None] + column, held[:, None] & (column < WIDTH), other=0.0)
    if scales is not None:
        keys = keys.to(tl.float32) * get(at(scales, page) + place, held)[:, None]
    if keys.dtype != queries.dtype:
        keys = narrow(keys.to(tl.float32), queries.dtype)
    scores = scale * dot(queries, tl.trans(keys), tl.full((queries.shape[0], keys.shape[0]), 0.0, tl.float32))
    scores = tl.where(held[None, :], scores, -float("inf"))

    higher = tl.maximum(highest, tl.max(scores, 1, keep_dims=True))
    terms = tl.exp(scores - higher)
    kept = tl.exp(highest - higher)
    total = total * kept + tl.sum(terms, 1, keep_dims=True)
    return higher, total, dot(narrow(terms, queries.dtype), keys, mixed * kept)


@kernel
def _attend_compressed(
    out, parts, weights, q, keys, key_scales, table, blocks, block_scales, block_table, chosen,
    sequence_of, positions, splits, scale, sinks,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, WINDOW: tl.constexpr, BLOCK: tl.constexpr, DEPTH: tl.constexpr,
    CHOSEN: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0)
    head = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    split = tl.program_id(2)
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (head < HEADS) & (column < WIDTH)
    queries = tl.load(at2(q, token, head) + column, inside, other=0.0)
    sequence = tl.load(sequence_of + token)
    length = tl.load(positions + token) + 1
    recent = tl.minimum(length, WINDOW)
    complete = length // BLOCK
    candidates = recent + (complete if chosen is None else CHOSEN)
    share = (candidates + splits * KEYS - 1) // (splits * KEYS) * KEYS
    begin = split * share
    stop = tl.minimum(candidates, begin + share)

    highest = tl.full((ROWS, 1), LOWEST, tl.float32)
    total = tl.full((ROWS, 1), 0.0, tl.float32)
    mixed = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    for first in range(begin, tl.minimum(stop, recent), KEYS):
        index = first + tl.arange(0, KEYS)
        seen = index < tl.minimum(stop, recent)
        highest, total, mixed = _add_keys(
            queries, highest, total, mixed, keys, key_scales, at(table, sequence), length - recent + index, seen,
            scale, PAGE_SIZE, WIDTH, COLUMNS,
        )  # fmt: skip
    for first in range(tl.maximum(begin, recent), stop, KEYS):
        index = first + tl.arange(0, KEYS)
        number = index - recent
        if chosen is not None:
            number = tl.load(at(chosen, token) + number, index < stop, other=NONE)
        seen = (index < stop) & (number >= 0) & (number < complete)
        highest, total, mixed = _add_keys(
            queries, highest, total, mixed, blocks, block_scales, at(block_table, sequence), (number + 1) * BLOCK - 1,
            seen, scale, DEPTH, WIDTH, COLUMNS,
        )  # fmt: skip

    if parts is None:
        mixed = _normalized(mixed, highest, total, sinks, tl.minimum(head, HEADS - 1))
        put(at2(out, token, head) + column, mixed, inside)
    else:
        tl.store(at3(parts, token, head, split) + column, mixed, inside & (total != 0))
        tl.store(at2(weights, token, head) + 2 * split, highest, head < HEADS)
        tl.store(at2(weights, token, head) + 2 * split + 1, total, head < HEADS)


def _padded(width: int) -> int:
    return max(16, next_power_of_2(width))


def _head_bytes(op: ops.AttendCompressed) -> int:
    return _padded(op.q.shape[2]) * op.q.element_size()


def declines(op: ops.AttendCompressed) -> str | None:
    return "its heads are too wide for shared memory" if _head_bytes(op) > WIDEST_HEAD else None


def sample(op: ops.AttendCompressed, sample: Any) -> dict[str, Any]:
    """Each row chooses distinct blocks, of which some are not complete."""
    changes = {"block_table": sample.batch.page_tables[None]}
    if op.chosen is not None:
        count = op.chosen.shape[1]
        order = torch.rand(sample.batch.shape.tokens, 2 * count, generator=sample.generator).argsort()
        changes["chosen"] = order[:, :count].contiguous().to(op.chosen)
    return changes


def plan(op: ops.AttendCompressed, target: Target) -> Calls:
    shape = op.batch.shape
    tokens, heads, width = op.q.shape
    size = _head_bytes(op)
    keys = 32 if size <= 1024 else 16
    tiles = cdiv(heads, 16)
    split = short_runs(shape)
    splits = 1
    parts = None
    weights = None
    if split:
        blocks = shape.table_width * PAGE_TOKENS // op.block if op.chosen is None else op.chosen.shape[1]
        splits = min(MOST_SPLITS, cdiv(op.window + blocks, keys), cdiv(2 * target.processors, tokens * tiles))
        parts = view(target.scratch(0, tokens, heads, splits, width))
        weights = view(target.scratch(1, tokens, heads, 2 * MOST_SPLITS))
    calls: Calls = [
        Call(
            _attend_compressed,
            (tokens, tiles, splits),
            None if split else view(op.out),
            parts,
            weights,
            *map(view, (op.q, op.keys, op.key_scales, op.table, op.pages, op.scales, op.block_table, op.chosen)),
            op.batch.sequence_of,
            op.batch.positions,
            splits,
            float(op.scale),
            op.sinks,
            HEADS=heads,
            WIDTH=width,
            WINDOW=op.window,
            BLOCK=op.block,
            DEPTH=op.pages.shape[2],
            CHOSEN=None if op.chosen is None else op.chosen.shape[1],
            ROWS=16,
            KEYS=keys,
            COLUMNS=_padded(width),
            num_warps=4 if size <= 512 else 8,
            num_stages=3 if size <= 256 else 1,
            enable_fp_fusion=True,
        )
    ]
    if split:
        sizes = {"WIDTH": width, "COLUMNS": next_power_of_2(width), "SPLITS": MOST_SPLITS}
        calls.append(Call(_merge, (tokens, heads), view(op.out), parts, weights, splits, op.sinks, **sizes))
    return calls
