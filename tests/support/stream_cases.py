"""Strategies that draw a way to build each operation on several streams."""

from hypothesis import strategies as st

from specloom.kernels import ops
from support.kernels import sizes

flags = st.booleans()
counts = st.sampled_from([1, 2, 3, 4, 5, ops.MAX_STREAMS])
widths = sizes(70) | st.just(1100)
epsilons = st.sampled_from([0.0, 1e-6, 0.03])


@st.composite
def projections(draw, tokens):
    rows, height, width, eps = draw(tokens), draw(sizes(35)), draw(widths), draw(epsilons)
    return lambda make: ops.ProjectStreams(
        make.randn(rows, width), make.randn(height, width, scale=width**-0.5), eps, make.blank(rows, height)
    )


@st.composite
def weighings(draw, tokens):
    rows, count, parts = draw(tokens), draw(counts), draw(st.sampled_from([3, 2, 1]))
    numbers = draw(st.tuples(epsilons, st.sampled_from([2.0, 0.6]), epsilons, st.sampled_from([1, 2, 7])))
    columns = sum((count, count, count * count)[:parts])
    return lambda make: ops.WeighStreams(
        make.randn(rows, columns, scale=3),
        make.randn(parts),
        make.randn(columns),
        make.blank(rows, columns),
        count,
        *numbers,
    )


@st.composite
def sums(draw, tokens):
    rows, count, width, weighted = draw(tokens), draw(counts), draw(widths), draw(flags)
    return lambda make: ops.SumStreams(
        make.randn(rows, count, width), make.maybe(weighted, rows, count), make.blank(rows, width), 0.3
    )


@st.composite
def mixes(draw, tokens):
    rows, count, width = draw(tokens), draw(counts), draw(widths)
    keep, mixed, added = draw(flags), draw(flags), draw(flags)
    return lambda make: ops.MixStreams(
        make.randn(rows, count, width),
        keep,
        make.maybe(mixed, rows, count, count),
        make.maybe(added, rows, width),
        make.maybe(added, rows, count),
    )


CASES = {"project": projections, "weigh": weighings, "sum": sums, "mix": mixes}
