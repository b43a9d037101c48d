"""The Triton kernels for compressed keys, against the reference."""

import pytest
import torch
from hypothesis import given
from hypothesis import settings as profile
from hypothesis import strategies as st

from support.compressed_cases import CASES
from support.gpu import DTYPES, assert_matches
from support.kernels import settings


@pytest.mark.parametrize("name", CASES)
@profile(max_examples=profile().max_examples // 3)
@given(settings, st.sampled_from(DTYPES), st.booleans(), st.data())
def test_a_kernel_is_the_reference(name, setting, dtype, int8, data):
    longest = data.draw(st.sampled_from([1, 9]))
    assert_matches(setting, data.draw(CASES[name](torch.int8 if int8 else dtype, longest)), dtype, roundings=4)
