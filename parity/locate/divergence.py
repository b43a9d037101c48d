"""Finding where two models part ways.

No names are matched. A part of ours agrees if any module of the reference's same layer takes or
gives the same values, so this works for any modeling code.
"""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from specloom.blocks.stack.decoder import Tap
from specloom.blocks.stack.residual import RESIDUAL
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
    streams: dict[Tap, Tensor] = field(default_factory=dict)  # as `exact`, where several streams lie side by side

    def error(self, tap: Tap, ours: Tensor) -> float | None:
        """None where the reference shows nothing to compare with."""
        exact = [known[tap] for known in (self.streams, self.exact) if tap in known and known[tap].shape == ours.shape]
        candidates = exact[:1] or [x for x in self.within.get(tap.layer, []) if x.shape == ours.shape]
        return min((largest_error(ours.float(), theirs) for theirs in candidates), default=None)


@dataclass(frozen=True)
class Divergence:
    layer: int | None  # of the first part that differs; None outside the layers
    part: str | None  # None where nothing does
    errors: dict[str, float]  # of the embedding, each layer's output, the final norm and the head
    inner: str | None = None  # the first value within that part which differs
    exchanged_with: str | None = None  # another, if the layer agrees once the two are exchanged


class _Seen(NamedTuple):
    owner: torch.nn.Module
    is_output: bool
    values: list[Tensor]


def trace(module: Any, tokens: Sequence[int], layers: int, hidden: int) -> Trace:
    """Run the reference, and record each [tokens, hidden] value that any of its modules takes or gives."""
    seen: list[_Seen] = []
    lists = [inner for inner in module.modules() if isinstance(inner, torch.nn.ModuleList)]
    listed = {member for inner in lists for member in inner}

    def note(is_output: bool, owner: Any, *values: Any) -> None:
        value = values[-1] if is_output else (*values[0], *values[1].values())
        items = value if isinstance(value, tuple | list) else [value]
        kept = []
        for x in items:
            if not isinstance(x, Tensor) or not x.is_floating_point():
                continue
            if x.numel() == len(tokens) * hidden == len(tokens) * x.shape[-1]:
                kept.append(x.detach().reshape(-1, hidden))
            elif owner in listed and x is items[0] and (streams := _side_by_side(x, len(tokens), hidden)) is not None:
                kept.append(streams)
        seen.append(_Seen(owner, is_output, [x.float().cpu().clone() for x in kept]))

    hooks = [inner.register_forward_pre_hook(partial(note, False), with_kwargs=True) for inner in module.modules()]
    hooks += [inner.register_forward_hook(partial(note, True)) for inner in module.modules()]
    try:
        found = Trace(logits_of(module, tokens).float())
    finally:
        for hook in hooks:
            hook.remove()

    found.layers = _layers_run(lists, seen, layers)
    stack = set(found.layers)
    numbers = itertools.count()
    index = None
    for owner, is_output, values in seen:
        if owner in stack and not is_output:
            index = next(numbers)
        for x in values:
            is_single = x.shape[1] == hidden
            if is_single:
                found.within[index].append(x)
            if owner in stack and (is_output or index == 0):
                known = found.exact if is_single else found.streams
                known.setdefault(Tap(index, "output") if is_output else Tap(None, "embedding"), x)
        if owner in stack and is_output:
            index = None
    return found


def _layers_run(lists: Sequence[torch.nn.ModuleList], seen: Sequence[_Seen], layers: int) -> list[torch.nn.Module]:
    """The reference's layers as they ran: those of one list, or else of one class. A looped one comes several times."""
    calls = [call.owner for call in seen if call.is_output]
    with_values = {call.owner for call in seen if call.values}
    by_class: dict[type, set[torch.nn.Module]] = defaultdict(set)
    for member in (member for inner in lists for member in inner):
        by_class[type(member)].add(member)
    by_list = [set(inner) for inner in sorted(lists, key=lambda inner: len(inner) != layers)]
    for members in (*by_list, *by_class.values()):
        run = [owner for owner in calls if owner in members]
        if len(run) == layers and members <= with_values:
            return run
    return []


def _side_by_side(x: Tensor, tokens: int, hidden: int) -> Tensor | None:
    """Several streams as [tokens, streams * hidden]. Their axis may come before or after that of the tokens."""
    if not x.numel() or x.numel() % (tokens * hidden) or x.shape[-1] % hidden:
        return None
    if x.shape[1:] == (1, tokens, hidden):
        x = x.movedim(0, 2)
    return x.detach().reshape(tokens, -1)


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
    rule = tree.only([RESIDUAL])
    if blueprint.decoder.residual and RESIDUAL in (name, norm):
        nodes = [rule]
    elif divergence.layer is None:
        nodes = [tree.only([name, "norm"] if name == "final_norm" else [name])]
    elif name == "output":
        sublayers = filter(None, blueprint.layers[divergence.layer].values())
        nodes = [sublayer.only(("parallel", "branch_scale", "norm")) for sublayer in sublayers] + [rule]
    else:
        sublayer = blueprint.layers[divergence.layer][name]
        nodes = [tree.only(["norm"]), sublayer.only(("norm", "parallel"))] if norm else [sublayer]
    places: set[Where] = set()
    for _, node in walk(nodes):
        if isinstance(node, Map):
            places.update(node.where.values())
    for parameter in (*blueprint.decoder.weights.parameters, *blueprint.decoder.repeated):
        place = parameter.place
        if blueprint.decoder.residual and RESIDUAL in place.path[-1:]:
            part = ".".join(place.path)
        elif place.layer is None:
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
