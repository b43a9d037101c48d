"""Runs operations on the Triton kernels: on a GPU where there is one, else under the interpreter."""

import copy
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch
from torch import Tensor

from specloom.kernels import ops
from specloom.kernels.batch import Batch
from specloom.kernels.layouts import Dense, Joined, Layout, Packed
from specloom.kernels.reference import ReferenceBackend
from support.kernels import CPU, Buffers

if find_spec("triton") is None:
    pytest.skip("triton is not installed", allow_module_level=True)

from specloom.kernels.triton import TritonBackend, interpreting
from specloom.kernels.triton.samples import PER_PAIR, PER_TOKEN
from support.gpu_interpreter import quicken

if interpreting():
    quicken()

DEVICE = CPU if interpreting() else torch.device("cuda", 0)
DTYPES = [torch.float32, torch.bfloat16, torch.float16]

needs_gpu = pytest.mark.skipif(DEVICE.type != "cuda", reason="there is no GPU")


class Placed:
    """Copies of operations on a device, with activations of the given type. Views of one buffer stay so."""

    def __init__(self, listed, device, dtype):
        self.device, self.wholes, self.batches = device, {}, {}
        self.ops = []
        for op in listed:
            wide = {"angles", "weights"} | ({"out"} if isinstance(op, ops.Angles) else set())
            narrow = (PER_TOKEN | PER_PAIR) - wide
            fields = {name: self.moved(value, dtype if name in narrow else None) for name, value in vars(op).items()}
            self.ops.append(replace(op, **fields))

    def moved(self, value, dtype=None):
        if isinstance(value, Tensor):
            storage = value.untyped_storage()
            if storage not in self.wholes:
                self.wholes[storage] = value.new_empty(0).set_(storage).to(self.device, dtype, copy=True)
            return self.wholes[storage].as_strided(value.shape, value.stride(), value.storage_offset())
        if isinstance(value, Dense):
            return Dense(self.moved(value.data))
        if isinstance(value, Packed):
            return Packed(self.moved(value.data), value.columns, value.scheme, value.dtype)
        if isinstance(value, Joined):
            return Joined([self.moved(segment) for segment in value.segments])
        if isinstance(value, Batch):
            if value not in self.batches:
                self.batches[value] = copy.copy(value)
                vars(self.batches[value]).update({name: self.moved(field) for name, field in vars(value).items()})
            return self.batches[value]
        return value

    def buffers(self):
        """Everything, margins included, but scratch memory."""
        scratch = [getattr(op, name).untyped_storage() for op in self.ops for name in PER_PAIR & vars(op).keys()]
        return [whole.cpu() for whole in self.wholes.values() if whole.untyped_storage() not in scratch]


@contextmanager
def program_order(backwards):
    """A GPU runs programs in any order. One that reads what another writes gives different results backwards."""
    with pytest.MonkeyPatch.context() as patch:
        if backwards and interpreting():
            from triton.runtime.interpreter import interpreter_builder as builder

            forwards = builder.set_grid_idx

            def mirrored(*index):
                forwards(*(size - 1 - i for size, i in zip(builder.grid_dim, index, strict=True)))

            patch.setattr(builder, "set_grid_idx", mirrored)
        yield


def unchecked_backend(processors=2):
    backend = TritonBackend()
    backend.checks, backend.processors = False, processors
    return backend


def built(setting, build):
    listed = build(Buffers(unchecked_backend(), setting))
    return [listed] if isinstance(listed, ops.Op) else listed


class StaleWorkspace:
    """Scratch memory that holds garbage, as it will have after another operation."""

    device = DEVICE

    def view(self, key, shape, dtype):
        return torch.full(shape, torch.nan if dtype.is_floating_point else 2**30, dtype=dtype, device=DEVICE)


def on_triton(setting, build, dtype, backwards=False):
    placed, backend = Placed(built(setting, build), DEVICE, dtype), unchecked_backend(4 * setting.threads)
    assert [backend.declines(op) for op in placed.ops] == [None] * len(placed.ops)
    with program_order(backwards):
        backend.using(StaleWorkspace()).lower(placed.ops)()
    return placed


def widened(op, dtype):
    """With weights of another type in float32, or the reference would round its activations to that type."""
    other = {name: w for name, w in vars(op).items() if isinstance(w, Layout) and w.dtype != dtype}
    return replace(
        op, **{name: Dense(torch.stack([w.matrix(i).float() for i in range(w.count)])) for name, w in other.items()}
    )


def on_reference(setting, build, dtype):
    placed = Placed(built(setting, build), CPU, dtype)
    ReferenceBackend().lower([widened(op, dtype) for op in placed.ops])()
    return placed


def assert_identical(ours, theirs):
    """Every operand of two lists of operations holds the same bits."""
    for one, other in zip(ours, theirs, strict=True):
        for name, value in vars(one).items():
            if isinstance(value, Tensor) and name not in PER_PAIR:
                torch.testing.assert_close(value, getattr(other, name), rtol=0, atol=0, equal_nan=True)


def assert_matches(setting, build, dtype, tolerance=2e-5, roundings=1):
    """`tolerance` is for float32. A 16-bit type may be off by a unit in its last place for each rounding."""
    ours, theirs = on_triton(setting, build, dtype, setting.seed % 2), on_reference(setting, build, dtype)
    if tolerance and dtype != torch.float32:
        tolerance += roundings * torch.finfo(dtype).eps
    for actual, expected in zip(ours.buffers(), theirs.buffers(), strict=True):
        limit = tolerance if actual.is_floating_point() else 0
        torch.testing.assert_close(actual, expected, rtol=limit, atol=limit, equal_nan=True)


class KeepingCapturer:
    on_own_stream = nullcontext

    def capture(self, launch):
        return launch
