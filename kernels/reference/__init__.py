"""Every operation in plain PyTorch: the definition that faster backends are tested against."""

from collections.abc import Sequence

import torch

from specloom.kernels import ops
from specloom.kernels.backend import LONGEST_CPU_LAUNCH, Backend, Launch
from specloom.kernels.reference import (
    attention,
    compressed,
    custom,
    experts,
    linear,
    ngram,
    pointwise,
    recurrent,
    sampling,
    sparse,
    streams,
)

_FAMILIES = (attention, compressed, custom, experts, linear, ngram, pointwise, recurrent, sampling, sparse, streams)
FUNCTIONS = {kind: function for family in _FAMILIES for kind, function in family.FUNCTIONS.items()}


class ReferenceBackend(Backend):
    name = "reference"
    longest_launch = LONGEST_CPU_LAUNCH

    def declines(self, op: ops.Op) -> str | None:
        return None

    def lower(self, ops: Sequence[ops.Op]) -> Launch:
        calls = [(FUNCTIONS[type(op)], op) for op in ops]

        def launch() -> None:
            with torch.no_grad():
                for function, op in calls:
                    function(op)

        return launch
