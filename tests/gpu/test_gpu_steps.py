"""Whole steps of published models on the meta device, where reading a tensor on the host raises."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

pytest.importorskip("triton")

from specloom.kernels.triton.calls import Call
from support.gpu_models import DECODE, MODELS, QUANTISED, SHAPES, calls, meta_runner


class TorchCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen, self.devices = set(), set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.seen.add(str(function))
        self.devices |= {leaf.device.type for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)}
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("name", [*MODELS, QUANTISED])
@pytest.mark.parametrize("shape", SHAPES[:4], ids=["one", "sixteen", "long", "verification"])
def test_a_step_allocates_nothing_reads_nothing_on_the_host_and_keeps_to_one_device(name, shape):
    planned = calls(meta_runner(name), shape)
    with TorchCalls() as torch_calls:
        for call in planned:
            if not isinstance(call, Call):
                call()
    assert (torch_calls.seen, torch_calls.devices) == ({"aten.mm.out"}, {"meta"})
    arguments = tree_leaves([call.arguments for call in planned if isinstance(call, Call)])
    assert {leaf.device.type for leaf in arguments if isinstance(leaf, torch.Tensor)} == {"meta"}


def launches(name, shape):
    planned = calls(meta_runner(name), shape)
    names = [(call.function if isinstance(call, Call) else call.func).__name__ for call in planned]
    names.remove("_angles")
    return names


ATTENTION = ["_norm", "mm", "_prepare", "_attend", "_merge", "mm"]
GATED_ATTENTION = [*ATTENTION[:-1], "_activate", "mm"]
DELTA_NET = ["_norm", "mm", "_convolve", "_delta_rows", "_norm", "mm"]
MLP = ["_norm", "mm", "_activate", "mm"]
EXPERTS = ["_norm", "mm", "_route", "_grouped_matmul", "_grouped_matmul", "_combine"]
WITH_SHARED_EXPERT = [*EXPERTS[:3], "mm", "_activate", "mm", "mm", "_activate", *EXPERTS[3:]]


@pytest.mark.parametrize(
    ("name", "layers"),
    [
        ("Qwen3-8B", [ATTENTION + MLP] * 4),
        ("Qwen3-30B-A3B", [ATTENTION + EXPERTS] * 4),
        ("Qwen3.6-35B-A3B", [DELTA_NET + WITH_SHARED_EXPERT] * 3 + [GATED_ATTENTION + WITH_SHARED_EXPERT]),
    ],
)
def test_the_launches_of_each_layer(name, layers):
    expected = ["_look_up", *(launch for layer in layers for launch in layer), "_norm", "_look_up", "mm"]
    assert launches(name, DECODE) == expected


@pytest.mark.parametrize("shape", [DECODE, SHAPES[-1]], ids=["decode", "prompt"])
def test_packed_weights_change_only_the_matmuls(shape):
    dense, packed = launches("Qwen3.6-35B-A3B", shape), launches(QUANTISED, shape)
    matmuls = {"mm", "_linear", "_add_parts", "_reorder"}
    assert [name for name in packed if name not in matmuls] == [name for name in dense if name not in matmuls]
    assert {"_linear", "_reorder"} < set(packed)
    on_every_row = packed[: packed.index("_look_up", 1)]  # from there on, only the rows with logits are left
    assert ("_add_parts" in on_every_row) == (shape is DECODE)
