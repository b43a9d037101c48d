"""The gated delta rule in chunks, with its gradient written out. Hybrid models have it in most of their layers."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from specloom.kernels import ops
from specloom.kernels.reference.recurrent import CHUNK, decays, read_and_update
from specloom.training.autograd.chunks import by_head, by_token
from specloom.training.autograd.frame import Frame

LENGTH_EPS = 1e-6
LEAST_DECAY = 1e-18  # less counts as 0, since it leads to subnormal numbers, on which a CPU is slow


def delta_rule(op: ops.DeltaRule, frame: Frame) -> None:
    log_decay = -frame.read(op.log_rate).exp() * F.softplus(frame.read(op.decay) + frame.read(op.decay_bias))
    beta = op.beta_scale * frame.read(op.beta).float().sigmoid()
    inputs = (*map(frame.read, (op.q, op.k, op.v)), log_decay, beta[..., None])
    frame.write(op.out, frame.sequences.each(_DeltaRule.apply, *inputs))


class _Chunk:
    """What both passes make from some rows of the inputs. Each tensor is [sequences * heads, rows, ...]."""

    def __init__(self, inputs: tuple[Tensor, ...], rows: slice) -> None:
        q, k, self.v, log_decay, self.beta = (by_head(x[:, rows].float(), inputs[2].shape[2]) for x in inputs)
        self.q_factor = _inverse_length(q) * q.shape[2] ** -0.5
        self.k_factor = _inverse_length(k)
        self.q = q * self.q_factor
        self.k = k * self.k_factor
        self.since_start, self.between = (F.threshold(own, LEAST_DECAY, 0, inplace=True) for own in decays(log_decay))
        self.overlaps = (self.k @ self.k.mT).mul_(self.between)


class _DeltaRule(torch.autograd.Function):
    """For each chunk it keeps the state before it, its corrections, and the inverse of its triangular system."""

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        k, v = inputs[1:3]
        state = v.new_zeros(len(v) * v.shape[2], k.shape[3], v.shape[3], dtype=torch.float32)
        out = v.new_empty(v.shape)
        kept = []
        with torch.autocast(v.device.type, enabled=False):
            for first in range(0, v.shape[1], CHUNK):
                rows = slice(first, first + CHUNK)
                own = _Chunk(inputs, rows)
                identity = torch.eye(own.k.shape[1], dtype=torch.float32, device=v.device)
                system = own.beta * own.overlaps
                inverse = torch.linalg.solve_triangular(system, identity, upper=False, unitriangular=True)
                errors = torch.addcmul(own.v, own.since_start, own.k @ state, value=-1)
                corrections = inverse * own.beta.mT @ errors
                if any(ctx.needs_input_grad):
                    kept += [state, corrections, inverse]
                result, state = read_and_update(own.q, own.k, corrections, own.since_start, own.between, state)
                out[:, rows] = by_token(result, len(v))
        ctx.save_for_backward(*inputs, *kept)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        saved = ctx.saved_tensors
        inputs = saved[:5]
        kept = list(zip(saved[5::3], saved[6::3], saved[7::3], strict=True))
        of_inputs = [x.new_empty(x.shape) for x in inputs]
        of_state = torch.zeros_like(kept[0][0])
        with torch.autocast(grad.device.type, enabled=False):
            for index in reversed(range(len(kept))):
                rows = slice(index * CHUNK, (index + 1) * CHUNK)
                of_out = by_head(grad[:, rows].float(), grad.shape[2])
                of_state, *grads = _gradients(_Chunk(inputs, rows), kept[index], of_out, of_state)
                for target, own in zip(of_inputs, grads, strict=True):
                    own = by_token(own, len(grad))
                    is_shared = own.shape[2] != target.shape[2]  # several value heads read one key head
                    target[:, rows] = own.unflatten(2, (target.shape[2], -1)).sum(3) if is_shared else own
        return tuple(of_inputs)


def _gradients(own: _Chunk, kept: tuple[Tensor, Tensor, Tensor], of_out: Tensor, of_next: Tensor) -> tuple[Tensor, ...]:
    """Those of the state before the chunk, q, k, v, log_decay and beta. `of_next` is that of the state after it."""
    state, corrections, inverse = kept
    q = own.q
    k = own.k
    since_start = own.since_start
    to_end = own.between[:, -1, :, None]
    scores = (q @ k.mT).mul_(own.between)

    of_corrections = (k @ of_next).mul_(to_end).baddbmm_(scores.mT, of_out)
    of_errors = inverse.mT @ of_corrections  # before beta
    of_v = own.beta * of_errors
    of_scores = of_out @ corrections.mT
    of_system = (of_errors @ corrections.mT).tril_(-1).neg_()
    q_by_state = (of_out @ state.mT).mul_(since_start)
    k_by_state = (of_errors @ state.mT).mul_(since_start)
    k_by_next = (corrections @ of_next.mT).mul_(to_end)

    predicted = _dot(k, k_by_state)
    by_overlap = of_system * own.overlaps
    of_beta = _dot(of_errors, own.v) - predicted + by_overlap.sum(2, keepdim=True)
    # Every decay is the exponential of a difference of running sums. These are the gradients of those sums.
    by_pair = by_overlap.mul_(own.beta).addcmul_(of_scores, scores)
    written = _dot(k, k_by_next)
    of_sums = (_dot(q, q_by_state) - own.beta * predicted - written)[..., 0] + by_pair.sum(2) - by_pair.sum(1)
    of_sums[:, -1] += written.sum((1, 2)) + since_start[:, -1, 0] * (state * of_next).sum((1, 2))

    of_scores.mul_(own.between)
    of_system.mul_(own.between).mul_(own.beta)
    of_q = q_by_state.baddbmm_(of_scores, k)
    of_k = k_by_next.addcmul_(own.beta, k_by_state, value=-1).baddbmm_(of_scores.mT, q)
    of_k.baddbmm_(of_system + of_system.mT, k)
    of_state = (since_start[:, -1:] * of_next).baddbmm_((since_start * q).mT, of_out)
    of_state.baddbmm_((since_start * k).mT, of_v, alpha=-1)

    of_q.addcmul_(q, _dot(q, of_q), value=-q.shape[2]).mul_(own.q_factor)
    of_k.addcmul_(k, _dot(k, of_k), value=-1).mul_(own.k_factor)
    return of_state, of_q, of_k, of_v, of_sums.flip(1).cumsum(1).flip(1), of_beta


def _inverse_length(x: Tensor) -> Tensor:
    return (torch.linalg.vector_norm(x, dim=2, keepdim=True).square() + LENGTH_EPS).rsqrt()


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(2, keepdim=True)


FORMS: ops.Table[None] = {ops.DeltaRule: delta_rule}
