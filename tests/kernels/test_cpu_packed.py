"""Native matmuls and look-ups on quantised weights against the reference."""

import pytest
import torch
from hypothesis import assume, example, given
from hypothesis import settings as limits
from hypothesis import strategies as st

from specloom.kernels import ops
from specloom.kernels.cpu import CpuBackend
from specloom.kernels.layouts import Joined
from specloom.kernels.reference import ReferenceBackend
from support.kernels import CPU, Buffers, Setting, assert_matches, each_isa, eager_backend, run, settings, sizes
from support.packed import ODD, SCHEMES, in_int16, random_rows

pytestmark = each_isa
flags = st.booleans()
each_scheme = pytest.mark.parametrize("scheme", [*SCHEMES.values(), *ODD], ids=[*SCHEMES, *map(str, ODD)])
schemes = st.sampled_from([*SCHEMES.values(), *ODD])


def packed(make, scheme, count, rows, columns, dtype=torch.float32):
    layout = make.backend.allocate_packed(count, rows, columns, scheme, dtype, CPU)
    for index in range(count):
        layout.write(index, 0, random_rows(scheme, rows, columns, make.generator))
    return layout


def rounds_weights(isa, scheme, dtype, tokens):
    """To bfloat16 for AMX, or to 16-bit integers. The tests of that are in test_cpu_amx.py and test_cpu_int16.py."""
    if dtype == torch.bfloat16 and in_int16(isa, scheme, tokens):
        return True
    short = scheme.code in ("int2", "int3", "int6", "e2m1", "iq2_s", "iq2_xs", "iq1")
    in_bytes = scheme.code not in ("e4m3", "nf4", "fp4") and scheme.group % (16 if short else 32) == 0
    return isa == "amx" and dtype == torch.bfloat16 and tokens >= (17 if in_bytes else 4)


def unrounded(make, *shape):
    """Inputs that 8 bits hold exactly: whole numbers of steps, with 127 among every 16."""
    x = make.randn(*shape)
    x.copy_((x * 50).round().clamp(-127, 127))
    x[..., ::16] = torch.where(x[..., ::16] < 0, -127.0, 127.0)
    return x.div_(64)


@given(schemes, settings, st.integers(1, 9) | sizes(70), st.integers(1, 2), sizes(100), sizes(600), flags)
@example(SCHEMES["q4_k"], Setting(threads=3), 600, 1, 70, 1100, True)
def test_in_float32_nothing_is_rounded(isa, scheme, setting, tokens, count, rows, columns, biased):
    def build(make: Buffers) -> ops.Op:
        x, weight = make.randn(tokens, count, columns), packed(make, scheme, count, rows, columns)
        return ops.Linear(x, weight, make.maybe(biased, count, rows), make.blank(tokens, count, rows))

    assert_matches(isa, setting, build)


@each_scheme
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_every_height_of_tile_multiplies_exactly(isa, scheme, dtype):
    def build(make: Buffers) -> list[ops.Op]:
        weight, bias = packed(make, scheme, 1, 77, 531, dtype), make.randn(1, 77)
        heights = [n for n in (*range(10), 16, 45, 70) if not rounds_weights(isa, scheme, dtype, n)]
        return [ops.Linear(unrounded(make, n, 1, 531), weight, bias, make.blank(n, 1, 77)) for n in heights]

    assert_matches(isa, Setting(sliced=True, threads=2), build)


@each_scheme
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_spare_threads_divide_the_columns(isa, scheme, dtype):
    def build(make: Buffers) -> list[ops.Op]:
        weight, bias = packed(make, scheme, 1, 21, 1700, dtype), make.randn(1, 21)
        return [ops.Linear(unrounded(make, n, 1, 1700), weight, bias, make.blank(n, 1, 21)) for n in (1, 2)]

    assert_matches(isa, Setting(sliced=True, threads=3), build)


@pytest.mark.parametrize("name", ["q8_0", "q4_0", "q5_0", "q4_k", "q5_k", "q6_k"])
def test_a_few_rows_take_scales_of_either_sign_and_every_size(isa, name):
    scheme = SCHEMES[name]

    def build(make: Buffers) -> list[ops.Op]:
        rows = random_rows(scheme, 333, 1100, make.generator)
        for part in {"scales", "minima"} & scheme.parts(1100).keys():
            stored = scheme.view(rows, 1100, part)
            if stored.dtype == torch.float16:  # from normal numbers down to the least subnormal one
                stored *= (-0.5) ** torch.randint(16, stored.shape, generator=make.generator)
            else:
                stored.view(torch.uint8).random_(256, generator=make.generator)
        weight = make.backend.allocate_packed(1, 333, 1100, scheme, torch.bfloat16, CPU)
        weight.write(0, 0, rows)
        return [ops.Linear(unrounded(make, n, 1, 1100), weight, None, make.blank(n, 1, 333)) for n in (1, 2)]

    assert_matches(isa, Setting(threads=2), build)


