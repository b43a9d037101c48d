"""`$rope_parameters`: the rotary settings in one form, whether a config has the old keys or the new."""

from collections.abc import Iterable, Mapping
from typing import Any, Protocol

from specloom.errors import SpecloomError
from specloom.registry.language.schema import ConfigRules
from specloom.registry.language.tree import Where

_OLD_TYPE_NAMES = {"su": "longrope", "deepseek_yarn": "yarn", "mrope": "default"}
_FROM_ORIGINAL = ("llama3", "yarn", "longrope")  # the types that scale from original_max_position_embeddings


class ConfigReader(Protocol):
    """The part of a `Scope` that is used here."""

    rules: ConfigRules

    def given(self, name: str) -> Any: ...
    def read_if_set(self, name: str) -> Any: ...
    def rule(self, kind: str, name: str) -> Any: ...
    def fault(self, message: str, keys: Iterable[str], where: Where | None) -> SpecloomError: ...


def rope_parameters(scope: ConfigReader, given: Any) -> dict[str, Any]:
    """The rotary settings. If the spec has `rope_by_kind`, a map from each kind of layer to its settings."""
    given = _as_object(scope, "rope_parameters", given)
    if scope.rules.rope_by_kind:
        return {kind: _settings_of_kind(scope, kind, given) for kind in scope.rules.rope_by_kind}
    if any(isinstance(value, Mapping) for value in given.values()):
        raise scope.fault("settings for each kind of layer are not implemented here.", ["rope_parameters"], None)
    old = _as_object(scope, "rope_scaling", scope.read_if_set("rope_scaling"))
    settings = dict(old or given)
    for key in ("rope_theta", "partial_rotary_factor"):
        if settings.get(key) is None:
            settings[key] = scope.read_if_set(key)
        has_both_forms = old and scope.given("rope_parameters") == given
        if has_both_forms and given.get(key, settings[key]) != settings[key]:
            message = f"rope_scaling would replace rope_parameters, and lose its {key}. Use rope_parameters alone."
            raise scope.fault(message, ["rope_scaling", "rope_parameters"], None)
    settings = _with_rope_type(settings)
    if settings["rope_type"] in _FROM_ORIGINAL:
        original = scope.read_if_set("original_max_position_embeddings")
        if original:
            settings["original_max_position_embeddings"] = original
    return settings


def _settings_of_kind(scope: ConfigReader, kind: str, given: Mapping[str, Any]) -> dict[str, Any]:
    fallback = dict(scope.rule("rope_by_kind", kind))
    old = _as_object(scope, "rope_scaling", fallback.pop("rope_scaling", None))
    own = _as_object(scope, "rope_parameters", given.get(kind))
    if given and not any(isinstance(value, Mapping | None) for value in given.values()):
        if len(scope.rules.rope_by_kind) > 1:
            raise scope.fault(f"this model needs settings under {kind}.", ["rope_parameters"], None)
        own = given  # they can be for no other kind
    return _with_rope_type({**fallback, **_with_rope_type(own, None), **_with_rope_type(old, None)})


def _as_object(scope: ConfigReader, key: str, value: Any) -> Mapping[str, Any]:
    if value and not isinstance(value, Mapping):
        raise scope.fault("an object is needed.", [key], None)
    return value or {}


def _with_rope_type(settings: Mapping[str, Any], default: str | None = "default") -> dict[str, Any]:
    """A copy that has its type under `rope_type`, by the type's current name."""
    name = settings.get("rope_type", settings.get("type", default))
    if name is None:
        return dict(settings)
    if isinstance(name, str):
        name = _OLD_TYPE_NAMES.get(name, name)
    return {**settings, "rope_type": name}
