"""The Triton kernels of n-gram embeddings against the reference."""

import pytest
import torch
from hypothesis import Phase, given
from hypothesis import settings as profile
from hypothesis import strategies as st

from support.gpu import DEVICE, DTYPES, Placed, assert_matches, built, unchecked_backend
from support.kernels import Setting, settings
from support.ngram_cases import hashings, match_gates

some = profile(max_examples=profile().max_examples // 4)


@some
@given(settings, hashings(longest=20))
def test_hashes_are_the_reference(setting, build):
    assert_matches(setting, build, torch.float32, tolerance=0)


@some
@given(settings, st.sampled_from(DTYPES), match_gates())
def test_the_gate_is_the_reference(setting, dtype, build):
    assert_matches(setting, build, dtype)


@pytest.mark.parametrize("cases", [hashings, match_gates])
@profile(max_examples=1, phases=[Phase.generate])
@given(st.data())
def test_the_self_check_passes(cases, data):
    from specloom.kernels.triton import self_check

    listed = Placed(built(Setting(), data.draw(cases())), DEVICE, torch.float32).ops
    assert self_check._compare(listed, DEVICE, lambda own: unchecked_backend().lower(own)()) is None
