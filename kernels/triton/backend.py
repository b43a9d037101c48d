"""Lowers operations to Triton kernels and torch's dense matmuls."""

import copy
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Self

import numpy as np
import torch
from torch import Tensor

from specloom.errors import ResourceError
from specloom.kernels import ops
from specloom.kernels.backend import Backend, Launch, Queued
from specloom.kernels.layouts import Layout, Reordered
from specloom.kernels.reference import ReferenceBackend
from specloom.kernels.tracer import Workspace
from specloom.kernels.triton import attention, experts, norm, recurrent, routing, self_check
from specloom.kernels.triton.calls import Calls, Target, interpreting
from specloom.kernels.triton.fusion import KERNELS, PLANNERS, Group, groups
from specloom.kernels.triton.tiles import Readable


@dataclass(frozen=True)
class Queue:
    """A launch: calls that each put work on the device's current stream."""

    calls: Calls
    device: torch.device
    reads_on_host: bool  # as the reference does, where it stands in for a kernel

    def __call__(self) -> None:
        # Triton launches on the current device. Its interpreter computes masked lanes too, and numpy warns of them.
        with torch.cuda.device(self.device) if self.device.type == "cuda" else np.errstate(all="ignore"):
            for call in self.calls:
                call()


class TritonBackend(Backend):
    name = "triton"

    def __init__(self, strict: bool = True) -> None:
        self.strict = strict  # whether a kernel that fails its self-check is an error
        self.checks = not interpreting()  # the test suite already covers the interpreter
        self.processors = 2  # where there is no GPU to ask
        self._workspace: Workspace | None = None

    def activation_dtype(self, dtype: torch.dtype, device: torch.device) -> torch.dtype:
        return dtype

    def using(self, workspace: Workspace) -> Self:
        bound = copy.copy(self)
        bound._workspace = workspace
        return bound

    def can_capture(self, launch: Launch) -> bool:
        return isinstance(launch, Queued) or (isinstance(launch, Queue) and not launch.reads_on_host)

    def declines(self, op: ops.Op) -> str | None:
        if type(op) not in PLANNERS:
            return "it is plain PyTorch" if isinstance(op, ops.Formula | ops.Recur) else "it has no kernel"
        weights = [value for value in vars(op).values() if isinstance(value, Layout)]
        if isinstance(op, ops.Experts):
            weights = [*experts.halves(op), op.down]
        if any(isinstance(weight, Reordered) for weight in weights):
            return "each of its matrices has its own order of columns"
        if not all(isinstance(weight, Readable) for weight in weights):
            return "its weights are neither dense nor packed rows"
        match op:
            case ops.Norm() | ops.Rotate() | ops.WritePages() if op.x.shape[2] > norm.WIDEST:
                return f"its rows are wider than {norm.WIDEST:,}"
            case ops.Attend() if attention.head_bytes(op) > attention.WIDEST_HEAD:
                return "its heads are too wide for shared memory"
            case ops.Route() if op.logits.shape[1] > routing.MOST_EXPERTS:
                return f"there are over {routing.MOST_EXPERTS:,} experts"
            case ops.Experts() if len(op.slots) > routing.MOST_EXPERTS:
                return f"there are over {routing.MOST_EXPERTS:,} experts"
            case ops.DeltaRule() | ops.Scan() if op.state.shape[2] > recurrent.DEEPEST:
                return f"its state has over {recurrent.DEEPEST} rows"
        return KERNELS[type(op)].declines(op) if type(op) in KERNELS else None

    def lower(self, ops: Sequence[ops.Op]) -> Queue:
        device = next(value.device for value in vars(ops[0]).values() if isinstance(value, Tensor))
        on_gpu = device.type == "cuda"
        processors = torch.cuda.get_device_properties(device).multi_processor_count if on_gpu else self.processors
        target = Target(self._workspace or Workspace(device), processors)
        calls = Calls()
        reads_on_host = False
        for group in groups(ops):
            if self._trusts(group, target):
                calls += group.plan(target)
            else:
                calls.append(ReferenceBackend().lower(group.ops))
                reads_on_host = True
        return Queue(calls, device, reads_on_host)

    def _trusts(self, group: Group, target: Target) -> bool:
        device = target.workspace.device
        if not self.checks or device.type == "meta":
            return True

        def run(listed: Sequence[ops.Op]) -> None:
            trial = Target(Workspace(device), target.processors)
            Queue([call for part in groups(listed) for call in part.plan(trial)], device, False)()

        fault = self_check.fault(group.ops, device, run)
        if fault is None:
            return True
        message = (
            f"the Triton kernel for {group.name} failed its self-check on {self_check.device_name(device)}: {fault}"
        )
        if self.strict:
            raise ResourceError(f"{message}. Use backend auto, which runs the reference in its place.")
        _warn_once(message)
        return False


@cache
def _warn_once(message: str) -> None:
    logging.getLogger("specloom").warning("The slower reference is in use, since %s.", message)
