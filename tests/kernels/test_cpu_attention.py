"""Native attention over pages against the reference."""

from dataclasses import replace

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from specloom.kernels import ops
from specloom.kernels.batch import PAGE_SIZE
from specloom.kernels.reference import ReferenceBackend
from support.kernels import (
    BFLOAT16_ISAS,
    Buffers,
    Setting,
    assert_matches,
    each_dtype,
    each_isa,
    eager_backend,
    paged_batch,
    run,
    settings,
    sizes,
)

pytestmark = each_isa
runs = st.lists(st.tuples(st.just(0) | sizes(150), st.just(1) | sizes(70)), min_size=1, max_size=3)
options = st.sets(st.sampled_from(["soft_cap", "slopes", "sinks", "shared", "bfloat16_model"]))


@each_dtype
@given(settings, runs, st.integers(1, 3), sizes(40))
def test_write_pages(isa, dtype, setting, runs, heads, width):
    batch, count = paged_batch(runs)

    def build(make: Buffers) -> ops.Op:
        x, pages = (
            make.randn(batch.shape.tokens, heads, width),
            make.blank(count, heads, PAGE_SIZE, width, dtype=dtype),
        )
        return ops.WritePages(batch, batch.page_tables[None], x, pages)

    assert_matches(isa, setting, build, tolerance=0)


@given(settings, runs, st.integers(1, 3), sizes(40))
def test_write_int8_pages(isa, setting, runs, heads, width):
    batch, count = paged_batch(runs)

    def build(make: Buffers) -> ops.Op:
        x, pages = (
            make.randn(batch.shape.tokens, heads, width),
            make.blank(count, heads, PAGE_SIZE, width, dtype=torch.int8),
        )
        x[0, 0] = 0
        x[-1, -1] = torch.tensor([127, 0.5, 1.5, -2.5, -127]).repeat(8)[:width]  # ties, at a scale of 1
        return ops.WritePages(batch, batch.page_tables[None], x, pages, make.blank(count, heads, PAGE_SIZE))

    assert_matches(isa, setting, build, tolerance=0)


@each_dtype
def test_write_pages_rounds_as_torch_does(isa, dtype):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16 if dtype.itemsize == 4 else dtype)
    ties = every[:-1].float() / 2 + every[1:].float() / 2
    ends = torch.tensor([65519.0, 65520.0, 1e10, 3.4e38])
    values = torch.cat([every.float(), ties, ties.nextafter(ties * 2), ties.nextafter(ties / 2), ends, -ends])
    batch, count = paged_batch([(0, 1)])

    def build(make: Buffers) -> ops.Op:
        pages = make.blank(count, 1, PAGE_SIZE, len(values), dtype=dtype)
        return ops.WritePages(batch, batch.page_tables[None], values[None, None], pages)

    assert_matches(isa, Setting(), build, tolerance=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.int8], ids=str)
