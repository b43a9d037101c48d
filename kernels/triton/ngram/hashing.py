"""Hashing n-grams. States are saved by a second launch, since a sequence may save over its own source."""

from typing import Any

import torch
import triton.language as tl
from triton import cdiv, next_power_of_2

from specloom.kernels import ops
from specloom.kernels.triton.calls import Call, Calls, Target, kernel, view
from specloom.kernels.triton.common import NONE, at, inline, next_save, unless_none

TOKENS = 16  # a program


@inline
def _multiplier(multipliers, back: tl.constexpr):
    halves = multipliers[0] + back * multipliers[1]
    return (tl.load(halves + 1).to(tl.int64) << 32) | tl.load(halves).to(tl.uint32, bitcast=True).to(tl.int64)


@kernel
def _hash_ngrams(
    out, rows, ids, multipliers, sizes, offsets, state, sequence_of, starts, source_slots,
    BOUNDARY: tl.constexpr, PAST: tl.constexpr, HEADS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    head = tl.arange(0, COLUMNS)[None, :]
    inside = row < rows
    sequence = tl.load(sequence_of + row, inside, other=0)
    offset = row - tl.load(starts + sequence)  # within its run
    source = tl.load(source_slots + sequence)

    hashes = tl.load(ids + row, inside, other=0).to(tl.int64) * _multiplier(multipliers, 0)
    cut = row < 0
    for back in tl.static_range(1, PAST + 1):
        in_run = offset >= back
        in_state = inside & (offset < back) & (source != NONE)
        stored = tl.load(at(state, source) + (PAST + offset - back), in_state, other=0.0).to(tl.int32) + BOUNDARY
        earlier = tl.where(in_run, tl.load(ids + row - back, inside & in_run, other=0), stored)
        cut = cut | (earlier == BOUNDARY)
        hashes = hashes ^ (tl.where(cut, BOUNDARY, earlier).to(tl.int64) * _multiplier(multipliers, back))
        size = tl.load(sizes[0] + (back - 1) * sizes[1] + head, head < HEADS, other=1).to(tl.int64)
        first = tl.load(offsets[0] + (back - 1) * offsets[1] + head, head < HEADS, other=0)
        rest = hashes % size  # it has the sign of the hash
        bucket = tl.where(rest < 0, rest + size, rest).to(tl.int32)
        tl.store(at(out, row) + (back - 1) * out[2] + head, first + bucket, inside & (head < HEADS))


@inline
def _store_tokens(state, slot, stored, ids, length, BOUNDARY: tl.constexpr, PAST: tl.constexpr):
    """The state after `length` of `ids`. Its older entries come from `stored`."""
    entry = tl.arange(0, stored.shape[0])
    row = length - PAST + entry
    older = tl.sum(tl.where(row[:, None] + PAST == entry[None, :], stored[None, :], 0.0), 1)
    newer = tl.load(ids + row, (entry < PAST) & (row >= 0), other=0) - BOUNDARY
    tl.debug_barrier()  # after every thread's reads of the source, and its earlier writes to this slot
    tl.store(at(state, slot) + entry, tl.where(row >= 0, newer.to(tl.float32), older), entry < PAST)


@kernel
def _save_tokens(
    state, ids, starts, source_slots, target_slots, save_slots,
    BOUNDARY: tl.constexpr, PAST: tl.constexpr, ENTRIES: tl.constexpr,
):  # fmt: skip
    sequence = tl.program_id(0)
    start = tl.load(starts + sequence)
    end = tl.load(starts + sequence + 1)
    source = tl.load(source_slots + sequence)
    entry = tl.arange(0, ENTRIES)
    stored = tl.load(at(state, source) + entry, unless_none(source, entry < PAST), other=0.0)
    saved = next_save(save_slots, start, end)
    while saved < end:
        _store_tokens(state, tl.load(save_slots + saved), stored, ids + start, saved + 1 - start, BOUNDARY, PAST)
        saved = next_save(save_slots, saved + 1, end)
    target = tl.load(target_slots + sequence)
    if target != NONE:
        _store_tokens(state, target, stored, ids + start, end - start, BOUNDARY, PAST)


def hash_ngrams(op: ops.HashNgrams, target: Target) -> Calls:
    batch = op.batch
    tokens, past, heads = op.rows.shape
    hashing = Call(
        _hash_ngrams,
        (cdiv(tokens, TOKENS),),
        view(op.rows),
        tokens,
        op.ids,
        *map(view, (op.multipliers, op.sizes, op.offsets, op.state)),
        batch.sequence_of,
        batch.starts,
        batch.source_slots,
        BOUNDARY=op.boundary,
        PAST=past,
        HEADS=heads,
        ROWS=TOKENS,
        COLUMNS=next_power_of_2(heads),
    )
    saving = Call(
        _save_tokens,
        (batch.shape.sequences,),
        view(op.state),
        op.ids,
        batch.starts,
        batch.source_slots,
        batch.target_slots,
        batch.save_slots,
        BOUNDARY=op.boundary,
        PAST=past,
        ENTRIES=next_power_of_2(past),
    )
    return [hashing, saving]


def sample(op: ops.HashNgrams, sample: Any) -> dict[str, Any]:
    """A state holds whole numbers, and `rows` is a result."""
    state = sample.random(torch.float32, sample.batch.bounds.slots, op.state.shape[1]).mul_(4).round_()
    rows = op.rows.new_zeros(sample.batch.shape.tokens, *op.rows.shape[1:])
    sample.results += [state, rows]
    return {"state": state, "rows": rows}
