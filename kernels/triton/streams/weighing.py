"""The weights of a hyper-connection: a float32 projection of all the streams, then sigmoids and Sinkhorn."""

import triton.language as tl
from triton import cdiv, next_power_of_2

from specloom.kernels import ops
from specloom.kernels.triton.calls import Call, Calls, Target, kernel, view
from specloom.kernels.triton.common import at, at2, dot, get, inline, put, row_sums, sigmoid

# The projection is short and very wide. Its columns are always split, so no bit depends on the size of the batch.
SPLIT = 512  # columns a program
STEP = 64
TOKENS = 16
OUTPUTS = 32


@kernel
def _project_split(
    partial, rows, x, weight,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
    TOKENS: tl.constexpr, OUTPUTS: tl.constexpr, SPLIT: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """`partial` is [tokens, splits, HEIGHT + 1]. Its last column is the sum of squares."""
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]
    split = tl.program_id(1)
    output = tl.program_id(2) * OUTPUTS + tl.arange(0, OUTPUTS)[None, :]
    total = tl.zeros((TOKENS, OUTPUTS), tl.float32)
    squares = tl.zeros((TOKENS, STEP), tl.float32)
    for first in range(0, SPLIT, STEP):
        column = split * SPLIT + first + tl.arange(0, STEP)
        values = get(at(x, token) + column[None, :], (token < rows) & (column[None, :] < WIDTH))
        weights = get(at(weight, output) + column[:, None], (output < HEIGHT) & (column[:, None] < WIDTH))
        total = dot(values, weights, total)
        squares += values * values
    total = tl.where(output == HEIGHT, row_sums(squares), total)
    tl.store(at2(partial, token, split) + output, total, (token < rows) & (output <= HEIGHT))


@kernel
def _join_splits(
    out, partial, eps, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, OUTPUTS: tl.constexpr, SPLITS: tl.constexpr
):
    token = tl.program_id(0)
    output = tl.arange(0, OUTPUTS)
    total = tl.zeros((OUTPUTS,), tl.float32)
    squares = tl.zeros((), tl.float32)
    for split in range(SPLITS):
        start = at(partial, token) + split * partial[2]
        total += get(start + output, output < HEIGHT)
        squares += tl.load(start + HEIGHT)
    put(at(out, token) + output, total * tl.rsqrt(squares / WIDTH + eps), output < HEIGHT)


def project_streams(op: ops.ProjectStreams, target: Target) -> Calls:
    tokens = len(op.x)
    height, width = op.weight.shape
    split = min(SPLIT, cdiv(width, STEP) * STEP)
    splits = cdiv(width, split)
    partial = view(target.scratch(0, tokens, splits, height + 1))
    sizes = {"HEIGHT": height, "WIDTH": width}
    tile = {"TOKENS": TOKENS, "OUTPUTS": OUTPUTS, "SPLIT": split, "STEP": STEP}
    grid = (cdiv(tokens, TOKENS), splits, cdiv(height + 1, OUTPUTS))
    joined = {"OUTPUTS": next_power_of_2(height), "SPLITS": splits, "num_warps": 1}
    return [
        Call(_project_split, grid, partial, tokens, view(op.x), view(op.weight), **sizes, **tile),
        Call(_join_splits, (tokens,), view(op.out), partial, float(op.eps), **sizes, **joined),
    ]


@inline
def _affine(logits, scale, offset, column, inside):
    return get(logits + column, inside) * tl.load(scale) + get(offset + column, inside)


@inline
def _normalised(matrix, inside, eps):
    """Each row over its sum plus eps. The padding stays zero."""
    return tl.where(inside, matrix / tl.where(inside, row_sums(matrix) + eps, 1.0), 0.0)


@kernel
def _weigh_streams(
    out, logits, scale, offset, eps, write_scale, write_eps,
    COUNT: tl.constexpr, STREAMS: tl.constexpr, PARTS: tl.constexpr, ITERATIONS: tl.constexpr,
):  # fmt: skip
    source = at(logits, tl.program_id(0))
    result = at(out, tl.program_id(0))
    stream = tl.arange(0, STREAMS)
    real = stream < COUNT
    put(result + stream, sigmoid(_affine(source, scale, offset, stream, real)) + eps, real)
    if PARTS > 1:
        write = sigmoid(_affine(source, scale + 1, offset, COUNT + stream, real))
        put(result + COUNT + stream, write_scale * write + write_eps, real)
    if PARTS > 2:
        column = (2 + stream[:, None]) * COUNT + stream[None, :]
        inside = real[:, None] & real[None, :]
        z = _affine(source, scale + 2, offset, column, inside)
        z -= tl.max(tl.where(real[None, :], z, -float("inf")), 1)[:, None]
        matrix = _normalised(tl.exp(tl.where(inside, z, -float("inf"))), inside, 0.0)
        matrix = tl.trans(_normalised(tl.trans(tl.where(inside, matrix + eps, 0.0)), inside, eps))
        for _ in range(ITERATIONS - 1):
            matrix = tl.trans(_normalised(tl.trans(_normalised(matrix, inside, eps)), inside, eps))
        put(result + column, matrix, inside)


def weigh_streams(op: ops.WeighStreams, target: Target) -> Calls:
    call = Call(
        _weigh_streams,
        (len(op.logits),),
        view(op.out),
        view(op.logits),
        op.scale,
        op.offset,
        *map(float, (op.eps, op.write_scale, op.write_eps)),
        COUNT=op.streams,
        STREAMS=next_power_of_2(op.streams),
        PARTS=len(op.scale),
        ITERATIONS=op.iterations,
        num_warps=1,
    )
    return [call]
