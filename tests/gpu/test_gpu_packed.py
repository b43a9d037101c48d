"""Packed weights, and dense ones of another type than the activations. Drawn cases are with the other kernels."""

import pytest
import torch

from specloom.kernels import ops
from specloom.kernels.batch import NONE
from specloom.kernels.layouts import Joined, Packed, Reordered
from specloom.kernels.reference import ReferenceBackend
from specloom.kernels.schemes import Scheme
from support import gpu_cases as cases
from support.gpu import DEVICE, Placed, assert_matches, built, unchecked_backend
from support.kernels import CPU, Setting
from support.packed import ODD, SCHEMES, random_rows

from specloom.kernels.triton import self_check  # isort: skip (support.gpu skips where it is missing)
from specloom.kernels.triton.samples import STEPS, Sample  # isort: skip

SILU = ops.Activation("silu")


def every_row(make, table):
    return ops.Embed(table, torch.arange(table.rows, dtype=torch.int32), make.blank(table.rows, table.columns))


@pytest.mark.parametrize("scheme", [*SCHEMES.values(), *ODD], ids=[*SCHEMES, *map(str, ODD)])
def test_a_format_decodes_to_the_same_bits(scheme):
    """The rows end within a block, a group and a span, in their second tile."""

    def build(make):
        return every_row(make, cases.weight(make, 1, 2, 1300, torch.float32, scheme))

    assert_matches(Setting(sliced=True), build, torch.float32, tolerance=0)


@pytest.mark.parametrize("code", ["e2m1", "e4m3"])
@pytest.mark.parametrize("scale", ["e4m3", "e8m0"])
def test_every_byte_of_a_small_float_has_its_value(code, scale):
    """Subnormals, negative zero and NaN among them: as codes in the first row, and as scales in the second."""
    scheme, every = Scheme(code, 16, scale), torch.arange(256, dtype=torch.uint8)
    one, two = {"e4m3": 0x38, "e8m0": 127}[scale], {"e2m1": 4, "e4m3": 0x40}[code]
    codes = torch.stack([every.repeat(16) & 2**scheme.bits - 1, torch.full((4096,), two, dtype=torch.uint8)])
    scales = torch.stack([torch.full_like(every, one), every]).view(scheme.parts(1)["scales"].dtype)
    table = Packed(scheme.pack(codes, scales=scales)[None], 4096, scheme, torch.float32)
    assert_matches(Setting(), lambda make: every_row(make, table), torch.float32, tolerance=0)


@pytest.mark.parametrize(("dtype", "case", "launches"), cases.LINEAR_EDGES.values(), ids=cases.LINEAR_EDGES)
def test_a_matmul_on_each_kind_of_tile(dtype, case, launches):
    build = cases.linear(dtype, *case)
    assert len(unchecked_backend(4).lower(Placed(built(Setting(), build), DEVICE, dtype).ops).calls) == launches
    assert_matches(Setting(sliced=True), build, dtype, roundings=4)


def test_a_float32_weight_is_not_rounded_to_the_activations_type():
    def build(make):
        op = cases.linear(torch.bfloat16, 1, 1, 1, 2, False, torch.float32)(make)
        op.x.fill_(1024)
        op.weight.data.copy_(torch.tensor([1 + 2**-10, -1]))  # they would cancel in bfloat16
        return op

    assert_matches(Setting(), build, torch.bfloat16, tolerance=0)


@pytest.mark.parametrize(
    ("tokens", "repeats", "stored"),
    [
        (1, 10, [SCHEMES["q4_k"], SCHEMES["q6_k"]]),
        (10, 1, [None, SCHEMES["nvfp4"]]),
        (17, 1, [SCHEMES["q5_k"], torch.bfloat16, SCHEMES["fp8_blocks"]]),
    ],
    ids=["unsorted", "short", "tall_and_joined"],
)
def test_experts_on_each_kind_of_tile(tokens, repeats, stored):
    options = {"gated", "biased", "accumulate"}
    build = cases.mixture(torch.float32, tokens, 4, 70, 40, 3, [2, NONE, 0, 2] * repeats, SILU, options, stored)
    assert_matches(Setting(sliced=True), build, torch.float32, 1e-4)


