"""Restrictions: where no edit mends a counterexample, the candidate refuses such configs, or assumes them away."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from specloom.errors import SpecloomError
from specloom.parity.configs.fields import UNKNOWN
from specloom.parity.synthesize.config.fitting import ConfigFitter, as_spec
from specloom.parity.synthesize.counterexamples import Counterexample
from specloom.registry.config.scope import Scope
from specloom.registry.language.editing import at
from specloom.registry.language.expressions import is_expression
from specloom.registry.language.tree import KeyPath, Map, locate, walk
from specloom.registry.spec import Spec
from specloom.registry.validate.outline import ROPE_KEYS, keys_under


@dataclass(frozen=True)
class Restriction:
    """One entry to add to the candidate, under `config.fixed`, `config.constraints` or `fuzz.assume`."""

    path: KeyPath
    value: Any
    words: str  # what the user is told
    usual: bool  # other specs have it too and none does better, so only a few edits are tried first


def restriction_for(
    fitter: ConfigFitter, tree: Map, example: Counterexample, earlier: list[Counterexample], kin: Sequence[Spec]
) -> Restriction | None:
    """A restriction that rules out `example`, and that the candidate does not have yet."""
    found = next(_inherited(fitter, tree, example, earlier, kin), None)
    found = found or _assumption(fitter, tree, example, earlier)
    found = found or _constraint(tree, example, earlier)
    found = found or _refusal(fitter, tree, example, kin)
    if found and found.path[-1] in keys_under(at(tree, ("config", "per_layer"))):
        return None  # that key only brought a kind of layer into view, and the defaults would too
    if found is None or at(tree, found.path, UNKNOWN) is not UNKNOWN:
        return None
    return found


def _inherited(
    fitter: ConfigFitter, tree: Map, example: Counterexample, earlier: list[Counterexample], kin: Sequence[Spec]
) -> Iterator[Restriction]:
    """The assumptions and constraints of specs for much the same code, if only this example breaks them."""
    for spec in kin if earlier else ():
        for path, verb in ((("fuzz", "assume"), "assuming"), (("config", "constraints"), "requiring")):
            for text, reason in at(spec.tree, path, {}).items():
                keys = {fitter.spelling(key, tree) or key.partition(".")[0] for key in keys_under(text)}
                related = keys & {*example.suspects, "rope_parameters"} or not example.suspects
                with suppress(SpecloomError):  # it reads keys that the candidate lacks
                    if related and not _holds(text, tree, example) and all(_holds(text, tree, e) for e in earlier):
                        yield Restriction((*path, text), reason, f"{verb} {text}", usual=True)


def _assumption(
    fitter: ConfigFitter, tree: Map, example: Counterexample, earlier: list[Counterexample]
) -> Restriction | None:
    """Another spec's assumption, which avoids a fault of transformers, if only this example breaks it."""
    known = {text: reason for spec in fitter.library.specs for text, reason in spec.schema.fuzz.assume.items()}
    if not earlier:
        return None
    for text, reason in known.items():
        keys = {fitter.spelling(key, tree) or key.partition(".")[0] for key in keys_under(text)}
        blamed = keys & example.suspects.keys()
        related = blamed or "rope_parameters" in keys
        usual = not example.suspects or bool(blamed.intersection(ROPE_KEYS))
        with suppress(SpecloomError):  # it reads keys that the candidate lacks
            if related and not _holds(text, tree, example) and all(_holds(text, tree, other) for other in earlier):
                return Restriction(("fuzz", "assume", text), reason, f"assuming {text}", usual)
    return None


def _constraint(tree: Map, example: Counterexample, earlier: list[Counterexample]) -> Restriction | None:
    """For a per-layer list that names a kind of layer whose own setting is null. Only that combination is refused."""
    for _, node in walk(tree["layer"]):
        if not isinstance(node, Map):
            continue
        found = re.fullmatch(r"\$(\w+)\[\$layer]", str(node.get("match")))
        if not found or found[1] not in example.suspects:
            continue
        for kind, value in node["cases"].items():
            if not is_expression(value):
                continue
            text = f"({value}) or {kind} not in ${found[1]}"
            with suppress(SpecloomError):
                if all(_holds(text, tree, other) for other in earlier) and not _holds(text, tree, example):
                    reason = f"{kind} layers need a setting that is null here"
                    return Restriction(("config", "constraints", text), reason, f"requiring {text}", usual=True)
    return None


def _holds(text: str, tree: Map, example: Counterexample) -> bool:
    scope = Scope(as_spec(tree), example.scorer.config, "config.json")
    for layer in range(scope.layer_count()):
        with scope.in_layer(layer):
            if not scope.bind(text, locate(tree, ())):
                return False
    return True


def _refusal(fitter: ConfigFitter, tree: Map, example: Counterexample, kin: Sequence[Spec]) -> Restriction | None:
    """Allow a suspect key only its default. Of several, it is one that the candidate does not read, and that no spec
    obeys if there is such a one."""
    keys = list(example.suspects)
    if len(keys) > 1:
        unread = fitter.unread(tree)
        keys = sorted((key for key in keys if key in unread), key=fitter.library.obeys)
    if not keys or keys[0] not in fitter.fields.by_key:
        return None
    key = keys[0]
    default = fitter.fields.by_key[key].default
    library = fitter.library
    fixed_elsewhere = [spec.schema.config.fixed[key] for spec in library.specs if key in spec.schema.config.fixed]
    if default is UNKNOWN:  # it is worked out from the other keys
        default = next((value for value in fixed_elsewhere if keys_under(value)), None)
    if key == "rope_parameters" or not isinstance(default, bool | int | float | str | None):
        return None
    usual = bool(fixed_elsewhere) and not (library.obeys(key) and fitter.fields.by_key[key].declared)
    usual = usual or any(key in spec.schema.config.fixed for spec in kin)
    return Restriction(("config", "fixed", key), default, f"refusing other values of {key}", usual)
