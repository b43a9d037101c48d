"""Biases, sinks, soft caps, later keys and shifted angles: the Triton kernels against the reference."""

import pytest
import torch
from hypothesis import given
from hypothesis import settings as profile
from hypothesis import strategies as st

from support.distance_cases import biased_attentions, capped_activations
from support.gpu import assert_matches
from support.image_cases import attentions_ahead, shifted_angles
from support.kernels import settings


@pytest.mark.parametrize("cases", [biased_attentions, capped_activations, attentions_ahead, shifted_angles])
@profile(max_examples=max(2, profile().max_examples // 8))
@given(settings, st.data())
def test_a_kernel_is_the_reference(cases, setting, data):
    assert_matches(setting, data.draw(cases()), torch.float32)
