"""The reference against the recurrences as they are defined, and the native kernels against the reference."""

from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from specloom.kernels import ops
from specloom.kernels.batch import NONE
from specloom.kernels.reference import ReferenceBackend
from specloom.kernels.reference.pointwise import apply
from support.kernels import (
    Buffers,
    assert_matches,
    channel_delta_rules,
    channel_scans,
    convolutions,
    delta_rules,
    each_isa,
    run,
    scans,
    settings,
)

each_operation = pytest.mark.parametrize(
    "operations",
    [convolutions(), delta_rules(), scans(), channel_delta_rules(), channel_scans()],
    ids=["convolve", "delta_rule", "scan", "channel_delta_rule", "channel_scan"],
)


def convolve_row(op, row, window):
    window = torch.cat([window, op.x[row, None]])
    total = (window * op.weight).sum(0)
    return apply(op.activation, total if op.bias is None else total + op.bias), window[1:]


def delta_rule_row(op, row, state):
    def unit(x):
        x = x[row].double().repeat_interleave(len(state) // x.shape[1], dim=0)[:, None]
        return x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt()

    q, k = unit(op.q) / op.q.shape[-1] ** 0.5, unit(op.k)
    state = state * torch.exp(-op.log_rate.exp() * F.softplus(op.decay[row] + op.decay_bias))[:, None, None]
    strength = op.beta_scale * op.beta[row].sigmoid()[:, None, None]
    state = state + k.mT * (strength * (op.v[row, :, None] - k @ state))
    return (q @ state)[:, 0], state


def scan_row(op, row, state):
    b, c = (x[row].double().repeat_interleave(len(state) // x.shape[1], dim=0)[:, None] for x in (op.b, op.c))
    dt = F.softplus(op.step[row] + op.step_bias).clamp(*op.step_range)[:, None, None]
    state = state * torch.exp(-op.log_rate.exp()[:, None, None] * dt) + b.mT * (dt * op.x[row, :, None])
    return (c @ state)[:, 0] + op.skip[:, None] * op.x[row], state


def channel_delta_rule_row(op, row, state):
    """As a transition matrix: S = (I - beta k k') diag(decay) S + beta k v'."""
    q, k = (x[row, ..., None].double() for x in (op.q, op.k))
    q, k = (x / (x.mT @ x + 1e-6).sqrt() for x in (q, k))
    gate, rate = op.decay[row].double() + op.decay_bias, op.log_rate.exp()[:, None]
    decay = (-gate).sigmoid() ** rate
    if op.log_decay_floor is not None:
        decay = torch.exp(op.log_decay_floor * (rate * gate).sigmoid())
    beta, depth = op.beta[row].sigmoid()[:, None, None], state.shape[1]
    state = (torch.eye(depth) - beta * k @ k.mT) @ decay.diag_embed() @ state + beta * k * op.v[row, :, None]
    return (q.mT @ state)[:, 0] / depth**0.5, state


def channel_scan_row(op, row, state):
    dt = op.step[row].double().exp().log1p()
    state = state * torch.exp(-op.log_rate.exp() * dt) + torch.outer(op.b[row].double(), dt * op.x[row])
    return op.c[row].double() @ state + op.skip * op.x[row], state


ROWS = {
    ops.Convolve: convolve_row,
    ops.DeltaRule: delta_rule_row,
    ops.Scan: scan_row,
    ops.ChannelDeltaRule: channel_delta_rule_row,
    ops.ChannelScan: channel_scan_row,
}


def row_by_row(op):
    advance = ROWS[type(op)]
    for sequence, (start, end) in enumerate(pairwise(op.batch.starts.tolist())):
        source, target = op.batch.source_slots[sequence], op.batch.target_slots[sequence]
        state = (torch.zeros_like(op.state[0]) if source == NONE else op.state[source]).double()
        for row in range(start, end):
            op.out[row], state = advance(op, row, state)
            if op.batch.save_slots[row] != NONE:
                op.state[op.batch.save_slots[row]] = state
        if target != NONE:
            op.state[target] = state


@each_operation
@given(setting=settings, data=st.data())
def test_reference_is_the_recurrence(operations, setting, data):
    build, naive = data.draw(operations), Buffers(ReferenceBackend(), setting)
    row_by_row(build(naive))
    for actual, expected in zip(run(ReferenceBackend(), setting, build), naive.made, strict=True):
        torch.testing.assert_close(actual, expected, rtol=5e-5, atol=5e-5, equal_nan=True)


@each_isa
@each_operation
@given(setting=settings, data=st.data())
def test_native_is_the_reference(isa, operations, setting, data):
    assert_matches(isa, setting, data.draw(operations), tolerance=5e-5)
