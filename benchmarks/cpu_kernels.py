"""Times the native CPU kernels alone, in bfloat16, at the shapes of three published models.

python benchmarks/cpu_kernels.py [WORD ...]    runs the cases whose name contains one of the words
"""

import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import cache, partial

import torch

from specloom.kernels import ops
from specloom.kernels.batch import PAGE_SIZE, Batch, Bounds, Shape, Span
from specloom.kernels.cpu import CpuBackend
from specloom.kernels.layouts import Layout

BACKEND = CpuBackend()
CPU = torch.device("cpu")
STREAMED = 400 << 20  # bytes: cases cycle through this much, so that no cache holds their operands

Case = tuple[list[ops.Op], int, int]  # operations, and for each, the FLOP and the bytes it must read


def weight(count: int, rows: int, columns: int) -> Layout:
    layout = BACKEND.allocate(count, rows, columns, torch.bfloat16, CPU)
    values = torch.randn(rows, columns)
    for index in range(count):
        layout.write(index, 0, values / columns**0.5)
    return layout


@cache
def weights(count: int, rows: int, columns: int) -> list[Layout]:
    return [weight(count, rows, columns) for _ in range(max(1, STREAMED // (2 * count * rows * columns)))]


def batch_of(sequences: int, position: int, length: int) -> Batch:
    pages = -(-(position + length) // PAGE_SIZE)
    spans = [
        Span([0] * length, position, position + length, {None: range(i * pages, (i + 1) * pages)}, i, i)
        for i in range(sequences)
    ]
    batch = Batch(Shape.of(spans), Bounds(1, position + length, {None: sequences * pages}, sequences), CPU)
    batch.fill(spans)
    return batch


def linear(tokens: int, rows: int, columns: int) -> Case:
    x = torch.randn(tokens, 1, columns)
    out = torch.empty(tokens, 1, rows)
    layouts = weights(1, rows, columns)[: 4 if tokens > 100 else None]
    return [ops.Linear(x, w, None, out) for w in layouts], 2 * tokens * rows * columns, 2 * rows * columns


def experts(tokens: int, count: int = 128, k: int = 8, hidden: int = 2048, width: int = 768) -> Case:
    up = weights(count, 2 * width, hidden)[0]
    down = weights(count, hidden, width)[0]
    x = torch.randn(tokens, hidden)
    slots = torch.arange(count).int()
    silu = ops.Activation("silu")
    buffers = torch.empty(tokens * k, 2 * width), torch.empty(tokens * k, hidden), torch.empty(tokens, hidden)
    routes = [torch.rand(tokens, count).topk(k) for _ in range(max(1, 16 // tokens))]
    operations = [ops.Experts(x, i.int(), w, slots, up, None, down, None, silu, *buffers) for w, i in routes]
    return [*operations], 6 * tokens * k * hidden * width, 6 * len(operations[0].ids.unique()) * hidden * width


def attend(sequences: int, position: int, length: int, heads: int, kv_heads: int, width: int) -> Case:
    batch = batch_of(sequences, position, length)
    q, out = torch.randn(2, batch.shape.tokens, heads, width)
    pages = torch.randn(2, batch.bounds.pages[None], kv_heads, PAGE_SIZE, width).bfloat16()
    layers = [pages.clone() for _ in range(4 if length > 1 else min(100, STREAMED // pages.nbytes))]
    flop = 4 * batch.shape.tokens * heads * width * (position + (length + 1) // 2)
    table = batch.page_tables[None]
    return [ops.Attend(batch, table, q, *layer, out, width**-0.5) for layer in layers], flop, pages.nbytes


def delta_rule(sequences: int, length: int, heads: int = 16, width: int = 128) -> Case:
    batch = batch_of(sequences, 0, length)
    tokens = sequences * length
    q, k, v = torch.randn(tokens, 3, heads, width).unbind(1)
    gates = (*torch.randn(2, tokens, heads), *torch.randn(2, heads))
    out = torch.empty(tokens, heads, width)
    states = torch.randn(4 if length > 1 else 100 // sequences, sequences, heads, width, width)
    flop = 7 * tokens * heads * width * width
    return [ops.DeltaRule(batch, q, k, v, *gates, state, out) for state in states], flop, states[0].nbytes


def convolve(length: int, channels: int = 6144, taps: int = 4) -> Case:
    batch = batch_of(1, 0, length)
    x, out = torch.randn(2, length, channels)
    weight = torch.randn(taps, channels)
    state = torch.zeros(1, taps - 1, channels)
    op = ops.Convolve(batch, x, weight, None, ops.Activation("silu"), state, out)
    return [op] * 4, 2 * taps * x.numel(), x.nbytes


def cases() -> Iterator[tuple[str, Callable[[], Case]]]:
    for rows, columns in [(6144, 1024), (1024, 3072)]:
        for tokens in (1, 2, 4, 8, 16, 32, 512):
            yield f"linear {rows} x {columns}, {tokens} rows", partial(linear, tokens, rows, columns)
    for tokens in (1, 16, 512):
        yield f"experts 8 of 128, {tokens} rows", partial(experts, tokens)
    for heads in [(16, 8, 128), (32, 4, 128), (8, 2, 256)]:
        name = "attend {}/{} heads of {}".format(*heads)
        yield f"{name}, 512 rows", partial(attend, 1, 0, 512, *heads)
        yield f"{name}, 1 row at 4096", partial(attend, 1, 4095, 1, *heads)
        yield f"{name}, 16 sequences at 64", partial(attend, 16, 63, 1, *heads)
    for sequences, length in [(1, 1), (16, 1), (1, 512)]:
        yield f"delta rule, {sequences} x {length} rows", partial(delta_rule, sequences, length)
    yield "convolve 6144 channels, 512 rows", partial(convolve, 512)


def seconds(launch: Callable[[], None]) -> float:
    start = time.perf_counter()
    launch()
    return time.perf_counter() - start


def main(words: list[str]) -> None:
    print(f"{BACKEND.isa}, {torch.get_num_threads()} threads, median of 7")
    for name, build in cases():
        if not words or any(word in name for word in words):
            operations, flop, size = build()
            launch = BACKEND.lower(operations)
            each = statistics.median(seconds(launch) for _ in range(7)) / len(operations)
            print(f"{name:48}{each * 1e3:9.3f} ms{flop / each / 1e9:8.1f} GFLOP/s{size / each / 1e9:7.1f} GB/s")


if __name__ == "__main__":
    main(sys.argv[1:])
