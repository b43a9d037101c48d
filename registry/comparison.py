"""Whether two blueprints compute the same function of the same weights, and which config keys tell them apart."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import asdict
from typing import Any, NamedTuple

from pydantic import BaseModel

from specloom.blocks.attention.rope import Rope
from specloom.blocks.core.activation import ActivationOptions
from specloom.blocks.ffn.router import GroupOptions
from specloom.blocks.stack.residual import RESIDUAL
from specloom.blocks.stack.sublayer import Sublayer, SublayerOptions
from specloom.messages import shown
from specloom.registry.config.scope import ABSENT
from specloom.registry.factory import Blueprint
from specloom.registry.language.ends import Ends
from specloom.registry.language.tree import KeyPath, Map, trail

_TOLERANCE = 2e-6  # a few roundings to float32


class Difference(NamedTuple):
    option: str  # such as "layer 3: mixer.window"
    keys: frozenset[str]  # of the first blueprint's config


def alike(a: Any, b: Any) -> bool:
    """Equal, but for rounding to float32."""
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(alike, a, b))
    if isinstance(a, int | float) and isinstance(b, int | float) and float in (type(a), type(b)):
        return math.isclose(a, b, rel_tol=_TOLERANCE, abs_tol=1e-18)
    return bool(a == b)


def differences(first: Blueprint, second: Blueprint) -> Iterator[Difference]:
    """Those that show within the first one's context. Shapes are left to the plan of a load."""
    context = first.decoder.context
    for path in _differing(_ends(first), _ends(second)):
        yield Difference(_dotted(path), _blamed(first, second, first.ends, path))
    if len(first.layers) != len(second.layers):
        yield Difference("the count of layers", frozenset(["num_hidden_layers"]))
        return
    for index, node in enumerate(first.layers):
        for path in _differing(_layer(first, index, context), _layer(second, index, context)):
            yield Difference(f"{_dotted(path)} in layer {index}", _blamed(first, second, node, path))


def described(first: Blueprint, second: Blueprint, keys: Collection[str]) -> tuple[str, str]:
    """The keys of a difference as `key = value`, for each blueprint. A nested setting is named by its path."""
    given = [key for key in keys if first.scope.given(key) is not ABSENT]
    ours = []
    theirs = []
    for key in sorted(given or keys):
        for path, value, other in _settings((key,), first.scope.values[key], second.scope.values.get(key)):
            ours.append(first.scope.describe([key]) if len(path) == 1 else f"{_dotted(path)} = {shown(value)}")
            if other is not None:
                theirs.append(f"{_dotted(path)} = {shown(other)}")
    return ", ".join(ours), ", ".join(theirs)


def _settings(path: KeyPath, ours: Any, theirs: Any) -> Iterator[tuple[KeyPath, Any, Any]]:
    if isinstance(ours, Mapping) and isinstance(theirs, Mapping):
        for key, value in ours.items():
            yield from _settings((*path, key), value, theirs.get(key))
    elif not alike(ours, theirs):
        yield path, ours, theirs


def _ends(blueprint: Blueprint) -> dict[str, Any]:
    rule = blueprint.decoder.residual
    ends = _canonical(Ends.model_validate(blueprint.ends.without(RESIDUAL)))
    return ends | {RESIDUAL: rule and _canonical(rule.options)}


def _layer(blueprint: Blueprint, index: int, context: int) -> dict[str, Any]:
    sublayers = (sublayer for group in blueprint.decoder.layers[index].groups for sublayer in group)
    return {each.name: _sublayer(blueprint, each, blueprint.layers[index][each.name], context) for each in sublayers}


def _sublayer(blueprint: Blueprint, sublayer: Sublayer, node: Map, context: int) -> dict[str, Any]:
    own = sublayer.block.options_type.model_validate(node.without(*SublayerOptions.model_fields))
    options = _canonical(sublayer.options) | _canonical(own)
    for span in ("window", "chunk"):
        if isinstance(options.get(span), int) and options[span] >= context:
            options[span] = None
    if isinstance(rope := getattr(sublayer.block, "rope", None), Rope):
        _, frequencies = blueprint.builder.weights.constants[rope.key]
        regimes = [*zip(frequencies.tolist(), rope.scales, strict=True)]
        switches = rope.threshold < context and not alike(*regimes)
        options["rope"] = [rope.layout, regimes[0], (rope.threshold, regimes[1]) if switches else None]
    return options


def _canonical(value: Any) -> Any:
    """Options as plain data, with one form for those that mean the same."""
    if isinstance(value, ActivationOptions):
        return [*asdict(value.kernel).values()]
    if isinstance(value, GroupOptions) and value.top_k == value.count:
        return None
    if isinstance(value, BaseModel):
        return {name: _canonical(getattr(value, name)) for name in type(value).model_fields}
    if isinstance(value, list | tuple):
        return [_canonical(item) for item in value]
    return "buffer" if value == "parameter" else value  # they differ only in what is counted


def _differing(a: Any, b: Any, path: KeyPath = ()) -> Iterator[KeyPath]:
    if isinstance(a, dict) and isinstance(b, dict) and (a.get("block"), a.keys()) == (b.get("block"), b.keys()):
        for key in a:
            yield from _differing(a[key], b[key], (*path, key))
    elif not alike(a, b):
        yield path


def _blamed(first: Blueprint, second: Blueprint, node: Map, path: KeyPath) -> frozenset[str]:
    """The keys whose values differ, among those behind the option, or else behind what holds it."""
    ours = first.scope.values
    theirs = second.scope.values
    behind = [holder.reads.get(key, frozenset()) for holder, key in reversed(trail(node, path))]
    for keys in (*behind, ours):
        if changed := [key for key in keys if key in ours and not alike(ours[key], theirs.get(key))]:
            return frozenset(changed)
    return frozenset()


def _dotted(path: KeyPath) -> str:
    return ".".join(map(str, path)) or "the sublayers"
