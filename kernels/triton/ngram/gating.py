"""A value gated by how well a query matches a key."""

import triton.language as tl
from triton import next_power_of_2

from specloom.kernels import ops
from specloom.kernels.triton.calls import Call, Calls, Target, kernel, view
from specloom.kernels.triton.common import at, at2, get, put, row_sums, sigmoid
from specloom.kernels.triton.norm import WIDEST


@kernel
def _match_gate(out, q, k, v, scale, floor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    token = tl.program_id(0)
    group = tl.program_id(1)
    column = tl.arange(0, COLUMNS)[None, :]
    inside = column < WIDTH
    products = get(at2(q, token, group) + column, inside) * get(at2(k, token, group) + column, inside)
    match = row_sums(products) * scale
    size = tl.abs(match)
    root = tl.sqrt(tl.where(size < floor, floor, size))
    root = tl.where(match < 0, -root, tl.where(match == 0, 0.0, root))
    put(at2(out, token, group) + column, sigmoid(root) * get(at(v, token) + column, inside), inside)


def declines(op: ops.MatchGate) -> str | None:
    return f"its rows are wider than {WIDEST:,}" if op.q.shape[2] > WIDEST else None


def match_gate(op: ops.MatchGate, target: Target) -> Calls:
    tokens, groups, width = op.q.shape
    views = map(view, (op.out, op.q, op.k, op.v))
    sizes = {"WIDTH": width, "COLUMNS": next_power_of_2(width)}
    return [Call(_match_gate, (tokens, groups), *views, width**-0.5, float(op.floor), **sizes)]
