"""The `layer` node of a weight map, once it is bound: which stored layer it means, and which tensors it names."""

from collections.abc import Hashable, Sequence
from typing import Any

from specloom.blocks.core.parameters import Axis, Parameter, Place
from specloom.errors import SpecError
from specloom.messages import shown
from specloom.registry.language.tree import Map
from specloom.weights.mapping.names import WeightMap, candidates

LAYER_NUMBER = "layer_number"


def renumbered(node: Any, number: int | None = None) -> Any:
    """With `{layer}` filled in within each group that has a `layer_number`."""
    if isinstance(node, list):
        return [renumbered(item, number) for item in node]
    if isinstance(node, str) and number is not None:
        return node.replace("{layer}", str(number))
    if not isinstance(node, Map):
        return node
    if (own := node.get(LAYER_NUMBER)) is not None:
        if type(own) is not int or own < 0:
            raise SpecError(f"{node.where[LAYER_NUMBER]}: {LAYER_NUMBER} must be a whole number, not {shown(own)}.")
        number = own
    result = node.without(LAYER_NUMBER)
    result.update({key: renumbered(value, number) for key, value in result.items()})
    return result


class _EveryRole(frozenset[str]):
    def __contains__(self, role: object) -> bool:
        return True


def stored_names(layers: Sequence[Any], place: Place, role: str) -> Hashable:
    """Every way in which a role's weight and bias may be stored. `layers` has each layer's names so far."""
    weights = WeightMap({"prefix": "*"}, layers, ())  # the prefix sets the names that start with / apart
    ways = []
    for kind in ("weight", "bias"):
        parameter = Parameter(place, role, kind, Axis(role, 1), None, None, lambda *_: None)
        ways += [(way, repr(way.changes)) for way in candidates(weights, parameter, _EveryRole())]
    return tuple(ways)
