"""Random cases of the operations on compressed keys. Whatever they must not read is NaN."""

from dataclasses import replace

import torch
from hypothesis import strategies as st

from specloom.kernels import ops
from specloom.kernels.batch import NONE, PAGE_SIZE
from support.kernels import paged_batch, sizes

BLOCKS = st.sampled_from([4, 1, 3, 7, 16, 20, 128])


def runs(longest):
    return st.lists(st.tuples(st.integers(0, 300), st.integers(1, longest)), min_size=1, max_size=3)


def filled_pages(make, batch, table, count, heads, depth, width, dtype, positions_of):
    """Pages and their scales, with numbers only at `positions_of(first, end)` of each sequence's run."""
    pages = make.blank(count, heads, depth, width, dtype=dtype)
    scales = make.blank(count, heads, depth) if dtype == torch.int8 else None
    for own, start, end in zip(table.long(), batch.starts[:-1], batch.starts[1:], strict=True):
        held = torch.tensor(positions_of(int(batch.positions[start]), int(batch.positions[end - 1]) + 1)).long()
        where = own[held // PAGE_SIZE], slice(None), held % PAGE_SIZE * depth // PAGE_SIZE
        values = torch.randn(len(held), heads, width, generator=make.generator)
        if scales is not None:
            scales[where] = (0.5 + torch.rand(len(held), heads, generator=make.generator)) / 40
            values = (40 * values).clamp(-127, 127)
        pages[where] = values.to(dtype)
    return pages, scales


def in_window(window):
    return lambda first, end: range(max(0, first - window + 1), end)


@st.composite
def compressions(draw, dtype, longest):
    block = draw(BLOCKS)
    series = draw(st.integers(1, 2))
    width = draw(sizes(140))
    span = series * block
    ending = (draw(st.integers(1, 3)) * block - 1, 1)
    batch, count = paged_batch([*draw(runs(longest)), ending], span)
    table = batch.page_tables[span]

    def build(make):
        pages = filled_pages(make, batch, table, count, 2 * series, PAGE_SIZE, width, dtype, in_window(span))
        return ops.Compress(
            batch, table, *pages, make.randn(block, series, width), make.blank(batch.shape.tokens, width)
        )

    return build


@st.composite
def writes(draw, dtype, longest):
    block = draw(BLOCKS)
    width = draw(sizes(70))
    batch, count = paged_batch([*draw(runs(longest)), (2 * block - 1, 1)])

    def build(make):
        table = batch.page_tables[None]
        pages = filled_pages(make, batch, table, count, 1, ops.blocks_per_page(block), width, dtype, lambda *_: [])
        return ops.WriteBlocks(batch, table, make.randn(batch.shape.tokens, width), *pages, block)

    return build


@st.composite
def attentions(draw, dtype, longest):
    block = draw(BLOCKS)
    window = draw(st.sampled_from([5, 1, 16, 70]))
    heads = draw(st.sampled_from([3, 1, 17, 40]))
    width = draw(sizes(40))
    choices = draw(st.sampled_from([None, 1, 6, 60]))
    sinks = draw(st.booleans())
    spans = draw(runs(longest))
    batch, count = paged_batch(spans, window)
    table = batch.page_tables[window]
    block_table = paged_batch(spans)[0].page_tables[None]
    rows = batch.shape.tokens

    def block_ends(first, end):
        return range(block - 1, end, block)

    def build(make):
        keys = filled_pages(make, batch, table, count, 1, PAGE_SIZE, width, dtype, in_window(window))
        blocks = filled_pages(make, batch, block_table, count, 1, ops.blocks_per_page(block), width, dtype, block_ends)
        q = make.randn(rows, heads, width)
        sink = make.maybe(sinks, heads)
        out = make.blank(rows, heads, width)
        op = ops.AttendCompressed(batch, table, q, *keys, window, block_table, *blocks, block, None, sink, 0.3, out)
        if choices is None:
            return op
        # Distinct numbers from NONE up, of which some are not complete.
        order = torch.rand(rows, max(choices, 300 // block), generator=make.generator).argsort() + NONE
        return replace(op, chosen=make.copy(order[:, :choices].int()))

    return build


CASES = {"compress": compressions, "write": writes, "attend": attentions}
