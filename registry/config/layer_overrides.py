"""`per_layer_config`: values that single layers have in place of the config's own."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from specloom.registry.config.scope import Scope

KEY = "per_layer_config"


def layer_overrides(scope: "Scope", given: Any) -> dict[int, Mapping[str, Any]]:
    """By layer. Only the keys that the spec lists under `layer_overrides` are let through."""
    scope.values[KEY] = given
    if not isinstance(given, Mapping) or not all(isinstance(entry, Mapping) for entry in given.values()):
        raise scope.fault("an object is needed, with an object under the index of each layer.", [KEY], None)
    layers = {str(layer): layer for layer in range(scope.layer_count())}
    found = {}
    for name, entry in given.items():
        index = str(name).lstrip("0") or str(name)[:1]  # saved configs pad it with zeros
        if index not in layers:
            raise scope.fault(f"there is no layer {name}.", [KEY, "num_hidden_layers"], None)
        if other := sorted(entry.keys() - set(scope.rules.layer_overrides)):
            raise scope.fault(f"a layer's own {other[0]} is not implemented.", [KEY], None)
        found[layers[index]] = entry
    return found
