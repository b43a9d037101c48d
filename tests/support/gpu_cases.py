"""Strategies that draw a way to build each operation, in a given type. Outputs start as NaN."""

import torch
from hypothesis import strategies as st

from specloom.kernels import ops
from specloom.kernels.batch import NONE, PAGE_SIZE, Span
from specloom.kernels.layouts import Joined, Packed
from specloom.kernels.schemes import BITS, SCALE_TYPES, Scheme
from support.kernels import (
    activations,
    channel_delta_rules,
    channel_scans,
    convolutions,
    delta_rules,
    make_batch,
    paged_batch,
    scans,
    sizes,
)
from support.packed import SCHEMES, random_rows

flags, few, scales = st.booleans(), st.integers(1, 5), st.sampled_from([1.0, -0.3, 2.5])
widths = sizes(70) | st.just(1100)


@st.composite
def schemes(draw):
    """Any that can be built, and not only those of today's formats."""
    code, scale = draw(st.sampled_from(list(BITS))), draw(st.sampled_from(list(SCALE_TYPES)))
    outer = draw(st.sampled_from(["row", "span"] if scale in ("int8", "uint4", "odd4") else [None, "row", "span"]))
    outer = None if scale == "e8m0" else outer
    group = draw(st.sampled_from([16, 32, 64, 256] if outer == "span" else [0, 16, 32, 48, 128, 320]))
    offset = draw(st.sampled_from(["", "zeros", "minima"])) if code.startswith("int") else ""
    holds_minima = outer == "span" or (outer is None and "float" in scale)
    return Scheme(code, group, scale, offset == "zeros", outer, offset == "minima" and holds_minima)


storages = schemes() | st.sampled_from([torch.float32, torch.bfloat16, torch.float16])


def weight(make, count, rows, columns, dtype, storage=None):
    """Packed rows lie among bytes that are NaN as any kind of float, and are aligned only to a word."""
    if not isinstance(storage, Scheme):
        return make.weight(count, rows, columns, storage or dtype)
    margin, size = int(make.sliced), storage.row_bytes(columns)
    whole = torch.full((count, rows + 2 * margin, size + 12 * margin), 255, dtype=torch.uint8)
    data = whole[:, margin : margin + rows, 4 * margin : 4 * margin + size]
    data.copy_(random_rows(storage, count * rows, columns, make.generator).view(data.shape))
    return Packed(data, columns, storage, dtype)


@st.composite
def adds(draw, dtype):
    rows, width, two_inputs, target = draw(sizes(20)), draw(widths), draw(flags), draw(st.integers(0, 2))
    x_scale, y_scale = draw(scales), draw(scales)

    def build(make):
        x, y, out = make.randn(rows, width), make.randn(rows, width), make.blank(rows, width)
        return ops.Add(x, y if two_inputs else None, (out, x, y)[target], x_scale, y_scale)

    return build


@st.composite
def limits(draw, dtype):
    rows, width, bound, soft = draw(few), draw(widths), draw(st.sampled_from([0.5, 3.0, 5000.0])), draw(flags)
    return lambda make: ops.Limit(make.randn(rows, width, scale=3), bound, soft)


@st.composite
def activates(draw, dtype):
    activation, rows, groups, run = draw(activations), draw(few), draw(sizes(40)), draw(st.just(1) | sizes(40))
    gated, in_place = draw(flags), draw(flags)

    def build(make):
        x, y = make.randn(rows, groups, scale=2), make.maybe(gated, rows, groups * run)
        full = x if y is None else y
        return ops.Activate(activation, x, y, full if in_place else make.blank(*full.shape))

    return build


@st.composite
def look_ups(draw, dtype, storage=None):
    tokens, count, width, offset = draw(sizes(20)), draw(sizes(70)), draw(widths), draw(st.integers(0, 2))
    scale, accumulate = draw(scales), draw(flags)

    def build(make):
        table, out = weight(make, 1, count + offset, width, dtype, storage), (make.randn if accumulate else make.blank)
        return [
            ops.Embed(table, make.indices(count, tokens), out(tokens, width), scale, offset, accumulate),
            ops.Gather(make.randn(count, width), make.indices(count, tokens), make.blank(tokens, width)),
        ]

    return build


@st.composite
def reorders(draw, dtype):
    rows, width = draw(sizes(20)), draw(widths)
    return lambda make: ops.Reorder(
        make.randn(rows, width), torch.randperm(width, generator=make.generator).int(), make.blank(rows, width)
    )


def linear(dtype, tokens, count, rows, columns, biased, storage=None):
    return lambda make: ops.Linear(
        make.randn(tokens, count, columns),
        weight(make, count, rows, columns, dtype, storage),
        make.maybe(biased, count, rows),
        make.blank(tokens, count, rows),
    )


