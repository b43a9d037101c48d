"""The Triton operations on several streams against the reference."""

import pytest
import torch
from hypothesis import given
from hypothesis import settings as profile
from hypothesis import strategies as st

from specloom.kernels import ops
from support.gpu import DEVICE, DTYPES, Placed, assert_matches, built, unchecked_backend
from support.kernels import Setting, settings
from support.stream_cases import CASES

from specloom.kernels.triton import self_check  # isort: skip (support.gpu skips where it is missing)


@pytest.mark.parametrize("name", CASES)
@profile(max_examples=profile().max_examples // 3)
@given(settings, st.sampled_from(DTYPES), st.data())
def test_a_kernel_is_the_reference(name, setting, dtype, data):
    tokens = st.sampled_from([1, 3, 17] if name == "project" else [1, 3])
    assert_matches(setting, data.draw(CASES[name](tokens)), torch.float32 if name == "weigh" else dtype)


def test_the_check_on_first_use_can_sample_weights_that_are_columns_of_one_buffer(monkeypatch):
    def build(make):
        weights = make.randn(2, 8)
        matrix = weights[:, 4:].unflatten(1, (2, 2))
        return ops.MixStreams(make.randn(2, 2, 12), False, matrix, make.randn(2, 12), weights[:, 2:4])

    monkeypatch.setattr(self_check, "steps_for", lambda op: [[(0, 3)]])
    listed = Placed(built(Setting(), build), DEVICE, torch.float32).ops
    assert self_check._compare(listed, DEVICE, lambda sample: unchecked_backend().lower(sample)()) is None
