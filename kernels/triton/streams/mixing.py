"""Reading and writing the streams. A program has some columns of all the streams of one token."""

import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from specloom.kernels import ops
from specloom.kernels.triton.calls import Call, Calls, Target, kernel, view
from specloom.kernels.triton.common import at, at2, get, put

TILE = 512  # columns a program


def _layout(streams: Tensor) -> tuple[tuple[int, int], dict[str, int]]:
    """The grid, and the sizes that both kernels take."""
    tokens, count, width = streams.shape
    columns = min(next_power_of_2(width), TILE)
    return (tokens, cdiv(width, columns)), {"COUNT": count, "WIDTH": width, "COLUMNS": columns}


@kernel
def _sum_streams(out, streams, weights, scale, COUNT: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    token = tl.program_id(0)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = column < WIDTH
    total = tl.zeros((COLUMNS,), tl.float32)
    for source in tl.static_range(COUNT):
        values = get(at(streams, token) + source * streams[2] + column, inside)
        if weights is not None:
            values *= tl.load(at(weights, token) + source).to(tl.float32)
        total += values
    put(at(out, token) + column, scale * total, inside)


def sum_streams(op: ops.SumStreams, target: Target) -> Calls:
    grid, sizes = _layout(op.streams)
    return [Call(_sum_streams, grid, view(op.out), view(op.streams), view(op.weights), float(op.scale), **sizes)]


@kernel
def _mix_streams(
    streams, matrix, branch, gains,
    COUNT: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, STREAMS: tl.constexpr, KEEP: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0)
    stream = tl.arange(0, STREAMS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (stream < COUNT) & (column < WIDTH)
    places = at2(streams, token, stream) + column
    total = get(places, inside) if KEEP else tl.zeros((STREAMS, COLUMNS), tl.float32)
    if matrix is not None:
        for source in tl.static_range(COUNT):
            factors = get(at(matrix, token) + source * matrix[2] + stream, stream < COUNT)
            total += factors * get(at(streams, token) + source * streams[2] + column, column < WIDTH)
    if branch is not None:
        total += get(at(gains, token) + stream, stream < COUNT) * get(at(branch, token) + column, column < WIDTH)
    tl.debug_barrier()  # other threads read what this one overwrites
    put(places, total, inside)


def mix_streams(op: ops.MixStreams, target: Target) -> Calls:
    grid, sizes = _layout(op.streams)
    operands = map(view, (op.streams, op.matrix, op.branch, op.gains))
    return [Call(_mix_streams, grid, *operands, **sizes, STREAMS=next_power_of_2(sizes["COUNT"]), KEEP=op.keep)]
