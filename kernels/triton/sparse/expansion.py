"""Forming keys and values from a cache of latent vectors. A program takes one head and a tile of positions."""

import triton.language as tl
from triton import cdiv, next_power_of_2

from specloom.kernels import ops
from specloom.kernels.batch import PAGE_SIZE as PAGE_TOKENS
from specloom.kernels.triton.calls import Call, Calls, Target, kernel, view
from specloom.kernels.triton.common import NONE, PAGE_SIZE, at, at3, dot, get, inline, narrow, put
from specloom.kernels.triton.tiles import readable

ROWS = 32  # positions in a tile
STEP = 32  # channels of the latent vectors in each product
WIDEST = 256  # channels of a key or a value, whose sums are kept in registers


@inline
def _project(
    entries, scale, held, weight, along, across,
    RANK: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """The weight's strides are `along` the latent vector and `across` the result."""
    column = tl.arange(0, COLUMNS)[None, :]
    total = tl.full((entries.shape[0], COLUMNS), 0.0, tl.float32)
    for first in range(0, RANK, STEP):
        channel = first + tl.arange(0, STEP)
        w = tl.load(
            weight + channel[:, None] * along + column * across, (channel[:, None] < RANK) & (column < WIDTH), other=0.0
        )
        latent = get(entries + channel[None, :], held & (channel[None, :] < RANK))
        total = dot(narrow(latent, w.dtype), w, total)
    return total * scale


@kernel
def _expand(
    keys, values, pages, scales, k, v, table, starts, positions,
    RANK: tl.constexpr, KEY: tl.constexpr, SHARED: tl.constexpr, VALUE: tl.constexpr, ROWS: tl.constexpr,
    STEP: tl.constexpr, KEY_COLUMNS: tl.constexpr, SHARED_COLUMNS: tl.constexpr, VALUE_COLUMNS: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(1)
    last = tl.load(positions + tl.load(starts + 1) - 1)
    if tl.program_id(0) * ROWS <= last:
        position = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
        offset = position % PAGE_SIZE
        page = tl.load(table + position // PAGE_SIZE, position <= last, other=NONE)
        held = page != NONE
        entries = at(pages, page) + offset * pages[3]
        scale = tl.full((ROWS, 1), 1.0, tl.float32)
        if scales is not None:
            scale = get(at(scales, page) + offset, held)

        key = at3(keys, position // PAGE_SIZE, head, offset)
        column = tl.arange(0, KEY_COLUMNS)[None, :]
        own = _project(entries, scale, held, at(k, head), k[2], 1, RANK, KEY, KEY_COLUMNS, STEP)
        put(key + column, own, held & (column < KEY))
        further = tl.arange(0, SHARED_COLUMNS)[None, :]
        inside = held & (further < SHARED)
        put(key + KEY + further, get(entries + RANK + further, inside) * scale, inside)

        channel = tl.arange(0, VALUE_COLUMNS)[None, :]
        value = _project(entries, scale, held, at(v, head), 1, v[2], RANK, VALUE, VALUE_COLUMNS, STEP)
        put(at3(values, position // PAGE_SIZE, head, offset) + channel, value, held & (channel < VALUE))


def declines(op: ops.ExpandPages) -> str | None:
    return f"its heads are wider than {WIDEST}" if max(op.k.columns, op.v.rows) > WIDEST else None


def plan(op: ops.ExpandPages, target: Target) -> Calls:
    count, heads, _, key_width = op.keys.shape
    shared = key_width - op.k.columns
    k, v = (readable(weight).data[op.first_head :] for weight in (op.k, op.v))
    call = Call(
        _expand,
        (cdiv(count * PAGE_TOKENS, ROWS), heads),
        *map(view, (op.keys, op.values, op.pages, op.scales, k, v)),
        op.table,
        op.batch.starts,
        op.batch.positions,
        RANK=op.k.rows,
        KEY=op.k.columns,
        SHARED=shared,
        VALUE=op.v.rows,
        ROWS=ROWS,
        STEP=STEP,
        KEY_COLUMNS=max(16, next_power_of_2(op.k.columns)),
        SHARED_COLUMNS=next_power_of_2(max(1, shared)),
        VALUE_COLUMNS=max(16, next_power_of_2(op.v.rows)),
        num_stages=2,
    )
    return [call]
