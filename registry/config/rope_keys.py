"""`$rope_parameters`: the rotary settings in one form, whether a config has the old keys or the new."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from specloom.registry.config.scope import Scope

_OLD_TYPE_NAMES = {"su": "longrope", "deepseek_yarn": "yarn"}
_FROM_ORIGINAL = ("llama3", "yarn", "longrope")  # the types that stretch from a stated length


def rope_parameters(scope: "Scope", given: Any) -> dict[str, Any]:
    """The settings, or under `rope_by_kind`, the settings of each kind of layer."""
    given = _settings(scope, "rope_parameters", given)
    if scope.rules.rope_by_kind:
        return {kind: _of_kind(scope, kind, given) for kind in scope.rules.rope_by_kind}
    if any(isinstance(value, Mapping) for value in given.values()):
        raise scope.fault("settings for each kind of layer are not implemented here.", ["rope_parameters"], None)
    old = _settings(scope, "rope_scaling", scope.read_if_set("rope_scaling"))
    settings = dict(old or given)
    for key in ("rope_theta", "partial_rotary_factor"):
        if settings.get(key) is None:
            settings[key] = scope.read_if_set(key)
        if old and scope.given("rope_parameters") == given and given.get(key, settings[key]) != settings[key]:
            message = f"rope_scaling would replace rope_parameters, and lose its {key}. Use rope_parameters alone."
            raise scope.fault(message, ["rope_scaling", "rope_parameters"], None)
    settings = _named(settings)
    if settings["rope_type"] in _FROM_ORIGINAL and (original := scope.read_if_set("original_max_position_embeddings")):
        settings["original_max_position_embeddings"] = original
    return settings


def _of_kind(scope: "Scope", kind: str, given: Mapping[str, Any]) -> dict[str, Any]:
    fallback = dict(scope.rule("rope_by_kind", kind))
    old = _settings(scope, "rope_scaling", fallback.pop("rope_scaling", None))
    own = _settings(scope, "rope_parameters", given.get(kind))
    if given and not any(isinstance(value, Mapping | None) for value in given.values()):
        raise scope.fault(f"this model needs settings under {kind}.", ["rope_parameters"], None)
    return _named({**fallback, **_named(own, None), **_named(old, None)})


def _settings(scope: "Scope", key: str, value: Any) -> Mapping[str, Any]:
    if value and not isinstance(value, Mapping):
        raise scope.fault("an object is needed.", [key], None)
    return value or {}


def _named(settings: Mapping[str, Any], default: str | None = "default") -> dict[str, Any]:
    name = settings.get("rope_type", settings.get("type", default))
    if name is None:
        return dict(settings)
    return {**settings, "rope_type": _OLD_TYPE_NAMES.get(name, name) if isinstance(name, str) else name}
