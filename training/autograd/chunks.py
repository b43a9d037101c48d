"""A recurrence that runs a chunk of tokens at a time, and keeps only the states between chunks."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

Step = Callable[..., tuple[Tensor, Tensor]]  # (state, *inputs, *weights) to a chunk's outputs and the next state


def in_chunks(
    step: Step, size: int, state: Sequence[int], inputs: Sequence[Tensor], weights: Sequence[Tensor] = ()
) -> Tensor:
    """Inputs are [sequences, length, ...], and reach `step` as float32. Each sequence's `state` starts as zeros."""
    zeros = inputs[0].new_zeros(len(inputs[0]), *state, dtype=torch.float32)
    out: Tensor = _Chunks.apply(step, size, len(inputs), zeros, *inputs, *weights)
    return out


class _Chunks(torch.autograd.Function):
    """The backward pass computes each chunk again, so all that it makes is small enough to stay in a cache."""

    @staticmethod
    def forward(ctx: Any, step: Step, size: int, count: int, state: Tensor, *tensors: Tensor) -> Tensor:
        states = []
        outs = []
        with torch.autocast(state.device.type, enabled=False):
            for chunk in zip(*(x.split(size, dim=1) for x in tensors[:count]), strict=True):
                states.append(state)
                out, state = step(state, *(x.float() for x in chunk), *tensors[count:])
                outs.append(out.to(tensors[0].dtype))
        ctx.save_for_backward(*tensors, *states)
        ctx.settings = (step, size, count, len(tensors))
        return torch.cat(outs, dim=1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        step, size, count, total = ctx.settings
        saved = ctx.saved_tensors
        inputs = saved[:count]
        weights = saved[count:total]
        of_inputs = [x.new_empty(x.shape) for x in inputs]
        of_weights = [torch.zeros_like(weight) for weight in weights]
        of_state = torch.zeros_like(saved[-1])
        for index, state in reversed(list(enumerate(saved[total:]))):
            rows = slice(index * size, (index + 1) * size)
            given = [x.detach().requires_grad_() for x in (state, *(x[:, rows].float() for x in inputs), *weights)]
            with torch.autocast(state.device.type, enabled=False):
                with torch.enable_grad():
                    results = step(*given)
                of_state, *grads = torch.autograd.grad(results, given, (grad[:, rows].float(), of_state))
            for target, own in zip(of_inputs, grads[:count], strict=True):
                target[:, rows] = own
            for target, own in zip(of_weights, grads[count:], strict=True):
                target += own
        return None, None, None, None, *of_inputs, *of_weights


def by_head(x: Tensor, heads: int) -> Tensor:
    """[sequences, rows, groups, ...] to [sequences * heads, rows, ...]."""
    x = x.transpose(1, 2)
    return (x if x.shape[1] == heads else x.repeat_interleave(heads // x.shape[1], dim=1)).flatten(0, 1)


def by_token(x: Tensor, sequences: int) -> Tensor:
    return x.unflatten(0, (sequences, -1)).transpose(1, 2)
