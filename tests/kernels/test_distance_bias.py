"""Biases by distance, sinks by query and soft-capped activations: the native kernels against the reference."""

import pytest
from hypothesis import given
from hypothesis import settings as profile
from hypothesis import strategies as st

from support.distance_cases import biased_attentions, capped_activations
from support.kernels import assert_matches, each_isa, native, settings


@native
@each_isa
@pytest.mark.parametrize("cases", [biased_attentions, capped_activations])
@profile(max_examples=profile().max_examples // 4)
@given(settings, st.data())
def test_a_native_kernel_is_the_reference(isa, cases, setting, data):
    assert_matches(isa, setting, data.draw(cases()))
