"""The modules of the reference's layers, such as `self_attn`, as its checkpoint shows them."""

import inspect
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from specloom.parity.synthesize.name_patterns import name_patterns, split

Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True, eq=False)
class StoredModule:
    """One kind of module. Those of one name in two layers are of one kind if they have the same tensors."""

    name: str  # within its layer
    layers: tuple[int, ...]
    shapes: Shapes  # in the first of them, by name within the module; experts make a first axis
    stored: frozenset[str]  # the whole names of its tensors in that layer
    code: type | None  # the reference's class for it, if that was found

    @cached_property
    def source(self) -> str:
        """The text of its class, or nothing."""
        with suppress(OSError, TypeError):
            return inspect.getsource(self.code) if self.code else ""
        return ""

    def describe(self, prefix: str) -> str:
        path = f"{prefix}{self.layers[0]}.{self.name}"
        return f"{path} ({self.code.__name__})" if self.code else path


def stored_modules(model: Any, tensors: Mapping[str, Tensor], prefix: str) -> list[StoredModule]:
    """In the order of `tensors`. A norm or a lone projection is no module."""
    groups: dict[tuple[int, str], list[str]] = defaultdict(list)
    for name in tensors:
        pattern, layer, _ = split(name, prefix)
        child, _, rest = pattern.removeprefix(f"{prefix}{{layer}}.").partition(".")
        if layer is not None and rest:
            groups[layer, child].append(name)

    kinds: dict[tuple[str, frozenset[str]], list[int]] = defaultdict(list)
    for (layer, child), names in groups.items():
        if sum(tensors[name].dim() > 1 for name in names) > 1:
            kinds[child, frozenset(split(name, prefix)[0] for name in names)].append(layer)

    owners = _owners(model)
    found = []
    for (child, _), layers in kinds.items():
        first = min(layers)
        names = groups[first, child]
        patterns = name_patterns({name: tuple(tensors[name].shape) for name in names}, prefix)
        stem = f"{prefix}{{layer}}.{child}."
        shapes = {name.removeprefix(stem): pattern.shapes[first] for name, pattern in patterns.items()}
        addresses = (tensors[name].data_ptr() for name in names)
        code = next((owners[address] for address in addresses if address in owners), None)
        found.append(StoredModule(child, tuple(sorted(layers)), shapes, frozenset(names), code))
    return found


def _owners(model: Any) -> dict[int, type]:
    """By a tensor's address, the class of the layer's child that holds it. Names may change when a model is saved."""
    owners: dict[int, type] = {}
    for name, module in model.named_modules():
        if name.rpartition(".")[0].rpartition(".")[2].isdigit():
            for tensor in module.parameters():
                owners.setdefault(tensor.data_ptr(), type(module))
    return owners