def linears(dtype):
    return st.builds(linear, st.just(dtype), sizes(9), few, sizes(40), sizes(40), flags)


def stored_linears(dtype):
    """Those that torch cannot do."""
    tokens, other = st.just(1) | sizes(128), storages.filter(lambda storage: storage != dtype)
    return st.builds(linear, st.just(dtype), tokens, st.integers(1, 2), sizes(70), sizes(520), flags, other)


@st.composite
def norms(draw, dtype):
    rows, groups, width, gating = draw(few), draw(few), draw(sizes(130) | st.just(2100)), draw(st.none() | activations)
    weighted, biased, shared, center, gate_first, in_place = (draw(flags) for _ in range(6))

    def build(make):
        x, gate = make.randn(rows, groups, width).add_(0.5), make.maybe(bool(gating), rows, groups, width)
        weight, bias = (
            make.randn(1 if shared else groups, width).expand(groups, width) if wanted else None
            for wanted in (weighted, biased)
        )
        out = x if in_place else make.blank(rows, groups, width)
        return ops.Norm(x, weight, bias, 0.02, out, center, gate, gating or ops.Activation(), gate_first)

    return build


@st.composite
def residual_norms(draw, dtype):
    rows, width, x_scale, y_scale = draw(sizes(20)), draw(widths), draw(scales), draw(scales)
    center, target = draw(flags), draw(st.integers(0, 2))

    def build(make):
        stream, branch = make.randn(rows, width), make.randn(rows, width)
        out = (make.blank(rows, width), stream, branch)[target]
        norm = ops.Norm(stream[:, None], make.randn(1, width), make.maybe(center, 1, width), 0.02, out[:, None], center)
        return [ops.Add(stream, branch, stream, x_scale, y_scale), norm]

    return build


@st.composite
def angles(draw, dtype):
    positions, pairs = draw(st.lists(st.sampled_from([0, 97, 98, 10**6]), min_size=1, max_size=3)), draw(sizes(40))
    batch = make_batch([Span([0] * 3, position, position + 3, {}) for position in positions])
    return lambda make: ops.Angles(
        batch, make.randn(2, pairs), (0.9, 1.3), 100, make.blank(3 * len(positions), 2, pairs)
    )


@st.composite
def rotations(draw, dtype):
    rows, heads, pairs, interleaved = draw(few), draw(few), draw(sizes(40)), draw(flags)
    return lambda make: ops.Rotate(make.randn(rows, heads, 2 * pairs), make.randn(rows, 2, pairs), interleaved)


def runs(longest):
    """(position, length) of each sequence: all short, which splits the keys, or any."""
    lengths = st.sampled_from([st.integers(1, 3), st.just(1) | sizes(longest)])
    return lengths.flatmap(lambda length: st.lists(st.tuples(st.just(0) | sizes(150), length), min_size=1, max_size=3))


def write(make, batch, count, x, dtype):
    _, heads, width = x.shape
    if dtype == torch.int8:
        pages = make.copy(torch.full((count, heads, PAGE_SIZE, width), 77, dtype=torch.int16)).to(dtype)
        return ops.WritePages(batch, batch.page_tables[None], x, pages, make.blank(count, heads, PAGE_SIZE))
    return ops.WritePages(batch, batch.page_tables[None], x, make.blank(count, heads, PAGE_SIZE, width, dtype=dtype))


@st.composite
def writes(draw, dtype):
    (batch, count), heads, width = paged_batch(draw(runs(40))), draw(st.integers(1, 3)), draw(sizes(40))
    stored = draw(st.sampled_from([dtype, torch.int8]))

    def build(make):
        x = make.randn(batch.shape.tokens, heads, width)
        x[0, 0] = 0
        return write(make, batch, count, x, stored)

    return build


