"""What a config may not ask for."""

from collections.abc import Mapping
from typing import Any

from specloom.errors import ConfigError
from specloom.registry.problems import shown
from specloom.registry.scope import ABSENT, Scope

# transformers obeys these in any model.
_FIXED_FOR_ALL: dict[str, Any] = {"is_causal": True, "is_encoder_decoder": False, "per_layer_config": {}}


def refuse_quantized(config: Mapping[str, Any], origin: str) -> None:
    sections = [config, *(value for value in config.values() if isinstance(value, Mapping))]
    for section in sections:
        for key in ("quantization_config", "quantization"):
            if settings := section.get(key):
                names = settings if isinstance(settings, Mapping) else {"quant_method": settings}
                found = [str(names[k]) for k in ("quant_method", "quant_algo") if names.get(k)]
                kind = " ".join(found) or ("MLX" if "quantization" in section else "of an unknown kind")
                raise ConfigError(
                    f"{origin}: {key}: the checkpoint is quantised ({kind}), which is not supported. "
                    "Use the model's 16-bit release.",
                    [key],
                )


def refuse_unimplemented(scope: Scope) -> None:
    rules = scope.rules
    for key in {**_FIXED_FOR_ALL, **rules.fixed}:
        value = scope.given(key)
        if value is ABSENT or (key == "per_layer_config" and rules.layer_overrides):
            continue
        held = scope.rule("fixed", key) if key in rules.fixed else _FIXED_FOR_ALL[key]
        allowed = held if isinstance(held, list) else [held]
        if value not in allowed and not (value is None and held is not True):
            scope.values[key] = value
            raise scope.fault(f"only {' or '.join(map(shown, allowed))} is implemented.", [key], None)
    for condition, reason in rules.constraints.items():
        where = scope.spec.tree["config"]["constraints"].where[condition]
        for layer in range(scope.layer_count()):
            with scope.in_layer(layer), scope.tracking() as reads:
                if not scope.bind(condition, where):
                    raise scope.fault(f"{reason.rstrip('.')}.", reads, where)
            if "layer" not in reads:
                break
