"""What a draft may give up, where no edit mends a case."""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from specloom.errors import SpecloomError
from specloom.parity.configs.fields import UNKNOWN
from specloom.parity.synthesize.config.adapting import Adapter, as_spec
from specloom.parity.synthesize.evidence import Lesson
from specloom.registry.config.scope import Scope
from specloom.registry.language.editing import at
from specloom.registry.language.expressions import is_expression
from specloom.registry.language.tree import KeyPath, Map, locate, walk
from specloom.registry.validate.outline import ROPE_KEYS, keys_under


@dataclass(frozen=True)
class Concession:
    path: KeyPath
    value: Any
    words: str
    usual: bool  # other specs make it and none does better, so few edits are worth trying first


def concession(adapter: Adapter, tree: Map, lesson: Lesson, earlier: list[Lesson]) -> Concession | None:
    found = _assumption(adapter, tree, lesson, earlier) or _unset_kind(tree, lesson, earlier)
    found = found or _refusal(adapter, lesson)
    return found if found and at(tree, found.path, UNKNOWN) is UNKNOWN else None


def _assumption(adapter: Adapter, tree: Map, lesson: Lesson, earlier: list[Lesson]) -> Concession | None:
    """A fault of transformers that another spec has recorded, and that this case alone runs into."""
    known = {text: reason for spec in adapter.library.specs for text, reason in spec.schema.fuzz.assume.items()}
    for text, reason in known.items() if earlier else ():
        keys = {adapter.spelling(key, tree) or key.partition(".")[0] for key in keys_under(text)}
        blamed = keys & lesson.suspects.keys()
        related = blamed or "rope_parameters" in keys
        usual = not lesson.suspects or bool(blamed.intersection(ROPE_KEYS))
        with suppress(SpecloomError):  # it reads keys that the draft lacks
            if related and not _holds(text, tree, lesson) and all(_holds(text, tree, other) for other in earlier):
                return Concession(("fuzz", "assume", text), reason, f"assuming {text}", usual)
    return None


def _unset_kind(tree: Map, lesson: Lesson, earlier: list[Lesson]) -> Concession | None:
    """A list names a kind of layer whose own setting is null. That is refused, and not the whole list."""
    for _, node in walk(tree["layer"]):
        key = re.fullmatch(r"\$(\w+)\[\$layer]", str(node.get("match"))) if isinstance(node, Map) else None
        for kind, value in node["cases"].items() if key and key[1] in lesson.suspects else ():
            text = f"({value}) or {kind} not in ${key and key[1]}"
            with suppress(SpecloomError):
                alone = is_expression(value) and all(_holds(text, tree, other) for other in earlier)
                if alone and not _holds(text, tree, lesson):
                    reason = f"{kind} layers need a setting that is null here"
                    return Concession(("config", "constraints", text), reason, f"requiring {text}", usual=True)
    return None


def _holds(text: str, tree: Map, lesson: Lesson) -> bool:
    scope = Scope(as_spec(tree), lesson.specimen.config, "config.json")
    for layer in range(scope.layer_count()):
        with scope.in_layer(layer):
            if not scope.bind(text, locate(tree, ())):
                return False
    return True


def _refusal(adapter: Adapter, lesson: Lesson) -> Concession | None:
    """A key to blame is held to its default. Of several, it must be a flag that no spec obeys."""
    keys = list(lesson.suspects)
    if len(keys) > 1:
        keys = [key for key in keys if type(lesson.suspects[key]) is bool and not adapter.library.obeys(key)]
    if not keys or (key := keys[0]) not in adapter.fields.by_key:
        return None
    default = adapter.fields.by_key[key].default
    library = adapter.library
    held = [spec.schema.config.fixed[key] for spec in library.specs if key in spec.schema.config.fixed]
    if default is UNKNOWN:  # it is worked out from the other keys
        default = next((value for value in held if keys_under(value)), None)
    if key == "rope_parameters" or not isinstance(default, bool | int | float | str | None):
        return None
    usual = bool(held) and not (library.obeys(key) and adapter.fields.by_key[key].declared)
    return Concession(("config", "fixed", key), default, f"refusing other values of {key}", usual)
