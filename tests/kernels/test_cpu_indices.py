"""An index that is out of range raises, on one thread or several, and touches no memory."""

import pytest
import torch

from specloom.kernels import ops
from specloom.kernels.batch import NONE, PAGE_SIZE, Span
from support.kernels import Buffers, Setting, each_isa, eager_backend, make_batch, paged_batch, thread_count

pytestmark = each_isa


def embed(make):
    op = ops.Embed(make.weight(1, 7, 5, torch.bfloat16), make.indices(5, 3), make.blank(3, 5), offset=2)
    return op, {"token": op.ids}


def gather(make):
    op = ops.Gather(make.randn(4, 5), make.indices(4, 3), make.blank(3, 5))
    return op, {"row": op.rows}


def experts(make):
    up, down = make.weight(2, 6, 5, torch.float32), make.weight(2, 5, 3, torch.float32)
    ids, slots = torch.full((3, 2), 3, dtype=torch.int32), make.indices(2, 4)
    scratch = make.blank(6, 6), make.blank(6, 5)
    x, weights, out = make.randn(3, 5), make.randn(3, 2), make.blank(3, 5)
    op = ops.Experts(x, ids, weights, slots, up, None, down, None, ops.Activation(), *scratch, out)
    return op, {"expert": ids[-1], "expert slot": slots}


def paged(make, rows):
    batch, count = paged_batch([(17, rows)])
    table = batch.page_tables[None]
    places = {"page": table[0, :2], "position": batch.positions, "sequence": batch.sequence_of}
    places |= {"first row": batch.starts[:1], "last row": batch.starts}
    return batch, table, make.randn(rows, 2, 4), make.randn(count, 2, PAGE_SIZE, 4), places


def write_pages(make):
    *operands, places = paged(make, 3)
    return ops.WritePages(*operands), places


def attend_few(make, rows=1):
    batch, table, q, pages, places = paged(make, rows)
    return ops.Attend(batch, table, q, pages, pages, make.blank(*q.shape), 1.0), places


def attend_many(make):
    return attend_few(make, rows=40)


def slotted():
    batch = make_batch([Span([0] * 3, 0, 3, {}, 0, 1)], slots=2)
    places = {"source slot": batch.source_slots, "target slot": batch.target_slots}
    return batch, places | {"save slot": batch.save_slots, "last row": batch.starts}


def convolve(make):
    batch, places = slotted()
    x, weight, state, out = make.randn(3, 5), make.randn(4, 5), make.randn(2, 3, 5), make.blank(3, 5)
    return ops.Convolve(batch, x, weight, None, ops.Activation(), state, out), places


def delta_rule(make):
    batch, places = slotted()
    x, by_row, by_head, state = make.randn(3, 2, 5), make.randn(3, 2), make.randn(2), make.randn(2, 2, 5, 5)
    return ops.DeltaRule(batch, x, x, x, by_row, by_row, by_head, by_head, state, make.blank(3, 2, 5)), places


def scan(make):
    batch, places = slotted()
    x, by_row, by_head, state = make.randn(3, 2, 5), make.randn(3, 2), make.randn(2), make.randn(2, 2, 5, 5)
    return ops.Scan(batch, x, x, x, by_row, by_head, by_head, by_head, state, make.blank(3, 2, 5)), places


def channel_delta_rule(make):
    batch, places = slotted()
    x, rates, state = make.randn(3, 2, 5), (make.randn(2), make.randn(2, 5)), make.randn(2, 2, 5, 5)
    return ops.ChannelDeltaRule(batch, x, x, x, x, make.randn(3, 2), *rates, state, make.blank(3, 2, 5)), places


def channel_scan(make):
    batch, places = slotted()
    x, b, state = make.randn(3, 5), make.randn(3, 2), make.randn(2, 2, 5)
    return ops.ChannelScan(batch, x, b, b, x, make.randn(2, 5), make.randn(5), state, make.blank(3, 5)), places


# The nearest bad value on either side.
PAGED = {"position": (-1, 64 * PAGE_SIZE)}
SLOTS = {"source slot": (-2, 2), "target slot": (-2, 2), "save slot": (-2, 2), "last row": (-1, 4)}
CASES = {
    embed: {"token": (-3, 5)},
    gather: {"row": (-1, 4)},
    experts: {"expert": (-1, 4), "expert slot": (-2, 2)},
    write_pages: PAGED | {"page": (NONE, 3), "sequence": (-1, 1)},
    attend_few: PAGED | {"page": (NONE, 3), "first row": (-1, 2), "last row": (-1, 2)},
    attend_many: PAGED | {"page": (NONE, 5), "last row": (-1, 41)},
    convolve: SLOTS,
    delta_rule: SLOTS,
    scan: SLOTS,
    channel_delta_rule: SLOTS,
    channel_scan: SLOTS,
}


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(("build", "what"), [(build, what) for build in CASES for what in CASES[build]])
def test_a_bad_index_stops_the_launch(isa, threads, build, what):
    backend = eager_backend(isa)
    op, places = build(Buffers(backend, Setting()))
    place, reached = places[what], torch.zeros(4, 1)
    good = int(place[-1])
    launch = backend.lower([op, ops.Add(torch.ones(4, 1), None, reached)])
    with thread_count(threads):
        for bad in (*CASES[build][what], 2**31 - 1, -(2**31)):
            place[-1] = bad
            with pytest.raises(IndexError, match=rf"{what.split()[-1]} -?\d+ is outside"):
                launch()
        assert not reached.any()
        place[-1] = good
        launch()
    assert reached.all()
