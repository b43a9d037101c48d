"""The gated delta rule in chunks, which turns a long run into matmuls.

Within a chunk that starts from the state S, let G[i] be the decay up to row i and D[i, j] = G[i] / G[j].
The rows' corrections U satisfy a triangular system:

    (I + beta * D * K K' below the diagonal) U = beta * (V - G * K S)
    out = G * Q S + (D * Q K' on and below the diagonal) U
    the state after row r = G[r] * S + (D[r] * K up to row r)' U

Neither bracketed matrix depends on S. One launch makes them for all chunks at once, with the first inverted;
a second carries the state through each sequence.
"""

import torch
import triton.language as tl
from triton import next_power_of_2

from specloom.kernels import ops
from specloom.kernels.triton.calls import Call, Calls, Target, kernel, ragged_tiles, short_runs, view
from specloom.kernels.triton.common import (
    at,
    at2,
    dot,
    find_tile,
    first_tile,
    get,
    inline,
    next_save,
    put,
    sigmoid,
    softplus,
)
from specloom.kernels.triton.recurrent import delta_rule_by_rows, inverse_length, load_state, over_states, store_state

CHUNK = 32  # rows


@inline
def _inverse(lower, i, j, ROWS: tl.constexpr, PRECISION: tl.constexpr):
    """Of I + lower. Each round doubles the diagonal blocks that are solved: it is substitution, and as stable."""
    solved = tl.where(i == j, 1.0, 0.0) - tl.where(i // 2 == j // 2, lower, 0.0)
    size = 2
    while size < ROWS:
        corner = tl.where((i // size != j // size) & (i // (2 * size) == j // (2 * size)), lower, 0.0)
        solved -= tl.dot(solved, tl.dot(corner, solved, input_precision=PRECISION), input_precision=PRECISION)
        size *= 2
    return solved


@kernel
def _delta_systems(
    matrices, logs, lengths, q, k, decay, beta, log_rate, decay_bias, beta_scale, starts, sequences,
    GROUP: tl.constexpr, DEPTH: tl.constexpr, DEPTHS: tl.constexpr, ROWS: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    chunk = tl.program_id(0)
    head = tl.program_id(1)
    _, start, end, first_row = find_tile(starts, sequences, chunk, ROWS, 1)
    if start + first_row < end:
        each = tl.arange(0, ROWS)
        depth = tl.arange(0, DEPTHS)[None, :]
        i = each[:, None]
        j = each[None, :]
        row = start + first_row + each
        inside = (row < end)[:, None] & (depth < DEPTH)
        queries = tl.load(at2(q, row, head // GROUP)[:, None] + depth, inside, other=0.0)
        keys = tl.load(at2(k, row, head // GROUP)[:, None] + depth, inside, other=0.0)
        zeros = tl.full((ROWS, ROWS), 0.0, tl.float32)
        of_keys = dot(keys, tl.trans(keys), zeros)
        of_queries = dot(queries, tl.trans(queries), zeros)
        key_scale = inverse_length(tl.sum(tl.where(i == j, of_keys, 0.0), 1))
        query_scale = inverse_length(tl.sum(tl.where(i == j, of_queries, 0.0), 1)) * DEPTH**-0.5

        # Rows past the end neither decay the state nor correct it.
        steps = softplus(get(at(decay, row) + head, row < end) + tl.load(decay_bias + head))
        steps = tl.where(row < end, -tl.exp(tl.load(log_rate + head)) * steps, 0.0)
        log_decay = tl.cumsum(steps.to(tl.float64), 0)  # differences of float32 sums would cancel
        strength = tl.where(row < end, beta_scale * sigmoid(get(at(beta, row) + head, row < end)), 0.0)
        between = tl.where(i >= j, tl.exp((log_decay[:, None] - log_decay[None, :]).to(tl.float32)), 0.0)
        between *= key_scale[None, :]

        lower = tl.where(i > j, (strength * key_scale)[:, None] * between * of_keys, 0.0)
        places = at2(matrices, chunk, head) + i * ROWS + j
        tl.store(places, _inverse(lower, i, j, ROWS, PRECISION) * strength[None, :])
        tl.store(places + ROWS * ROWS, query_scale[:, None] * between * dot(queries, tl.trans(keys), zeros))
        tl.store(at2(logs, chunk, head) + each, log_decay)
        tl.store(at2(lengths, chunk, head) + each, query_scale)
        tl.store(at2(lengths, chunk, head) + ROWS + each, key_scale)


@inline
def _state_after(last, current, keys, corrections, logs, i, PRECISION: tl.constexpr):
    """`last` is a row of the chunk. The corrections up to it do not depend on those after."""
    until = tl.load(logs + last)
    fading = tl.where(i <= last, tl.exp((until - tl.load(logs + i)).to(tl.float32)), 0.0)
    return tl.dot(
        tl.trans(keys), fading * corrections, current * tl.exp(until.to(tl.float32)), input_precision=PRECISION
    )


@kernel
def _delta_chunks(
    out, matrices, logs, lengths, q, k, v, state, runs,
    GROUP: tl.constexpr, DEPTH: tl.constexpr, WIDTH: tl.constexpr, DEPTHS: tl.constexpr, COLUMNS: tl.constexpr,
    ROWS: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    starts, source_slots, target_slots, save_slots = runs
    sequence = tl.program_id(0)
    head = tl.program_id(1)
    i = tl.arange(0, ROWS)[:, None]
    j = tl.arange(0, ROWS)[None, :]
    along = tl.arange(0, DEPTHS)[None, :]
    column = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    depth = tl.arange(0, DEPTHS)[:, None]
    inside = (depth < DEPTH) & (column < WIDTH)

    current = load_state(state, tl.load(source_slots + sequence), head, depth, column, inside)
    first = tl.load(starts + sequence)
    end = tl.load(starts + sequence + 1)
    chunk = first_tile(first, sequence, ROWS)
    saved = next_save(save_slots, first, end)
    while first < end:
        row = first + i
        own_logs = at2(logs, chunk, head)
        own_matrices = at2(matrices, chunk, head) + i * ROWS + j
        queries = get(at2(q, row, head // GROUP) + along, (row < end) & (along < DEPTH))
        keys = get(at2(k, row, head // GROUP) + along, (row < end) & (along < DEPTH))
        values = get(at2(v, row, head) + column, (row < end) & (column < WIDTH))
        query_scale = tl.load(at2(lengths, chunk, head) + i)
        key_scale = tl.load(at2(lengths, chunk, head) + ROWS + i)
        since_start = tl.exp(tl.load(own_logs + i).to(tl.float32))

        values -= since_start * key_scale * tl.dot(keys, current, input_precision=PRECISION)
        corrections = tl.dot(tl.load(own_matrices), values, input_precision=PRECISION)
        read = since_start * query_scale * tl.dot(queries, current, input_precision=PRECISION)
        read = tl.dot(tl.load(own_matrices + ROWS * ROWS), corrections, read, input_precision=PRECISION)
        put(at2(out, row, head) + column, read, (row < end) & (column < WIDTH))

        corrections *= key_scale
        while saved < tl.minimum(first + ROWS, end):
            snapshot = _state_after(saved - first, current, keys, corrections, own_logs, i, PRECISION)
            store_state(state, tl.load(save_slots + saved), head, depth, column, inside, snapshot)
            saved = next_save(save_slots, saved + 1, end)
        current = _state_after(ROWS - 1, current, keys, corrections, own_logs, i, PRECISION)
        first += ROWS
        chunk += 1
    store_state(state, tl.load(target_slots + sequence), head, depth, column, inside, current)


def delta_rule(op: ops.DeltaRule, target: Target) -> Calls:
    shape = op.batch.shape
    _, heads, depth, _ = op.state.shape
    if short_runs(shape):
        return delta_rule_by_rows(op)
    chunks = ragged_tiles(shape, CHUNK)
    exact = op.q.dtype == torch.float32
    scratch = (
        view(target.scratch(0, chunks, heads, 2 * CHUNK * CHUNK)),
        view(target.scratch(1, chunks, heads, CHUNK, dtype=torch.float64)),
        view(target.scratch(2, chunks, heads, 2 * CHUNK)),
    )
    # TF32 holds 16-bit queries and keys exactly, and has the range that the state needs.
    systems = Call(
        _delta_systems,
        (chunks, heads),
        *scratch,
        *map(view, (op.q, op.k, op.decay, op.beta)),
        op.log_rate,
        op.decay_bias,
        float(op.beta_scale),
        op.batch.starts,
        shape.sequences,
        GROUP=heads // op.q.shape[1],
        DEPTH=depth,
        DEPTHS=max(16, next_power_of_2(depth)),
        ROWS=CHUNK,
        PRECISION="ieee" if exact else "tf32x3",
    )
    inputs = map(view, (op.q, op.k, op.v))
    precision = "ieee" if exact else "tf32"
    return [systems, over_states(_delta_chunks, op, *scratch, *inputs, ROWS=CHUNK, PRECISION=precision, num_warps=8)]
