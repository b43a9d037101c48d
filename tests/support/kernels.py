"""Builds an operation twice on equal buffers, to hold the native kernels to the reference."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from unittest.mock import patch

import pytest
import torch
from hypothesis import strategies as st
from torch import Tensor

from specloom.kernels import ops
from specloom.kernels.backend import Backend
from specloom.kernels.batch import NONE, PAGE_SIZE, Batch, Bounds, Shape, Span
from specloom.kernels.cpu import CpuBackend, instruction_sets
from specloom.kernels.layouts import Layout
from specloom.kernels.reference import ReferenceBackend

CPU = torch.device("cpu")
OPERATIONS = {kind for kind in vars(ops).values() if isinstance(kind, type) and issubclass(kind, ops.Op)} - {ops.Op}

native = pytest.mark.skipif(not instruction_sets(), reason="the native kernels were not built")
BFLOAT16_ISAS = ("avx512_bf16", "amx")  # these multiply in bfloat16
each_isa = pytest.mark.parametrize("isa", instruction_sets())
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)


def sizes(most: int) -> st.SearchStrategy[int]:
    """Any size, but often one at the edge of a vector, a panel or a tile."""
    edges = [n + step for n in (4, 8, 16, 32, 48, 64, 96, 128, 512) for step in (-1, 0, 1) if n + step <= most]
    return st.integers(1, most) | st.sampled_from(edges)


activations = st.builds(
    ops.Activation,
    st.sampled_from(ops.Function.__args__),
    slope=st.sampled_from([1.0, 1.702]),
    limit=st.sampled_from([None, 0.8]),
    offset=st.sampled_from([0.0, 1.0]),
)


@dataclass(frozen=True)
class Setting:
    seed: int = 0
    threads: int = 1
    sliced: bool = False  # whether tensors are views of wider ones


settings = st.builds(Setting, st.integers(0, 2**31), st.sampled_from([1, 2, 3, 5]), st.booleans())


class Buffers:
    """Makes operands. All that surrounds them is NaN, which shows stray reads and stray writes."""

    def __init__(self, backend: Backend, setting: Setting) -> None:
        self.backend, self.sliced = backend, setting.sliced
        self.generator = torch.Generator().manual_seed(setting.seed)
        self.made: list[Tensor] = []

    def blank(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        margin = 1 if self.sliced else 0
        fill = torch.nan if dtype.is_floating_point else torch.iinfo(dtype).min // 2
        whole = torch.full([shape[0], *(size + 3 * margin for size in shape[1:])], fill, dtype=dtype)
        self.made.append(whole)
        return whole[(slice(None), *(slice(margin, margin + size) for size in shape[1:]))]

    def copy(self, values: Tensor) -> Tensor:
        return self.blank(*values.shape, dtype=values.dtype).copy_(values)

    def randn(self, *shape: int, scale: float = 1.0) -> Tensor:
        return self.copy(scale * torch.randn(shape, generator=self.generator))

    def maybe(self, wanted: bool, *shape: int) -> Tensor | None:
        return self.randn(*shape) if wanted else None

    def indices(self, high: int, *shape: int) -> Tensor:
        return self.copy(torch.randint(high, shape, generator=self.generator, dtype=torch.int32))

    def weight(self, count: int, rows: int, columns: int, dtype: torch.dtype, coarse: bool = False) -> Layout:
        """The reference gets the same values in float32, or it would round its activations."""
        values = torch.randn(count, rows, columns, generator=self.generator) / columns**0.5
        if coarse:  # whole numbers of one step, which 11 bits hold
            step = 2.0 ** (math.frexp(values.abs().max())[1] - 11)
            values = (values / step).round().clamp(-2040, 2040) * step
        values = values.to(dtype)
        stored = torch.float32 if isinstance(self.backend, ReferenceBackend) else dtype
        layout = self.backend.allocate(count, rows, columns, stored, CPU)
        for index in range(count):
            layout.write(index, 0, values[index])
        return layout


@contextmanager
def thread_count(threads: int) -> Iterator[None]:
    """Whether or not there are processors for them."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with patch("specloom.kernels.cpu.threads.usable_processors", lambda _: threads):
            yield
    finally:
        torch.set_num_threads(before)


def eager_backend(isa: str | None = None) -> CpuBackend:
    """One that divides even the smallest operation among its threads."""
    backend = CpuBackend(isa)
    backend.grain = 0
    return backend


Build = Callable[[Buffers], ops.Op | Sequence[ops.Op]]


def run(backend: Backend, setting: Setting, build: Build) -> list[Tensor]:
    """Every buffer that `build` made, after its operations have run."""
    buffers = Buffers(backend, setting)
    with thread_count(1):
        built = build(buffers)
    launch = backend.lower([built] if isinstance(built, ops.Op) else built)
    with thread_count(setting.threads if isinstance(backend, CpuBackend) else 1):
        launch()
    return buffers.made


def assert_matches(isa: str, setting: Setting, build: Build, tolerance: float = 2e-5) -> None:
    actual, expected = run(eager_backend(isa), setting, build), run(ReferenceBackend(), setting, build)
    for ours, theirs in zip(actual, expected, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance, equal_nan=True)


def make_batch(spans: Sequence[Span], pages: int = 0, slots: int = 0, window: int | None = None) -> Batch:
    batch = Batch(Shape.of(spans), Bounds(1, 2**20, {window: pages} if pages else {}, slots), CPU)
    batch.fill(spans)
    return batch


