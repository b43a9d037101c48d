"""Native matmuls, look-ups and experts against the reference."""

import math

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from specloom.kernels import ops
from specloom.kernels.batch import NONE
from specloom.kernels.reference import ReferenceBackend
from support.kernels import (
    BFLOAT16_ISAS,
    Buffers,
    Setting,
    activations,
    assert_matches,
    each_dtype,
    each_isa,
    eager_backend,
    run,
    settings,
    sizes,
)

pytestmark = each_isa
flags = st.booleans()


def rounds_inputs(isa: str, dtype: torch.dtype, tokens: int) -> bool:
    return isa in BFLOAT16_ISAS and dtype == torch.bfloat16 and tokens >= 4


def in_int16(isa: str, dtype: torch.dtype, tokens: int) -> bool:
    """Such a matmul is exact only on operands with few bits. test_cpu_int16.py has the others."""
    return isa == "avx2" and dtype == torch.bfloat16 and tokens >= 10


def operands(make: Buffers, isa: str, dtype: torch.dtype, tokens: int, count: int, rows: int, columns: int):
    x = make.randn(tokens, count, columns)
    if in_int16(isa, dtype, tokens):
        x.copy_((x * 256).round() / 256)
    return x, make.weight(count, rows, columns, dtype, coarse=in_int16(isa, dtype, tokens))


def splits_inputs(isa: str, dtype: torch.dtype, tokens: int) -> bool:
    return isa == "amx" and dtype == torch.float16 and tokens > 16


@each_dtype
@given(settings, st.integers(1, 9) | sizes(40), st.integers(1, 3), sizes(150), sizes(150), flags)
@example(Setting(threads=3), 1200, 1, 70, 9, True)  # more rows than one job takes
@example(Setting(threads=5, sliced=True), 2, 1, 21, 2101, True)  # spare threads divide the columns
@example(Setting(threads=2), 1, 1, 4213, 9, True)  # several groups of interleaved blocks, the last one short
@example(Setting(threads=2), 5, 2, 4213, 9, True)  # the same, where a block is several tiles
@example(Setting(threads=2), 20, 1, 130, 3301, False)  # so deep that blocks shrink to stay in cache
def test_linear(isa, dtype, setting, tokens, count, rows, columns, biased):
    def build(make: Buffers) -> ops.Op:
        x, weight = operands(make, isa, dtype, tokens, count, rows, columns)
        if rounds_inputs(isa, dtype, tokens) and isinstance(make.backend, ReferenceBackend):
            x = x.bfloat16().float()
        if splits_inputs(isa, dtype, tokens):
            x.copy_(x.bfloat16())  # the next test has inputs with a second part
        return ops.Linear(x, weight, make.maybe(biased, count, rows), make.blank(tokens, count, rows))

    assert_matches(isa, setting, build)


@given(settings, sizes(70), sizes(70), sizes(600))
def test_float16_weights_get_15_bits_of_each_product(isa, setting, tokens, rows, columns):
    made = []

    def build(make: Buffers) -> ops.Op:
        x, weight = make.randn(tokens, 1, columns), make.weight(1, rows, columns, torch.float16)
        made.append(ops.Linear(x, weight, None, make.blank(tokens, 1, rows)))
        return made[-1]

    run(eager_backend(isa), setting, build)
    x, weight = made[0].x[:, 0].double(), made[0].weight.matrix().double()
    assert ((made[0].out[:, 0] - x @ weight.T).abs() <= 2**-15 * x.abs() @ weight.abs().T).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("tokens", "rows", "columns"),
    [(570, 530, 1500), (570, 520, 1504), (570, 2080, 70)],
    ids=["deep", "whole tiles", "wide"],
)
def test_linear_with_an_input_or_an_output_larger_than_the_cache(isa, dtype, tokens, rows, columns):
    def build(make: Buffers) -> ops.Op:
        x, weight = operands(make, isa, dtype, tokens, 1, rows, columns)
        return ops.Linear(x.copy_(x.bfloat16()), weight, make.randn(1, rows), make.blank(tokens, 1, rows))

    assert_matches(isa, Setting(), build)


@each_dtype
@pytest.mark.parametrize("tokens", [*range(10), 16, 17, 32, 33])
@pytest.mark.parametrize("columns", [37, 576])  # AMX reads whole tiles of 32 columns in place
def test_linear_on_every_height_of_tile(isa, dtype, tokens, columns):
    def build(make: Buffers) -> ops.Op:
        x, weight = operands(make, isa, dtype, tokens, 1, 141, columns)
        return ops.Linear(x.copy_(x.bfloat16()), weight, make.randn(1, 141), make.blank(tokens, 1, 141))

    assert_matches(isa, Setting(sliced=True), build)


