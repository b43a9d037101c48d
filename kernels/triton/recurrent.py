"""The gated delta rule and the state-space scan, a row at a time.

A state's columns evolve independently. Each program holds some columns of one head in registers from the first
row to the last, and no other touches them, so the source, saved and target slots may be one.
"""

from typing import Any

import triton.language as tl
from triton import cdiv, next_power_of_2

from specloom.kernels import ops
from specloom.kernels.batch import Batch
from specloom.kernels.triton.calls import Call, Calls, Target, kernel, view
from specloom.kernels.triton.common import NONE, at, at2, at3, clamp, get, inline, put, sigmoid, softplus, unless_none

DEEPEST = 256  # rows of a state
COLUMNS = 32  # of a state, for each program


@inline
def load_state(state, slot, head, depth, column, inside):
    return get(at3(state, slot, head, depth) + column, unless_none(slot, inside))


@inline
def store_state(state, slot, head, depth, column, inside, values):
    if slot != NONE:
        tl.debug_barrier()  # after every thread's reads of the source, and its earlier writes to this slot
        tl.store(at3(state, slot, head, depth) + column, values, inside)


@inline
def inverse_length(square):
    return tl.rsqrt(square + 1e-6)


@inline
def times_state(x, current):
    """x @ current. `x` gets its second axis only here, or Triton would force its thread layout on the state."""
    return tl.sum(x[:, None] * current, 0, keep_dims=True)


@kernel
def _delta_rows(
    out, q, k, v, decay, beta, log_rate, decay_bias, beta_scale, state, runs,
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
    shift = tl.load(decay_bias + head)

    current = load_state(state, tl.load(source_slots + sequence), head, depth, column, inside)
    row = tl.load(starts + sequence)
    end = tl.load(starts + sequence + 1)
    while row < end:
        query = get(at2(q, row, head // GROUP) + along, along < DEPTH)
        key = get(at2(k, row, head // GROUP) + along, along < DEPTH)
        query *= inverse_length(tl.sum(query * query, 0)) * DEPTH**-0.5
        key *= inverse_length(tl.sum(key * key, 0))
        current *= tl.exp(-rate * softplus(tl.load(at(decay, row) + head).to(tl.float32) + shift))
        strength = beta_scale * sigmoid(tl.load(at(beta, row) + head).to(tl.float32))
        correction = strength * (get(at2(v, row, head) + column, column < WIDTH) - times_state(key, current))
        current += key[:, None] * correction
        put(at2(out, row, head) + column, times_state(query, current), column < WIDTH)
        store_state(state, tl.load(save_slots + row), head, depth, column, inside, current)
        row += 1
    store_state(state, tl.load(target_slots + sequence), head, depth, column, inside, current)


@kernel
def _scan(
    out, x, b, c, step, log_rate, step_bias, skip, shortest, longest, state, runs,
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
    shift = tl.load(step_bias + head)
    passed = tl.load(skip + head)

    current = load_state(state, tl.load(source_slots + sequence), head, depth, column, inside)
    row = tl.load(starts + sequence)
    end = tl.load(starts + sequence + 1)
    while row < end:
        dt = clamp(softplus(tl.load(at(step, row) + head).to(tl.float32) + shift), shortest, longest)
        values = get(at2(x, row, head) + column, column < WIDTH)
        written = get(at2(b, row, head // GROUP) + along, along < DEPTH)
        current = current * tl.exp(-rate * dt) + written[:, None] * (dt * values)
        read = times_state(get(at2(c, row, head // GROUP) + along, along < DEPTH), current)
        put(at2(out, row, head) + column, read + passed * values, column < WIDTH)
        store_state(state, tl.load(save_slots + row), head, depth, column, inside, current)
        row += 1
    store_state(state, tl.load(target_slots + sequence), head, depth, column, inside, current)


def runs_of(batch: Batch) -> tuple[Any, ...]:
    return batch.starts, batch.source_slots, batch.target_slots, batch.save_slots


def over_states(
    function: Any, op: ops.DeltaRule | ops.ChannelDeltaRule | ops.Scan, *arguments: Any, **constants: Any
) -> Call:
    _, heads, depth, width = op.state.shape
    keys = op.b if isinstance(op, ops.Scan) else op.q
    columns = min(COLUMNS, max(16, next_power_of_2(width)))
    padded_depth = max(16, next_power_of_2(depth))
    sizes = {"GROUP": heads // keys.shape[1], "DEPTH": depth, "WIDTH": width, "DEPTHS": padded_depth}
    grid = (op.batch.shape.sequences, heads, cdiv(width, columns))
    arguments = (view(op.out), *arguments, view(op.state), runs_of(op.batch))
    # There is a thread for each entry of a key, so Triton cannot choose wider loads where the strides allow them.
    # The state is thus always divided among threads in the same way, and its sums always give the same bits.
    constants.setdefault("num_warps", max(4, padded_depth // 32))
    return Call(function, grid, *arguments, **sizes, COLUMNS=columns, **constants)


def delta_rule_by_rows(op: ops.DeltaRule) -> Calls:
    inputs = map(view, (op.q, op.k, op.v, op.decay, op.beta))
    return [over_states(_delta_rows, op, *inputs, op.log_rate, op.decay_bias, float(op.beta_scale))]


def scan(op: ops.Scan, target: Target) -> Calls:
    inputs = map(view, (op.x, op.b, op.c, op.step))
    limits = (float(min(limit, 3e38)) for limit in op.step_range)
    return [over_states(_scan, op, *inputs, op.log_rate, op.step_bias, op.skip, *limits)]