def paged_batch(runs: Sequence[tuple[int, int]], window: int | None = None) -> tuple[Batch, int]:
    """A batch of (position, length) runs on scattered pages, and the count of pages, one of them spare."""
    needed = [(position + length - 1) // PAGE_SIZE + 1 for position, length in runs]
    count = sum(needed) + 1
    free = iter(torch.randperm(count, generator=torch.Generator().manual_seed(count)).tolist())
    spans = []
    for (position, length), pages in zip(runs, needed, strict=True):
        released = 0 if window is None else max(0, position - window + 1) // PAGE_SIZE
        table = [NONE if index < released else next(free) for index in range(pages)]
        spans.append(Span([0] * length, position, position + length, {window: table}))
    return make_batch(spans, pages=count, window=window), count


@st.composite
def slotted_batches(draw: st.DrawFn, longest: int = 80) -> Batch:
    """Each sequence has four slots to itself, and may use any for its source, target and saves."""
    spans, decoding = [], draw(st.sampled_from([False, False, True]))
    for index in range(draw(st.integers(1, 3))):
        length = draw(st.just(1) | sizes(longest))
        own = st.integers(4 * index, 4 * index + 3)
        if decoding:
            spans.append(Span([0], 0, 1, {}, draw(own), draw(own)))
            continue
        source, target = draw(own | st.just(NONE)), draw(own | st.just(NONE))
        saves = draw(st.dictionaries(st.integers(0, length - 1), own, max_size=3))
        spans.append(Span([0] * length, 0, length, {}, source, target, sorted(saves.items())))
    return make_batch(spans, slots=4 * len(spans))


def _states(make: Buffers, batch: Batch, *shape: int) -> Tensor:
    """Only the slots that are read hold numbers."""
    state = make.randn(batch.bounds.slots, *shape)
    state[[slot for slot in range(len(state)) if slot not in batch.source_slots]] = torch.nan
    return state


@st.composite
def convolutions(draw: st.DrawFn) -> Callable[[Buffers], ops.Convolve]:
    batch, activation, biased = draw(slotted_batches()), draw(activations), draw(st.booleans())
    rows, taps, channels = batch.shape.tokens, draw(st.integers(1, 5)), draw(sizes(70) | st.just(1100))
    return lambda make: ops.Convolve(
        batch,
        make.randn(rows, channels),
        make.randn(taps, channels),
        make.maybe(biased, channels),
        activation,
        _states(make, batch, taps - 1, channels),
        make.blank(rows, channels),
    )


@st.composite
def delta_rules(draw: st.DrawFn) -> Callable[[Buffers], ops.DeltaRule]:
    batch, key_heads, beta_scale = draw(slotted_batches()), draw(st.integers(1, 2)), draw(st.integers(1, 2))
    rows, heads = batch.shape.tokens, key_heads * draw(st.integers(1, 3))
    depth, width = draw(sizes(40)), draw(sizes(70))
    return lambda make: ops.DeltaRule(
        batch,
        make.randn(rows, key_heads, depth),
        make.randn(rows, key_heads, depth),
        make.randn(rows, heads, width),
        make.randn(rows, heads),
        make.randn(rows, heads),
        make.randn(heads).sub_(2),  # slow decay, so that early rows still matter at the end
        make.randn(heads),
        _states(make, batch, heads, depth, width),
        make.blank(rows, heads, width),
        beta_scale,
    )


@st.composite
def scans(draw: st.DrawFn) -> Callable[[Buffers], ops.Scan]:
    batch, groups = draw(slotted_batches()), draw(st.integers(1, 2))
    rows, heads = batch.shape.tokens, groups * draw(st.integers(1, 3))
    depth, width = draw(sizes(40)), draw(sizes(70))
    step_range = draw(st.sampled_from([(0.0, torch.inf), (0.3, 0.9)]))
    return lambda make: ops.Scan(
        batch,
        make.randn(rows, heads, width),
        make.randn(rows, groups, depth, scale=0.3),
        make.randn(rows, groups, depth, scale=0.3),
        make.randn(rows, heads),
        make.randn(heads).sub_(2),
        make.randn(heads),
        make.randn(heads),
        _states(make, batch, heads, depth, width),
        make.blank(rows, heads, width),
        step_range,
    )


@st.composite
def channel_delta_rules(draw: st.DrawFn, longest: int = 80) -> Callable[[Buffers], ops.ChannelDeltaRule]:
    batch = draw(slotted_batches(longest))
    rows, heads, depth, width = batch.shape.tokens, draw(st.integers(1, 3)), draw(sizes(40)), draw(sizes(70))
    floor = draw(st.sampled_from([None, -0.2, -5.0]))
    return lambda make: ops.ChannelDeltaRule(
        batch,
        make.randn(rows, heads, depth),
        make.randn(rows, heads, depth),
        make.randn(rows, heads, width),
        make.randn(rows, heads, depth, scale=3),
        make.randn(rows, heads),
        make.randn(heads).sub_(2),
        make.randn(heads, depth),
        _states(make, batch, heads, depth, width),
        make.blank(rows, heads, width),
        floor,
    )


@st.composite
def channel_scans(draw: st.DrawFn, longest: int = 80) -> Callable[[Buffers], ops.ChannelScan]:
    batch = draw(slotted_batches(longest))
    rows, size, channels = batch.shape.tokens, draw(sizes(20)), draw(sizes(140))
    return lambda make: ops.ChannelScan(
        batch,
        make.randn(rows, channels),
        make.randn(rows, size, scale=0.3),
        make.randn(rows, size, scale=0.3),
        make.randn(rows, channels, scale=3),
        make.randn(size, channels).sub_(2),
        make.randn(channels),
        _states(make, batch, size, channels),
        make.blank(rows, channels),
    )
