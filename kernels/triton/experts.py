"""The matmuls of the chosen experts, grouped on the device.

A pair is one of a token's choices, numbered token * k + choice. Pairs are sorted into tiles that each have one
expert. Each pair has a row of its own in the scratch buffers, and a last launch sums a token's rows in order,
so there are no atomic additions and results are repeatable.
"""

import torch
import triton.language as tl
from triton import cdiv, next_power_of_2

from specloom.kernels import ops
from specloom.kernels.layouts import Joined, Layout
from specloom.kernels.triton.calls import Call, Calls, Target, activation_constants, kernel, view
from specloom.kernels.triton.common import NONE, activated, at, at2, gated, get, inline, put, unless_none
from specloom.kernels.triton.tiles import (
    Form,
    Readable,
    book_of,
    multiply,
    operand_bytes,
    read_inputs,
    readable,
    rows_of,
    step_for,
)

SHORT_TILE = 16  # pairs
TALL_TILE = 64


@inline
def _expert_of(pair, live, ids, K: tl.constexpr):
    return tl.load(at(ids, pair // K) + pair % K, live, other=NONE)


@kernel
def _sort(
    order, tiles, used, pairs, ids, slots, K: tl.constexpr, ROWS: tl.constexpr, BINS: tl.constexpr, STEP: tl.constexpr
):
    """Each program lists the pairs of one expert. All count every expert's pairs, so none waits for another.

    Pairs are counted by expert and not by slot, since an expert cache for all layers has many more slots.
    """
    own = tl.program_id(0)
    each = tl.arange(0, BINS)
    counts = tl.full((BINS,), 0, tl.int32)
    for first in range(0, pairs, STEP):
        pair = first + tl.arange(0, STEP)
        counts += tl.histogram(tl.maximum(_expert_of(pair, pair < pairs, ids, K), 0), BINS, mask=pair < pairs)
    counts = tl.where(tl.load(slots + each, each < tl.num_programs(0), other=NONE) != NONE, counts, 0)
    needed = (counts + ROWS - 1) // ROWS
    if own == 0:
        tl.store(used, tl.sum(needed, 0))

    count = tl.sum(tl.where(each == own, counts, 0), 0)
    if count > 0:
        first_tile = tl.sum(tl.where(each < own, needed, 0), 0)
        placed = first_tile * ROWS
        for first in range(0, pairs, STEP):
            pair = first + tl.arange(0, STEP)
            mine = _expert_of(pair, pair < pairs, ids, K) == own
            place = placed + tl.cumsum(mine.to(tl.int32), 0) - 1
            tl.store(order + place, pair, mine)
            tl.store(tiles + place // ROWS, tl.load(slots + own), mine & (place % ROWS == 0))
            placed += tl.sum(mine.to(tl.int32), 0)
        padding = placed + tl.arange(0, ROWS)
        tl.store(order + padding, NONE, padding < (placed + ROWS - 1) // ROWS * ROWS)


@kernel
def _grouped_matmul(
    out, x, weight, second_weight, bias, book, second_book, pair_weights, ids, slots, sorting, width, offset,
    K: tl.constexpr, PAIRS_PER_INPUT: tl.constexpr, FORM: tl.constexpr, SECOND_FORM: tl.constexpr,
    FUNCTION: tl.constexpr, SLOPE: tl.constexpr, LIMIT: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """One block of columns of one tile. Neighbouring programs read the same inputs, from the cache.

    A gated unit has a second weight.
    """
    across = (width + COLUMNS - 1) // COLUMNS
    tile = tl.program_id(0) // across
    row = tl.arange(0, ROWS)
    if sorting is None:
        slot = tl.load(slots + _expert_of(tile, tile >= 0, ids, K))
    else:
        slot = tl.load(sorting[1] + tile, tile < tl.load(sorting[2]), other=NONE)
    if slot != NONE:
        pair = tl.where(row == 0, tile, NONE) if sorting is None else tl.load(sorting[0] + tile * ROWS + row)
        live = (pair != NONE)[:, None]
        each = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
        column = each[None, :]
        weight_row = tl.minimum(each, width - 1)[:, None]
        inputs = at(x, pair // PAIRS_PER_INPUT)[:, None]
        firsts = at2(weight, slot, weight_row)

        first = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
        second = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
        for index in range((FORM.depth + FORM.step - 1) // FORM.step):
            values = read_inputs(inputs, live, index, FORM)
            first = multiply(values, firsts, book, index, first, FORM)
            if second_weight is not None:
                seconds = at2(second_weight, slot, weight_row)
                second = multiply(values, seconds, second_book, index, second, SECOND_FORM)

        if pair_weights is not None:
            factor = get((at(pair_weights, pair // K) + pair % K)[:, None], live)
            first = first * factor
            second = second * factor
        if bias is not None:
            first += get(at(bias, slot) + column, column < width)
            if second_weight is not None:
                second += get(at(bias, slot) + width + column, column < width)
        if second_weight is not None:
            first = gated(first, second, offset, FUNCTION, SLOPE, LIMIT)
        else:
            first = activated(first, FUNCTION, SLOPE, LIMIT)
        put(at(out, pair)[:, None] + column, first, live & (column < width))


@kernel
def _combine(
    out, outer, pair_weights, ids, slots,
    K: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, ACCUMULATE: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = get(at(out, token) + column, column < WIDTH) if ACCUMULATE else tl.full((COLUMNS,), 0.0, tl.float32)
    for choice in tl.static_range(K):
        slot = tl.load(slots + tl.load(at(ids, token) + choice))
        term = get(at(outer, token * K + choice) + column, unless_none(slot, column < WIDTH))
        if pair_weights is not None:
            term *= get(at(pair_weights, token) + choice, slot != NONE)
        total += term
    put(at(out, token) + column, total, column < WIDTH)


def halves(op: ops.Experts) -> list[Layout]:
    """The first matmul's weights: [gate, up] where the two can be told apart, and otherwise one layout for all rows."""
    up = op.up
    width = op.down.columns
    if op.gated and isinstance(up, Joined) and [segment.rows for segment in up.segments] == [width, width]:
        return list(up.segments)
    if op.gated and isinstance(up, Readable):
        return [rows_of(up, slice(width)), rows_of(up, slice(width, None))]
    return [up]


def experts(op: ops.Experts, target: Target) -> Calls:
    tokens, k = op.ids.shape
    count = len(op.slots)
    hidden = op.down.rows
    width = op.down.columns
    pairs = tokens * k
    routing = (view(op.ids), op.slots)
    calls = Calls()
    height = TALL_TILE if pairs > SHORT_TILE * count else SHORT_TILE
    tiles = pairs
    sorting = None
    if 4 * pairs > count:  # with fewer pairs, most have an expert to themselves, and sorting would gain nothing
        tiles = min(pairs, pairs // height + count)
        sorting = tuple(target.scratch(i, size, dtype=torch.int32) for i, size in enumerate((tiles * height, tiles, 1)))
        sizes = {"K": k, "ROWS": height, "BINS": max(32, next_power_of_2(count)), "STEP": 512}
        calls.append(Call(_sort, (count,), *sorting, pairs, *routing, **sizes))

    # Short tiles are bound by reading the weights, which takes many narrow programs.
    columns, step = (32, 256) if height == SHORT_TILE else (64, 128)  # step is in bytes
    input_weights = view(op.weights) if op.weight_input else None
    output_weights = None if op.weight_input else view(op.weights)
    stages = (
        (op.inner, op.x, halves(op), op.up_bias, input_weights, k, width, op.activation),
        (op.outer, op.inner, [op.down], op.down_bias, None, 1, hidden, ops.Activation()),
    )
    for out, x, weights, bias, pair_weights, pairs_per_input, out_width, activation in stages:
        is_gated = len(weights) == 2
        depth = weights[0].columns
        along = step_for(depth, step // operand_bytes(x.element_size(), *weights), *weights)
        across = min(max(16, next_power_of_2(out_width)), columns if is_gated else 2 * columns)
        call = Call(
            _grouped_matmul,
            (tiles * cdiv(out_width, across),),
            *map(view, (out, x, readable(weights[0]).data, readable(weights[1]).data if is_gated else None, bias)),
            book_of(weights[0], x.device),
            book_of(weights[-1], x.device),
            pair_weights,
            *routing,
            sorting,
            out_width,
            float(activation.offset),
            K=k,
            PAIRS_PER_INPUT=pairs_per_input,
            FORM=Form.of(weights[0], along),
            SECOND_FORM=Form.of(weights[1], along) if is_gated else None,
            **activation_constants(activation),
            ROWS=height,
            COLUMNS=across,
            num_stages=4,
            enable_fp_fusion=True,
        )
        calls.append(call)
    across = min(next_power_of_2(hidden), 512)
    sizes = {"K": k, "WIDTH": hidden, "COLUMNS": across, "ACCUMULATE": op.accumulate}
    grid = (tokens, cdiv(hidden, across))
    calls.append(Call(_combine, grid, view(op.out), view(op.outer), output_weights, *routing, **sizes))
    return calls
