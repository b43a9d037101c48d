"""Which specs a search starts from, and how each is made over for the reference."""

import re

from specloom.parity.configs.fields import UNKNOWN
from specloom.parity.synthesize.config.fitting import ConfigFitter, with_default
from specloom.parity.synthesize.config.rotary_keys import with_rotary_keys
from specloom.parity.synthesize.placing import NAMES
from specloom.parity.synthesize.wording import likeness
from specloom.registry.config.scope import case_names
from specloom.registry.language.editing import at, edited
from specloom.registry.language.expressions import is_expression
from specloom.registry.language.tree import REMOVE, Map, walk
from specloom.registry.spec import Spec
from specloom.registry.validate.outline import keys_under


def key_distance(fitter: ConfigFitter, base: Spec) -> float:
    """How unlike the two sides' config keys are. A shared key lowers it, and one that the reference lacks raises it."""
    keys = [key for key in fitter.library.keys[base] if not key.startswith("rope_parameters.")]
    theirs = {fitter.spelling(key, base.tree) for key in keys}
    lacking = sum(fitter.spelling(key, base.tree) is None for key in keys)
    if base.schema.config.rope_by_kind and not fitter.rope_by_kind:
        lacking += 4
    if ("rope_parameters" in keys) != bool(fitter.rope):
        lacking += 4
    return 0.8 * lacking - len(theirs - {None})


def starting_tree(
    fitter: ConfigFitter, base: Spec, model_type: str, class_name: str, same_code: bool, kin: bool = False
) -> Map:
    """`base`, made over for the reference. Its refusals and assumptions stay only if the two have the same code.

    The values that it tells the fuzzer to draw stay if the two are `kin`.
    """
    own = fitter.fields.by_key
    section = fitter.fields.section
    tree = edited(edited(base.tree, ("model_type",), model_type), ("architectures",), [class_name])
    for path in (("draft",), ("chat",), ("training",), (*NAMES, "draft")):
        tree = edited(tree, path, REMOVE)
    if not same_code:
        tree = fitter.with_related_draws(edited(tree, ("fuzz",), REMOVE), base, every=kin)
        tree = edited(tree, ("config", "constraints"), REMOVE)
        for key in base.schema.config.fixed:
            if key not in own or fitter.library.obeys(key):
                tree = edited(tree, ("config", "fixed", key), REMOVE)
    for key, rule in base.schema.config.derived.items():
        if key in own and own[key].default is not UNKNOWN and not keys_under(rule):
            tree = with_default(edited(tree, ("config", "derived", key)), key, own[key].default)
    # Edits reach only options that are written in the layer, so a derived group of options is copied there.
    for place, node in walk(tree["layer"], ("layer",)):
        derived = at(tree, ("config", "derived", node[1:])) if is_expression(node) else None
        if isinstance(derived, Map):
            tree = edited(tree, place, derived)
    tree = edited(tree, ("config", "section"), section or REMOVE)
    if section and "outer.tie_word_embeddings" in own:
        tree = edited(tree, ("config", "if_null", "outer.tie_word_embeddings"), "$tie_word_embeddings")
        tree = edited(tree, ("head", "tied"), "$outer.tie_word_embeddings")
    elif "outer." in str(at(tree, ("head", "tied"))):
        tree = edited(tree, ("head", "tied"))
    return _with_their_kinds(fitter, with_rotary_keys(fitter, tree))


def _with_their_kinds(fitter: ConfigFitter, tree: Map) -> Map:
    """Give each kind of layer that the reference lists a case. It starts as a copy of the one with the likest name."""
    for path, node in list(walk(tree["layer"], ("layer",))):
        listed = re.fullmatch(r"\$(\w+)\[\$layer]", str(node.get("match"))) if isinstance(node, Map) else None
        kinds = fitter.filled.get(fitter.spelling(listed[1], tree) or "") if listed else None
        if not isinstance(kinds, list):
            continue
        cases = {name: case for key, case in node["cases"].items() for name in case_names(key)}
        for kind in dict.fromkeys(kinds):
            if isinstance(kind, str) and not cases.keys() & {kind, "else"}:
                nearest = max(cases, key=lambda name: (likeness(name, kind), name not in kinds, "full" in name))
                tree = edited(tree, (*path, "cases", kind), cases[nearest])
    return tree
