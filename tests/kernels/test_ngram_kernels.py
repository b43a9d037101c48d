"""The n-gram operations: the reference against whole numbers, and the native kernels against the reference."""

import torch
from hypothesis import given
from hypothesis import settings as profile
from hypothesis import strategies as st

from specloom.kernels import ops
from specloom.kernels.batch import NONE, Span
from specloom.kernels.reference import ReferenceBackend
from support.kernels import assert_matches, each_isa, make_batch, native, settings
from support.ngram_cases import hashings, match_gates

some = profile(max_examples=profile().max_examples // 2)

BOUNDARY = 2
MULTIPLIERS = [23703573157769, 20109073645365, 2**62 + 1, 8052911324071]  # the third wraps
SIZES = [[20000003, 20000023], [11, 13], [20000033, 7]]


def expected_rows(ids, position):
    hashed = ids[position] * MULTIPLIERS[0]
    rows = []
    for back, sizes in enumerate(SIZES, 1):
        cut = back > position or BOUNDARY in ids[position - back : position]
        hashed ^= (BOUNDARY if cut else ids[position - back]) * MULTIPLIERS[back]
        signed = (hashed + 2**63) % 2**64 - 2**63
        rows.append([signed % size + 100 for size in sizes])
    return rows


@some
@given(st.lists(st.sampled_from([0, 1, BOUNDARY, 3, 248319]), min_size=1, max_size=12), st.integers(1, 5))
def test_rows_do_not_depend_on_how_the_tokens_are_chunked(ids, chunk):
    halves = torch.tensor(MULTIPLIERS).view(torch.int32).view(-1, 2)
    sizes = torch.tensor(SIZES, dtype=torch.int32)
    state = torch.full((1, 3), torch.nan)
    found = []
    for first in range(0, len(ids), chunk):
        own = torch.tensor(ids[first : first + chunk], dtype=torch.int32)
        batch = make_batch([Span([0] * len(own), first, len(ids), {}, 0 if first else NONE, 0)], slots=1)
        rows = torch.empty(len(own), 3, 2, dtype=torch.int32)
        op = ops.HashNgrams(batch, own, halves, sizes, torch.full_like(sizes, 100), BOUNDARY, state, rows)
        ReferenceBackend().lower([op])()
        found += rows.tolist()
    assert found == [expected_rows(ids, position) for position in range(len(ids))]


@native
@each_isa
@some
@given(settings, hashings())
def test_native_hashes_are_the_reference(isa, setting, build):
    assert_matches(isa, setting, build, tolerance=0)


@native
@each_isa
@some
@given(settings, match_gates())
def test_the_native_gate_is_the_reference(isa, setting, build):
    assert_matches(isa, setting, build)
