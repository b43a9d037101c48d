"""Every operation in plain PyTorch: the definition that faster backends are tested against."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from specloom.kernels import ops
from specloom.kernels.backend import LONGEST_CPU_LAUNCH, Backend, Launch
from specloom.kernels.reference import attention, experts, linear, pointwise, recurrent

_FUNCTIONS: dict[type[ops.Op], Callable[[Any], None]] = {
    ops.Activate: pointwise.activate,
    ops.Add: pointwise.add,
    ops.Angles: attention.angles,
    ops.Attend: attention.attend,
    ops.AttendRounded: attention.attend,
    ops.Convolve: recurrent.convolve,
    ops.DeltaRule: recurrent.delta_rule,
    ops.Embed: linear.embed,
    ops.Experts: experts.experts,
    ops.Formula: pointwise.formula,
    ops.Gather: linear.gather,
    ops.Limit: pointwise.limit,
    ops.Linear: linear.linear,
    ops.Norm: pointwise.norm,
    ops.Reorder: linear.reorder,
    ops.Rotate: attention.rotate,
    ops.Route: experts.route,
    ops.Scan: recurrent.scan,
    ops.WritePages: attention.write_pages,
}


class ReferenceBackend(Backend):
    name = "reference"
    longest_launch = LONGEST_CPU_LAUNCH

    def declines(self, op: ops.Op) -> str | None:
        return None

    def lower(self, ops: Sequence[ops.Op]) -> Launch:
        calls = [(_FUNCTIONS[type(op)], op) for op in ops]

        def launch() -> None:
            with torch.no_grad():
                for function, op in calls:
                    function(op)

        return launch