@each_dtype
@given(settings, sizes(20), sizes(70), sizes(70), st.integers(0, 2), st.sampled_from([1.0, 2.5]), flags)
def test_embed(isa, dtype, setting, tokens, vocabulary, width, offset, scale, accumulate):
    def build(make: Buffers) -> ops.Op:
        table = make.weight(1, vocabulary + offset, width, dtype)
        out = (make.randn if accumulate else make.blank)(tokens, width)
        return ops.Embed(table, make.indices(vocabulary, tokens), out, scale, offset, accumulate)

    assert_matches(isa, setting, build, tolerance=1e-6)


@given(settings, sizes(20), st.integers(0, 9), sizes(70))
def test_gather(isa, setting, tokens, picked, width):
    def build(make: Buffers) -> ops.Op:
        return ops.Gather(make.randn(tokens, width), make.indices(tokens, picked), make.blank(picked, width))

    assert_matches(isa, setting, build, tolerance=0)


@each_dtype
@given(settings, sizes(33), sizes(70), sizes(50), activations, st.data())
def test_experts(isa, dtype, setting, tokens, hidden, width, activation, data):
    count, k = data.draw(st.integers(1, 5)), data.draw(st.integers(1, 4))
    slots = data.draw(st.lists(st.integers(0, count - 1) | st.just(NONE), min_size=3, max_size=8))
    gated, biased, weight_input, accumulate = (data.draw(flags) for _ in range(4))
    up_rows = 2 * width if gated else width

    def build(make: Buffers) -> ops.Op:
        return ops.Experts(
            make.randn(tokens, hidden),
            make.indices(len(slots), tokens, k),
            make.randn(tokens, k, scale=0.5),
            torch.tensor(slots, dtype=torch.int32),
            make.weight(count, up_rows, hidden, dtype),
            make.maybe(biased, count, up_rows),
            make.weight(count, hidden, width, dtype),
            make.maybe(biased, count, hidden),
            activation,
            torch.full((tokens * k, up_rows + 1), torch.nan)[:, 1:],
            torch.full((tokens * k, hidden + 1), torch.nan)[:, 1:],
            (make.randn if accumulate else make.blank)(tokens, hidden),
            weight_input,
            accumulate,
        )

    typical_rows = math.ceil(tokens * k / len(slots))
    if not rounds_inputs(isa, dtype, typical_rows) and not in_int16(isa, dtype, typical_rows):
        return assert_matches(isa, setting, build, tolerance=1e-4)
    # Both matmuls round their inputs, to 8 bits or to 12, so errors scale with the largest terms of a sum.
    actual, expected = (run(b, setting, build)[-1] for b in (eager_backend(isa), ReferenceBackend()))
    bound = (0.002 if isa == "avx2" else 0.03) * max(1.0, expected.nan_to_num().abs().max().item())
    return torch.testing.assert_close(actual, expected, rtol=0, atol=bound, equal_nan=True)


@st.composite
def routes(draw):
    tokens, groups, size = draw(sizes(9)), draw(st.integers(1, 4)), draw(sizes(20))
    top_groups, group_best = draw(st.integers(1, groups)), draw(st.integers(1, min(size, 3)))
    k, biased = draw(st.integers(1, min(8, size * top_groups))), draw(flags)
    scoring, renormalize = draw(st.sampled_from(["softmax", "sigmoid"])), draw(flags)
    eps, scale = draw(st.sampled_from([1e-20, 0.1])), draw(st.sampled_from([1.0, 2.5]))

    def build(make: Buffers) -> ops.Route:
        logits, bias = make.randn(tokens, groups * size), make.maybe(biased, groups * size)
        ids, weights = make.blank(tokens, k, dtype=torch.int32), make.blank(tokens, k)
        return ops.Route(logits, ids, weights, scoring, bias, groups, top_groups, group_best, renormalize, eps, scale)

    return build


def route_on(backend, setting, build, spoil=lambda logits: None) -> ops.Route:
    op = build(Buffers(backend, setting))
    spoil(op.logits)
    run(backend, setting, lambda _: op)
    return op


@given(settings, routes())
def test_route(isa, setting, build):
    ours, theirs = (route_on(backend, setting, build) for backend in (eager_backend(isa), ReferenceBackend()))
    (our_ids, our_order), (their_ids, their_order) = ours.ids.sort(), theirs.ids.sort()
    assert torch.equal(our_ids, their_ids)
    torch.testing.assert_close(ours.weights.gather(1, our_order), theirs.weights.gather(1, their_order))


@given(settings, routes(), st.sampled_from([torch.nan, torch.inf, -torch.inf, 0.0]), st.integers(1, 3))
def test_route_chooses_distinct_experts_whatever_the_logits(isa, setting, build, value, step):
    op = route_on(eager_backend(isa), setting, build, lambda logits: logits[:, ::step].fill_(value))
    for ids in op.ids.tolist():
        assert len(set(ids)) == len(ids)
        assert set(ids) <= set(range(op.logits.shape[1]))
