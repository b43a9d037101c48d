"""Cases for the operations of sparse and latent attention. Every backend's tests draw them."""

import torch
from hypothesis import strategies as st

from specloom.kernels import ops
from specloom.kernels.batch import PAGE_SIZE
from specloom.kernels.reference.sparse import top_blocks
from support.kernels import paged_batch, sizes

BLOCKS = st.sampled_from([1, 2, 3, 4, 20, 70])


def runs(context, rows):
    return st.lists(st.tuples(st.just(0) | sizes(context), st.just(1) | st.integers(1, rows)), min_size=1, max_size=3)


def written(make, batch, count, heads, width, dtype, step=1, depth=PAGE_SIZE):
    """Pages and their scales. Only every `step`th position of each sequence holds numbers."""
    pages = make.blank(count, heads, depth, width, dtype=dtype)
    scales = make.blank(count, heads, depth) if dtype == torch.int8 else None
    for table, end in zip(batch.page_tables[None], batch.starts[1:], strict=True):
        seen = torch.arange(int(batch.positions[end - 1]) + 1)[step - 1 :: step]
        values = torch.randn(len(seen), heads, width, generator=make.generator)
        where = table[seen // PAGE_SIZE], slice(None), seen % PAGE_SIZE * depth // PAGE_SIZE
        if scales is not None:
            scales[where] = values.abs().amax(-1) / 127
            values = (values / scales[where][..., None]).round()
        pages[where] = values.to(dtype)
    return pages, scales


def activations(make, dtype, *shape, scale=1.0):
    return make.copy((scale * torch.randn(shape, generator=make.generator)).to(dtype))


def room(batch, block):
    return int(batch.positions.max()) // block + 1


@st.composite
def poolings(draw, dtype, pages_dtype, context, rows):
    batch, count = paged_batch(draw(runs(context, rows)))
    block = draw(BLOCKS)
    width = draw(sizes(40))
    gated = draw(st.booleans())

    def build(make):
        pages, scales = written(make, batch, count, 1 + gated, width, pages_dtype)
        out = make.blank(batch.shape.tokens, width, dtype=dtype)
        return ops.PoolPages(batch, batch.page_tables[None], pages, out, block, make.maybe(gated, width, block), scales)

    return build


@st.composite
def scorings(draw, dtype, pages_dtype, context, rows):
    batch, count = paged_batch(draw(runs(context, rows)))
    block = draw(BLOCKS)
    width = draw(sizes(40))
    groups = draw(st.integers(1, 2))
    heads = groups * draw(st.sampled_from([1, 3, 19]))
    pooled, rectified, weighted, shallow = (draw(st.booleans()) for _ in range(4))
    step = block if pooled else 1
    depth = -(-PAGE_SIZE // step) if shallow else PAGE_SIZE
    tokens = batch.shape.tokens

    def build(make):
        keys, scales = written(make, batch, count, 1, width, pages_dtype, step, depth)
        return ops.ScorePages(
            batch.page_tables[None],
            batch.sequence_of,
            batch.positions,
            activations(make, dtype, tokens, heads, width, scale=width**-0.5),
            keys,
            make.blank(tokens, groups, room(batch, block)),
            block,
            pooled,
            rectified,
            activations(make, dtype, tokens, heads) if weighted else None,
            scales,
        )

    return build


@st.composite
def top_choices(draw, dtype, pages_dtype, context, rows):
    batch, _ = paged_batch(draw(runs(context, rows)))
    block = draw(st.just(1) | BLOCKS)
    groups = draw(st.integers(1, 2))
    count = draw(st.integers(1, 5) | sizes(70))
    local = draw(st.integers(0, min(2, count)))
    pooled = draw(st.booleans())
    tail = pooled and draw(st.booleans())
    kind = draw(st.sampled_from(["distinct", "tied", "close", "not finite"]))

    def build(make):
        scores = make.randn(batch.shape.tokens, groups, room(batch, block))
        if kind == "tied":
            scores.round_()  # to both 0 and -0
        elif kind == "close":
            scores.mul_(1e-6).sub_(1)
        elif kind == "not finite":
            scores.copy_(scores.round() / scores.roll(1).round())
        out = make.blank(len(scores), groups, count + tail, dtype=torch.int32)
        return ops.TopBlocks(batch.positions, scores, out, count, block, pooled, local, tail)

    return build


@st.composite
def chosen_attentions(draw, dtype, pages_dtype, context, rows):
    batch, count = paged_batch(draw(runs(context, rows)))
    block = draw(st.just(1) | BLOCKS)
    kv_heads = draw(st.integers(1, 2))
    groups = draw(st.sampled_from([1, kv_heads]))
    heads = kv_heads * draw(st.sampled_from([1, 3, 35, 100]))
    key_width = draw(sizes(40))
    value_width = draw(sizes(40))
    most = draw(st.integers(1, 5) | sizes(70))
    sinks = draw(st.booleans())
    tokens = batch.shape.tokens

    def build(make):
        keys, key_scales = written(make, batch, count, kv_heads, key_width, pages_dtype)
        values, value_scales = written(make, batch, count, kv_heads, value_width, pages_dtype)
        chosen = make.blank(tokens, groups, most, dtype=torch.int32)
        scores = torch.randn(tokens, groups, room(batch, block), generator=make.generator)
        top_blocks(ops.TopBlocks(batch.positions, scores, chosen, most, block))
        return ops.Attend(
            batch,
            batch.page_tables[None],
            activations(make, dtype, tokens, heads, key_width),
            keys,
            values,
            make.blank(tokens, heads, value_width, dtype=dtype),
            key_width**-0.5,
            sinks=make.maybe(sinks, heads),
            key_scales=key_scales,
            value_scales=value_scales,
            chosen=chosen,
            block=block,
        )

    return build


@st.composite
def expansions(draw, dtype, pages_dtype, context, rows):
    batch, count = paged_batch(draw(runs(context, rows)))
    rank, key_dim, value_dim = (draw(sizes(70)) for _ in range(3))
    shared = draw(st.sampled_from([0, 3, 16]))
    heads = draw(st.integers(1, 2))
    first = draw(st.integers(0, 1))
    stored = dtype if pages_dtype == torch.int8 else pages_dtype

    def build(make):
        pages, scales = written(make, batch, count, 1, rank + shared, pages_dtype)
        return ops.ExpandPages(
            batch,
            batch.page_tables[None],
            pages,
            make.weight(3, rank, key_dim, stored),
            make.weight(3, value_dim, rank, stored),
            first,
            make.blank(count, heads, PAGE_SIZE, key_dim + shared, dtype=dtype),
            make.blank(count, heads, PAGE_SIZE, value_dim, dtype=dtype),
            scales,
        )

    return build


CASES = {"expand": expansions, "pool": poolings, "score": scorings, "top": top_choices, "attend": chosen_attentions}
