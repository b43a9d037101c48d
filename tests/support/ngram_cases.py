"""Random n-gram operations, for each backend to be held to the reference."""

import torch
from hypothesis import strategies as st

from specloom.kernels import ops
from support.kernels import sizes, slotted_batches


@st.composite
def hashings(draw, longest=40):
    """Few tokens make boundaries frequent. About half of the hashes are negative."""
    batch = draw(slotted_batches(longest))
    past = draw(st.integers(1, 5))
    heads = draw(st.sampled_from([1, 3, 8]))
    vocabulary = draw(st.sampled_from([4, 2**24]))
    boundary = draw(st.integers(0, 3))
    buckets = draw(st.sampled_from([5, 2**30]))
    tokens = batch.shape.tokens

    def build(make):
        halves = torch.randint(-(2**31), 2**31, (past + 1, 2), generator=make.generator).int()
        stored = torch.randint(vocabulary, (batch.bounds.slots, past), generator=make.generator) - boundary
        return ops.HashNgrams(
            batch,
            make.indices(vocabulary, tokens),
            make.copy(halves),
            make.indices(buckets, past, heads).add_(1),
            make.indices(1000, past, heads),
            boundary,
            make.copy(stored.float()),
            make.blank(tokens, past, heads, dtype=torch.int32),
        )

    return build


@st.composite
def match_gates(draw):
    """The first key is zero, which has no sign."""
    tokens = draw(st.integers(1, 4))
    groups = draw(st.integers(1, 4))
    width = draw(sizes(140))
    floor = draw(st.sampled_from([1e-6, 0.3]))

    def build(make):
        q = make.randn(tokens, groups, width)
        k = make.randn(tokens, groups, width)
        k[0, 0] = 0
        return ops.MatchGate(q, k, make.randn(tokens, width), floor, make.blank(tokens, groups, width))

    return build
