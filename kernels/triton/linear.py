"""Matmul with one weight. A dense weight of the activations' type goes to cuBLAS, and any other to a kernel.

Few rows would leave most of a GPU idle, so the sum over their columns is split among several programs (split-K).
A second launch adds their results in a fixed order.
"""

from functools import partial

import torch
import triton.language as tl
from triton import cdiv, next_power_of_2

from specloom.kernels import ops
from specloom.kernels.layouts import Dense
from specloom.kernels.triton.calls import Call, Calls, Target, kernel, view
from specloom.kernels.triton.common import at, at2, at3, get, put
from specloom.kernels.triton.pointwise import TILE, add
from specloom.kernels.triton.tiles import Form, book_of, multiply, operand_bytes, read_inputs, readable, step_for

# Tiles get taller above each of these counts of rows.
FEW_ROWS = 16
MANY_ROWS = 128
MOST_SPLITS = 16


@kernel
def _linear(
    out, parts, rows, x, weight, book, bias, width, split_steps,
    FORM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Neighbouring programs read the same weights, from the cache. Each takes `split_steps` tiles of columns."""
    down = (rows + ROWS - 1) // ROWS
    matrix = tl.program_id(1)
    split = tl.program_id(2)
    row = tl.program_id(0) % down * ROWS + tl.arange(0, ROWS)[:, None]
    each = tl.program_id(0) // down * COLUMNS + tl.arange(0, COLUMNS)
    inputs = at2(x, row, matrix)
    weights = at2(weight, matrix, tl.minimum(each, width - 1)[:, None])

    total = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    stop = tl.minimum((split + 1) * split_steps, (FORM.depth + FORM.step - 1) // FORM.step)
    for index in range(split * split_steps, stop):
        total = multiply(read_inputs(inputs, row < rows, index, FORM), weights, book, index, total, FORM)

    column = each[None, :]
    if bias is not None:
        total += get(at(bias, matrix) + column, column < width)
    if parts is None:
        put(at2(out, row, matrix) + column, total, (row < rows) & (column < width))
    else:
        tl.store(at3(parts, row, matrix, split) + column, total, (row < rows) & (column < width))


@kernel
def _add_parts(out, rows, parts, bias, width, splits, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    matrix = tl.program_id(2)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < width)
    total = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    for split in range(splits):
        total += get(at2(parts, row, matrix) + split * parts[3] + column, inside)
    if bias is not None:
        total += get(at(bias, matrix) + column, column < width)
    put(at2(out, row, matrix) + column, total, inside)


def by_torch(op: ops.Linear) -> bool:
    return isinstance(op.weight, Dense) and op.weight.dtype == op.x.dtype


def linear(op: ops.Linear, target: Target) -> Calls:
    return _torch_matmul(op, target) if by_torch(op) else _triton_matmul(op, target)


def _torch_matmul(op: ops.Linear, target: Target) -> Calls:
    x = op.x.transpose(0, 1)
    weight = readable(op.weight).data.mT
    out = op.out.transpose(0, 1)
    calls: Calls = [
        partial(torch.mm, x[0], weight[0], out=out[0]) if len(x) == 1 else partial(torch.bmm, x, weight, out=out)
    ]
    if op.bias is not None:  # it is float32, which torch will not add within a 16-bit matmul
        for part, bias in zip(out, op.bias, strict=True):
            calls += add(ops.Add(part, bias.expand(part.shape), part), target)
    return calls


def _tile_height(rows: int, operand_size: int) -> int:
    """A tall tile decodes each weight once for many rows. In float32 the tallest would not fit in the registers."""
    if rows <= FEW_ROWS:
        return FEW_ROWS
    return 128 if rows > MANY_ROWS and operand_size == 2 else 64


def _programs_per_processor(rows: int) -> int:
    """What split-K aims for; 0 turns it off. Few rows are bound by reading weights, which takes many programs."""
    if rows <= FEW_ROWS:
        return 4
    return 1 if rows <= MANY_ROWS else 0


def _triton_matmul(op: ops.Linear, target: Target) -> Calls:
    rows, count, width = op.out.shape
    size = operand_bytes(op.x.element_size(), op.weight)
    height = _tile_height(rows, size)
    across = min(max(16, next_power_of_2(width)), max(64, height))
    form = Form.of(op.weight, step_for(op.weight.columns, (256 if rows <= FEW_ROWS else 128) // size, op.weight))
    steps = cdiv(form.depth, form.step)
    tiles = cdiv(width, across)

    programs = target.processors * _programs_per_processor(rows)
    wanted_splits = max(1, min(MOST_SPLITS, programs // (tiles * count)))
    split_steps = cdiv(steps, wanted_splits)
    splits = cdiv(steps, split_steps)
    parts = view(target.scratch(0, rows, count, splits, width)) if splits > 1 else None
    out = view(op.out)
    bias = view(op.bias)
    calls: Calls = [
        Call(
            _linear,
            (cdiv(rows, height) * tiles, count, splits),
            None if parts else out,
            parts,
            rows,
            view(op.x),
            view(readable(op.weight).data),
            book_of(op.weight, op.x.device),
            None if parts else bias,
            width,
            split_steps,
            FORM=form,
            ROWS=height,
            COLUMNS=across,
            num_warps=8 if height == 128 else 4,
            num_stages=3 if height == 128 else 4,
            enable_fp_fusion=True,
        )
    ]
    if parts:
        columns = min(next_power_of_2(width), TILE // 4)
        grid = (cdiv(rows, TILE // columns), cdiv(width, columns), count)
        calls.append(
            Call(_add_parts, grid, out, rows, parts, bias, width, splits, ROWS=TILE // columns, COLUMNS=columns)
        )
    return calls
