"""Whole numbers that a checkpoint stores beside its weights, such as the constants of a hash."""

from collections.abc import Sequence

import torch
from torch import Tensor

from specloom.blocks.core.builder import Builder
from specloom.blocks.core.parameters import Axis, Parameter
from specloom.errors import CheckpointError
from specloom.kernels.layouts import Array


class Integers(Parameter):
    """An int64 vector, which is never trained, rounded or drawn at random."""


def integers(builder: Builder, role: str, axis: Axis, values: Sequence[int], fixed: bool = False) -> Array:
    """A checkpoint's own take the place of `values`. If those are `fixed` by the config, the two must be equal."""
    initial = torch.tensor(values, dtype=torch.int64, device="cpu")
    array = builder.constant((builder.place, role), initial.clone)

    def write(index: int, first: int, stored: Tensor) -> None:
        entries = slice(first, first + len(stored))
        if fixed and not torch.equal(stored.cpu(), initial[entries]):
            raise CheckpointError(
                f"layer {builder.place.layer} stores the {role} {stored.tolist()!s:.100}, but its config gives "
                f"{list(values)!s:.100}. Check that config.json belongs to these weights."
            )
        array.data[entries] = stored

    parameter = Integers(builder.place, role, "weight", axis, None, None, write, trained=False, handle=array)
    builder.weights.parameters.append(parameter)
    return array
