"""What lies between attention's projection and its scores: the QK norm, rotary positions and the cache write."""

from dataclasses import dataclass
from typing import Any

import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from specloom.kernels import ops
from specloom.kernels.triton.calls import Call, Calls, Target, kernel, view
from specloom.kernels.triton.common import NONE, PAGE_SIZE, at, at2, at3, get, inline, narrow, put
from specloom.kernels.triton.norm import inverse_rms

TILE = 1024  # elements a program


@kernel
def _angles(
    out, rows, positions, horizons, frequencies, short_scale, long_scale, threshold, shifts,
    PAIRS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    pair = tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (pair < PAIRS)
    long = tl.load(horizons + row, row < rows, other=0) > threshold
    position = tl.load(positions + row, row < rows, other=0) // BLOCK * BLOCK
    if shifts is not None:
        position = position + tl.load(at(shifts, row) + pair, inside, other=0)
    angle = position.to(tl.float32) * get(at(frequencies, long) + pair, inside)
    scale = tl.where(long, long_scale, short_scale)
    tl.store(at(out, row) + pair, scale * tl.cos(angle), inside)
    tl.store(at(out, row) + out[2] + pair, scale * tl.sin(angle), inside)


def angles(op: ops.Angles, target: Target) -> Calls:
    rows, _, pairs = op.out.shape
    height = max(1, 128 // next_power_of_2(pairs))
    inputs = (op.batch.positions, op.batch.horizons, view(op.frequencies), *map(float, op.scales), op.threshold)
    sizes = {"PAIRS": pairs, "ROWS": height, "COLUMNS": next_power_of_2(pairs), "BLOCK": op.block}
    return [Call(_angles, (cdiv(rows, height),), view(op.out), rows, *inputs, view(op.shifts), **sizes)]


@inline
def _store(values, token, head, column, live, pages, scales, paging, WIDTH: tl.constexpr):
    table, sequence_of, positions = paging
    position = tl.load(positions + token, live, other=0)
    page = tl.load(at(table, tl.load(sequence_of + token, live, other=0)) + position // PAGE_SIZE, live, other=NONE)
    places = at3(pages, page, head, position % PAGE_SIZE) + column
    if scales is None:
        put(places, values, (page != NONE) & (column < WIDTH))
    else:
        largest = tl.max(tl.abs(values), 1, keep_dims=True)
        scale = tl.div_rn(largest, tl.full(largest.shape, 127.0, tl.float32))
        scale = tl.where(scale == 0, 1.0, scale)
        tl.store(at2(scales, page, head) + position % PAGE_SIZE, scale, page != NONE)
        # At 1.5 * 2**23 a float32 has no fraction, so the sum rounds to the nearest whole number, ties to even.
        steps = (tl.div_rn(values, tl.broadcast_to(scale, values.shape)) + 12582912.0) - 12582912.0
        tl.store(places, steps.to(tl.int8), (page != NONE) & (column < WIDTH))


@inline
def _heads(
    tile, rows, x, weight, eps, angles, pages, scales, paging,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr,
):  # fmt: skip
    """Each stage rounds as it would alone, so fusing them changes no bit."""
    row = tile * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    token = row // HEADS
    head = row % HEADS
    live = row < rows * HEADS
    inside = live & (column < WIDTH)
    start = at2(x, token, head)

    values = get(start + column, inside)
    if weight is not None:
        factor = inverse_rms(values, eps, WIDTH)
        values = values * factor * get(at(weight, head) + column, inside)
        values = narrow(values, x[0].dtype.element_ty).to(tl.float32)
    if angles is not None:
        if INTERLEAVED:
            pair = column // 2
            leads = column % 2 == 0
            partner = column ^ 1
        else:
            pair = column % PAIRS
            leads = column < PAIRS
            partner = (column + PAIRS) % (2 * PAIRS)
        turns = live & (column < 2 * PAIRS)
        others = get(start + partner, turns)
        if weight is not None:
            others = others * factor * get(at(weight, head) + partner, turns)
            others = narrow(others, x[0].dtype.element_ty).to(tl.float32)
        cos = get(at(angles, token) + pair, turns)
        sin = get(at(angles, token) + angles[2] + pair, turns)
        values = tl.where(turns, values * cos + tl.where(leads, -others, others) * sin, values)
        values = narrow(values, x[0].dtype.element_ty).to(tl.float32)
    if weight is not None or angles is not None:
        tl.debug_barrier()  # a channel's partner may be another thread's to overwrite
        put(start + column, values, inside)
    if pages is not None:
        _store(values, token, head, column, live, pages, scales, paging, WIDTH)


@kernel
def _rotate(
    x, rows, angles,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, INTERLEAVED: tl.constexpr,
):  # fmt: skip
    tile = tl.program_id(0)
    _heads(tile, rows, x, None, 0.0, angles, None, None, None, HEADS, WIDTH, ROWS, COLUMNS, WIDTH // 2, INTERLEAVED)


@kernel
def _write_pages(
    x, rows, pages, scales, paging, HEADS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    _heads(tl.program_id(0), rows, x, None, 0.0, None, pages, scales, paging, HEADS, WIDTH, ROWS, COLUMNS, 0, False)


def _over(function: Any, x: Tensor, *arguments: Any, **constants: Any) -> Calls:
    rows, heads, width = x.shape
    height = max(1, TILE // next_power_of_2(width))
    sizes = {"HEADS": heads, "WIDTH": width, "ROWS": height, "COLUMNS": next_power_of_2(width)}
    return [Call(function, (cdiv(rows * heads, height),), view(x), rows, *arguments, **sizes, **constants)]


def _paging(op: ops.WritePages) -> tuple[Any, ...]:
    return view(op.table), op.batch.sequence_of, op.batch.positions


def rotate(op: ops.Rotate, target: Target) -> Calls:
    return _over(_rotate, op.x, view(op.angles), INTERLEAVED=op.interleaved)


def write_pages(op: ops.WritePages, target: Target) -> Calls:
    return _over(_write_pages, op.x, view(op.pages), view(op.scales), _paging(op))


@kernel
def _prepare(
    rows, q, k, v, q_weight, k_weight, eps, angles, keys, key_scales, values, value_scales, paging,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr,
    QUERY_WIDTH: tl.constexpr, KEY_WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr,
):  # fmt: skip
    """The grid holds the tiles of the queries, then those of the keys, then those of the values."""
    tile = tl.program_id(0)
    q_tiles = (rows * HEADS + ROWS - 1) // ROWS
    kv_tiles = (rows * KV_HEADS + ROWS - 1) // ROWS
    if tile < q_tiles:
        _heads(tile, rows, q, q_weight, eps, angles, None, None, None,
               HEADS, QUERY_WIDTH, ROWS, COLUMNS, PAIRS, INTERLEAVED)  # fmt: skip
    elif tile < q_tiles + kv_tiles:
        _heads(tile - q_tiles, rows, k, k_weight, eps, angles, keys, key_scales, paging,
               KV_HEADS, KEY_WIDTH, ROWS, COLUMNS, PAIRS, INTERLEAVED)  # fmt: skip
    else:
        _heads(tile - q_tiles - kv_tiles, rows, v, None, eps, None, values, value_scales, paging,
               KV_HEADS, VALUE_WIDTH, ROWS, COLUMNS, PAIRS, INTERLEAVED)  # fmt: skip


@dataclass(frozen=True)
class Preparation:
    """Operations that one launch can do. Norms and rotations are the queries' and the keys', or none."""

    norms: list[ops.Norm]
    rotations: list[ops.Rotate]
    keys: ops.WritePages
    values: ops.WritePages

    @property
    def q(self) -> Tensor:
        """Without a norm, only the channels that rotate."""
        return self.norms[0].x if self.norms else self.rotations[0].x


def prepare(fused: Preparation, target: Target) -> Calls:
    norms = fused.norms
    rotations = fused.rotations
    keys = fused.keys
    values = fused.values
    rows, kv_heads, key_width = keys.x.shape
    heads = fused.q.shape[1]
    value_width = values.x.shape[2]
    columns = next_power_of_2(max(key_width, value_width))
    height = max(1, TILE // columns)
    call = Call(
        _prepare,
        (cdiv(rows * heads, height) + 2 * cdiv(rows * kv_heads, height),),
        rows,
        *map(view, (fused.q, keys.x, values.x)),
        *((view(norms[0].weight), view(norms[1].weight), float(norms[0].eps)) if norms else (None, None, 0.0)),
        view(rotations[0].angles) if rotations else None,
        *map(view, (keys.pages, keys.scales, values.pages, values.scales)),
        _paging(keys),
        HEADS=heads,
        KV_HEADS=kv_heads,
        QUERY_WIDTH=fused.q.shape[2],
        KEY_WIDTH=key_width,
        VALUE_WIDTH=value_width,
        ROWS=height,
        COLUMNS=columns,
        PAIRS=rotations[0].angles.shape[2] if rotations else 0,
        INTERLEAVED=bool(rotations) and rotations[0].interleaved,
    )
    return [call]
