"""Operations that carry a state from row to row."""

from collections.abc import Callable
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from specloom.kernels import ops
from specloom.kernels.batch import NONE, Batch
from specloom.kernels.reference.pointwise import apply

CHUNK = 64  # rows that are solved together


def carry(batch: Batch, states: Tensor, advance: Callable[[slice, Tensor], Tensor]) -> None:
    """Follow the slot protocol. `advance(rows, state)` computes those rows and returns the next state."""
    saves = batch.save_slots.tolist()
    slots = zip(batch.source_slots.tolist(), batch.target_slots.tolist(), strict=True)
    for (start, end), (source, target) in zip(pairwise(batch.starts.tolist()), slots, strict=True):
        state = states.new_zeros(states.shape[1:]) if source == NONE else states[source].clone()
        for row in range(start, end):
            if row + 1 in (end, start + CHUNK) or saves[row] != NONE:
                state = advance(slice(start, row + 1), state)
                start = row + 1
            if saves[row] != NONE:
                states[saves[row]] = state
        if target != NONE:
            states[target] = state


def convolve(op: ops.Convolve) -> None:
    def advance(rows: slice, window: Tensor) -> Tensor:
        x = torch.cat([window, op.x[rows].float()])
        total = (x.unfold(0, len(op.weight), 1) * op.weight.T).sum(-1)
        op.out[rows] = apply(op.activation, total if op.bias is None else total + op.bias).to(op.out.dtype)
        return x[len(x) - len(window) :]

    carry(op.batch, op.state, advance)


def delta_rule(op: ops.DeltaRule) -> None:
    def unit(x: Tensor) -> Tensor:
        return unit_length(x).repeat_interleave(op.v.shape[1] // x.shape[1], dim=1).transpose(0, 1)

    # All are [heads, T, ...] from here on.
    q = unit(op.q) * op.q.shape[-1] ** -0.5
    k = unit(op.k)
    v = op.v.float().transpose(0, 1)
    log_decay = (-op.log_rate.exp() * F.softplus(op.decay.float() + op.decay_bias)).T
    beta = (op.beta_scale * op.beta.float().sigmoid()).T[..., None]

    def advance(rows: slice, state: Tensor) -> Tensor:
        out, state = delta_chunk(state, *(x[:, rows] for x in (q, k, v, log_decay, beta)))
        op.out[rows] = out.transpose(0, 1).to(op.out.dtype)
        return state

    carry(op.batch, op.state, advance)


def delta_chunk(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """The outputs of some rows, each [heads, rows, ...], and the state after them."""
    since_start, between = decays(log_decay)
    # Each row's correction depends on the earlier ones through k_i . k_j: a triangular system.
    # With one row it is the recurrence itself.
    corrections = beta * (v - since_start * (k @ state))
    if k.shape[1] > 1:
        system = beta * between * (k @ k.mT)
        corrections = torch.linalg.solve_triangular(system, corrections, upper=False, unitriangular=True)
    return read_and_update(q, k, corrections, since_start, between, state)


def scan(op: ops.Scan) -> None:
    x = op.x.float().transpose(0, 1)
    b, c = (t.float().repeat_interleave(len(x) // t.shape[1], dim=1).transpose(0, 1) for t in (op.b, op.c))
    dt = F.softplus(op.step.float() + op.step_bias).clamp(*op.step_range).T

    def advance(rows: slice, state: Tensor) -> Tensor:
        kept = decays(-op.log_rate.exp()[:, None] * dt[:, rows])
        out, state = read_and_update(c[:, rows], b[:, rows], dt[:, rows, None] * x[:, rows], *kept, state)
        op.out[rows] = (out + op.skip[:, None, None] * x[:, rows]).transpose(0, 1).to(op.out.dtype)
        return state

    carry(op.batch, op.state, advance)


def channel_delta_rule(op: ops.ChannelDeltaRule) -> None:
    # All are [T, heads, 1, width], so that each is a row vector to a head's state.
    q = unit_length(op.q)[:, :, None] * op.q.shape[-1] ** -0.5
    k = unit_length(op.k)[:, :, None]
    v = op.v.float()[:, :, None]
    beta = op.beta.float().sigmoid()[:, :, None, None]
    gate = op.decay.float() + op.decay_bias
    rate = op.log_rate.exp()[:, None]
    floor = op.log_decay_floor
    log_decay = -rate * F.softplus(gate) if floor is None else floor * torch.sigmoid(rate * gate)
    decay = log_decay.exp()[..., None]

    def advance(rows: slice, state: Tensor) -> Tensor:
        outs = []
        for row in range(rows.start, rows.stop):
            state = state * decay[row]
            state = state + k[row].mT * (beta[row] * (v[row] - k[row] @ state))
            outs.append(q[row] @ state)
        op.out[rows] = torch.stack(outs)[:, :, 0].to(op.out.dtype)
        return state

    carry(op.batch, op.state, advance)


def channel_scan(op: ops.ChannelScan) -> None:
    x = op.x.float()
    dt = F.softplus(op.step.float())

    def advance(rows: slice, state: Tensor) -> Tensor:
        kept = torch.exp(-op.log_rate.exp() * dt[rows, None])
        updates = op.b[rows, :, None].float() * (dt[rows] * x[rows])[:, None]
        states = []
        for decay, update in zip(kept, updates, strict=True):
            state = state * decay + update
            states.append(state)
        read = (op.c[rows, :, None].float() * torch.stack(states)).sum(1)
        op.out[rows] = (read + op.skip * x[rows]).to(op.out.dtype)
        return state

    carry(op.batch, op.state, advance)


def unit_length(x: Tensor) -> Tensor:
    return x.float() * torch.rsqrt(x.float().square().sum(-1, keepdim=True) + 1e-6)


def decays(log_decay: Tensor) -> tuple[Tensor, Tensor]:
    """The decay from the chunk's start to each row, [heads, n, 1], and from row j to row i >= j."""
    total = log_decay.double().cumsum(-1)[..., None]  # differences of float32 sums would cancel
    return total.exp().float(), (total - total.mT).tril().exp().tril().float()


def read_and_update(
    q: Tensor, k: Tensor, v: Tensor, since_start: Tensor, between: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """A chunk of `S = decay * S + outer(k, v); out = q @ S`."""
    out = since_start * (q @ state) + (between * (q @ k.mT)) @ v
    return out, since_start[:, -1:] * state + (k * between[:, -1, :, None]).mT @ v


FUNCTIONS: ops.Table[None] = {
    ops.ChannelDeltaRule: channel_delta_rule,
    ops.ChannelScan: channel_scan,
    ops.Convolve: convolve,
    ops.DeltaRule: delta_rule,
    ops.Scan: scan,
}
