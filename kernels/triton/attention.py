"""Attention over the paged KV cache, with an online softmax.

A tile's rows are the (token, query head) pairs of one sequence that have the same key head, so one read of the
cache serves them all. Decoding would leave most of a GPU idle, so its keys are split among several programs.
A second launch merges their results in a fixed order. Where each token has chosen its own keys, a tile holds the
heads of one token.
"""

import triton.language as tl
from triton import cdiv, next_power_of_2

from specloom.kernels import ops
from specloom.kernels.batch import PAGE_SIZE as PAGE_TOKENS
from specloom.kernels.triton.calls import Call, Calls, Target, kernel, ragged_tiles, short_runs, view
from specloom.kernels.triton.common import (
    NONE,
    PAGE_SIZE,
    at,
    at2,
    at3,
    dot,
    find_tile,
    get,
    inline,
    narrow,
    put,
    tanh,
)

MOST_SPLITS = 32
WIDEST_HEAD = 3072  # bytes of a padded key and value: the smallest tile must fit in shared memory
LOWEST = tl.constexpr(-1e30)  # finite, so that a row with no visible key yet gives 0 and not inf - inf


@inline
def _oldest_key(position, WINDOW: tl.constexpr, CHUNK: tl.constexpr):
    oldest = position * 0
    if WINDOW is not None:
        oldest = tl.maximum(oldest, position - WINDOW + 1)
    if CHUNK is not None:
        oldest = tl.maximum(oldest, position // CHUNK * CHUNK)
    return oldest


@inline
def _newest_key(position, token, horizons, spans, WINDOW: tl.constexpr):
    newest = position
    if horizons is not None:
        reach = tl.load(horizons + token)
        if WINDOW is not None:
            reach = tl.minimum(reach, position + WINDOW)
        newest = tl.maximum(newest, reach - 1)
    if spans is not None:
        newest = tl.maximum(newest, tl.load(at(spans, token) + 1))
    return newest


@inline
def _normalized(mixed, highest, total, sinks, head, row_sinks=None, token=None):
    """`total` is the sum of exp(score - highest). It is 0 only in a filler row, which has no keys."""
    if sinks is not None:
        total += tl.exp(tl.load(sinks + head) - highest)
    if row_sinks is not None:
        total += tl.exp(tl.load(at(row_sinks, token) + head).to(tl.float32) - highest)
    return mixed / tl.where(total == 0, 1.0, total)


@kernel
def _attend(
    out, parts, weights, q, keys, key_scales, values, value_scales, table, starts, positions, sequences, splits,
    scale, soft_cap, slopes, slope_scale, sinks, chosen, sequence_of, distance_bias, row_sinks, horizons, spans,
    GROUP: tl.constexpr, KEY_WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr, WINDOW: tl.constexpr, CHUNK: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, KEY_COLUMNS: tl.constexpr, VALUE_COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr, MOST_KEYS: tl.constexpr, EXTENT: tl.constexpr, BIAS_AHEAD: tl.constexpr,
):  # fmt: skip
    tile = tl.num_programs(0) - 1 - tl.program_id(0)  # the last rows have the most keys, so they start first
    kv_head = tl.program_id(1)
    split = tl.program_id(2)
    if chosen is None:
        sequence, start, end, first_row = find_tile(starts, sequences, tile, ROWS, GROUP)
    else:
        token_tiles = (GROUP + ROWS - 1) // ROWS
        start = tile // token_tiles
        end = start + 1
        first_row = tile % token_tiles * ROWS
        sequence = tl.load(sequence_of + start)
    if first_row < (end - start) * GROUP:
        row = first_row + tl.arange(0, ROWS)[:, None]
        token = start + row // GROUP
        head = kv_head * GROUP + row % GROUP
        depth = tl.arange(0, KEY_COLUMNS)[None, :]
        column = tl.arange(0, VALUE_COLUMNS)[None, :]
        queries = tl.load(at2(q, token, head) + depth, (token < end) & (depth < KEY_WIDTH), other=0.0)
        origin = tl.load(positions + start)
        position = origin + row // GROUP
        oldest = _oldest_key(position, WINDOW, CHUNK)
        newest = _newest_key(position, tl.minimum(token, end - 1), horizons, spans, WINDOW)

        # Every key in this range is seen by some row, so none of them is garbage.
        begin = _oldest_key(origin + first_row // GROUP, WINDOW, CHUNK)
        last = tl.minimum((first_row + ROWS - 1) // GROUP, end - start - 1)
        stop = _newest_key(origin + last, start + last, horizons, spans, WINDOW) + 1
        if spans is not None:
            oldest = tl.maximum(oldest, tl.load(at(spans, tl.minimum(token, end - 1))))
            begin = tl.maximum(begin, tl.load(at(spans, start + first_row // GROUP)))
        if chosen is not None:  # the range then numbers the keys of the chosen blocks
            stop = tl.minimum(stop, MOST_KEYS)
        if parts is not None:
            split_keys = (stop - begin + splits * KEYS - 1) // (splits * KEYS) * KEYS
            begin += split * split_keys
            stop = tl.minimum(stop, begin + split_keys)

        highest = tl.full((ROWS, 1), LOWEST, tl.float32)
        total = tl.full((ROWS, 1), 0.0, tl.float32)
        mixed = tl.full((ROWS, VALUE_COLUMNS), 0.0, tl.float32)
        for first in range(begin, stop, KEYS):
            key = first + tl.arange(0, KEYS)
            wanted = key < stop
            if chosen is not None:
                number = tl.load(at2(chosen, start, kv_head) + key // BLOCK, wanted, other=NONE)
                key = tl.where(number == NONE, 0, number * BLOCK + key % BLOCK)
                wanted = (number != NONE) & (key <= origin)
            page = tl.load(at(table, sequence) + key // PAGE_SIZE, wanted, other=NONE)
            offset = key % PAGE_SIZE
            held = page != NONE
            k = tl.load(
                at3(keys, page, kv_head, offset)[:, None] + depth, held[:, None] & (depth < KEY_WIDTH), other=0.0
            )
            v = tl.load(
                at3(values, page, kv_head, offset)[:, None] + column,
                held[:, None] & (column < VALUE_WIDTH),
                other=0.0,
            )
            if k.dtype != queries.dtype:
                k = narrow(k.to(tl.float32), queries.dtype)
            scores = scale * dot(queries, tl.trans(k), tl.full((ROWS, KEYS), 0.0, tl.float32))
            if key_scales is not None:
                scores *= get(at2(key_scales, page, kv_head) + offset, held)[None, :]
                v = v.to(tl.float32) * get(at2(value_scales, page, kv_head) + offset, held)[:, None]
            if v.dtype != queries.dtype:
                v = narrow(v.to(tl.float32), queries.dtype)
            if soft_cap is not None:
                scores = soft_cap * tanh(scores / soft_cap)
            if slope_scale is not None:
                slope = narrow(tl.load(slopes + head), tl.bfloat16).to(tl.float32)
                place = narrow(key.to(tl.float32), tl.bfloat16).to(tl.float32)
                scores += slope_scale * narrow(slope * place[None, :], tl.bfloat16).to(tl.float32)
            elif slopes is not None:
                scores += tl.load(slopes + head) * (key[None, :] - position).to(tl.float32)
            if distance_bias is not None:
                behind = position - key[None, :] + BIAS_AHEAD
                scores += get(
                    at2(distance_bias, token, head) + behind, (token < end) & (behind >= 0) & (behind < EXTENT)
                )
            visible = held[None, :] & (key[None, :] <= newest) & (key[None, :] >= oldest)
            scores = tl.where(visible, scores, -float("inf"))

            higher = tl.maximum(highest, tl.max(scores, 1, keep_dims=True))
            terms = tl.exp(scores - higher)
            kept = tl.exp(highest - higher)
            total = total * kept + tl.sum(terms, 1, keep_dims=True)
            mixed = dot(narrow(terms, queries.dtype), v, mixed * kept)
            highest = higher

        inside = (token < end) & (column < VALUE_WIDTH)
        if parts is None:
            mixed = _normalized(mixed, highest, total, sinks, head, row_sinks, tl.minimum(token, end - 1))
            put(at2(out, token, head) + column, mixed, inside)
        else:
            tl.store(at3(parts, token, head, split) + column, mixed, inside & (total != 0))
            tl.store(at2(weights, token, head) + 2 * split, highest, token < end)
            tl.store(at2(weights, token, head) + 2 * split + 1, total, token < end)


@kernel
def _merge(
    out, parts, weights, splits, sinks, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, SPLITS: tl.constexpr, row_sinks=None
):
    token = tl.program_id(0)
    head = tl.program_id(1)
    split = tl.arange(0, SPLITS)
    column = tl.arange(0, COLUMNS)
    each_highest = tl.load(at2(weights, token, head) + 2 * split, split < splits, other=LOWEST)
    each_total = get(at2(weights, token, head) + 2 * split + 1, split < splits)
    highest = tl.max(each_highest, 0)
    kept = tl.exp(each_highest - highest)
    stored = (each_total != 0)[:, None] & (column < WIDTH)[None, :]
    mixed = tl.sum(kept[:, None] * get(at3(parts, token, head, split)[:, None] + column[None, :], stored), 0)
    mixed = _normalized(mixed, highest, tl.sum(kept * each_total, 0), sinks, head, row_sinks, token)
    put(at2(out, token, head) + column, mixed, column < WIDTH)


def head_bytes(op: ops.Attend) -> int:
    return (_padded(op.keys.shape[3]) + _padded(op.values.shape[3])) * op.q.element_size()


def _padded(width: int) -> int:
    return max(16, next_power_of_2(width))


def _tile(size: int, element_size: int, split: bool) -> tuple[int, int]:
    """(rows, keys) for heads of `size` bytes. It stays within the 99 KiB of shared memory of the smaller GPUs."""
    if size > 1024:
        return 16, 16
    keys = 64 if size <= 512 else 32
    if split:
        return 16, keys
    return (32 if element_size == 4 else 64), keys


def attend(op: ops.Attend, target: Target) -> Calls:
    shape = op.batch.shape
    tokens, heads, key_width = op.q.shape
    _, kv_heads, _, value_width = op.values.shape
    split = short_runs(shape)
    size = head_bytes(op)
    group = heads // kv_heads
    height, keys = _tile(size, op.q.element_size(), split)
    tiles = ragged_tiles(shape, height, group)
    chosen = None
    most_keys = None
    if op.chosen is not None:
        height = min(height, _padded(group))
        tiles = tokens * cdiv(group, height)
        chosen = op.chosen.expand(-1, kv_heads, -1)
        most_keys = chosen.shape[2] * op.block
    splits = 1
    parts = None
    weights = None
    if split:
        longest_context = min(op.window or most_keys or 2**31, shape.table_width * PAGE_TOKENS)
        most = min(MOST_SPLITS, cdiv(longest_context, keys))
        splits = min(most, cdiv(2 * target.processors, tiles * kv_heads))
        parts = view(target.scratch(0, tokens, heads, splits, value_width))
        weights = view(target.scratch(1, tokens, heads, 2 * MOST_SPLITS))
    rounded = isinstance(op, ops.AttendRounded) and op.slopes is not None
    calls: Calls = [
        Call(
            _attend,
            (tiles, kv_heads, splits),
            None if split else view(op.out),
            parts,
            weights,
            *map(view, (op.q, op.keys, op.key_scales, op.values, op.value_scales, op.table)),
            op.batch.starts,
            op.batch.positions,
            shape.sequences,
            splits,
            float(op.scale),
            None if op.soft_cap is None else float(op.soft_cap),
            op.slopes,
            float(vars(op)["slope_scale"]) if rounded else None,
            op.sinks,
            view(chosen),
            op.batch.sequence_of,
            view(op.distance_bias),
            view(op.row_sinks),
            op.batch.horizons if op.both_ways else None,
            view(op.spans),
            GROUP=group,
            KEY_WIDTH=key_width,
            VALUE_WIDTH=value_width,
            WINDOW=op.window,
            CHUNK=op.chunk,
            ROWS=height,
            KEYS=keys,
            KEY_COLUMNS=_padded(key_width),
            VALUE_COLUMNS=_padded(value_width),
            BLOCK=op.block,
            MOST_KEYS=most_keys,
            EXTENT=None if op.distance_bias is None else op.distance_bias.shape[2],
            BIAS_AHEAD=op.bias_ahead,
            num_warps=4 if size <= 512 or split else 8,
            num_stages=3 if size <= 1024 else 1,
            enable_fp_fusion=True,
        )
    ]
    if split:
        sizes = {"WIDTH": value_width, "COLUMNS": next_power_of_2(value_width), "SPLITS": MOST_SPLITS}
        arguments = (view(op.out), parts, weights, splits, op.sinks)
        calls.append(Call(_merge, (tokens, heads), *arguments, row_sinks=view(op.row_sinks), **sizes))
    return calls
