"""Every Triton kernel against the reference."""

from dataclasses import replace

import pytest
import torch
from hypothesis import Phase, given
from hypothesis import settings as profile
from hypothesis import strategies as st

from specloom.kernels import ops
from specloom.kernels.batch import NONE, PAGE_SIZE, Span
from specloom.kernels.tracer import Workspace
from support import gpu_cases as cases
from support.gpu import (
    DEVICE,
    DTYPES,
    Placed,
    assert_identical,
    assert_matches,
    built,
    needs_gpu,
    on_reference,
    on_triton,
    unchecked_backend,
)
from support.gpu_cases import OPERATIONS
from support.kernels import Setting, each_dtype, make_batch, paged_batch, settings

# Each example is slow: the interpreter runs it, or a GPU compiles for it.
some = profile(max_examples=profile().max_examples // (2 if DEVICE.type == "cpu" else 4))
a_few = profile(max_examples=profile().max_examples // 8)
dtypes = st.sampled_from(DTYPES)


@pytest.mark.parametrize("name", OPERATIONS)
@some
@given(settings, dtypes, st.data())
def test_a_kernel_is_the_reference(name, setting, dtype, data):
    strategy, tolerance, roundings = OPERATIONS[name]
    assert_matches(setting, data.draw(strategy(dtype)), dtype, tolerance, roundings)


@pytest.mark.parametrize("name", sorted({*OPERATIONS, "route"} - {"linear"}))
@a_few
@given(settings, dtypes, st.data())
def test_neither_strides_nor_the_order_of_programs_change_a_bit(name, setting, dtype, data):
    build = data.draw((cases.routes if name == "route" else OPERATIONS[name][0])(dtype))
    packed = on_triton(replace(setting, sliced=False), build, dtype)
    assert_identical(on_triton(replace(setting, sliced=True), build, dtype, backwards=True).ops, packed.ops)


@pytest.mark.parametrize("function", ops.Function.__args__)
def test_functions_over_their_whole_range(function):
    size = torch.cat([torch.logspace(-30, 12, 1000), torch.linspace(0, 100, 2001), torch.tensor([torch.nan])])

    def build(make):
        x = make.copy(torch.stack([size, -size]))
        return ops.Activate(ops.Activation(function), x, None, make.blank(*x.shape))

    assert_matches(Setting(), build, torch.float32, 2e-6)


@each_dtype
def test_short_rows_go_several_to_a_program_with_the_same_bits(dtype):
    from specloom.kernels.triton import norm
    from specloom.kernels.triton.calls import Target

    def build(make):
        x, weight = make.randn(5, 7, 128), make.randn(1, 128).expand(7, 128)
        return ops.Norm(x, weight, None, 1e-6, x, gate=make.randn(5, 7, 128))

    together, alone = (Placed(built(Setting(sliced=True), build), DEVICE, dtype).ops for _ in range(2))
    target = Target(Workspace(DEVICE), 1)
    (several,), (single,) = norm.norm(together[0], target), norm.norm(alone[0], target, tile=1)
    assert (several.grid, single.grid) == ((5,), (35,))
    several(), single()
    assert_identical(together, alone)


@pytest.mark.parametrize(
    "strategy",
    [cases.residual_norms, cases.preparations, lambda dtype: cases.preparations(dtype, torch.int8)],
    ids=["residual_norm", "preparation", "int8_preparation"],
)
@a_few
@given(settings, dtypes, st.data())
def test_fused_operations_take_one_launch_and_give_the_same_bits(strategy, setting, dtype, data):
    listed, backend = built(setting, data.draw(strategy(dtype))), unchecked_backend()
    fused, separate = (Placed(listed, DEVICE, dtype).ops for _ in range(2))
    launch = backend.lower(fused)
    assert len(launch.calls) == 1 + any(isinstance(op, ops.Angles) for op in fused)
    launch()
    for op in separate:
        backend.lower([op])()
    assert_identical(fused, separate)


def test_a_norm_that_reuses_the_branchs_buffer_in_other_rows_is_not_fused():
    def build(make):
        stream, pooled = make.randn(6, 600), make.randn(6 * 700)
        branch, out = pooled.view(6, 700)[:, :600], pooled[: 6 * 600].view(6, 1, 600)
        return [ops.Add(stream, branch, stream), ops.Norm(stream[:, None], None, None, 0.02, out)]

    assert_matches(Setting(seed=1), build, torch.float32)


@pytest.mark.parametrize(("dtype", "case"), cases.ATTENTION_EDGES.values(), ids=cases.ATTENTION_EDGES)
def test_attention_at_its_edges(dtype, case):
    assert_matches(Setting(threads=3, sliced=True), cases.attention(dtype, *case), dtype, roundings=4)


@pytest.mark.parametrize(("tokens", "repeats"), [(1, 10), (10, 1), (131, 1)], ids=["unsorted", "short", "tall"])
def test_experts_on_each_kind_of_tile(tokens, repeats):
    options, slots = {"gated", "biased", "accumulate"}, [2, NONE, 0, 2] * repeats
    build = cases.mixture(torch.float32, tokens, 4, 70, 40, 3, slots, ops.Activation("silu"), options)
    assert_matches(Setting(sliced=True), build, torch.float32, 1e-4)


@some
@given(settings, dtypes, st.data())
def test_route(setting, dtype, data):
    build = data.draw(cases.routes(dtype))
    (ours,), (theirs,) = on_triton(setting, build, dtype).ops, on_reference(setting, build, dtype).ops
    (our_ids, our_order), (their_ids, their_order) = ours.ids.cpu().sort(), theirs.ids.sort()
    assert torch.equal(our_ids, their_ids)
    torch.testing.assert_close(ours.weights.cpu().gather(1, our_order), theirs.weights.gather(1, their_order))


@pytest.mark.filterwarnings("ignore:All-NaN")
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, 0.0])
@a_few
@given(settings, cases.routes(torch.float32), st.integers(1, 3))
def test_route_chooses_distinct_experts_whatever_the_logits(value, setting, build, step):
    def spoiled(make):
        op = build(make)
        op.logits[:, ::step] = value
        return op

    (op,) = on_triton(setting, spoiled, torch.float32).ops
    for ids in op.ids.tolist():
        assert len(set(ids)) == len(ids)
        assert set(ids) <= set(range(op.logits.shape[1]))


