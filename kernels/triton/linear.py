"""Dense products, which torch hands to cuBLAS."""

from functools import partial

import torch

from specloom.kernels import ops
from specloom.kernels.layouts import Dense
from specloom.kernels.triton.calls import Calls, Target
from specloom.kernels.triton.pointwise import add


def linear(op: ops.Linear, target: Target) -> Calls:
    assert isinstance(op.weight, Dense)
    x, weight, out = op.x.transpose(0, 1), op.weight.data.mT, op.out.transpose(0, 1)
    calls: Calls = [
        partial(torch.mm, x[0], weight[0], out=out[0]) if len(x) == 1 else partial(torch.bmm, x, weight, out=out)
    ]
    if op.bias is not None:  # it is float32, which torch will not add within a 16-bit product
        for part, bias in zip(out, op.bias, strict=True):
            calls += add(ops.Add(part, bias.expand(part.shape), part), target)
    return calls
