"""The modules of the reference's layers, such as `self_attn`, as its checkpoint shows them."""

import inspect
import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from specloom.parity.synthesize.name_patterns import name_patterns, split

Shapes = Mapping[str, tuple[int, ...]]
Signature = tuple[type, frozenset[str]]  # a live module's class, and the names of its weights without their numbers


@dataclass(frozen=True, eq=False)
class StoredModule:
    """One kind of module. Those of one name in two layers are of one kind if they have the same tensors."""

    name: str  # within its layer
    layers: tuple[int, ...]
    shapes: Shapes  # in the first of them, by name within the module; experts make a first axis
    stored: frozenset[str]  # the whole names of its tensors in that layer
    signature: Signature | None  # of the live module, if that was found

    @property
    def code(self) -> type | None:
        return self.signature[0] if self.signature else None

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
        signature = next((owners[address] for address in addresses if address in owners), None)
        found.append(StoredModule(child, tuple(sorted(layers)), shapes, frozenset(names), signature))
    return found


def signature_of(module: Any) -> Signature:
    names = (name for name, _ in module.named_parameters() if not name.endswith("bias"))
    return type(module), frozenset(re.sub(r"\.\d+\.", ".", name) for name in names)


def _owners(model: Any) -> dict[int, Signature]:
    """By a tensor's address, the layer's child that holds it. Names may change when a model is saved."""
    owners: dict[int, Signature] = {}
    for name, module in model.named_modules():
        if name.rpartition(".")[0].rpartition(".")[2].isdigit():
            signature = signature_of(module)
            for tensor in module.parameters():
                owners.setdefault(tensor.data_ptr(), signature)
    return owners