def recurrences(batch, rate=-2.0):
    rows, slots = batch.shape.tokens, batch.bounds.slots

    def build(make):
        x, weight, window = make.randn(rows, 20), make.randn(4, 20), make.randn(slots, 3, 20)
        convolve = ops.Convolve(batch, x, weight, None, ops.Activation("silu"), window, make.blank(rows, 20))
        q, k, v = make.randn(rows, 1, 9), make.randn(rows, 1, 9).add_(3), make.randn(rows, 2, 35)
        gates = (make.randn(rows, 2), make.randn(rows, 2), make.randn(2).add_(rate), make.randn(2))
        return [convolve, ops.DeltaRule(batch, q, k, v, *gates, make.randn(slots, 2, 9, 35), make.blank(rows, 2, 35))]

    return build


@pytest.mark.parametrize("rate", [-6.0, 4.0], ids=["slow_decay", "fast_decay"])
@pytest.mark.parametrize(
    "span",
    [
        Span([0] * 4, 0, 4, {}, 0, 0, [(0, 0), (1, 1), (2, 2), (3, 3)], outputs=4),
        Span([0] * 300, 0, 300, {}, 0, 0, [(0, 0), (1, 1), (31, 2), (290, 3)]),
    ],
    ids=["verification", "prompt"],
)
def test_states_are_saved_over_their_own_source(span, rate):
    """The keys are nearly parallel, which is the hardest case for the triangular system."""
    assert_matches(Setting(seed=1), recurrences(make_batch([span], slots=4), rate), torch.float32, 5e-5)


def test_offsets_pass_two_to_the_31():
    """A CPU commits only the memory that is touched. Each table entry is the last page."""
    count, width = 2**31 // (PAGE_SIZE * 16) + 2, 16
    pages = torch.empty(count, 1, PAGE_SIZE, width, dtype=torch.int8, device=DEVICE)
    scales = torch.empty(count, 1, PAGE_SIZE, device=DEVICE)
    batch, _ = paged_batch([(0, 1)])
    batch.page_tables[None].fill_(count - 1)
    placed = Placed([], DEVICE, None)
    batch, table = placed.moved(batch), placed.moved(batch.page_tables[None])
    x = torch.linspace(-127, 113, width, device=DEVICE).view(1, 1, width)
    out = torch.full_like(x, torch.nan)
    attend = ops.Attend(batch, table, x / 100, pages, pages, out, 1.0, key_scales=scales, value_scales=scales)
    unchecked_backend().lower([ops.WritePages(batch, table, x, pages, scales), attend])()
    assert torch.equal(pages[-1, :, 0].float(), x[0])
    torch.testing.assert_close(out, x)


@needs_gpu
def test_a_long_prompt_gives_the_same_bits_every_time():
    """A race between threads would show as a difference between runs."""
    batch = make_batch([Span([0] * 2000, 0, 2000, {}, 0, 0, [(700, 1)]), Span([0], 0, 1, {}, 2, 2)], slots=3)
    slots, silu = list(range(16)), ops.Activation("silu")
    for build in (
        recurrences(batch),
        cases.attention(torch.bfloat16, [(500, 1000), (3000, 1)], (2, 4), (128, 128)),
        cases.attention(torch.bfloat16, [(9000, 1), (3000, 2)], (2, 4), (128, 128)),
        cases.mixture(torch.bfloat16, 2000, 4, 256, 128, 16, slots, silu, {"gated"}),
    ):
        assert_matches(Setting(), build, torch.bfloat16, roundings=8)
        first = on_triton(Setting(), build, torch.bfloat16).ops
        for _ in range(5):
            assert_identical(on_triton(Setting(), build, torch.bfloat16).ops, first)


@pytest.mark.parametrize("name", [*OPERATIONS, "route"])
@profile(max_examples=max(2, profile().max_examples // 25), phases=[Phase.generate])
@given(dtypes, st.data())
def test_the_self_check_passes_a_sound_kernel(name, dtype, data):
    from specloom.kernels.triton import fusion, self_check

    build = data.draw((cases.routes if name == "route" else OPERATIONS[name][0])(dtype))
    for group in fusion.groups(Placed(built(Setting(sliced=True), build), DEVICE, dtype).ops):
        assert self_check._compare(group.ops, DEVICE, lambda listed: unchecked_backend().lower(listed)()) is None
