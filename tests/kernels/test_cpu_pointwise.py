"""Native sums, activations, norms and rotary positions against the reference."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from specloom.kernels import ops
from specloom.kernels.batch import Span
from support.gpu_cases import norms
from support.kernels import (
    Buffers,
    Setting,
    activations,
    assert_matches,
    each_isa,
    make_batch,
    settings,
    sizes,
)

pytestmark = each_isa
flags, few, scales = st.booleans(), st.integers(1, 5), st.sampled_from([1.0, -0.3, 2.5])


@given(settings, few, sizes(70), flags, st.integers(0, 2), scales, scales)
def test_add(isa, setting, rows, width, two_inputs, target, x_scale, y_scale):
    def build(make: Buffers) -> ops.Op:
        x, y, out = make.randn(rows, width), make.randn(rows, width), make.blank(rows, width)
        return ops.Add(x, y if two_inputs else None, (out, x, y)[target], x_scale, y_scale)

    assert_matches(isa, setting, build, tolerance=1e-6)


@given(settings, few, sizes(70), st.sampled_from([0.5, 3.0, 5000.0]), flags)
def test_limit(isa, setting, rows, width, bound, soft):
    assert_matches(isa, setting, lambda make: ops.Limit(make.randn(rows, width, scale=3), bound, soft), 1e-6)


@given(settings, activations, few, sizes(40), st.just(1) | sizes(40), flags, flags)
def test_activate(isa, setting, activation, rows, groups, run, gated, in_place):
    def build(make: Buffers) -> ops.Op:
        x, y = make.randn(rows, groups, scale=2), make.maybe(gated, rows, groups * run)
        full = x if y is None else y
        return ops.Activate(activation, x, y, full if in_place else make.blank(*full.shape))

    assert_matches(isa, setting, build, tolerance=5e-6)


@pytest.mark.parametrize("function", ops.Function.__args__)
def test_functions_over_their_whole_range(isa, function):
    size = torch.cat([torch.logspace(-30, 15, 2000), torch.linspace(0, 100, 4001), torch.tensor([torch.nan])])

    def build(make: Buffers) -> ops.Op:
        x = make.copy(torch.stack([size, -size]))
        return ops.Activate(ops.Activation(function), x, None, make.blank(*x.shape))

    assert_matches(isa, Setting(), build, tolerance=2e-6)


@given(settings, norms(torch.float32))
def test_norm(isa, setting, build):
    assert_matches(isa, setting, build)


@given(settings, st.lists(st.sampled_from([0, 97, 98, 10**6]), min_size=1, max_size=3), sizes(40))
def test_angles(isa, setting, positions, pairs):
    batch = make_batch([Span([0] * 3, position, position + 3, {}) for position in positions])

    def build(make: Buffers) -> ops.Op:
        return ops.Angles(batch, make.randn(2, pairs), (0.9, 1.3), 100, make.blank(batch.shape.tokens, 2, pairs))

    assert_matches(isa, setting, build, tolerance=1e-6)


@given(settings, few, few, sizes(40), flags)
def test_rotate(isa, setting, rows, heads, pairs, interleaved):
    def build(make: Buffers) -> ops.Op:
        return ops.Rotate(make.randn(rows, heads, 2 * pairs), make.randn(rows, 2, pairs), interleaved)

    assert_matches(isa, setting, build, tolerance=2e-6)
