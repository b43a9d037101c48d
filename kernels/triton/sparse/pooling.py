"""One key for a block of keys."""

import triton.language as tl
from triton import next_power_of_2

from specloom.kernels import ops
from specloom.kernels.triton.calls import Call, Calls, Target, kernel, view
from specloom.kernels.triton.common import NONE, PAGE_SIZE, at, at2, at3, get, inline, put

LARGEST_TILE = 2**14  # elements


@inline
def _entries(pages, scales, page, offset, column, HEAD: tl.constexpr, WIDTH: tl.constexpr):
    head = tl.full((1, 1), HEAD, tl.int32)
    entries = get(at3(pages, page, head, offset) + column, (page != NONE) & (column < WIDTH))
    if scales is not None:
        entries *= get(at2(scales, page, head) + offset, page != NONE)
    return entries


@kernel
def _pool(
    out, pages, scales, bias, table, sequence_of, positions,
    BLOCK: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0)
    own = tl.load(positions + token)
    member = tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    position = own // BLOCK * BLOCK + member
    seen = position <= own
    page = tl.load(at(table, tl.load(sequence_of + token)) + position // PAGE_SIZE, seen, other=NONE)
    keys = _entries(pages, scales, page, position % PAGE_SIZE, column, 0, WIDTH)
    gates = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    if bias is not None:
        gates = _entries(pages, scales, page, position % PAGE_SIZE, column, 1, WIDTH)
        gates += get(at(bias, column) + member, seen & (column < WIDTH))
    gates = tl.where(seen, gates, -float("inf"))
    terms = tl.exp(gates - tl.max(gates, 0, keep_dims=True))
    pooled = tl.sum(terms * keys, 0, keep_dims=True) / tl.sum(terms, 0, keep_dims=True)
    put(at(out, token) + column, pooled, column < WIDTH)


def declines(op: ops.PoolPages) -> str | None:
    size = next_power_of_2(op.block) * next_power_of_2(op.out.shape[1])
    return "its blocks are too large" if size > LARGEST_TILE else None


def plan(op: ops.PoolPages, target: Target) -> Calls:
    tokens, width = op.out.shape
    tensors = map(view, (op.out, op.pages, op.scales, op.bias, op.table))
    sizes = {"BLOCK": op.block, "WIDTH": width, "ROWS": next_power_of_2(op.block), "COLUMNS": next_power_of_2(width)}
    return [Call(_pool, (tokens,), *tensors, op.batch.sequence_of, op.batch.positions, **sizes)]
