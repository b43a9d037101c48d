"""Projections, look-ups and experts, which call the module's own leaves."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from specloom.kernels import ops
from specloom.kernels.batch import NONE
from specloom.training.autograd.frame import Frame
from specloom.training.autograd.pointwise import activated


def linear(op: ops.Linear, frame: Frame) -> None:
    x = frame.read(op.x if op.weight.count > 1 else op.x[:, 0])
    first = 0
    for part in frame.weights.project(frame.batched(x), op.weight):
        out = op.out[..., first : first + part.shape[-1]]
        frame.write(out, part)
        first += part.shape[-1]


def embed(op: ops.Embed, frame: Frame) -> None:
    rows = frame.weights.look_up(op.table, frame.batched(frame.read(op.ids).long() + op.offset)).flatten(0, 1)
    rows = rows if op.scale == 1 else rows * op.scale
    frame.write(op.out, frame.read(op.out) + rows if op.accumulate else rows)


def experts(op: ops.Experts, frame: Frame) -> None:
    """Each choice is a row of its own, and the rows are sorted by expert."""
    x = frame.read(op.x)
    slots = frame.read(op.slots)[frame.read(op.ids).flatten()]
    empty, *counts = torch.bincount(slots - NONE, minlength=op.up.count + 1).tolist()
    choices = slots.argsort(stable=True)[empty:]
    rows = choices // op.ids.shape[1]
    weights = frame.read(op.weights).flatten()[choices, None]

    chosen = x.index_select(0, rows)
    if op.weight_input:
        chosen = chosen * weights.to(chosen.dtype)
    inner = activated(op.activation, *frame.weights.by_expert(chosen, op.up, counts))
    # The inner layer is the narrower as a rule, and without a bias the weight may as well go there.
    weighs_inner = not op.weight_input and op.down_bias is None
    if weighs_inner:
        inner = inner * weights.to(inner.dtype)
    (outer,) = frame.weights.by_expert(inner, op.down, counts)
    if not (op.weight_input or weighs_inner):
        outer = outer * weights.to(outer.dtype)
    total = _SumRows.apply(outer, rows, len(x))
    frame.write(op.out, frame.read(op.out) + total if op.accumulate else total)


def grouped_linear(x: Tensor, stack: Tensor, counts: list[int]) -> Tensor:
    """Matrix i of the stack multiplies the next counts[i] rows."""
    device = x.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else stack.dtype
    out: Tensor = _GroupedLinear.apply(x.to(dtype), stack.to(dtype), counts)
    return out


class _GroupedLinear(torch.autograd.Function):
    """Each matmul writes in place, so neither the rows nor the stack's gradient is joined from pieces."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, stack: Tensor, counts: list[int]) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, stack)
        ctx.counts = counts
        return _grouped(x, stack.mT, counts)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, stack = ctx.saved_tensors
        of_stack = None
        if x is not None:
            of_stack = torch.empty_like(stack)
            for grads, rows, out in zip(grad.split(ctx.counts), x.split(ctx.counts), of_stack, strict=True):
                torch.mm(grads.T, rows, out=out)
        return _grouped(grad, stack, ctx.counts), of_stack, None


def _grouped(x: Tensor, stack: Tensor, counts: list[int]) -> Tensor:
    out = x.new_empty(len(x), stack.shape[2])
    for rows, matrix, own in zip(x.split(counts), stack, out.split(counts), strict=True):
        if len(rows):
            torch.mm(rows, matrix, out=own)
    return out


class _SumRows(torch.autograd.Function):
    """`index_add` onto zeros. Autograd's own would keep the terms, which the gradient does not need."""

    @staticmethod
    def forward(ctx: Any, terms: Tensor, rows: Tensor, count: int) -> Tensor:
        ctx.save_for_backward(rows)
        return terms.new_zeros(count, terms.shape[1]).index_add_(0, rows, terms)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.index_select(0, *ctx.saved_tensors), None, None


FORMS: ops.Table[None] = {ops.Embed: embed, ops.Experts: experts, ops.Linear: linear}
