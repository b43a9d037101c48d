"""Biases, sinks, soft caps, later keys and shifted angles: the native kernels against the reference."""

import pytest
from hypothesis import given
from hypothesis import settings as profile
from hypothesis import strategies as st

from support.distance_cases import biased_attentions, capped_activations
from support.image_cases import attentions_ahead, shifted_angles
from support.kernels import assert_matches, each_isa, native, settings


@native
@each_isa
@pytest.mark.parametrize("cases", [biased_attentions, capped_activations, attentions_ahead, shifted_angles])
@profile(max_examples=profile().max_examples // 4)
@given(settings, st.data())
def test_a_native_kernel_is_the_reference(isa, cases, setting, data):
    assert_matches(isa, setting, data.draw(cases()))
