"""What one token costs, from a model's structure alone."""

from fractions import Fraction

from specloom.blocks.core.parameters import Parameter
from specloom.kernels.layouts import Matrix
from specloom.registry.factory import Blueprint

_LOOKED_UP = ("embedding", "positions", "layer_table")  # roles outside the layers


def active_parameters(blueprint: Blueprint) -> int:
    """All but the experts that a token does not choose, and the hashed tables."""
    own = (p for p in blueprint.decoder.weights.parameters if p.trained and p.tied_to is None)
    return round(sum(p.numel * _share(blueprint, p) for p in own))


def flops_per_token(blueprint: Blueprint) -> int:
    """Two for each weight of a matrix that the token is multiplied by, as often as it is. Attention adds more."""
    decoder = blueprint.decoder
    matrices = (p for p in (*decoder.weights.parameters, *decoder.repeated) if isinstance(p.handle, Matrix))
    multiplied = (p for p in matrices if p.kind == "weight" and not (p.place.layer is None and p.role in _LOOKED_UP))
    return round(2 * sum(p.numel * _share(blueprint, p) for p in multiplied))


def _share(blueprint: Blueprint, parameter: Parameter) -> Fraction:
    if any(table.band is parameter.band for table in blueprint.decoder.weights.tables):
        return Fraction(0)
    place = parameter.place
    if place.layer is None or parameter.stack is None or parameter.stack.name != "experts":
        return Fraction(1)
    node = blueprint.layers[place.layer][place.path[0]]
    top_k = (node.get("router") or {}).get("top_k", parameter.stack.size)  # a user's block may name it otherwise
    empty = (node.get("empty_experts") or {}).get("count", 0)
    return Fraction(top_k, parameter.stack.size + empty)
