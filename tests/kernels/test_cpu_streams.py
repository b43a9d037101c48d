"""The native operations on several streams against the reference."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.kernels import assert_matches, each_isa, settings, sizes
from support.stream_cases import CASES


@each_isa
@pytest.mark.parametrize("name", CASES)
@given(settings, st.data())
def test_a_kernel_is_the_reference(isa, name, setting, data):
    assert_matches(isa, setting, data.draw(CASES[name](sizes(35))))