@each_scheme
@pytest.mark.parametrize("code", [0, 255])
def test_extreme_codes_do_not_overflow(isa, scheme, code):
    heights = [n for n in (2, 8) if not rounds_weights(isa, scheme, torch.bfloat16, n)]

    def build(make: Buffers) -> list[ops.Op]:
        rows = random_rows(scheme, 16, 256, make.generator)
        scheme.view(rows, 256, "codes").fill_(code - (code and scheme.code == "e4m3"))
        weight = make.backend.allocate_packed(1, 16, 256, scheme, torch.bfloat16, CPU)
        weight.write(0, 0, rows)
        x = make.copy(torch.tensor([1.0, -1.0] * 4).view(8, 1, 1).expand(8, 1, 256))
        return [ops.Linear(x[:n], weight, None, make.blank(n, 1, 16)) for n in heights]

    assert_matches(isa, Setting(), build)


@given(schemes, settings, sizes(20), sizes(70), sizes(300))
def test_rounding_moves_an_input_by_half_a_step_at_most(isa, scheme, setting, tokens, rows, columns):
    assume(not rounds_weights(isa, scheme, torch.bfloat16, tokens))
    made = []

    def build(make: Buffers) -> ops.Op:
        x, weight = make.randn(tokens, 1, columns), packed(make, scheme, 1, rows, columns, torch.bfloat16)
        made.append(ops.Linear(x, weight, None, make.blank(tokens, 1, rows)))
        return made[-1]

    for backend in (eager_backend(isa), ReferenceBackend()):
        run(backend, setting, build)
    ours, exact = made
    blocks = torch.nn.functional.pad(exact.x[:, 0].abs(), (0, -columns % 32)).unflatten(1, (-1, 32))
    half_steps = (blocks.amax(2) / 254).repeat_interleave(32, 1)[:, :columns]
    assert ((ours.out - exact.out)[:, 0].abs() <= half_steps @ exact.weight.matrix().abs().T + 1e-5).all()


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("tokens", [3, 35])
def test_an_input_that_is_not_finite_spoils_its_own_row_alone(isa, value, tokens):
    def build(make: Buffers) -> ops.Op:
        x = make.randn(tokens, 1, 64)
        x[1, 0, 37], x[2] = value, 0
        return ops.Linear(x, packed(make, SCHEMES["q4_0"], 1, 5, 64, torch.bfloat16), None, make.blank(tokens, 1, 5))

    out = run(eager_backend(isa), Setting(), build)[-1][:, 0]
    assert out.isfinite().sum(1).tolist() == [5, 0] + [5] * (tokens - 2)
    assert not out[2].any()


@given(schemes, settings, sizes(20), sizes(70), sizes(300), flags)
def test_embed(isa, scheme, setting, tokens, vocabulary, width, accumulate):
    def build(make: Buffers) -> ops.Op:
        table, out = packed(make, scheme, 1, vocabulary, width), (make.randn if accumulate else make.blank)
        return ops.Embed(table, make.indices(vocabulary, tokens), out(tokens, width), 2.5, 0, accumulate)

    assert_matches(isa, setting, build, tolerance=2e-6)


@given(settings, sizes(9), sizes(70))
def test_reorder(isa, setting, tokens, width):
    def build(make: Buffers) -> ops.Op:
        return ops.Reorder(make.randn(tokens, width), make.indices(width, width), make.blank(tokens, width))

    assert_matches(isa, setting, build, tolerance=0)


@limits(max_examples=limits.default.max_examples // 2)
@given(schemes, schemes, settings, sizes(33), sizes(100), sizes(70), flags, flags, flags)
def test_experts_in_two_schemes(isa, a, b, setting, tokens, hidden, width, scaled, biased, rounded):
    dtype = torch.bfloat16 if rounded else torch.float32

    def build(make: Buffers) -> ops.Op:
        return ops.Experts(
            make.randn(tokens, hidden),
            make.indices(3, tokens, 2),
            make.randn(tokens, 2, scale=0.5),
            torch.tensor([2, 0, 1], dtype=torch.int32),
            Joined([packed(make, scheme, 3, width, hidden, dtype) for scheme in (a, b)]),
            make.maybe(biased, 3, 2 * width),
            packed(make, a, 3, hidden, width, dtype),
            None,
            ops.Activation("silu"),
            torch.full((tokens * 2, 2 * width), torch.nan),
            torch.full((tokens * 2, hidden), torch.nan),
            make.blank(tokens, hidden),
            scaled,
        )

    actual, expected = (run(backend, setting, build)[-1] for backend in (eager_backend(isa), ReferenceBackend()))
    bound = (0.03 if rounded else 1e-5) * max(1.0, expected.nan_to_num().abs().max().item())
    torch.testing.assert_close(actual, expected, rtol=0, atol=bound, equal_nan=True)


@given(schemes, sizes(70), sizes(600), st.data())
def test_a_layout_returns_the_rows_that_were_written_in_any_pieces(isa, scheme, rows, columns, data):
    values = random_rows(scheme, rows, columns, torch.Generator().manual_seed(rows))
    cuts = sorted(data.draw(st.lists(st.integers(0, rows), max_size=3)))
    layout = CpuBackend(isa).allocate_packed(2, rows, columns, scheme, torch.bfloat16, CPU)
    for first, end in zip([0, *cuts], [*cuts, rows], strict=True):
        layout.write(1, first, values[first:end])
    assert torch.equal(layout.matrix(1), scheme.decode(values, columns))
    with pytest.raises(ValueError, match="is not rows of"):
        layout.write(0, 0, scheme.decode(values, columns))
