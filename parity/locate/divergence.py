"""Finding where two models part ways.

No names are matched. A part of ours agrees if any module of the reference's same layer takes or
gives the same values, so this works for any modeling code.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from specloom.blocks.stack.decoder import Tap
from specloom.parity.bounds import FLOAT32_BOUND, largest_error
from specloom.parity.reference import logits_of
from specloom.registry.factory import Blueprint
from specloom.registry.language.tree import Map, Where, walk

HEAD = Tap(None, "head")


@dataclass
class Trace:
    """The reference's [tokens, hidden] values that each of our taps may equal."""

    logits: Tensor
    exact: dict[Tap, Tensor] = field(default_factory=dict)
    layers: list[torch.nn.Module] = field(default_factory=list)  # the reference's own, if they were found
    within: dict[int | None, list[Tensor]] = field(default_factory=lambda: defaultdict(list))  # by layer

    def error(self, tap: Tap, ours: Tensor) -> float | None:
        """None where the reference shows nothing to compare with."""
        candidates = [self.exact[tap]] if tap in self.exact else self.within.get(tap.layer, [])
        return min((largest_error(ours.float(), theirs) for theirs in candidates), default=None)


@dataclass(frozen=True)
class Divergence:
    layer: int | None  # of the first part that differs; None outside the layers
    part: str | None  # None where nothing does
    errors: dict[str, float]  # of the embedding, each layer's output, the final norm and the head
    inner: str | None = None  # the first value within that part which differs
    exchanged_with: str | None = None  # another, if the layer agrees once the two are exchanged


def trace(module: Any, tokens: Sequence[int], layers: int, hidden: int) -> Trace:
    """Run the reference, and record each [tokens, hidden] value that any of its modules takes or gives."""
    seen: list[tuple[Any, bool, Tensor]] = []

    def note(is_output: bool, owner: Any, *values: Any) -> None:
        value = values[-1] if is_output else (*values[0], *values[1].values())
        items = value if isinstance(value, tuple | list) else [value]
        for x in items:
            if not isinstance(x, Tensor) or not x.is_floating_point():
                continue
            if x.numel() == len(tokens) * hidden == len(tokens) * x.shape[-1]:
                seen.append((owner, is_output, x.detach().reshape(-1, hidden).float().cpu().clone()))

    hooks = [inner.register_forward_pre_hook(partial(note, False), with_kwargs=True) for inner in module.modules()]
    hooks += [inner.register_forward_hook(partial(note, True)) for inner in module.modules()]
    try:
        found = Trace(logits_of(module, tokens).float())
    finally:
        for hook in hooks:
            hook.remove()

    ran = {owner for owner, _, _ in seen}
    lists = (inner for inner in module.modules() if isinstance(inner, torch.nn.ModuleList) and len(inner) == layers)
    stack = next((list(inner) for inner in lists if all(layer in ran for layer in inner)), [])
    found.layers = stack
    layer_of = {inner: index for index, layer in enumerate(stack) for inner in layer.modules()}
    for owner, is_output, x in seen:
        index = layer_of.get(owner)
        found.within[index].append(x)
        if index is not None and owner is stack[index] and (is_output or index == 0):
            found.exact.setdefault(Tap(index, "output") if is_output else Tap(None, "embedding"), x)
    return found


def bound_within(logits_error: float) -> float:
    """The bound for inner values. A small error in the logits is smaller still at its cause, so it is tighter then."""
    return min(FLOAT32_BOUND, max(FLOAT32_BOUND / 10, logits_error / 20))


def locate_divergence(
    theirs: Trace, taps: Mapping[Tap, Tensor], logits: Tensor, bound: float = FLOAT32_BOUND
) -> Divergence:
    errors = {tap: error for tap, x in taps.items() if (error := theirs.error(tap, x.cpu())) is not None}
    errors[HEAD] = largest_error(logits.cpu(), theirs.logits)
    ends = {tap: error for tap, error in errors.items() if tap.layer is None or tap.part == "output"}
    first = next((tap for tap, error in ends.items() if error > bound), None)
    if first is not None and first.layer is not None:
        first = next(tap for tap, error in errors.items() if tap.layer == first.layer and error > bound)
    by_name = {tap.part if tap.layer is None else f"layer {tap.layer}": error for tap, error in ends.items()}
    return Divergence(first.layer, first.part, by_name) if first else Divergence(None, None, by_name)


def spec_lines_of(blueprint: Blueprint, divergence: Divergence) -> list[str]:
    """The lines of the spec that define the part that diverges, and name its tensors."""
    if divergence.part is None:
        return []
    tree = blueprint.spec.tree
    name, _, norm = divergence.part.partition(".")
    if divergence.layer is None:
        nodes = [tree.only([name, "norm"] if name == "final_norm" else [name])]
    elif name == "output":
        sublayers = filter(None, blueprint.layers[divergence.layer].values())
        nodes = [sublayer.only(("parallel", "branch_scale", "norm")) for sublayer in sublayers]
    else:
        sublayer = blueprint.layers[divergence.layer][name]
        nodes = [tree.only(["norm"]), sublayer.only(("norm", "parallel"))] if norm else [sublayer]
    places: set[Where] = set()
    for _, node in walk(nodes):
        if isinstance(node, Map):
            places.update(node.where.values())
    for parameter in blueprint.decoder.weights.parameters:
        place = parameter.place
        if place.layer is None:
            part = parameter.role
        elif place.block:
            part = place.path[0]
        else:
            part = f"{place.path[0]}.{parameter.role}"
        if (place.layer, part) == (divergence.layer, divergence.part):
            places |= {way.where for way in blueprint.planner.ways(parameter) if isinstance(way.where, Where)}
    return [quoted(where) for where in sorted(places)]


def quoted(where: Where) -> str:
    """A file and line, with the text of that line."""
    try:
        return f"{where}: {where.file.read_text(errors='replace').splitlines()[where.line - 1].strip()}"
    except (OSError, IndexError):
        return str(where)
