"""A candidate as the text of a spec file."""

from collections.abc import Iterable
from typing import Any

from specloom.parity.synthesize.config.fitting import as_spec
from specloom.registry.language.document import to_yaml
from specloom.registry.language.editing import as_tree, at, edited
from specloom.registry.language.schema import SpecFile
from specloom.registry.language.tree import REMOVE, Map, locate, merge, plain, settled
from specloom.registry.spec import Spec
from specloom.registry.validate.outline import keys_under, used_keys

_IDENTITY = ("spec_version", "model_type", "architectures")


def spec_text(tree: Map, base: Spec, comments: Iterable[str]) -> str:
    """The file's text. It extends `base` if that is shorter than writing the whole spec."""
    header = tree.only(_IDENTITY)
    body = tree.without(*_IDENTITY)
    inherited = base.tree.without(*_IDENTITY)
    forms = [to_yaml(_pruned(tree).only(SpecFile.model_fields))]
    patch = _difference(inherited, body)
    if plain(settled(merge(inherited, as_tree(patch, locate(tree, ()))))) == plain(body):
        ordered = {key: patch[key] for key in SpecFile.model_fields if key in patch}
        forms.append(to_yaml({**header, "extends": base.model_type, **ordered}))
    # A comment holds text from the reference, which must not be able to end it.
    lines = ("".join(c if c.isprintable() else " " for c in line) for text in comments for line in text.split("\n"))
    return "".join(f"# {line}".rstrip() + "\n" for line in lines) + min(forms, key=len)


def _difference(old: Any, new: Any) -> Any:
    """The patch that turns `old` into `new` when it is merged over it."""
    if not (isinstance(old, Map) and isinstance(new, Map)) or old.get("block") != new.get("block"):
        return plain(new)
    patch = {key: REMOVE for key in old if key not in new}
    changed = (key for key in new if key not in old or plain(old[key]) != plain(new[key]))
    return patch | {key: _difference(old.get(key), new[key]) for key in changed}


def _pruned(tree: Map) -> Map:
    """Without the declarations of keys that nothing reads."""
    read = {*used_keys(as_spec(tree)), *keys_under(tree), "tie_word_embeddings"}
    read |= {key for text in at(tree, ("fuzz", "assume"), ()) for key in keys_under(text)}
    for kind in ("defaults", "if_null", "aliases", "per_layer", "derived"):
        for key in at(tree, ("config", kind), ()):
            if key not in read:
                tree = edited(tree, ("config", kind, key), REMOVE)
        if at(tree, ("config", kind)) == {}:
            tree = edited(tree, ("config", kind))
    return tree
