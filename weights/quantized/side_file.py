"""ModelOpt's hf_quant_config.json, which may say more than config.json does, or be all that says anything."""

from collections.abc import Mapping
from typing import Any


def with_side_file(own: Any, side: Mapping[str, Any]) -> Any:
    """The config's `own` quantisation settings, completed from the file."""
    settings = side.get("quantization", side)
    if not own:
        return settings
    return {**settings, **own} if isinstance(settings, Mapping) and is_modelopt(own) else own


def is_modelopt(settings: Any) -> bool:
    if not isinstance(settings, Mapping):
        return False
    method = settings.get("quant_method")
    return str(method).lower().startswith("modelopt") if method else "quant_algo" in settings
