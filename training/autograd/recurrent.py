"""The convolution and the recurrences, over whole sequences at once."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from specloom.kernels import ops
from specloom.kernels.reference.recurrent import CHUNK, decays, read_and_update, unit_length
from specloom.training.autograd.chunks import Step, by_head, by_token, in_chunks
from specloom.training.autograd.frame import Frame
from specloom.training.autograd.pointwise import activated

CHANNEL_CHUNK = 16  # where each channel decays at its own rate, a chunk has a [rows, rows] of decays for each


def convolve(op: ops.Convolve, frame: Frame) -> None:
    weight = frame.read(op.weight)
    x = frame.read(op.x)
    out = frame.sequences.each(lambda own: _Convolve.apply(own, weight), x)
    if op.bias is not None:
        out = out + frame.read(op.bias)
    frame.write(op.out, activated(op.activation, out.to(x.dtype)))


class _Convolve(torch.autograd.Function):
    """A sum of shifted rows, which needs no transposition to the layout of torch's convolutions."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        out = x * weight[-1]
        for back in range(1, min(len(weight), x.shape[1])):
            out[:, back:].addcmul_(x[:, :-back], weight[-1 - back])
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        length = x.shape[1]
        of_weight = torch.zeros_like(weight)
        of_x = grad.new_empty(grad.shape)  # it holds the products first
        for back in range(min(len(weight), length)):
            of_weight[-1 - back] = torch.mul(grad[:, back:], x[:, : length - back], out=of_x[:, back:]).sum((0, 1))
        torch.mul(grad, weight[-1], out=of_x)
        for back in range(1, min(len(weight), length)):
            of_x[:, :-back].addcmul_(grad[:, back:], weight[-1 - back])
        return of_x, of_weight


def scan(op: ops.Scan, frame: Frame) -> None:
    dt = F.softplus(frame.read(op.step) + frame.read(op.step_bias)).clamp(*op.step_range)
    inputs = (*map(frame.read, (op.x, op.b, op.c)), dt, -frame.read(op.log_rate).exp() * dt)
    frame.write(op.out, _recur(frame, _scan_step, CHUNK, op.state, inputs, frame.read(op.skip)))


def _scan_step(
    state: Tensor, x: Tensor, b: Tensor, c: Tensor, dt: Tensor, log_decay: Tensor, skip: Tensor
) -> tuple[Tensor, Tensor]:
    q, k, v, log_decay = (by_head(own, x.shape[2]) for own in (c, b, dt[..., None] * x, log_decay))
    out, after = read_and_update(q, k, v, *decays(log_decay), state.flatten(0, 1))
    return by_token(out, len(state)) + skip[:, None] * x, after.view_as(state)


def channel_delta_rule(op: ops.ChannelDeltaRule, frame: Frame) -> None:
    gate = frame.read(op.decay) + frame.read(op.decay_bias)
    rate = frame.read(op.log_rate).exp()[:, None]
    floor = op.log_decay_floor
    log_decay = -rate * F.softplus(gate) if floor is None else floor * torch.sigmoid(rate * gate)
    inputs = (*map(frame.read, (op.q, op.k, op.v)), log_decay, frame.read(op.beta).float().sigmoid()[..., None])
    frame.write(op.out, _recur(frame, _channel_delta_step, CHANNEL_CHUNK, op.state, inputs))


def _channel_delta_step(state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    """As the plain delta rule, with each decay inside the sum over a key's channels."""
    q, k, v, log_decay, beta = (x.transpose(1, 2) for x in inputs)  # [sequences, heads, rows, width]
    q = unit_length(q) * q.shape[-1] ** -0.5
    k = unit_length(k)
    since_start = log_decay.cumsum(2).exp()
    later = q.new_ones(q.shape[2], q.shape[2]).tril(-1)[..., None]
    decayed = (log_decay[:, :, :, None] * later).cumsum(2).exp() * k[:, :, None]  # key j, as row i >= j finds it
    system, scores = (decayed @ torch.stack([k, q], dim=-1)).unbind(-1)
    corrections = beta * (v - since_start * k @ state)
    corrections = torch.linalg.solve_triangular(beta * system, corrections, upper=False, unitriangular=True)
    out = since_start * q @ state + scores.tril() @ corrections
    return out.transpose(1, 2), since_start[:, :, -1, :, None] * state + decayed[:, :, -1].mT @ corrections


def channel_scan(op: ops.ChannelScan, frame: Frame) -> None:
    inputs = tuple(map(frame.read, (op.x, op.b, op.c, op.step)))
    weights = (frame.read(op.log_rate).exp(), frame.read(op.skip))
    frame.write(op.out, _recur(frame, _channel_scan_step, CHANNEL_CHUNK, op.state, inputs, *weights))


def _channel_scan_step(
    state: Tensor, x: Tensor, b: Tensor, c: Tensor, step: Tensor, rate: Tensor, skip: Tensor
) -> tuple[Tensor, Tensor]:
    dt = F.softplus(step)[:, :, None]
    kept = torch.exp(-rate * dt)
    updates = b[..., None] * (dt * x[:, :, None])
    states = []
    for decay, update in zip(kept.unbind(1), updates.unbind(1), strict=True):
        state = torch.addcmul(update, decay, state)
        states.append(state)
    return (c[:, :, None] @ torch.stack(states, dim=1)).squeeze(2) + skip * x, state


def _recur(frame: Frame, step: Step, size: int, state: Tensor, inputs: tuple[Tensor, ...], *weights: Tensor) -> Tensor:
    run = partial(in_chunks, step, size, state.shape[1:], weights=weights)
    return frame.sequences.each(lambda *own: run(own), *inputs)


FORMS: ops.Table[None] = {
    ops.ChannelDeltaRule: channel_delta_rule,
    ops.ChannelScan: channel_scan,
    ops.Convolve: convolve,
    ops.Scan: scan,
}
