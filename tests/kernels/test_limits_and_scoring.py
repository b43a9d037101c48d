"""A limit that clamps an activation's output, and routing by the square root of a softplus."""

import pytest
import torch
import torch.nn.functional as F

from specloom.kernels import ops
from specloom.kernels.reference import ReferenceBackend
from support.kernels import Setting, eager_backend, native, run


def on_reference(build):
    return run(ReferenceBackend(), Setting(), build)


def on_cpu(build):
    return run(eager_backend(), Setting(), build)


def on_triton(build):
    from support import gpu

    return gpu.on_triton(Setting(), build, torch.float32).buffers()


each_backend = pytest.mark.parametrize("on", [on_reference, pytest.param(on_cpu, marks=native), on_triton])


@each_backend
@pytest.mark.parametrize("after", [False, True])
def test_a_limit_comes_before_or_after_the_function(on, after):
    x = torch.linspace(-3, 3, 21)[None]
    activation = ops.Activation("silu", limit=0.8, limit_after=after)
    *_, out = on(lambda make: ops.Activate(activation, make.copy(x), make.copy(-x), make.blank(1, 21)))
    gate = F.silu(x).clamp(max=0.8) if after else F.silu(x.clamp(max=0.8))
    torch.testing.assert_close(out.view(1, -1), gate * (-x).clamp(-0.8, 0.8))


@each_backend
def test_scores_may_be_the_square_root_of_a_softplus(on):
    logits = torch.tensor([[-12.0, 0.0, 1.0, 36.0]])
    bias = torch.tensor([5.0, 0.5, 0.0, 0.0])

    def build(make):
        operands = make.copy(logits), make.blank(1, 3, dtype=torch.int32), make.blank(1, 3)
        return ops.Route(*operands, "sqrt_softplus", make.copy(bias))

    _, ids, weights, _ = on(build)
    chosen = dict(zip(ids.flatten().tolist(), weights.flatten().tolist(), strict=True))
    assert chosen == pytest.approx({0: 0.00247875, 1: 0.832555, 3: 6.0}, rel=1e-5)
