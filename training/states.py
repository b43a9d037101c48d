"""Reading a module's tensors out of a checkpoint or a state dict, whatever its names and fusions."""

from collections.abc import Mapping

import torch
from torch import Tensor

from specloom.errors import CheckpointError
from specloom.registry.factory import Blueprint
from specloom.training.architecture import Architecture
from specloom.training.layout import TensorLayout
from specloom.weights.mapping.plan import LoadPlan
from specloom.weights.rearrange import ParameterReader
from specloom.weights.tensors import TensorDict, Tensors
from specloom.weights.transfer import SLICE


def read_state(
    layout: TensorLayout, blueprint: Blueprint, plan: LoadPlan, tensors: Tensors, dtype: torch.dtype
) -> dict[str, Tensor]:
    """`blueprint` and `plan` are those of `tensors`, and can serve nothing else afterwards."""
    reader = ParameterReader(list(blueprint.planner.parameters), plan, tensors)
    same_format = blueprint.format == "safetensors"
    as_they_are = {fill.name: fill.transpose for fill in plan.fills} if same_format else {}
    state = {}
    for name in layout.stored.keys() - layout.tied.keys():
        shape = layout.stored[name].shape
        own = layout.dtype_of(name, dtype)
        if as_they_are.get(name) == layout.fills[name].transpose and tensors.stored[name].shape == shape:
            state[name] = torch.empty(shape, dtype=own, device="cpu")
            for index, piece in enumerate(state[name].view(-1).split(SLICE)):
                piece.copy_(tensors.read(name, index * SLICE, len(piece)))
        else:
            state[name] = layout.gather(name, reader.read, own)
    return state


def in_own_layout(architecture: Architecture, state: Mapping[str, Tensor]) -> dict[str, Tensor] | None:
    """A whole model's tensors under other names, as the module holds them. None for any other state dict."""
    layout = architecture.layout
    if state.keys() <= layout.stored.keys():
        return None
    blueprint = architecture.blueprint.again()
    try:
        tensors = TensorDict(state, "the state dict")
        plan = blueprint.plan(tensors)
    except CheckpointError:  # torch then names the keys that do not fit
        return None
    own = read_state(layout, blueprint, plan, tensors, torch.float32)
    return own | {name: own[original] for name, original in layout.tied.items()}
