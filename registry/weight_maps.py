"""Binding a spec's map of names to a config."""

from collections.abc import Sequence
from typing import Any

from specloom.registry.config.scope import Scope
from specloom.registry.language.tree import Map, locate, merge, settled
from specloom.registry.layer_names import renumbered
from specloom.registry.wrappers.names import moved_names
from specloom.weights.mapping.names import WeightMap, alternatives
from specloom.weights.readers import mlx_layout


def names_in_layer(scope: Scope, names: Map) -> Any:
    """The `layer` node of `names`, for the layer that the scope is in."""
    return renumbered(scope.bind(names.get("layer"), locate(names, ["layer"])))


def weight_map(scope: Scope, names: Map, layers: Sequence[Any], format: str) -> WeightMap:
    outside = scope.bind(names.without("layer", "draft"), locate(names, ()))
    skip = [pattern for pattern in alternatives(outside.pop("skip", None)) if pattern]
    return WeightMap(outside, layers, skip, format)


def mlx_weight_map(scope: Scope) -> WeightMap:
    """The safetensors map with the spec's changes for MLX, under each prefix that mlx-lm may give it."""
    weights = scope.spec.tree["weights"]
    names = settled(merge(weights["safetensors"], weights.get("mlx") or Map()))
    names.put("prefix", [*(alternatives(names.get("prefix")) or [""]), "model"], locate(names, ["prefix"]))
    names = moved_names(names, mlx_layout.WITHIN, mlx_layout.TOWERS)
    layers = []
    for index in range(scope.layer_count()):
        with scope.in_layer(index):
            layers.append(names_in_layer(scope, names))
    return weight_map(scope, names, layers, "safetensors")
