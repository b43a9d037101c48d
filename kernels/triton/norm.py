"""Norms, with the residual sum that precedes one or the gate that goes with it."""

import triton.language as tl
from triton import cdiv, next_power_of_2

from specloom.kernels import ops
from specloom.kernels.triton.aliasing import same
from specloom.kernels.triton.calls import Call, Calls, Target, activation_constants, kernel, view
from specloom.kernels.triton.common import activated, at, at2, get, inline, narrow, put, row_sums

WIDEST = 2**15  # a row is held in one program's registers
TILE = 1024  # elements a program: short rows go several at a time


@inline
def inverse_rms(x, eps, WIDTH: tl.constexpr):
    return tl.rsqrt(row_sums(x * x) / WIDTH + eps)


@kernel
def _norm(
    out, rows, x, y, total, x_scale, y_scale, weight, bias, gate, eps,
    GROUPS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    CENTER: tl.constexpr, GATE_FIRST: tl.constexpr, FUNCTION: tl.constexpr, SLOPE: tl.constexpr, LIMIT: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    token = row // GROUPS
    group = row % GROUPS
    inside = (row < rows) & (column < WIDTH)

    values = get(at2(x, token, group) + column, inside)
    if y is not None:
        values = x_scale * values + y_scale * get(at2(y, token, group) + column, inside)
        values = narrow(values, out[0].dtype.element_ty).to(tl.float32)  # as if it had been stored and read back
    summed = values
    if gate is not None:
        factor = activated(get(at2(gate, token, group) + column, inside), FUNCTION, SLOPE, LIMIT)
        if GATE_FIRST:
            values *= factor
    if CENTER:
        values = tl.where(inside, values - row_sums(values) / WIDTH, 0.0)
    values *= inverse_rms(values, eps, WIDTH)
    if weight is not None:
        values *= get(at(weight, group) + column, inside)
    if bias is not None:
        values += get(at(bias, group) + column, inside)
    if gate is not None and not GATE_FIRST:
        values *= factor

    tl.debug_barrier()  # the outputs may be the inputs
    if total is not None:
        put(at2(total, token, group) + column, summed, inside)
    put(at2(out, token, group) + column, values, inside)


def norm(op: ops.Norm, target: Target, residual: ops.Add | None = None, tile: int = TILE) -> Calls:
    """`residual` is the sum that makes the norm's input."""
    tokens, groups, width = op.x.shape
    inputs: tuple[object, ...] = (view(op.x), None, None, 1.0, 1.0)
    if residual is not None and residual.y is not None:
        x, y = (view(term.unflatten(1, (groups, width))) for term in (residual.x, residual.y))
        total = None if same(op.x, op.out) else view(op.x)
        inputs = (x, y, total, float(residual.x_scale), float(residual.y_scale))
    columns = next_power_of_2(width)
    height = max(1, tile // columns)
    call = Call(
        _norm,
        (cdiv(tokens * groups, height),),
        view(op.out),
        tokens * groups,
        *inputs,
        *map(view, (op.weight, op.bias, op.gate)),
        float(op.eps),
        GROUPS=groups,
        WIDTH=width,
        ROWS=height,
        COLUMNS=columns,
        CENTER=op.center,
        GATE_FIRST=op.gate_first,
        **activation_constants(op.gate_activation),
        num_warps=min(16, max(4, columns // 512)),
    )
    return [call]
