"""The native kernels that choose keys, against the reference."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from specloom.kernels import ops
from specloom.kernels.batch import NONE, PAGE_SIZE
from specloom.kernels.reference import ReferenceBackend
from support.kernels import BFLOAT16_ISAS, Setting, assert_matches, each_isa, eager_backend, paged_batch, run, settings
from support.sparse_cases import CASES

page_types = st.sampled_from([torch.float32, torch.bfloat16, torch.float16, torch.int8])


@each_isa
@pytest.mark.parametrize("name", CASES)
@given(settings, page_types, st.data())
def test_a_kernel_is_the_reference(isa, name, setting, pages, data):
    build = data.draw(CASES[name](torch.float32, pages, context=700, rows=40))
    rounds = isa in BFLOAT16_ISAS and name == "attend" and pages == torch.bfloat16
    rounds |= isa == "amx" and name == "expand" and pages == torch.float16
    assert_matches(isa, setting, build, 3e-2 if rounds else 2e-5)


@pytest.mark.parametrize(
    ("options", "position", "expected"),
    [
        ({}, 5, [1, 2]),  # of three equal scores, the earlier two
        ({}, 0, [0, NONE]),
        ({"local": 1}, 5, [1, 5]),
        ({"block": 2, "pooled": True, "tail": True}, 8, [1, 2, 4]),
        ({"block": 2, "pooled": True, "tail": True}, 7, [1, 2, NONE]),
        ({"block": 2, "pooled": True, "tail": True}, 0, [0, NONE, NONE]),
    ],
)
def test_what_the_reference_chooses(options, position, expected):
    scores = torch.tensor([[[0.0, 3, 3, -1, 3, 2, 9]]])
    out = torch.zeros(1, 1, len(expected), dtype=torch.int32)
    ReferenceBackend().lower([ops.TopBlocks(torch.tensor([position], dtype=torch.int32), scores, out, 2, **options)])()
    assert out.flatten().tolist() == expected


@each_isa
@pytest.mark.parametrize("blocks", [[NONE, NONE], [0, 6], [-5, 1], [2**30, 1]])
def test_a_bad_choice_of_blocks_is_refused(isa, blocks):
    batch, count = paged_batch([(10, 1)])
    pages = torch.zeros(count, 1, PAGE_SIZE, 8)
    q = torch.zeros(1, 1, 8)
    chosen = torch.tensor([[blocks]], dtype=torch.int32)
    attend = ops.Attend(batch, batch.page_tables[None], q, pages, pages, q.clone(), 1.0, chosen=chosen, block=2)
    with pytest.raises(IndexError, match="is outside"):
        run(eager_backend(isa), Setting(), lambda _: attend)
