"""A batch lays its spans out as the kernels expect, and refuses an index that is out of bounds."""

from dataclasses import replace

import pytest

from specloom.kernels.batch import NONE, Batch, Bounds, Shape, Span
from support.kernels import CPU

BOUNDS = Bounds(vocabulary=10, positions=40, pages={None: 6, 8: 4}, slots=3)
FIRST = Span([7, 8, 9], 30, 35, {None: [5, 0, 2], 8: [NONE, 3, 1]}, 2, 0, saves=[(1, 1)], outputs=2)
SECOND = Span([4], 0, 1, {None: [1], 8: [0]})


def filled(*spans: Span) -> Batch:
    batch = Batch(Shape.of(spans), BOUNDS, CPU)
    batch.fill(spans)
    return batch


def test_fill_lays_out_the_spans():
    batch = filled(FIRST, SECOND)
    assert batch.tokens.tolist() == [7, 8, 9, 4]
    assert batch.positions.tolist() == [30, 31, 32, 0]
    assert batch.horizons.tolist() == [35, 35, 35, 1]
    assert batch.sequence_of.tolist() == [0, 0, 0, 1]
    assert batch.save_slots.tolist() == [NONE, 1, NONE, NONE]
    assert batch.starts.tolist() == [0, 3, 4]
    assert batch.source_slots.tolist() == [2, NONE]
    assert batch.target_slots.tolist() == [0, NONE]
    assert batch.output_rows.tolist() == [1, 2, 3]
    assert batch.page_tables[None][:, :4].tolist() == [[5, 0, 2, NONE], [1, NONE, NONE, NONE]]
    assert batch.page_tables[8][:, :4].tolist() == [[NONE, 3, 1, NONE], [0, NONE, NONE, NONE]]


def test_a_refill_leaves_nothing_of_the_last():
    batch = filled(FIRST, SECOND)
    batch.fill([SECOND, FIRST])
    assert batch.save_slots.tolist() == [NONE, NONE, 1, NONE]
    assert batch.page_tables[None][0, :3].tolist() == [1, NONE, NONE]


def test_spans_of_another_shape_are_refused():
    with pytest.raises(ValueError, match="do not make a batch"):
        filled(FIRST).fill([FIRST, SECOND])


@pytest.mark.parametrize(
    ("change", "what"),
    [
        ({"tokens": [7, 8, 10]}, "token"),
        ({"tokens": [-1, 8, 9]}, "token"),
        ({"tokens": [], "outputs": 0}, "token"),
        ({"position": -1}, "position"),
        ({"position": 38}, "position"),
        ({"outputs": 4}, "count of outputs"),
        ({"source_slot": 3}, "slot"),
        ({"target_slot": -2}, "slot"),
        ({"saves": [(3, 1)]}, "saved row"),
        ({"saves": [(0, NONE)]}, "slot"),
        ({"pages": {None: [5, 0], 8: [NONE, 3, 1]}}, "page index"),
        ({"pages": {None: [5, 0, 6], 8: [NONE, 3, 1]}}, "page"),
        ({"pages": {None: [NONE, 0, 2], 8: [NONE, 3, 1]}}, "page"),
        ({"pages": {None: [5, 0, 2], 8: [NONE, NONE, 1]}}, "page"),
    ],
)
def test_a_bad_index_is_refused(change, what):
    with pytest.raises(ValueError, match=f"a {what} of this batch"):
        filled(replace(FIRST, **change), SECOND)
