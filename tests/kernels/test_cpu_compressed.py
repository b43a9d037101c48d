"""The native kernels for compressed keys, against the reference."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from specloom.kernels import ops
from specloom.kernels.reference import ReferenceBackend
from support.compressed_cases import CASES
from support.kernels import Setting, assert_matches, each_isa, native, paged_batch, run, settings

page_types = st.sampled_from([torch.float32, torch.bfloat16, torch.float16, torch.int8])


@native
@each_isa
@pytest.mark.parametrize("name", CASES)
@given(settings, page_types, st.data())
def test_a_kernel_is_the_reference(isa, name, setting, dtype, data):
    longest = data.draw(st.sampled_from([1, 40]))
    assert_matches(isa, setting, data.draw(CASES[name](dtype, longest)))


def test_overlapping_blocks_take_one_series_from_each_and_the_first_has_only_its_own():
    batch, count = paged_batch([(0, 5)])
    table = batch.page_tables[None]
    tokens = torch.tensor([[t, 10.0 * t, 0, 0] for t in range(1, 6)])[..., None]  # two values, then two equal gates

    def build(make):
        pages = make.blank(count, 4, 16, 1)
        compress = ops.Compress(batch, table, pages, None, torch.zeros(2, 2, 1), make.blank(5, 1))
        return [ops.WritePages(batch, table, tokens, pages), compress]

    out = run(ReferenceBackend(), Setting(), build)[-1]
    assert out[:, 0].tolist() == [0, (10 + 20) / 2, 0, (1 + 2 + 30 + 40) / 4, 0]
