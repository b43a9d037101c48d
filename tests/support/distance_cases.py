"""Attention with a bias for each distance and a sink for each query, and activations with soft caps."""

from hypothesis import strategies as st

from specloom.kernels import ops
from specloom.kernels.batch import PAGE_SIZE
from support.kernels import paged_batch


@st.composite
def biased_attentions(draw):
    batch, pages = paged_batch(draw(st.sampled_from([[(70, 1), (0, 1)], [(3, 37), (20, 2)]])))
    tokens = batch.shape.tokens
    extent = draw(st.sampled_from([5, 1, 60]))
    window = draw(st.sampled_from([None, 19]))

    def build(make):
        q = make.randn(tokens, 4, 10)
        keys = make.randn(pages, 2, PAGE_SIZE, 10)
        values = make.randn(pages, 2, PAGE_SIZE, 10)
        own = {"distance_bias": make.randn(tokens, 4, extent), "row_sinks": make.randn(tokens, 4)}
        return ops.Attend(
            batch, batch.page_tables[None], q, keys, values, make.blank(tokens, 4, 10), 0.3, window, **own
        )

    return build


@st.composite
def capped_activations(draw):
    caps = st.sampled_from([0.7, None])
    activation = ops.Activation(
        "silu", limit=draw(st.sampled_from([None, 0.5])), silu_cap=draw(caps), up_cap=draw(caps)
    )
    return lambda make: ops.Activate(activation, make.randn(2, 21), make.randn(2, 21), make.blank(2, 21))
