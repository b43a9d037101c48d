"""Asking the reference's config class which of its keys set the rotary settings."""

import re
from contextlib import suppress
from typing import Any

from specloom.parity.synthesize.config.adapting import Adapter, borrow, with_default
from specloom.registry.language.editing import at, edited
from specloom.registry.language.tree import REMOVE, Map, walk
from specloom.registry.validate.outline import ROPE_KEYS

_PROBE, _SHARE = 1234.0, 0.375  # a base and a share that no config class has as its default


def with_rotary_keys(adapter: Adapter, tree: Map) -> Map:
    return adapter.fit(_with_rope_by_kind(adapter, tree) if adapter.rope_by_kind else _with_own_names(adapter, tree))


def _with_own_names(adapter: Adapter, tree: Map) -> Map:
    """A key of its own may take the place of a standard one, or stand in where that is left out."""
    head_dim = adapter.filled.get("head_dim")
    for key in (key for key in adapter.fields.by_key if re.search("rope|rotary", key) and key not in ROPE_KEYS):
        forms = [("rope_theta", _PROBE, _PROBE, f"${key}"), ("partial_rotary_factor", _SHARE, _SHARE, f"${key}")]
        if type(head_dim) is int:
            forms.append(("partial_rotary_factor", 2, 2 / head_dim, f"${key} and ${key} / $head_dim"))
        for setting, value, expected, rule in forms:
            if _settings(adapter, {key: value}).get(setting) == expected:
                default = adapter.rope.get(setting) if value == expected else None
                standard = _settings(adapter, {setting: expected}).get(setting) == expected
                tree = edited(
                    with_default(tree, key, default), ("config", "defaults" if standard else "derived", setting), rule
                )
    return tree


def _with_rope_by_kind(adapter: Adapter, tree: Map) -> Map:
    """The reference's config class is asked which of the old keys each kind of layer follows."""
    if not at(tree, ("config", "rope_by_kind")):
        loans = adapter.library.options["mixer", "rope.settings"].values()
        loan = next((loan for loan in loans if loan.keys == {"rope_parameters", "layer_types"}), None)
        for path, node in walk(tree["layer"], ("layer",)):
            if loan and node == "$rope_parameters":
                tree = borrow(edited(tree, path, loan.node), loan)
    defaults = {kind: dict(settings) for kind, settings in adapter.rope.items() if isinstance(settings, dict)}
    kinds = {kind: {"rope_theta": settings.get("rope_theta")} for kind, settings in defaults.items()}
    for key in ("rope_theta", *(key for key in adapter.fields.by_key if re.search("rope.*(theta|base)", key))):
        for kind in _following(adapter, key, _PROBE, "rope_theta", _PROBE) & kinds.keys():
            tree = with_default(tree, key, defaults[kind]["rope_theta"])
            kinds[kind]["rope_theta"] = f"${key}"
    scaled = _following(adapter, "rope_scaling", {"rope_type": "linear", "factor": _PROBE}, "factor", _PROBE)
    for kind in scaled & kinds.keys():
        kinds[kind]["rope_scaling"] = "$rope_scaling"
    for kind in _following(adapter, "partial_rotary_factor", _SHARE, "partial_rotary_factor", _SHARE) & kinds.keys():
        kinds[kind]["partial_rotary_factor"] = "$partial_rotary_factor"
    tree = edited(tree, ("config", "fixed", "rope_scaling"), REMOVE if scaled else None)
    rest = {
        kind: {key: value for key, value in settings.items() if key != "rope_theta" and value != "default"}
        for kind, settings in defaults.items()
    }
    tree = edited(tree, ("config", "if_null", "rope_parameters"), rest if any(rest.values()) else REMOVE)
    return edited(tree, ("config", "rope_by_kind"), kinds)


def _following(adapter: Adapter, key: str, value: Any, setting: str, expected: float) -> set[str]:
    """The kinds of layer whose `setting` is as expected, when a config gives `key`."""
    kinds = _settings(adapter, {key: value})
    return {kind for kind, own in kinds.items() if isinstance(own, dict) and own.get(setting) == expected}


def _settings(adapter: Adapter, given: dict[str, Any]) -> dict[str, Any]:
    with suppress(Exception):  # it refuses the key, or has no rotary settings
        return dict(adapter.fields.config_class(**given).rope_parameters)
    return {}