def small_experts(experts=3, count=3, scheme=SCHEMES["q4_0"]):
    build = cases.mixture(torch.float32, 2, 2, 32, 16, count, [NONE] * experts, SILU, {"gated"}, [scheme] * 2)
    return Placed(built(Setting(), build), DEVICE, torch.float32).ops[0]


@pytest.mark.parametrize("repeats", [1, 6], ids=["sorted", "unsorted"])
def test_a_launch_reads_the_slot_table_afresh(repeats):
    """A cache may have more slots than any model has experts."""
    op, backend = small_experts(3 * repeats, count=4200), unchecked_backend()
    assert backend.declines(op) is None
    launch = backend.lower([op])
    for slots in ([4199, 0, 1], [NONE, 2, NONE], [NONE] * 3):
        op.slots.copy_(torch.tensor(slots * repeats))
        (theirs,) = Placed([op], CPU, None).ops
        launch(), ReferenceBackend().lower([theirs])()
        torch.testing.assert_close(op.out.cpu(), theirs.out)


@pytest.mark.parametrize("scheme", [None, *SCHEMES.values()], ids=["dense", *SCHEMES])
def test_the_self_check_has_work_for_experts_that_are_yet_to_be_read(scheme):
    op = small_experts(scheme=scheme)
    op.up.data.fill_(255 if scheme else torch.nan)
    listed = Sample([op], STEPS[1], DEVICE).ops
    ReferenceBackend().lower(listed)()
    assert 0.01 < listed[0].out.abs().max() < 100


def test_offsets_pass_two_to_the_31():
    """A CPU commits only the memory that is touched. Each stride fits in 32 bits, and twice it does not."""
    scheme, stride = SCHEMES["q8_0"], 2**30 + 16
    size, generator = scheme.row_bytes(32), torch.Generator().manual_seed(0)
    rows = torch.empty(2 * stride + size, dtype=torch.uint8, device=DEVICE).as_strided((3, size), (stride, 1))
    rows.copy_(random_rows(scheme, 3, 32, generator))
    weights, x = scheme.decode(rows.contiguous(), 32), torch.randn(32, generator=generator).to(DEVICE)
    tall, stack = (Packed(rows.unsqueeze(axis), 32, scheme, torch.float32) for axis in (0, 1))
    found, of_tall, of_stack = (x.new_empty(1, *shape) for shape in [(32,), (1, 3), (3, 1)])
    listed = [
        ops.Embed(tall, torch.tensor([2], dtype=torch.int32, device=DEVICE), found),
        ops.Linear(x[None, None], tall, None, of_tall),
        ops.Linear(x.expand(1, 3, 32), stack, None, of_stack),
    ]
    unchecked_backend().lower(listed)()
    assert torch.equal(found[0], weights[2])
    for out in (of_tall, of_stack):
        torch.testing.assert_close(out.flatten(), weights @ x)


def test_stacks_that_no_kernel_reads_are_declined():
    op, backend = small_experts(), unchecked_backend()
    up = op.up
    op.up = Reordered(up, torch.zeros(3, 32, dtype=torch.int32))
    assert "own order of columns" in backend.declines(op)
    op.up = Joined([Packed(part, 32, up.scheme, up.dtype) for part in up.data.split([8, 24], 1)])
    assert "neither dense nor packed" in backend.declines(op)


def test_the_self_check_tries_each_scheme_and_every_row(monkeypatch, tmp_path):
    monkeypatch.setattr(self_check, "_verdicts", {})
    monkeypatch.setattr(self_check, "_notes", lambda: tmp_path)
    monkeypatch.setattr(self_check, "DECODED_AT_ONCE", 2 * 32)

    def fault(name, wrong_from=None):
        def run(listed):
            ReferenceBackend().lower(listed)()
            if wrong_from is not None and len(listed[0].x) >= wrong_from:
                listed[0].out[..., -1] += 1

        build = cases.linear(torch.float32, 1, 1, 5, 32, False, SCHEMES[name])
        return self_check.fault(Placed(built(Setting(), build), DEVICE, torch.float32).ops, DEVICE, run)

    assert fault("q4_0") is None
    assert "is off by" in fault("q5_0", wrong_from=1)
    assert "is off by" in fault("q8_0", wrong_from=129)  # only the tallest tile
