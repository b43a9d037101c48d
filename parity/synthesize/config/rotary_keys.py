"""Asking the reference's config class which of its keys set the rotary settings."""

import re
from typing import Any

from specloom.parity.synthesize.config.fitting import ConfigFitter, declare_keys_of, with_default
from specloom.parity.synthesize.config.sections import DRAWS
from specloom.registry.language.editing import at, edited
from specloom.registry.language.tree import REMOVE, Map, walk
from specloom.registry.validate.outline import ROPE_KEYS, keys_under

# Values that no config class has as its default, so that their effect on the settings shows.
_PROBE_NUMBER = 1234.0
_PROBE_FRACTION = 0.375
_USUAL_SETTINGS = {"type", "rope_type", "rope_theta", "partial_rotary_factor", "factor", "mscale", "mscale_all_dim"}
_USUAL_SETTINGS |= {"original_max_position_embeddings", "attention_factor", "beta_fast", "beta_slow", "truncate"}


def with_rotary_keys(fitter: ConfigFitter, tree: Map) -> Map:
    if fitter.rope_by_kind:
        return fitter.fit(_with_rope_by_kind(fitter, tree))
    return fitter.fit(_with_own_names(fitter, _with_borrowed_draws(fitter, tree)))


def _with_borrowed_draws(fitter: ConfigFitter, tree: Map) -> Map:
    """The fuzzer draws only the usual settings. For a further one, it takes the draws of a spec that obeys it."""
    further = {f"rope_parameters.{key}" for key in fitter.rope if key not in _USUAL_SETTINGS}
    for spec, keys in fitter.library.keys.items() if further and not at(tree, DRAWS) else ():
        draws = at(spec.tree, DRAWS)
        if draws and further.intersection(keys) and not keys_under(draws):
            return edited(tree, DRAWS, draws)
    return tree


def _with_own_names(fitter: ConfigFitter, tree: Map) -> Map:
    """Read the reference's own rotary keys. Each replaces a standard key, or gives it a default."""
    head_dim = fitter.filled.get("head_dim")
    for key in (key for key in fitter.fields.by_key if re.search("rope|rotary", key) and key not in ROPE_KEYS):
        forms = [
            ("rope_theta", _PROBE_NUMBER, _PROBE_NUMBER, f"${key}"),
            ("partial_rotary_factor", _PROBE_FRACTION, _PROBE_FRACTION, f"${key}"),
        ]
        if type(head_dim) is int and head_dim:
            forms.append(("partial_rotary_factor", 2, 2 / head_dim, f"${key} and ${key} / $head_dim"))
        for setting, value, expected, rule in forms:
            if fitter.rope_given({key: value}).get(setting) == expected:
                default = fitter.rope.get(setting) if value == expected else None
                obeys_standard_key = fitter.rope_given({setting: expected}).get(setting) == expected
                kind = "defaults" if obeys_standard_key else "derived"
                tree = with_default(tree, key, default)
                tree = edited(tree, ("config", kind, setting), rule)
    return tree


def _with_rope_by_kind(fitter: ConfigFitter, tree: Map) -> Map:
    """The reference's config class is asked which of the old keys each kind of layer follows."""
    if not at(tree, ("config", "rope_by_kind")):
        snippets = fitter.library.options["mixer", "rope.settings"].values()
        snippet = next((snippet for snippet in snippets if snippet.keys == {"rope_parameters", "layer_types"}), None)
        for path, node in walk(tree["layer"], ("layer",)):
            if snippet and node == "$rope_parameters":
                tree = declare_keys_of(edited(tree, path, snippet.node), snippet)
    defaults = {kind: dict(settings) for kind, settings in fitter.rope.items() if isinstance(settings, dict)}
    kinds = {kind: {"rope_theta": settings.get("rope_theta")} for kind, settings in defaults.items()}
    for key in ("rope_theta", *(key for key in fitter.fields.by_key if re.search("rope.*(theta|base)", key))):
        for kind in _following(fitter, key, _PROBE_NUMBER, "rope_theta", _PROBE_NUMBER) & kinds.keys():
            tree = with_default(tree, key, defaults[kind]["rope_theta"])
            kinds[kind]["rope_theta"] = f"${key}"
    scaled = _following(
        fitter, "rope_scaling", {"rope_type": "linear", "factor": _PROBE_NUMBER}, "factor", _PROBE_NUMBER
    )
    for kind in scaled & kinds.keys():
        kinds[kind]["rope_scaling"] = "$rope_scaling"
    partial = _following(fitter, "partial_rotary_factor", _PROBE_FRACTION, "partial_rotary_factor", _PROBE_FRACTION)
    for kind in partial & kinds.keys():
        kinds[kind]["partial_rotary_factor"] = "$partial_rotary_factor"
    tree = edited(tree, ("config", "fixed", "rope_scaling"), REMOVE if scaled else None)
    rest = {
        kind: {key: value for key, value in settings.items() if key != "rope_theta" and value != "default"}
        for kind, settings in defaults.items()
    }
    tree = edited(tree, ("config", "if_null", "rope_parameters"), rest if any(rest.values()) else REMOVE)
    return edited(tree, ("config", "rope_by_kind"), kinds)


def _following(fitter: ConfigFitter, key: str, value: Any, setting: str, expected: float) -> set[str]:
    """The kinds of layer whose `setting` is as expected, when a config gives `key`."""
    kinds = fitter.rope_given({key: value})
    return {kind for kind, own in kinds.items() if isinstance(own, dict) and own.get(setting) == expected}
