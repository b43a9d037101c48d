"""Mixing several residual streams."""

import torch
from torch import Tensor

from specloom.kernels import ops


def project_streams(op: ops.ProjectStreams) -> None:
    x = op.x.float()
    op.out.copy_(x @ op.weight.T * torch.rsqrt(x.square().mean(-1, keepdim=True) + op.eps))


def weigh_streams(op: ops.WeighStreams) -> None:
    count = op.streams
    sizes = (count, count, count * count)[: len(op.scale)]
    parts = zip(op.logits.split(sizes, 1), op.scale, op.offset.split(sizes), strict=True)
    z = [logits * scale + offset for logits, scale, offset in parts]
    weights = [z[0].sigmoid() + op.eps]
    if len(z) > 1:
        weights.append(op.write_scale * z[1].sigmoid() + op.write_eps)
    if len(z) > 2:
        weights.append(_sinkhorn(z[2].unflatten(1, (count, count)), op.iterations, op.eps).flatten(1))
    op.out.copy_(torch.cat(weights, 1))


def _sinkhorn(logits: Tensor, iterations: int, eps: float) -> Tensor:
    matrix = logits.softmax(2) + eps
    for iteration in range(iterations):
        if iteration:
            matrix = matrix / (matrix.sum(2, keepdim=True) + eps)
        matrix = matrix / (matrix.sum(1, keepdim=True) + eps)
    return matrix


def sum_streams(op: ops.SumStreams) -> None:
    streams = op.streams.float()
    if op.weights is not None:
        streams = streams * op.weights.float()[..., None]
    op.out.copy_(op.scale * streams.sum(1))


def mix_streams(op: ops.MixStreams) -> None:
    op.streams.copy_(mixed_streams(op))


def mixed_streams(op: ops.MixStreams) -> Tensor:
    streams = op.streams.float()
    total = streams if op.keep else torch.zeros_like(streams)
    if op.matrix is not None:
        total = total + op.matrix.float().mT @ streams
    if op.branch is not None and op.gains is not None:
        total = total + op.gains.float()[..., None] * op.branch.float()[:, None]
    return total


FUNCTIONS: ops.Table[None] = {
    ops.MixStreams: mix_streams,
    ops.ProjectStreams: project_streams,
    ops.SumStreams: sum_streams,
    ops.WeighStreams: weigh_streams,
}
