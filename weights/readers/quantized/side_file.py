"""Files beside config.json that say more of its quantisation, or are all that says anything."""

from collections.abc import Mapping
from typing import Any


def with_side_file(own: Any, side: Mapping[str, Any]) -> Any:
    """The config's `own` quantisation settings, completed from ModelOpt's hf_quant_config.json."""
    settings = side.get("quantization", side)
    if not own:
        return settings
    return {**settings, **own} if isinstance(settings, Mapping) and is_modelopt(own) else own


def has_several_rules(own: Any) -> bool:
    return isinstance(own, Mapping) and isinstance(own.get("dynamic"), Mapping) and len(own["dynamic"]) > 1


def with_rules_in_order(own: Mapping[str, Any], side: Mapping[str, Any]) -> Mapping[str, Any]:
    """The first `dynamic` rule that matches holds. config.json is saved sorted, but quantize_config.json is not."""
    rules = side.get("dynamic")
    if not isinstance(rules, Mapping) or rules.keys() != own["dynamic"].keys():
        return own
    return {**own, "dynamic": {pattern: own["dynamic"][pattern] for pattern in rules}}


def is_modelopt(settings: Any) -> bool:
    if not isinstance(settings, Mapping):
        return False
    method = settings.get("quant_method")
    return str(method).lower().startswith("modelopt") if method else "quant_algo" in settings
