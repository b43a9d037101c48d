"""The matmul that AVX2 does in 16-bit integers: how far its rounding moves each side, and that no sum overflows."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given

from specloom.kernels import ops
from specloom.kernels.cpu import instruction_sets
from support.kernels import CPU, Setting, eager_backend, run, settings, sizes
from support.packed import ODD, SCHEMES, in_int16, random_rows

pytestmark = pytest.mark.skipif("avx2" not in instruction_sets(), reason="this machine has no AVX2")
PIECE = 256


def times(x, weight, setting):
    out = torch.empty(len(x), 1, weight.rows)
    run(eager_backend("avx2"), setting, lambda _: ops.Linear(x[:, None], weight, None, out))
    return out[:, 0]


def in_bfloat16(values):
    weight = eager_backend("avx2").allocate(1, *values.shape, torch.bfloat16, CPU)
    weight.write(0, 0, values)
    return weight


def of_each_piece(reduce, x):
    pieces = F.pad(x.abs(), (0, -x.shape[1] % PIECE)).unflatten(1, (-1, PIECE))
    return reduce(pieces, 2).repeat_interleave(PIECE, 1)[:, : x.shape[1]]


def assert_rounds_within(weight, moved, setting):
    """The identity shows the weights as they were rounded. Those must then multiply other inputs exactly."""
    rounded = times(torch.eye(weight.columns), weight, setting).T
    assert ((rounded - weight.matrix().float()).abs() <= moved).all()
    generator = torch.Generator().manual_seed(setting.seed)
    x = torch.randn(13, weight.columns, generator=generator) * torch.randn(weight.columns, generator=generator).exp()
    half_steps = torch.maximum(of_each_piece(torch.sum, x) / (2**19 - PIECE), of_each_piece(torch.amax, x) / 32767)
    assert ((times(x, weight, setting) - x @ rounded.T).abs() <= half_steps @ rounded.abs().T).all()


@given(settings, sizes(40), sizes(600))
def test_a_bfloat16_weight_moves_by_a_4096th_of_its_pieces_largest(setting, rows, more_columns):
    values = torch.randn(rows, 9 + more_columns, generator=torch.Generator().manual_seed(setting.seed)).bfloat16()
    largest = of_each_piece(torch.amax, values.float())
    assert_rounds_within(in_bfloat16(values), torch.where(values.abs() >= largest / 16, 0, largest / 4096), setting)


@pytest.mark.parametrize("scheme", [each for each in (*SCHEMES.values(), *ODD) if in_int16("avx2", each, 7)], ids=str)
@pytest.mark.parametrize("columns", [33, 531])
def test_a_code_moves_by_a_32nd_of_its_pieces_largest_step(scheme, columns):
    rows = random_rows(scheme, 21, columns, torch.Generator().manual_seed(columns))
    weight = eager_backend("avx2").allocate_packed(1, 21, columns, scheme, torch.bfloat16, CPU)
    weight.write(0, 0, rows)
    whole = -(-columns // 32) * 32  # the padding has scales too
    largest = of_each_piece(torch.amax, scheme.decode(rows, whole))[:, :columns]
    # A piece's largest weight is at least so many of its largest step.
    steps = 64 if scheme.code in ("int8", "iq4") else 8
    assert_rounds_within(weight, largest / steps / 32, Setting(threads=2))


@pytest.mark.parametrize("size", [1.0, 1.999, 1e-20, 1e20])
def test_the_largest_sums_do_not_overflow(size):
    values = torch.tensor([[1.9921875], [-1.9921875]]).expand(2, 512)
    x = size * torch.tensor([1.0, -1.0, 0.0, 0.99] * 3)[:, None].repeat(1, 512)
    torch.testing.assert_close(times(x, in_bfloat16(values), Setting()), x @ values.T, rtol=5e-4, atol=0)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_what_is_not_finite_spoils_its_own_row_or_column_alone(value):
    x, values = torch.ones(12, 300), torch.ones(5, 300)
    x[3, 270] = values[1, 7] = value
    expected = torch.ones(12, 5, dtype=torch.bool)
    expected[3] = expected[:, 1] = False
    assert torch.equal(times(x, in_bfloat16(values), Setting()).isfinite(), expected)