@given(
    settings,
    runs,
    st.tuples(st.integers(1, 2), st.sampled_from([1, 2, 3, 4, 7, 33])),
    st.tuples(sizes(70), sizes(70)),
    st.none() | sizes(70),
    st.none() | sizes(70),
    options,
)
@example(Setting(threads=5), [(300, 1)], (1, 7), (128, 128), None, None, {"sinks"})  # keys are divided
@example(Setting(threads=5), [(1, 1)], (1, 2), (8, 8), None, None, set())  # some parts get no key
@example(Setting(threads=3), [(200, 40)], (1, 2), (24, 40), 20, None, {"slopes"})  # nor do some queries
@example(Setting(threads=2), [(270, 300)], (1, 3), (70, 40), None, None, set())  # several blocks and tasks
@example(Setting(threads=2), [(270, 300)], (1, 3), (70, 40), None, None, {"bfloat16_model"})
def test_attend(isa, dtype, setting, runs, heads, widths, window, chunk, options):
    batch, count = paged_batch(runs, window)
    (kv_heads, group), (key_width, value_width), table = heads, widths, batch.page_tables[window]
    bfloat16_model = dtype == torch.bfloat16 or (dtype == torch.int8 and "bfloat16_model" in options)
    rounds = isa in BFLOAT16_ISAS and bfloat16_model

    def written_pages(make: Buffers, width: int) -> tuple[torch.Tensor, torch.Tensor | None]:
        pages = make.blank(count, kv_heads, PAGE_SIZE, width, dtype=dtype)
        scales = make.blank(count, kv_heads, PAGE_SIZE) if dtype == torch.int8 else None
        for sequence, (position, length) in enumerate(runs):
            oldest = max(0, position - window + 1 if window else 0, position // chunk * chunk if chunk else 0)
            seen = torch.arange(oldest, position + length)
            values = torch.randn(len(seen), kv_heads, width, generator=make.generator)
            where = table[sequence, seen // PAGE_SIZE], slice(None), seen % PAGE_SIZE
            if scales is not None:
                scales[where] = values.abs().amax(-1) / 127
                values = (values / scales[where][..., None]).round()
            pages[where] = values.to(dtype)
        return pages, scales

    def build(make: Buffers) -> ops.Op:
        rows, (keys, key_scales) = batch.shape.tokens, written_pages(make, key_width)
        shared = keys[..., :value_width], key_scales
        values, value_scales = shared if "shared" in options else written_pages(make, value_width)
        q = make.randn(rows, kv_heads * group, key_width)
        return ops.Attend(
            batch,
            table,
            q.copy_(q.bfloat16()) if rounds else q,
            keys,
            values,
            make.blank(rows, kv_heads * group, values.shape[-1]),
            2 * key_width**-0.5,
            window,
            chunk,
            1.5 if "soft_cap" in options else None,
            make.randn(kv_heads * group, scale=0.1) if "slopes" in options else None,
            make.maybe("sinks" in options, kv_heads * group),
            key_scales,
            value_scales,
            bfloat16_model=bfloat16_model,
        )

    if rounds:
        assert_only_terms_are_rounded(isa, setting, build)
    else:
        assert_matches(isa, setting, build)


@pytest.mark.parametrize("growth", [0.01, 0.5, 50.0, -50.0])
def test_scores_that_keep_growing_or_falling_do_not_overflow(isa, growth):
    """In bfloat16 tiles a peak is raised only now and then, so terms can be larger than 1."""
    length = 400
    batch, count = paged_batch([(0, length)])
    table = batch.page_tables[None]
    steps = torch.arange(length) // 2
    keys, values = torch.zeros(2, count, 1, PAGE_SIZE, 1, dtype=torch.bfloat16)
    where = table[0, torch.arange(length) // PAGE_SIZE], 0, torch.arange(length) % PAGE_SIZE, 0
    keys[where], values[where] = steps.bfloat16(), (1 + steps % 7).bfloat16()
    q, out = torch.full((length, 1, 1), 1.0 if growth > 0 else -1.0), torch.empty(length, 1, 1)
    run(eager_backend(isa), Setting(), lambda _: ops.Attend(batch, table, q, keys, values, out, abs(growth)))
    scores = (growth * steps).expand(length, -1).masked_fill(torch.ones(length, length).triu(1) > 0, -torch.inf)
    torch.testing.assert_close(out[:, 0, 0], scores.softmax(1) @ (1.0 + steps % 7), rtol=1.05 * 2**-8, atol=0)


def assert_only_terms_are_rounded(isa, setting, build):
    """A softmax term in bfloat16 is off by 2^-8 of itself, and its exponential by far less."""

    def on_magnitudes(make: Buffers) -> ops.Op:
        op = build(make)
        return replace(op, values=op.values.abs())

    def result(backend, build) -> torch.Tensor:
        built = []
        run(backend, setting, lambda make: built.append(build(make)) or built[0])
        return built[0].out

    error = result(eager_backend(isa), build) - result(ReferenceBackend(), build)
    assert (error.abs() <= 1.05 * 2**-8 * result(ReferenceBackend(), on_magnitudes) + 2e-5).all()
    assert_matches(isa, setting, build, tolerance=torch.finfo().max)  # nothing else was written
