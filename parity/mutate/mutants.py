"""Planting one fault in a spec."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

from specloom.messages import dotted, shown
from specloom.registry.factory import Blueprint
from specloom.registry.language.editing import at, edited
from specloom.registry.language.expressions import is_expression
from specloom.registry.language.tree import KeyPath, Map, walk
from specloom.registry.spec import Spec
from specloom.registry.validate.outline import Setting, settings, used_keys
from specloom.weights.mapping.names import ENTRY_KEYS

_NAMES = ("weights", "safetensors")
_NORM_ROLES = {"before": "norm", "after": "post_norm", "after_sum": "sum_norm"}


@dataclass(frozen=True)
class Mutant:
    kind: str
    description: str
    tree: Map
    option: str = ""  # the one that was changed, if it is an option: dotted, from its sublayer or from the top
    paths: tuple[KeyPath, ...] = ()  # of what was changed


def mutants(spec: Spec, samples: Sequence[Blueprint]) -> Iterator[Mutant]:
    """`samples` show which tensors always have one shape."""
    yield from _swaps(spec.tree, samples)
    yield from _defaults(spec)
    for setting in _in_effect(spec):
        name = setting.option.rpartition(".")[2]
        if setting.option == "norm" and setting.path[0] == "layer":
            yield from _placements(spec.tree, setting)
        elif name == "window" and setting.given and setting.value is not None:
            old = setting.value
            for sign, shift in (("+", 1), ("-", -1)):
                new = f"({old}) {sign} 1 if {old} else null" if is_expression(old) else old + shift
                yield _set("window", spec.tree, setting, new)
        elif name.endswith("bias") and setting.given and setting.value:
            yield _set("bias", spec.tree, setting, False)
        elif _is_real(setting):
            yield _set("number", spec.tree, setting, _larger(setting.value))
        else:
            yield from (_set("option", spec.tree, setting, value) for value in _flips(setting))


def _in_effect(spec: Spec) -> Iterator[Setting]:
    """The options that are set, and those that are left at their defaults in a block or part that is written out."""
    every = list(settings(spec))
    given = {(setting.path[:2], setting.option) for setting in every if setting.given}
    for setting in every:
        elsewhere = (setting.path[:2], setting.option) in given and "cases" in setting.path
        if setting.given or not (elsewhere or setting.option in ("head", "embedding")):
            yield setting


def _flips(setting: Setting) -> Iterator[Any]:
    values = setting.draw.values if setting.draw else ()
    old = setting.value
    if values == (False, True):
        yield f"not ({old})" if is_expression(old) else not old
    elif values and all(isinstance(value, str) for value in values):
        yield next(value for value in values if value != old)


def _is_real(setting: Setting) -> bool:
    """Whether the spec sets it to a scale, a cap, an epsilon or the like."""
    takes_reals = setting.draw and any(isinstance(value, float) for value in setting.draw.values)
    return bool(takes_reals and setting.given) and (is_expression(setting.value) or type(setting.value) in (int, float))


def _larger(old: Any) -> Any:
    """Doubled, and a little more, so that a zero or an epsilon changes too."""
    return f"2 * ({old}) + 0.01 if is_number({old}) else ({old})" if is_expression(old) else 2 * old + 0.01


def _set(kind: str, tree: Map, setting: Setting, value: Any) -> Mutant:
    description = f"{dotted(setting.path)} = {shown(value)}"
    return Mutant(kind, description, edited(tree, setting.path, value), setting.option, (setting.path,))


def _defaults(spec: Spec) -> Iterator[Mutant]:
    used = used_keys(spec)
    for key, old in spec.schema.config.defaults.items():
        if key in used and old is not None and not is_expression(old) and not isinstance(old, list | dict):
            new = _another(old)
            tree = edited(spec.tree, ("config", "defaults", key), new)
            yield Mutant("default", f"{key} defaults to {shown(new)}", tree)


def _another(old: Any) -> Any:
    if isinstance(old, bool):
        return not old
    if isinstance(old, str):
        return "gelu" if old == "relu" else "relu"
    return old * 2 or 1


def _placements(tree: Map, setting: Setting) -> Iterator[Mutant]:
    """Mutants in which a sublayer's norm moves to another place, and keeps its tensor."""
    if not isinstance(setting.value, str) or setting.value not in _NORM_ROLES:
        return
    names = (*_NAMES, "layer", setting.path[1])
    for place, role in _NORM_ROLES.items():
        if place != setting.value:
            moved = edited(tree, (*names, role), at(tree, (*names, _NORM_ROLES[setting.value])))
            yield _set("placement", moved, setting, place)


def _swaps(tree: Map, samples: Sequence[Blueprint]) -> Iterator[Mutant]:
    """Mutants in which two tensors of the same shape change places, within a fused tensor or between two names."""
    shapes: dict[str, dict[int, tuple[int, ...]]] = defaultdict(dict)  # by the role's line, then by sample
    for index, blueprint in enumerate(samples):
        for parameter in blueprint.decoder.weights.parameters:
            if parameter.kind != "weight":
                continue
            for way in blueprint.planner.ways(parameter):
                label = f"{way.where} {'+'.join(way.roles)} {parameter.role}"
                shapes[label][index] = tuple(axis.size for axis in parameter.axes)

    def alike(first: str, second: str) -> bool:
        both = shapes[first].keys() & shapes[second].keys()
        return bool(both) and all(shapes[first][index] == shapes[second][index] for index in both)

    single: list[tuple[KeyPath, str]] = []
    for path, group in walk(at(tree, _NAMES), _NAMES):
        if not isinstance(group, Map) or group.keys() & set(ENTRY_KEYS):
            continue
        for key in group:
            roles = key.split("+")
            labels = [f"{group.where[key]} {key} {role}" for role in roles]
            if len(roles) == 1:
                single.append(((*path, key), labels[0]))
            for i, j in combinations(range(len(roles)), 2):
                if alike(labels[i], labels[j]):
                    exchanged = list(roles)
                    exchanged[i] = roles[j]
                    exchanged[j] = roles[i]
                    order = "+".join(exchanged)
                    renamed = edited(edited(tree, (*path, order), group[key]), (*path, key))
                    paths = ((*path, roles[i]), (*path, roles[j]))
                    yield Mutant("swap", f"{dotted((*path[2:], key))} read as {order}", renamed, paths=paths)
    for (first, first_label), (second, second_label) in combinations(single, 2):
        neighbours = first[:-1] == second[:-1] or (len(first) == len(second) == 5 and "norm" in str(first[-1]))
        if neighbours and alike(first_label, second_label):
            swapped = edited(edited(tree, first, at(tree, second)), second, at(tree, first))
            description = f"{dotted(first[2:])} swapped with {dotted(second[2:])}"
            yield Mutant("swap", description, swapped, paths=(first, second))
