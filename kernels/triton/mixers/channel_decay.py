"""The delta rule and the scan whose decay differs from channel to channel, a row at a time.

As in recurrent.py, each program holds some columns of a state in registers from the first row to the last.
"""

import triton.language as tl
from triton import cdiv, next_power_of_2

from specloom.kernels import ops
from specloom.kernels.triton.calls import Call, Calls, Target, kernel, view
from specloom.kernels.triton.common import at, at2, get, put, row_sums, sigmoid, softplus
from specloom.kernels.triton.recurrent import (
    COLUMNS,
    DEEPEST,
    inverse_length,
    load_state,
    over_states,
    runs_of,
    store_state,
    times_state,
)


@kernel
def _channel_delta_rows(
    out, q, k, v, decay, beta, log_rate, decay_bias, state, runs, FLOOR: tl.constexpr,
    GROUP: tl.constexpr, DEPTH: tl.constexpr, WIDTH: tl.constexpr, DEPTHS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    starts, source_slots, target_slots, save_slots = runs
    sequence = tl.program_id(0)
    head = tl.program_id(1)
    along = tl.arange(0, DEPTHS)
    column = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    depth = along[:, None]
    inside = (depth < DEPTH) & (column < WIDTH)
    rate = tl.exp(tl.load(log_rate + head))
    shift = get(at(decay_bias, head) + along, along < DEPTH)

    current = load_state(state, tl.load(source_slots + sequence), head, depth, column, inside)
    row = tl.load(starts + sequence)
    end = tl.load(starts + sequence + 1)
    while row < end:
        query = get(at2(q, row, head // GROUP) + along, along < DEPTH)
        key = get(at2(k, row, head // GROUP) + along, along < DEPTH)
        query *= inverse_length(tl.sum(query * query, 0)) * DEPTH**-0.5
        key *= inverse_length(tl.sum(key * key, 0))
        gate = get(at2(decay, row, head) + along, along < DEPTH) + shift
        log_decay = -rate * softplus(gate) if FLOOR is None else FLOOR * sigmoid(rate * gate)
        current *= tl.exp(log_decay)[:, None]
        strength = sigmoid(tl.load(at(beta, row) + head).to(tl.float32))
        correction = strength * (get(at2(v, row, head) + column, column < WIDTH) - times_state(key, current))
        current += key[:, None] * correction
        put(at2(out, row, head) + column, times_state(query, current), column < WIDTH)
        store_state(state, tl.load(save_slots + row), head, depth, column, inside, current)
        row += 1
    store_state(state, tl.load(target_slots + sequence), head, depth, column, inside, current)


@kernel
def _channel_scan(
    out, x, b, c, step, log_rate, skip, state, runs,
    DEPTH: tl.constexpr, WIDTH: tl.constexpr, DEPTHS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """The state is held as [channels, depth], for `row_sums`."""
    starts, source_slots, target_slots, save_slots = runs
    sequence = tl.program_id(0)
    head = tl.full((), 0, tl.int32)  # the state is passed as that of a single head
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    depth = tl.arange(0, DEPTHS)[None, :]
    inside = (depth < DEPTH) & (column < WIDTH)
    rate = tl.exp(get(at(log_rate, depth) + column, inside))
    passed = get(skip + column, column < WIDTH)

    current = load_state(state, tl.load(source_slots + sequence), head, depth, column, inside)
    row = tl.load(starts + sequence)
    end = tl.load(starts + sequence + 1)
    while row < end:
        dt = softplus(get(at(step, row) + column, column < WIDTH))
        values = get(at(x, row) + column, column < WIDTH)
        current = current * tl.exp(-rate * dt) + get(at(b, row) + depth, depth < DEPTH) * (dt * values)
        read = row_sums(get(at(c, row) + depth, depth < DEPTH) * current)
        put(at(out, row) + column, read + passed * values, column < WIDTH)
        store_state(state, tl.load(save_slots + row), head, depth, column, inside, current)
        row += 1
    store_state(state, tl.load(target_slots + sequence), head, depth, column, inside, current)


def declines(op: ops.ChannelDeltaRule | ops.ChannelScan) -> str | None:
    return f"its state has over {DEEPEST} rows" if op.state.shape[-2] > DEEPEST else None


def delta_rule(op: ops.ChannelDeltaRule, target: Target) -> Calls:
    inputs = map(view, (op.q, op.k, op.v, op.decay, op.beta))
    floor = None if op.log_decay_floor is None else float(op.log_decay_floor)
    return [over_states(_channel_delta_rows, op, *inputs, op.log_rate, view(op.decay_bias), FLOOR=floor)]


def scan(op: ops.ChannelScan, target: Target) -> Calls:
    depth, width = op.log_rate.shape
    grid = (op.batch.shape.sequences, cdiv(width, COLUMNS))
    operands = map(view, (op.out, op.x, op.b, op.c, op.step, op.log_rate))
    sizes = {"DEPTH": depth, "WIDTH": width, "DEPTHS": next_power_of_2(depth), "COLUMNS": COLUMNS}
    return [Call(_channel_scan, grid, *operands, op.skip, view(op.state[:, None]), runs_of(op.batch), **sizes)]
