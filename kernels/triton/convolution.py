"""The causal convolution and its window of earlier inputs.

A tile is at least as tall as the window, so only a sequence's first tile needs the stored one. That tile alone
reads the source slot and writes the others, which lets them be the same slot.
"""

import triton.language as tl
from triton import cdiv, next_power_of_2

from specloom.kernels import ops
from specloom.kernels.triton.calls import (
    Call,
    Calls,
    Target,
    activation_constants,
    kernel,
    ragged_tiles,
    short_runs,
    view,
)
from specloom.kernels.triton.common import NONE, activated, at, at2, find_tile, get, inline, next_save, put, unless_none


@inline
def _store_window(state, slot, stored, x, start, length, channel, CHANNELS: tl.constexpr, PAST: tl.constexpr):
    """The window after `length` rows. Its older entries come from `stored`: the source may be overwritten by now."""
    entry = tl.arange(0, stored.shape[0])[:, None]
    inside = (entry < PAST) & (channel < CHANNELS)
    row = length - PAST + entry
    window = get(at(x, start + row) + channel, inside & (row >= 0))
    for old in tl.static_range(1, PAST):
        window = tl.where(row + PAST == old, tl.sum(tl.where(entry == old, stored, 0.0), 0, keep_dims=True), window)
    tl.debug_barrier()  # after every thread's reads of the source, and its earlier writes to this slot
    tl.store(at2(state, slot, entry) + channel, window, inside)


@kernel
def _convolve(
    out, x, weight, bias, state, starts, sequences, source_slots, target_slots, save_slots,
    CHANNELS: tl.constexpr, PAST: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, ENTRIES: tl.constexpr,
    FUNCTION: tl.constexpr, SLOPE: tl.constexpr, LIMIT: tl.constexpr,
):  # fmt: skip
    sequence, start, end, first_row = find_tile(starts, sequences, tl.program_id(0), ROWS, 1)
    row = first_row + tl.arange(0, ROWS)[:, None]
    channel = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (start + row < end) & (channel < CHANNELS)
    source = tl.load(source_slots + sequence)

    total = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    for tap in tl.static_range(PAST + 1):
        read = row - PAST + tap
        values = get(at(x, start + read) + channel, inside & (read >= 0))
        if tap < PAST:
            values += get(at2(state, source, read + PAST) + channel, unless_none(source, inside & (read < 0)))
        total += values * get(weight[0] + tap * weight[1] + channel, channel < CHANNELS)
    if bias is not None:
        total += get(bias + channel, channel < CHANNELS)
    put(at(out, start + row) + channel, activated(total, FUNCTION, SLOPE, LIMIT), inside)

    if PAST > 0:  # noqa: SIM102 (this test is made when compiling, and the next when running)
        if first_row == 0:
            entry = tl.arange(0, ENTRIES)[:, None]
            stored = get(
                at2(state, source, entry) + channel, unless_none(source, (entry < PAST) & (channel < CHANNELS))
            )
            saved = next_save(save_slots, start, end)
            while saved < end:
                slot = tl.load(save_slots + saved)
                _store_window(state, slot, stored, x, start, saved + 1 - start, channel, CHANNELS, PAST)
                saved = next_save(save_slots, saved + 1, end)
            target = tl.load(target_slots + sequence)
            if target != NONE:
                _store_window(state, target, stored, x, start, end - start, channel, CHANNELS, PAST)


def convolve(op: ops.Convolve, target: Target) -> Calls:
    batch = op.batch
    taps, channels = op.weight.shape
    entries = next_power_of_2(max(taps - 1, 1))
    decoding = short_runs(batch.shape)
    height = max(entries, 4 if decoding else 16)
    columns = min(256 if decoding else 128, next_power_of_2(channels))
    call = Call(
        _convolve,
        (ragged_tiles(batch.shape, height), cdiv(channels, columns)),
        *map(view, (op.out, op.x, op.weight)),
        op.bias,
        view(op.state),
        batch.starts,
        batch.shape.sequences,
        batch.source_slots,
        batch.target_slots,
        batch.save_slots,
        CHANNELS=channels,
        PAST=taps - 1,
        ROWS=height,
        COLUMNS=columns,
        ENTRIES=entries,
        **activation_constants(op.activation),
    )
    return [call]
