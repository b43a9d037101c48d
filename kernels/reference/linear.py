"""Matmul and row look-ups."""

import torch.nn.functional as F
from torch import Tensor

from specloom.kernels import ops
from specloom.kernels.layouts import Layout


def matmul(x: Tensor, weight: Layout, bias: Tensor | None, index: int) -> Tensor:
    """x @ weight[index].T + bias[index], multiplied in the weight's type."""
    matrix = weight.matrix(index)
    out = F.linear(x.to(matrix.dtype), matrix)
    return out if bias is None else out + bias[index]


def linear(op: ops.Linear) -> None:
    for index in range(op.weight.count):
        op.out[:, index].copy_(matmul(op.x[:, index], op.weight, op.bias, index))


def embed(op: ops.Embed) -> None:
    rows = op.table.take(op.ids.long() + op.offset).float() * op.scale
    op.out.copy_(op.out + rows if op.accumulate else rows)


def gather(op: ops.Gather) -> None:
    op.out.copy_(op.x[op.rows.long()])


def reorder(op: ops.Reorder) -> None:
    op.out.copy_(op.x[:, op.columns.long()])


FUNCTIONS: ops.Table[None] = {
    ops.Embed: embed,
    ops.Gather: gather,
    ops.Linear: linear,
    ops.Reorder: reorder,
}
