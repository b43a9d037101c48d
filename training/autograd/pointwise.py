"""Sums, activations and norms, in forms that keep little for the backward pass."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from specloom.kernels import ops
from specloom.kernels.reference.pointwise import apply, limited
from specloom.kernels.reference.streams import mixed_streams
from specloom.training.autograd.frame import Frame
from specloom.training.autograd.references import bound, exact

_SILU = ops.Activation("silu")


def activated(activation: ops.Activation, x: Tensor, y: Tensor | None = None) -> Tensor:
    if activation == _SILU:
        return F.silu(x) if y is None else F.silu(x) * y
    return apply(activation, x, y).to(x.dtype if y is None else torch.result_type(x, y))


def activate(op: ops.Activate, frame: Frame) -> None:
    x = frame.read(op.x)
    y = frame.optional(op.y)
    if y is None or y.shape == x.shape:
        frame.write(op.out, activated(op.activation, x, y))
    else:
        frame.write(op.out, activated(op.activation, x[..., None], y.unflatten(1, (x.shape[1], -1))).flatten(1))


def add(op: ops.Add, frame: Frame) -> None:
    x = frame.read(op.x)
    x = x if op.x_scale == 1 else op.x_scale * x
    frame.write(op.out, x if op.y is None else torch.add(x, frame.read(op.y), alpha=op.y_scale))


def limit(op: ops.Limit, frame: Frame) -> None:
    frame.write(op.x, limited(op, frame.read(op.x)))


def mix_streams(op: ops.MixStreams, frame: Frame) -> None:
    with exact(frame):
        frame.write(op.streams, mixed_streams(bound(op, frame)))


def norm(op: ops.Norm, frame: Frame) -> None:
    x = frame.read(op.x)
    dtype = x.dtype
    weight, bias = (None if view is None else frame.read(_unrepeated(view)) for view in (op.weight, op.bias))
    gate = None if op.gate is None else activated(op.gate_activation, frame.read(op.gate).float())
    if gate is not None and op.gate_first:
        x = x * gate
    if op.center:
        x = x.float() - x.float().mean(-1, keepdim=True)
    x = _RmsNorm.apply(x, weight, op.eps)
    if bias is not None:
        x = x + bias
    if gate is not None and not op.gate_first:
        x = x * gate
    frame.write(op.out, x.to(dtype))


def _unrepeated(view: Tensor) -> Tensor:
    return view if view.stride(0) else view[:1]


class _RmsNorm(torch.autograd.Function):
    """The result is float32. Of all that is as large as the input, only the input is kept."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
        wide = x.float()
        factor = (torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square() / x.shape[-1] + eps).rsqrt()
        ctx.save_for_backward(x, weight, factor)
        out = wide * factor
        return out if weight is None else out.mul_(weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight, factor = ctx.saved_tensors
        normed = x * factor
        product = grad * normed
        of_weight = product.sum_to_size(weight.shape) if ctx.needs_input_grad[1] else None
        along = (product if weight is None else product.mul_(weight)).mean(-1, keepdim=True)
        normed.mul_(-along)
        of_x = normed.add_(grad) if weight is None else normed.addcmul_(grad, weight)
        return of_x.mul_(factor), of_weight, None


FORMS: ops.Table[None] = {
    ops.Activate: activate,
    ops.Add: add,
    ops.Limit: limit,
    ops.MixStreams: mix_streams,
    ops.Norm: norm,
}
