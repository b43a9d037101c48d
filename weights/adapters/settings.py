"""An adapter_config.json. It fails closed: a key that is set and is not known here is refused."""

import math
from collections.abc import Mapping
from typing import Annotated, Any

import regex
from pydantic import BaseModel, Field, ValidationError

from specloom.errors import CheckpointError
from specloom.messages import shown

PATTERN_SECONDS = 0.5  # that one of its regular expressions may take on one name

Rank = Annotated[int, Field(ge=1)]
Alpha = Annotated[float, Field(allow_inf_nan=False)]

# These say how the adapter was trained, or what its tensors show anyway.
_INERT = {
    *("peft_version", "auto_mapping", "inference_mode", "lora_dropout", "fan_in_fan_out", "bias", "lora_bias"),
    *("layers_pattern", "megatron_core", "qalora_group_size", "eva_config", "runtime_config", "use_dora"),
}
_ALLOWED: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM", "FEATURE_EXTRACTION", None),
    # The other ways also change the base's weights, and the adapter fits only the result.
    "init_lora_weights": (True, False, None, "gaussian", "eva", "orthogonal"),
}


class Settings(BaseModel):
    base_model_name_or_path: str | None = None
    revision: str | None = None
    r: Rank = 8
    lora_alpha: Alpha = 8
    use_rslora: bool = False
    rank_pattern: dict[str, Rank] = {}
    alpha_pattern: dict[str, Alpha] = {}
    target_modules: list[str] | str = []
    target_parameters: list[str] = []
    exclude_modules: list[str] | str = []
    layers_to_transform: list[int] | int | None = None
    modules_to_save: list[str] = []
    ensure_weight_tying: bool = False

    @staticmethod
    def of(values: Mapping[str, Any], origin: str) -> "Settings":
        for key, allowed in _ALLOWED.items():
            if values.get(key) not in allowed:
                choices = " or ".join(shown(value) for value in allowed if value is not None)
                raise CheckpointError(f"{origin}: {key} = {shown(values.get(key))}: only {choices} is implemented.")
        for key in sorted(values.keys() - {*_INERT, *_ALLOWED, *Settings.model_fields}):
            if values[key]:
                raise CheckpointError(
                    f"{origin}: {key} = {shown(values[key])} is not implemented. "
                    "Merge the adapter with PEFT's merge_and_unload(), and load the result."
                )
        try:
            return Settings.model_validate({key: value for key, value in values.items() if value is not None})
        except ValidationError as invalid:
            fault = invalid.errors()[0]
            raise CheckpointError(f"{origin}: {fault['loc'][0]} cannot be {shown(fault['input'])}.") from None

    @property
    def covers_every_layer(self) -> bool:
        """Whether a module that is adapted in one layer must be in all."""
        if isinstance(self.target_modules, str) or self.exclude_modules or self.layers_to_transform is not None:
            return False
        targets = [*self.target_modules, *self.target_parameters]
        return bool(targets) and not any(step.isdecimal() for target in targets for step in target.split("."))

    def rank_and_scale(self, name: str) -> tuple[int, float]:
        rank = _by_pattern(self.rank_pattern, name, self.r)
        alpha = _by_pattern(self.alpha_pattern, name, self.lora_alpha)
        return rank, alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def saves(self, module: str) -> bool:
        """Whether it has a copy of the module, which then shares no tensor with another."""
        return any(module.endswith(ending) for ending in self.modules_to_save)


def _by_pattern(patterns: Mapping[str, Any], name: str, default: Any) -> Any:
    """The first pattern that matches the end of the name, from a dot on."""
    for pattern, value in patterns.items():
        try:
            if regex.fullmatch(rf"(?:.*\.)?(?:{pattern})", name, timeout=PATTERN_SECONDS):
                return value
        except (regex.error, TimeoutError) as cause:
            raise CheckpointError(f"the adapter's pattern {shown(pattern)} cannot be matched: {cause}.") from None
    return default
