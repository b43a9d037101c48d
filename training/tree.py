"""Building a module's tree of submodules from the names of its tensors."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from specloom.blocks.core.norm import Norm as NormBlock
from specloom.blocks.stack.layer import Layer
from specloom.errors import SpecError
from specloom.training.architecture import Architecture
from specloom.training.interpreter import Alone
from specloom.training.parts import DecoderLayer, Norm, Part


def grow(
    root: nn.Module, architecture: Architecture, tensors: Mapping[str, Tensor], trunk: nn.Module, skeleton: Any
) -> None:
    """Gives `root` every submodule and tensor. `trunk` takes its place among them, if the names have one for it."""
    layout = architecture.layout
    children: dict[str, list[str]] = defaultdict(list)
    for name in layout.stored:
        steps = name.split(".")
        for depth, step in enumerate(steps):
            children[".".join(steps[:depth])].append(step)
    parts = {path: part for part, path in architecture.paths.items()}
    made = {"": root}
    for path in filter(None, children):
        if path == architecture.trunk:
            made[path] = trunk
        elif path in parts:
            made[path] = _part(architecture, path, parts[path])
        elif all(step.isdecimal() and f"{path}.{step}" in children for step in children[path]):
            made[path] = nn.ModuleList()
        else:
            with torch.device("meta"):
                made[path] = _leaf(architecture, path, _their(skeleton, path)) or Part()
        _attach(made, path, made[path])
    held: dict[str, Tensor] = {}
    for name in layout.stored:
        original = layout.tied.get(name, name)
        if original not in held:
            trained = any(part.trained for part in layout.fills[name].parts)
            held[original] = nn.Parameter(tensors[name]) if trained else tensors[name]
        _attach(made, name, held[original])


def _part(architecture: Architecture, path: str, part: object) -> Part:
    if isinstance(part, Layer):
        return DecoderLayer()
    made = Norm() if isinstance(part, NormBlock) else Part()
    made.alone = Alone(architecture, path)
    return made


def _leaf(architecture: Architecture, path: str, theirs: Any) -> nn.Module | None:
    """A leaf of torch's, unless transformers has none there: an adapter for one model must fit the other."""
    layout = architecture.layout
    fill = layout.fills.get(f"{path}.weight")
    if fill is None or fill.changes or fill.count > 1:
        return None
    shape = layout.stored[fill.name].shape
    parameters = [layout.parameter(part) for part in fill.parts]
    first = parameters[0]
    if shape != fill.shape or not (first.band or first.handle in architecture.expanded):
        return None
    if first.handle in architecture.tables and not first.tied_to:
        # The padding token's row gets no gradient through a look-up.
        return None if fill.transpose else nn.Embedding(shape[0], shape[1], getattr(theirs, "padding_idx", None))
    bias = layout.fills.get(f"{path}.bias")
    if bias and (bias.parts[0].kind, bias.rows, bias.groups) != ("bias", fill.rows, fill.groups):
        return None
    if theirs is not None and not isinstance(theirs, nn.Linear | Conv1D):
        return None
    if fill.transpose:
        return Conv1D(shape[1], shape[0]) if bias else None
    return nn.Linear(shape[1], shape[0], bias=bool(bias))


def _their(skeleton: Any, path: str) -> Any:
    with suppress(AttributeError):
        return skeleton.get_submodule(path)
    return None


def _attach(made: Mapping[str, nn.Module], name: str, value: nn.Module | Tensor) -> None:
    path, _, last = name.rpartition(".")
    try:
        if isinstance(value, nn.Module):
            made[path].add_module(last, value)
        elif isinstance(value, nn.Parameter):
            made[path].register_parameter(last, value)
        else:
            made[path].register_buffer(last, value)
    except KeyError:
        raise SpecError(
            f'{name} cannot be a name in a torch module, where "{last}" has a meaning. Rename it.'
        ) from None