@st.composite
def preparations(draw, dtype, stored=None):
    (batch, count), kv_heads, group = paged_batch(draw(runs(20))), draw(st.integers(1, 3)), draw(st.integers(1, 3))
    width, value_width, interleaved, shared = draw(sizes(70)) + 1, draw(sizes(40)), draw(flags), draw(flags)
    normed, rotated = draw(st.sampled_from([(True, True), (True, False), (False, True)]))
    pairs, rows = draw(st.just(width // 2) | st.integers(1, width // 2)), batch.shape.tokens
    queries_last = draw(flags)

    def build(make):
        parts = [kv_heads * group * width, kv_heads * width, kv_heads * value_width]
        q, k, v = make.randn(rows, sum(parts)).split(parts, dim=1)
        q, k, v = q.unflatten(1, (-1, width)), k.unflatten(1, (-1, width)), v.unflatten(1, (-1, value_width))
        listed, turns = [], make.blank(rows, 2, pairs)
        for x in (q, k) if normed else ():
            listed.append(
                ops.Norm(x, make.randn(1 if shared else x.shape[1], width).expand(x.shape[1:]), None, 0.02, x)
            )
        if rotated:
            listed.append(ops.Angles(batch, make.randn(2, pairs), (0.9, 1.3), 100, turns))
            listed += [ops.Rotate(x[..., : 2 * pairs], turns, interleaved) for x in (q, k)]
        listed += [write(make, batch, count, x, stored or dtype) for x in (k, v)]
        if queries_last:
            listed.sort(key=lambda op: hasattr(op, "x") and op.x.data_ptr() == q.data_ptr())
        return listed

    return build


def attention(dtype, spans, heads, widths, window=None, chunk=None, options=()):
    """Pages hold NaN wherever no visible key was written."""
    batch, count = paged_batch(spans, window)
    (kv_heads, group), (key_width, value_width), table = heads, widths, batch.page_tables[window]

    def written(make, width):
        pages, scales = make.blank(count, kv_heads, PAGE_SIZE, width, dtype=dtype), None
        for sequence, (position, length) in enumerate(spans):
            oldest = max(0, position - window + 1 if window else 0, position // chunk * chunk if chunk else 0)
            seen = torch.arange(oldest, position + length)
            values = torch.randn(len(seen), kv_heads, width, generator=make.generator)
            pages[table[sequence, seen // PAGE_SIZE], :, seen % PAGE_SIZE] = values.to(dtype)
        if "int8" in options:
            scales = make.copy(pages.float().abs().amax(-1) / 127)
            pages = (pages / scales[..., None]).nan_to_num(99).round().to(torch.int8)
        return pages, scales

    def build(make):
        rows, (keys, key_scales) = batch.shape.tokens, written(make, key_width)
        values, value_scales = (
            (keys[..., :value_width], key_scales) if "shared" in options else written(make, value_width)
        )
        op = ops.Attend(
            batch,
            table,
            make.randn(rows, kv_heads * group, key_width),
            keys,
            values,
            make.blank(rows, kv_heads * group, values.shape[-1]),
            2 * key_width**-0.5,
            window,
            chunk,
            1.5 if "soft_cap" in options else None,
            make.randn(kv_heads * group, scale=0.1) if {"slopes", "rounded"} & set(options) else None,
            make.maybe("sinks" in options, kv_heads * group),
            key_scales,
            value_scales,
        )
        return ops.AttendRounded(**vars(op), slope_scale=0.7) if "rounded" in options else op

    return build


def attentions(dtype):
    return st.builds(
        attention,
        st.just(dtype),
        runs(40),
        st.tuples(st.integers(1, 2), st.sampled_from([1, 2, 3, 7])),
        st.tuples(sizes(70), sizes(70)),
        st.none() | sizes(70),
        st.none() | sizes(70),
        st.sets(st.sampled_from(["soft_cap", "slopes", "rounded", "sinks", "shared", "int8"])),
    )


@st.composite
def routes(draw, dtype):
    tokens, groups, size = draw(sizes(9)), draw(st.integers(1, 4)), draw(sizes(20))
    top_groups, group_best = draw(st.integers(1, groups)), draw(st.integers(1, min(size, 3)))
    k, biased = draw(st.integers(1, min(8, size * top_groups))), draw(flags)
    scoring, renormalize = draw(st.sampled_from(["softmax", "sigmoid"])), draw(flags)
    eps, scale, experts = draw(st.sampled_from([1e-20, 0.1])), draw(st.sampled_from([1.0, 2.5])), groups * size

    def build(make):
        # They differ in every type, since a tie may fall either way.
        logits = make.copy(torch.rand(tokens, experts, generator=make.generator).argsort(1) / 16 - 1.03125)
        ids, weights, bias = (
            make.blank(tokens, k, dtype=torch.int32),
            make.blank(tokens, k),
            make.maybe(biased, experts),
        )
        return ops.Route(logits, ids, weights, scoring, bias, groups, top_groups, group_best, renormalize, eps, scale)

    return build


def mixture(dtype, tokens, k, hidden, width, count, slots, activation, options=(), stored=(None, None)):
    """`stored` has the storage of the first stack and of the last. With a third between them, gate and up differ."""
    up_rows, accumulate = width * (1 + ("gated" in options)), "accumulate" in options

    def first_stack(make):
        if len(stored) == 3 and "gated" in options:
            return Joined([weight(make, count, width, hidden, dtype, storage) for storage in stored[:2]])
        return weight(make, count, up_rows, hidden, dtype, stored[0])

    return lambda make: ops.Experts(
        make.randn(tokens, hidden),
        make.indices(len(slots), tokens, k),
        make.randn(tokens, k, scale=0.5),
        torch.tensor(slots, dtype=torch.int32),
        first_stack(make),
        make.maybe("biased" in options, count, up_rows),
        weight(make, count, hidden, width, dtype, stored[-1]),
        make.maybe("biased" in options, count, hidden),
        activation,
        make.blank(tokens * k, up_rows),
        make.blank(tokens * k, hidden),
        (make.randn if accumulate else make.blank)(tokens, hidden),
        "weight_input" in options,
        accumulate,
    )


@st.composite
def mixtures(draw, dtype, stored=(None, None)):
    experts, count = draw(st.sampled_from([1, 2, 5, 17])), draw(few)
    tokens, k = draw(st.just(1) | sizes(20)), draw(st.integers(1, 4))
    slots = draw(st.lists(st.integers(0, count - 1) | st.just(NONE), min_size=experts, max_size=experts))
    options = draw(st.sets(st.sampled_from(["gated", "biased", "weight_input", "accumulate"])))
    return mixture(
        dtype, tokens, k, draw(sizes(140)), draw(sizes(50)), count, slots, draw(activations), options, stored
    )


def stored_look_ups(dtype):
    return storages.flatmap(lambda storage: look_ups(dtype, storage))


def stored_mixtures(dtype):
    return st.lists(storages, min_size=2, max_size=3).flatmap(lambda stored: mixtures(dtype, stored))


# Each has its strategy, its tolerance in float32, and how many roundings a 16-bit result may be off by.
OPERATIONS = {
    "add": (adds, 1e-6, 1),
    "limit": (limits, 2e-6, 1),
    "activate": (activates, 5e-6, 1),
    "look_up": (look_ups, 1e-6, 1),
    "stored_look_up": (stored_look_ups, 1e-6, 1),
    "reorder": (reorders, 0, 0),
    "linear": (linears, 2e-5, 4),
    "stored_linear": (stored_linears, 2e-5, 4),
    "norm": (norms, 2e-5, 1),
    "residual_norm": (residual_norms, 2e-5, 3),
    "angles": (angles, 1e-6, 0),
    "rotate": (rotations, 2e-6, 1),
    "write_pages": (writes, 0, 0),
    "preparation": (preparations, 2e-5, 6),
    "attend": (attentions, 2e-5, 4),
    "experts": (mixtures, 1e-4, 8),
    "stored_experts": (stored_mixtures, 1e-4, 8),
    "convolve": (lambda dtype: convolutions(), 5e-5, 1),
    "delta_rule": (lambda dtype: delta_rules(), 5e-5, 6),
    "scan": (lambda dtype: scans(), 5e-5, 1),
    "channel_delta_rule": (lambda dtype: channel_delta_rules(longest=5), 5e-5, 1),
    "channel_scan": (lambda dtype: channel_scans(longest=5), 5e-5, 1),
}
# Each has its type, the arguments of `linear`, and its count of launches on four processors.
LINEAR_EDGES = {
    "short": (torch.bfloat16, (1, 1, 70, 100, True, SCHEMES["q5_0"]), 1),
    "short_split": (torch.float32, (16, 2, 70, 520, True, SCHEMES["q6_k"]), 2),
    "middle_split": (torch.float16, (70, 1, 33, 300, False, SCHEMES["awq"]), 2),
    "tall": (torch.bfloat16, (131, 1, 131, 100, True, SCHEMES["nvfp4"]), 1),
    "float32_router": (torch.bfloat16, (3, 1, 20, 130, True, torch.float32), 2),
    "other_half": (torch.float16, (2, 1, 20, 40, False, torch.bfloat16), 1),
}
ATTENTION_EDGES = {
    "split": (torch.bfloat16, ([(700, 1)], (1, 7), (128, 128), None, None, {"sinks", "int8"})),
    "empty_splits": (torch.float32, ([(1, 1), (200, 2)], (1, 2), (8, 8), None, None, {"soft_cap"})),
    "window": (torch.float16, ([(200, 40)], (1, 2), (24, 40), 20, None, {"slopes", "sinks", "int8"})),
    "wide_group": (torch.float32, ([(300, 1)], (1, 33), (24, 20), 100, None, {"rounded", "shared", "int8"})),
    "wide_heads": (torch.bfloat16, ([(0, 70), (90, 1)], (1, 2), (256, 256), None, 48)),
    "latent": (torch.bfloat16, ([(40, 1)], (1, 4), (576, 512), None, None, {"shared"})),
    "many_sequences": (torch.float32, ([(3, 1)] * 66, (1, 1), (8, 8))),
}
