"""The Triton kernels that choose keys, against the reference."""

import pytest
import torch
from hypothesis import given
from hypothesis import settings as profile
from hypothesis import strategies as st

from specloom.kernels.reference import ReferenceBackend
from support.gpu import DEVICE, DTYPES, Placed, built, on_triton, unchecked_backend
from support.kernels import CPU, Setting, settings
from support.sparse_cases import CASES

from specloom.kernels.triton import self_check  # isort: skip (support.gpu skips where it is missing)


@pytest.mark.parametrize("name", CASES)
@profile(max_examples=profile().max_examples // 2)
@given(settings, st.sampled_from(DTYPES), st.booleans(), st.data())
def test_a_kernel_is_the_reference(name, setting, dtype, quantized, data):
    context = 600 if name == "top" else 150
    build = data.draw(CASES[name](dtype, torch.int8 if quantized else dtype, context, rows=2))
    ours = on_triton(setting, build, None, backwards=setting.seed % 2)
    theirs = Placed(built(setting, build), CPU, None)
    ReferenceBackend().lower(theirs.ops)()
    tolerance = 2e-5 + 3 * torch.finfo(dtype).eps
    for actual, expected in zip(ours.buffers(), theirs.buffers(), strict=True):
        limit = tolerance if actual.is_floating_point() else 0
        torch.testing.assert_close(actual, expected, rtol=limit, atol=limit, equal_nan=True)


@pytest.mark.parametrize("name", CASES)
@profile(max_examples=1)
@given(st.data())
def test_the_self_check_passes(name, data):
    build = data.draw(CASES[name](torch.float32, torch.float32, context=20, rows=2))
    listed = Placed(built(Setting(), build), DEVICE, None).ops
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(self_check, "steps_for", lambda op: [[(40, 2), (0, 1)]])  # the interpreter is slow
        assert self_check._compare(listed, DEVICE, lambda own: unchecked_backend().lower(own)()) is None
