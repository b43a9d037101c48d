"""Which specs a search starts from, and how each is made over for the reference."""

import re
from contextlib import suppress
from typing import Any

from specloom.parity.draft.adapting import Adapter, borrow, with_default
from specloom.parity.draft.placing import NAMES
from specloom.parity.fields import UNKNOWN
from specloom.registry.editing import at, edited
from specloom.registry.expressions import is_expression
from specloom.registry.outline import keys_under
from specloom.registry.spec import Spec
from specloom.registry.tree import REMOVE, Map, walk

_PROBE = 1234.0  # a rotary base that no config class has as its default


def key_distance(adapter: Adapter, base: Spec) -> float:
    """Keys that only one side has. Those that the spec would leave unread weigh more."""
    keys = [key for key in adapter.library.keys[base] if not key.startswith("rope_parameters.")]
    theirs = {adapter.spelling(key, base.tree) for key in keys}
    lacking = sum(adapter.spelling(key, base.tree) is None for key in keys)
    lacking += 4 * (bool(base.schema.config.rope_by_kind) and not adapter.rope_by_kind)
    lacking += 4 * (("rope_parameters" in keys) != bool(adapter.rope))
    return 0.8 * lacking - len(theirs - {None})


def adopted(adapter: Adapter, base: Spec, model_type: str, class_name: str, same_code: bool) -> Map:
    """Without what is true of the base's code alone, so that the draft refuses and assumes nothing untried."""
    own, section = adapter.fields.by_key, adapter.fields.section
    tree = edited(edited(base.tree, ("model_type",), model_type), ("architectures",), [class_name])
    quirks = () if same_code else (("fuzz",), ("config", "constraints"))
    for particular in (("draft",), ("chat",), (*NAMES, "draft"), *quirks):
        tree = edited(tree, particular)
    for key in () if same_code else base.schema.config.fixed:
        if key not in own or adapter.library.obeys(key):
            tree = edited(tree, ("config", "fixed", key))
    for key, rule in base.schema.config.derived.items():
        if key in own and own[key].default is not UNKNOWN and not keys_under(rule):
            tree = with_default(edited(tree, ("config", "derived", key)), key, own[key].default)
    for path, node in walk(tree["layer"], ("layer",)):  # a group of options under a name could not be edited
        if is_expression(node) and isinstance(named := at(tree, ("config", "derived", node[1:])), Map):
            tree = edited(tree, path, named)
    tree = edited(tree, ("config", "section"), section or REMOVE)
    if section and "outer.tie_word_embeddings" in own:
        tree = edited(tree, ("config", "if_null", "outer.tie_word_embeddings"), "$tie_word_embeddings")
        tree = edited(tree, ("head", "tied"), "$outer.tie_word_embeddings")
    elif "outer." in str(at(tree, ("head", "tied"))):
        tree = edited(tree, ("head", "tied"))
    return adapter.fit(_with_rope_by_kind(adapter, tree) if adapter.rope_by_kind else tree)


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
    for kind in _following(adapter, "partial_rotary_factor", 0.375, "partial_rotary_factor", 0.375) & kinds.keys():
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
    with suppress(Exception):  # it refuses the key
        kinds = adapter.fields.config_class(**{key: value}).rope_parameters
        return {kind for kind, own in kinds.items() if isinstance(own, dict) and own.get(setting) == expected}
    return set()
