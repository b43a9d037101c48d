"""Activations, norms and sums. All compute in float32 and round once, on the way out."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from specloom.kernels import ops

_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}


def apply(activation: ops.Activation, x: Tensor, y: Tensor | None = None) -> Tensor:
    x = x.float()
    bound = activation.limit
    if bound is not None and not activation.limit_after:
        x = x.clamp(max=bound)
    if activation.function == "silu":
        x = _soft_capped(x, activation.silu_cap) * torch.sigmoid(activation.slope * x)
    else:
        x = _FUNCTIONS[activation.function](x)
    if bound is not None and activation.limit_after:
        x = x.clamp(max=bound)
    if y is None:
        return x
    y = _soft_capped(y.float(), activation.up_cap)
    if bound is not None:
        y = y.clamp(-bound, bound)
    return x * (y + activation.offset)


def _soft_capped(x: Tensor, cap: float | None) -> Tensor:
    return cap * torch.tanh(x / cap) if cap else x


def activate(op: ops.Activate) -> None:
    if op.y is None:
        op.out.copy_(apply(op.activation, op.x))
    else:
        runs = op.y.unflatten(1, (op.x.shape[1], -1))
        op.out.copy_(apply(op.activation, op.x[..., None], runs).flatten(1))


def add(op: ops.Add) -> None:
    total = op.x_scale * op.x.float()
    op.out.copy_(total if op.y is None else total + op.y_scale * op.y.float())


def limit(op: ops.Limit) -> None:
    op.x.copy_(limited(op, op.x.float()))


def limited(op: ops.Limit, x: Tensor) -> Tensor:
    return op.bound * torch.tanh(x / op.bound) if op.soft else x.clamp(-op.bound, op.bound)


def norm(op: ops.Norm) -> None:
    x = op.x.float()
    if op.gate is not None and op.gate_first:
        x = x * apply(op.gate_activation, op.gate)
    if op.center:
        x = x - x.mean(-1, keepdim=True)
    x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + op.eps)
    if op.weight is not None:
        x = x * op.weight
    if op.bias is not None:
        x = x + op.bias
    if op.gate is not None and not op.gate_first:
        x = x * apply(op.gate_activation, op.gate)
    op.out.copy_(x)


def formula(op: ops.Formula) -> None:
    op.out.copy_(op.function(*(x.float() if x.is_floating_point() else x for x in op.inputs)))


FUNCTIONS: ops.Table[None] = {
    ops.Activate: activate,
    ops.Add: add,
    ops.Formula: formula,
    ops.Limit: limit,
    ops.Norm: norm,
}
