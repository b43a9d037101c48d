"""Sums, limits, activations look-ups and the reordering of columns."""

from typing import Any

import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from specloom.kernels import ops
from specloom.kernels.layouts import Dense, Layout
from specloom.kernels.triton.calls import Call, Calls, Target, activation_constants, kernel, view
from specloom.kernels.triton.common import activated, at, clamp, gated, get, inline, put, tanh
from specloom.kernels.triton.tiles import Form, book_of, read, readable, step_for

TILE = 1024  # elements a program


@inline
def _tile(rows, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return row, column, (row < rows) & (column < WIDTH)


def _over(function: Any, out: Tensor, *arguments: Any, columns: int = 0, **constants: Any) -> Calls:
    rows, width = out.shape
    columns = columns or min(next_power_of_2(width), TILE)
    grid = (cdiv(rows, TILE // columns), cdiv(width, columns))
    sizes = {"WIDTH": width, "ROWS": TILE // columns, "COLUMNS": columns}
    return [Call(function, grid, view(out), rows, *arguments, **sizes, **constants)]


@kernel
def _add(out, rows, x, y, x_scale, y_scale, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row, column, inside = _tile(rows, WIDTH, ROWS, COLUMNS)
    total = x_scale * get(at(x, row) + column, inside)
    if y is not None:
        total += y_scale * get(at(y, row) + column, inside)
    put(at(out, row) + column, total, inside)


def add(op: ops.Add, target: Target) -> Calls:
    return _over(_add, op.out, view(op.x), view(op.y), float(op.x_scale), float(op.y_scale))


@kernel
def _limit(x, rows, bound, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, SOFT: tl.constexpr):
    row, column, inside = _tile(rows, WIDTH, ROWS, COLUMNS)
    values = get(at(x, row) + column, inside)
    put(at(x, row) + column, bound * tanh(values / bound) if SOFT else clamp(values, -bound, bound), inside)


def limit(op: ops.Limit, target: Target) -> Calls:
    return _over(_limit, op.x, float(op.bound), SOFT=op.soft)


@kernel
def _activate(
    out, rows, x, y, offset,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, RUN: tl.constexpr,
    FUNCTION: tl.constexpr, SLOPE: tl.constexpr, LIMIT: tl.constexpr,
):  # fmt: skip
    row, column, inside = _tile(rows, WIDTH, ROWS, COLUMNS)
    values = get(at(x, row) + column // RUN, inside)
    if y is None:
        values = activated(values, FUNCTION, SLOPE, LIMIT)
    else:
        values = gated(values, get(at(y, row) + column, inside), offset, FUNCTION, SLOPE, LIMIT)
    put(at(out, row) + column, values, inside)


def activate(op: ops.Activate, target: Target) -> Calls:
    constants = {"RUN": op.out.shape[1] // op.x.shape[1], **activation_constants(op.activation)}
    return _over(_activate, op.out, view(op.x), view(op.y), float(op.activation.offset), **constants)


@kernel
def _look_up(
    out, rows, table, book, ids, scale,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    FORM: tl.constexpr, OFFSET: tl.constexpr, ACCUMULATE: tl.constexpr,
):  # fmt: skip
    row, column, inside = _tile(rows, WIDTH, ROWS, COLUMNS)
    chosen = at(table, tl.load(ids + row, row < rows, other=0) + OFFSET)
    values = scale * read(chosen, book, tl.program_id(1), FORM).to(tl.float32)
    if ACCUMULATE:
        values += get(at(out, row) + column, inside)
    put(at(out, row) + column, values, inside)


def _rows_of(table: Layout, ids: Tensor, out: Tensor, scale: float, offset: int, accumulate: bool) -> Calls:
    form = Form.of(table, step_for(table.columns, TILE))
    constants = {"FORM": form, "OFFSET": offset, "ACCUMULATE": accumulate}
    book = book_of(table, out.device)
    return _over(_look_up, out, view(readable(table).data[0]), book, ids, scale, columns=form.step, **constants)


def embed(op: ops.Embed, target: Target) -> Calls:
    """A GPU can address pinned host memory, so a table that lies there needs no other path."""
    return _rows_of(op.table, op.ids, op.out, float(op.scale), op.offset, op.accumulate)


def gather(op: ops.Gather, target: Target) -> Calls:
    return _rows_of(Dense(op.x[None]), op.rows, op.out, 1.0, 0, False)


@kernel
def _reorder(out, rows, x, order, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row, column, inside = _tile(rows, WIDTH, ROWS, COLUMNS)
    source = tl.load(order + column, column < WIDTH, other=0)
    put(at(out, row) + column, get(at(x, row) + source, inside), inside)


def reorder(op: ops.Reorder, target: Target) -> Calls:
    return _over(_reorder, op.out, view(op.x), op.columns)
