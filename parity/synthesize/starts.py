"""Which specs a search starts from, and how each is made over for the reference."""

from specloom.parity.configs.fields import UNKNOWN
from specloom.parity.synthesize.config.adapting import Adapter, with_default
from specloom.parity.synthesize.config.rotary_keys import with_rotary_keys
from specloom.parity.synthesize.placing import NAMES
from specloom.registry.language.editing import at, edited
from specloom.registry.language.expressions import is_expression
from specloom.registry.language.tree import REMOVE, Map, walk
from specloom.registry.spec import Spec
from specloom.registry.validate.outline import keys_under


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
    own = adapter.fields.by_key
    section = adapter.fields.section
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
    return with_rotary_keys(adapter, tree)
