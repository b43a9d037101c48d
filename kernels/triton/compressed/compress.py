"""Pooling each block of tokens into one key, and storing it."""

import triton.language as tl
from triton import cdiv, next_power_of_2

from specloom.kernels import ops
from specloom.kernels.triton.attention import LOWEST
from specloom.kernels.triton.calls import Call, Calls, Target, kernel, view
from specloom.kernels.triton.common import NONE, PAGE_SIZE, at, at2, at3, get, put, unless_none
from specloom.kernels.triton.norm import WIDEST


@kernel
def _compress(
    out, pages, scales, bias, table, sequence_of, positions,
    BLOCK: tl.constexpr, SERIES: tl.constexpr, WIDTH: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    end = tl.load(positions + row) + 1
    total = tl.full((1, COLUMNS), 0.0, tl.float32)
    mixed = tl.full((1, COLUMNS), 0.0, tl.float32)
    if end % BLOCK == 0:
        own_table = at(table, tl.load(sequence_of + row))
        highest = tl.full((1, COLUMNS), LOWEST, tl.float32)
        for first in range(0, SERIES * BLOCK, TOKENS):
            index = first + tl.arange(0, TOKENS)[:, None]
            series = index // BLOCK
            position = end - SERIES * BLOCK + index
            page = tl.load(own_table + position // PAGE_SIZE, (position >= 0) & (position < end), other=NONE)
            offset = position % PAGE_SIZE
            held = page != NONE
            inside = held & (column < WIDTH)
            values = get(at3(pages, page, series, offset) + column, inside)
            gates = get(at3(pages, page, SERIES + series, offset) + column, inside)
            if scales is not None:
                values *= get(at2(scales, page, series) + offset, held)
                gates *= get(at2(scales, page, SERIES + series) + offset, held)
            gates += get(at2(bias, index % BLOCK, series) + column, inside)
            gates = tl.where(inside, gates, -float("inf"))

            higher = tl.maximum(highest, tl.max(gates, 0, keep_dims=True))
            terms = tl.exp(gates - higher)
            kept = tl.exp(highest - higher)
            total = total * kept + tl.sum(terms, 0, keep_dims=True)
            mixed = mixed * kept + tl.sum(terms * values, 0, keep_dims=True)
            highest = higher
    put(at(out, row) + column, mixed / tl.where(total == 0, 1.0, total), column < WIDTH)


def compress(op: ops.Compress, target: Target) -> Calls:
    block, series, width = op.bias.shape
    columns = min(128, next_power_of_2(width))
    call = Call(
        _compress,
        (len(op.out), cdiv(width, columns)),
        *map(view, (op.out, op.pages, op.scales, op.bias, op.table)),
        op.batch.sequence_of,
        op.batch.positions,
        BLOCK=block,
        SERIES=series,
        WIDTH=width,
        TOKENS=min(32, next_power_of_2(series * block)),
        COLUMNS=columns,
    )
    return [call]


@kernel
def _write_blocks(
    x, pages, scales, table, sequence_of, positions,
    BLOCK: tl.constexpr, DEPTH: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    position = tl.load(positions + row)
    if (position + 1) % BLOCK == 0:
        column = tl.arange(0, COLUMNS)
        page = tl.load(at(table, tl.load(sequence_of + row)) + position // PAGE_SIZE)
        place = position % PAGE_SIZE * DEPTH // PAGE_SIZE
        stored = unless_none(page, column < WIDTH)
        values = get(at(x, row) + column, column < WIDTH)
        places = at(pages, page) + place * pages[3] + column
        if scales is None:
            put(places, values, stored)
        else:
            largest = tl.max(tl.abs(values), 0, keep_dims=True)
            scale = tl.div_rn(largest, tl.full((1,), 127.0, tl.float32))
            scale = tl.broadcast_to(tl.where(scale == 0, 1.0, scale), (COLUMNS,))
            tl.store(at(scales, page) + place + column, scale, stored & (column == 0))
            # At 1.5 * 2**23 a float32 has no fraction, so the sum rounds to the nearest whole number, ties to even.
            steps = (tl.div_rn(values, scale) + 12582912.0) - 12582912.0
            tl.store(places, steps.to(tl.int8), stored)


def declines_write(op: ops.WriteBlocks) -> str | None:
    return f"its rows are wider than {WIDEST:,}" if op.x.shape[1] > WIDEST else None


def write_blocks(op: ops.WriteBlocks, target: Target) -> Calls:
    rows, width = op.x.shape
    call = Call(
        _write_blocks,
        (rows,),
        *map(view, (op.x, op.pages, op.scales, op.table)),
        op.batch.sequence_of,
        op.batch.positions,
        BLOCK=op.block,
        DEPTH=op.pages.shape[2],
        WIDTH=width,
        COLUMNS=next_power_of_2(width),
    )
    return [call]
