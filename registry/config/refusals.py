"""What a config may not ask for."""

from collections.abc import Mapping
from typing import Any

from specloom.messages import shown
from specloom.registry.config.scope import ABSENT, Scope
from specloom.weights.readers.quantized.config import read_quantization

# transformers obeys these in any model.
_FIXED_FOR_ALL: dict[str, Any] = {"is_causal": True, "is_encoder_decoder": False, "per_layer_config": {}}


def refuse_quantized(config: Mapping[str, Any], origin: str) -> None:
    """Refuse, by name, a quantisation that cannot be read."""
    read_quantization(config, origin)


def refuse_unimplemented(scope: Scope) -> None:
    _check_fixed_keys(scope)
    conditions = list(scope.rules.constraints)
    for layer in range(scope.layer_count()):
        with scope.in_layer(layer):
            # A condition that does not read $layer holds in every layer if it holds in one.
            conditions = [condition for condition in conditions if "layer" in _check_constraint(scope, condition)]


def _check_fixed_keys(scope: Scope) -> None:
    rules = scope.rules
    for key in {**_FIXED_FOR_ALL, **rules.fixed}:
        value = scope.given(key)
        if value is ABSENT or (key == "per_layer_config" and rules.layer_overrides):
            continue
        fixed = scope.rule("fixed", key) if key in rules.fixed else _FIXED_FOR_ALL[key]
        if value is None and fixed is not True:  # null counts as absent, except that a flag reads it as false
            continue
        allowed = fixed if isinstance(fixed, list) else [fixed]
        if value not in allowed:
            scope.values[key] = value
            raise scope.fault(f"only {' or '.join(map(shown, allowed))} is implemented.", [key], None)


def _check_constraint(scope: Scope, condition: str) -> set[str]:
    """Raise unless the condition holds. Returns the keys that it reads."""
    where = scope.spec.tree["config"]["constraints"].where[condition]
    with scope.tracking() as reads:
        if not scope.evaluate(condition, where):
            raise scope.fault(f"{scope.rules.constraints[condition].rstrip('.')}.", reads, where)
    return reads
