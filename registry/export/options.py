"""A blueprint's options as short texts, for a picture or a comparison."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from pydantic import BaseModel

from specloom.blocks.core.activation import ActivationOptions
from specloom.blocks.stack.residual import RESIDUAL
from specloom.blocks.stack.sublayer import SublayerOptions
from specloom.registry.factory import Blueprint
from specloom.registry.language.ends import Ends
from specloom.registry.language.tree import Map, trail

YES = "yes"  # also the value of a group of options that is there
NONE = "none"


class Option(NamedTuple):
    value: Any
    is_default: bool
    keys: frozenset[str]  # of the config, that it comes from

    @property
    def text(self) -> str:
        return as_text(self.value)


Options = dict[str, Option]  # by dotted name. A group comes before what it holds


@dataclass(frozen=True)
class Described:
    """A sublayer."""

    name: str
    block: str
    placement: SublayerOptions
    options: Options  # those of the block
    around: Options  # those that every sublayer has


def ends(blueprint: Blueprint) -> Options:
    """The sizes, and all options outside the layers."""
    sizes = {"hidden_size": "hidden size", "vocab_size": "vocabulary", "num_hidden_layers": "layers"}
    sizes["max_position_embeddings"] = "context"
    found = {name: Option(blueprint.scope.size(key), False, frozenset([key])) for key, name in sizes.items()}
    found |= _flattened(Ends.model_validate(blueprint.ends.without(RESIDUAL)), blueprint.ends)
    if rule := blueprint.decoder.residual:
        node = blueprint.ends[RESIDUAL]
        found[RESIDUAL] = Option(node["block"], False, frozenset())
        return found | {f"{RESIDUAL}.{name}": option for name, option in _flattened(rule.options, node)}
    return found | {RESIDUAL: Option("sum", True, frozenset())}


def layers(blueprint: Blueprint) -> list[list[Described]]:
    found: list[list[Described]] = []
    for layer, bound in zip(blueprint.decoder.layers, blueprint.layers, strict=True):
        found.append([])
        for sublayer in (sublayer for group in layer.groups for sublayer in group):
            node = bound[sublayer.name]
            own = sublayer.block.options_type.model_validate(node.without(*SublayerOptions.model_fields))
            around = {name: option for name, option in _flattened(sublayer.options, node) if name != "block"}
            options = dict(_flattened(own, node))
            found[-1].append(Described(sublayer.name, sublayer.options.block, sublayer.options, options, around))
    return found


def as_text(value: Any) -> str:
    if value is None or isinstance(value, bool):
        return NONE if value is None else YES if value else "no"
    if isinstance(value, list | tuple):
        return f"{len(value)} values" if len(value) > 5 else f"[{', '.join(map(as_text, value))}]"
    if isinstance(value, float):
        return f"{value:,.0f}" if value.is_integer() and abs(value) < 1e15 else f"{value:.6g}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def numbers(indices: list[int]) -> str:
    """Such as "0-2, 5", or "3, 7, ... 23" for even steps."""
    steps = {after - before for before, after in pairwise(indices)}
    if len(indices) > 4 and len(steps) == 1 and steps != {1}:
        return f"{indices[0]}, {indices[1]}, ... {indices[-1]}"
    starts = [index for index in indices if index - 1 not in indices]
    stops = [index for index in indices if index + 1 not in indices]
    runs = [f"{start}-{stop}" if stop > start else str(start) for start, stop in zip(starts, stops, strict=True)]
    return ", ".join(runs if len(runs) <= 6 else [*runs[:3], f"... {runs[-1]}"])


def _flattened(options: BaseModel, node: Map, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Option]]:
    for name, field in type(options).model_fields.items():
        value = getattr(options, name)
        own = (*path, name)
        steps = trail(node, own)
        # A bare value may stand for a whole group, and a whole group may come from one key.
        is_given = len(steps) == len(own) or (steps and name in options.model_fields_set)
        keys = frozenset(steps[-1][0].reads.get(steps[-1][1], ())) - {"layer"} if is_given else frozenset()
        if isinstance(value, ActivationOptions):
            yield ".".join(own), Option({"swish": "silu"}.get(value.function, value.function), False, keys)
            yield from (pair for pair in _flattened(value, node, own) if not pair[0].endswith(".function"))
        elif isinstance(value, BaseModel):
            is_optional = field.default is None
            yield ".".join(own), Option(True, not is_optional, frozenset())
            yield from _flattened(value, node, own)
        else:
            yield ".".join(own), Option(value, value == field.default, keys)
