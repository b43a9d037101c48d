"""The Triton kernels for compressed keys, against the reference."""

import pytest
import torch
from hypothesis import given
from hypothesis import settings as profile
from hypothesis import strategies as st

from support import gpu
from support.compressed_cases import CASES
from support.kernels import Setting, settings

from specloom.kernels.triton import self_check  # isort: skip (support.gpu skips where it is missing)


@pytest.fixture(autouse=True, scope="module")
def block_numbers_stay_integers():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gpu, "PER_TOKEN", gpu.PER_TOKEN - {"chosen"})
        yield


@pytest.mark.parametrize("name", CASES)
@profile(max_examples=profile().max_examples // 4)
@given(settings, st.sampled_from(gpu.DTYPES), st.booleans(), st.data())
def test_a_kernel_is_the_reference(name, setting, dtype, int8, data):
    longest = data.draw(st.sampled_from([1, 9]))
    gpu.assert_matches(setting, data.draw(CASES[name](torch.int8 if int8 else dtype, longest)), dtype, roundings=4)


@pytest.mark.parametrize("name", CASES)
@profile(max_examples=2)
@given(st.data())
def test_the_self_check_passes(name, data):
    listed = gpu.Placed(gpu.built(Setting(), data.draw(CASES[name](torch.int8, 1))), gpu.DEVICE, None).ops
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(self_check, "steps_for", lambda op: [[(38, 2), (0, 1)]])  # the interpreter is slow
        assert self_check._compare(listed, gpu.DEVICE, lambda own: gpu.unchecked_backend().lower(own)()) is None
