"""Attention that sees later keys, and rotary positions on several axes."""

import torch
from hypothesis import strategies as st

from specloom.kernels import ops
from specloom.kernels.batch import PAGE_SIZE
from support.kernels import paged_batch

_RUNS = st.sampled_from([[(0, 75), (0, 1)], [(3, 37), (20, 2)], [(0, 3), (0, 2)]])


@st.composite
def attentions_ahead(draw):
    batch, pages = paged_batch(draw(_RUNS))
    tokens = batch.shape.tokens
    own = {"window": draw(st.sampled_from([None, 19, 2])), "both_ways": draw(st.booleans())}
    if not own["both_ways"]:
        tile = draw(st.sampled_from([7, 40]))
        first = batch.positions // tile * tile
        last = batch.horizons.minimum(first + tile) - 1
        own["spans"] = torch.stack([first * draw(st.booleans()), last], dim=1).int()
    is_biased = own["both_ways"] and draw(st.booleans())

    def build(make):
        q = make.randn(tokens, 4, 16)
        keys = make.randn(pages, 2, PAGE_SIZE, 16)
        values = make.randn(pages, 2, PAGE_SIZE, 16)
        bias = {"distance_bias": make.randn(tokens, 4, 161), "bias_ahead": 80} if is_biased else {}
        out = make.blank(tokens, 4, 16)
        return ops.Attend(batch, batch.page_tables[None], q, keys, values, out, 0.3, **own, **bias)

    return build


@st.composite
def shifted_angles(draw):
    batch, _ = paged_batch(draw(_RUNS))
    tokens = batch.shape.tokens
    shifts = torch.arange(tokens * 5, dtype=torch.int32).view(tokens, 5) % 11 - 7
    return lambda make: ops.Angles(batch, make.randn(2, 5), (0.9, 1.3), 50, make.blank(tokens, 2, 5), shifts=shifts)
