"""The small changes that the search tries on a candidate, likeliest first."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

from specloom.blocks.catalog import BUILT_IN
from specloom.errors import SpecError
from specloom.messages import models_in, shown
from specloom.parity.synthesize.config.fitting import BOOKKEEPING, ConfigFitter, as_spec, declare_keys_of
from specloom.parity.synthesize.counterexamples import Counterexample
from specloom.parity.synthesize.library import Snippet
from specloom.parity.synthesize.modules.guesses import Guesser
from specloom.parity.synthesize.placing import NAMES
from specloom.parity.synthesize.scoring import MISPLACED, UNBUILT, Score
from specloom.parity.synthesize.similarity import CodeDiff
from specloom.parity.synthesize.sites import option_sites, sublayer_of
from specloom.parity.synthesize.values import constants, formulas, samples, variants
from specloom.parity.synthesize.wording import likeness
from specloom.registry.config.scope import ABSENT
from specloom.registry.language.editing import at, edited
from specloom.registry.language.tree import REMOVE, SUBLAYER_KEYS, KeyPath, Map, merge, plain, walk
from specloom.registry.validate.outline import Setting, keys_under, used_keys
from specloom.weights.mapping.names import ENTRY_KEYS

_SHAPING = re.compile("bias|norm|gate|shared|sinks|tied|dim|width|heads|experts|positions|rows")
_OLDER_NAMES = {"rope_theta": "(rope|rotary).*(base|theta)", "partial_rotary_factor": "(rope|rotary).*(pct|perc|fac)"}
_PLACEMENTS = ("before", "after", "after_sum", ["before", "after"])
_EPSILON = 1e-3  # a smaller number is no multiplier
_SMALL_ERROR = 0.005  # an error this small may first show well after its cause
_FAR = 1.8  # the penalty for editing a part that is far from the one that diverges
_CODE_BONUS = 0.8  # the most that a line of shared modeling code takes off a penalty
_OTHER_MLP = {"mlp": "gated_mlp", "gated_mlp": "mlp"}


@dataclass(frozen=True)
class Edit:
    penalty: float  # how unlikely it is to help: the lowest is tried first
    changes: Mapping[KeyPath, Any]
    snippet: Snippet | None = None  # what it copies from another spec
    with_rules: bool = False  # whether that spec's rules for the snippet's keys replace the candidate's own

    def applied(self, tree: Map) -> Map:
        for path, value in self.changes.items():
            tree = edited(tree, path, value)
        return declare_keys_of(tree, self.snippet, self.with_rules) if self.snippet else tree


class Editor:
    """Proposes edits to a candidate, given its score on a counterexample."""

    def __init__(self, fitter: ConfigFitter, code_diff: CodeDiff, score: Score, example: Counterexample) -> None:
        self.library = fitter.library
        self.fitter = fitter
        self.tree = score.tree
        self.structural = score.cost >= MISPLACED  # its tensors do not fit, so its numbers could not be compared
        self.built = score.cost < UNBUILT
        self.part = score.part if self.structural or score.cost % 1 > _SMALL_ERROR else None
        self.block = score.block if self.part else None
        self.shapes = example.scorer.shapes
        self.unmatched_words = score.unmatched_words
        unread = {k: v for k, v in fitter.unread(self.tree).items() if not BOOKKEEPING.search(k)}
        filled = example.scorer.filled
        self.unread = {key: example.given.get(key, filled.get(key, default)) for key, default in unread.items()}
        self.guesser = Guesser.of(fitter, self.tree, filled)
        # A flag that is left out explains nothing that a constant would not.
        self.readable = {k: value for k, value in self.unread.items() if type(value) is not bool or k in example.given}
        self.code_diff = code_diff
        self.given = example.given
        self.suspects = set(example.suspects)

    def candidates(self) -> Iterator[Map]:
        found = [*self._options(), *self._rules(), *self._sublayers()]
        if not self.structural:
            found += self._tensors()
        found += list(filter(None, map(self._in_every_sublayer, found)))
        for edit in sorted(found, key=lambda edit: edit.penalty):
            with suppress(SpecError):
                yield self.fitter.fit(edit.applied(self.tree))

    def _in_every_sublayer(self, edit: Edit) -> Edit | None:
        """The same edit made to all sublayers, which mostly have the same norms, scales and biases."""
        changes = dict(edit.changes)
        for path, value in edit.changes.items():
            if path[0] == "layer" and len(path) == 3 and path[2] in (*SUBLAYER_KEYS, "bias") and path[2] != "parallel":
                changes |= {("layer", sublayer, path[2]): value for sublayer in self.tree["layer"]}
        if len(changes) == len(edit.changes):
            return None
        return replace(edit, penalty=edit.penalty - 0.05, changes=changes)

    def _options(self) -> Iterator[Edit]:
        """Other values for each option."""
        for setting in option_sites(as_spec(self.tree)):
            path = setting.path
            site = sublayer_of(path), setting.option
            distance = self._option_distance(setting)
            for snippet in self.library.options.get(site, {}).values():
                yield from self._snippet_edits(distance - self._favoured(site, snippet.text), path, snippet)
            for value in constants(setting):
                yield Edit(distance + 1 - self._favoured(site, repr(value)), {path: value})
            for value in variants(setting):
                yield Edit(distance + 1.1 + (0 if setting.given else 0.3), {path: value})
            for value in formulas(setting):
                yield Edit(distance + 1.5, {path: value})
            yield from self._readings(distance, path, samples(setting.field))
            if not setting.given:
                yield from self._groups(distance, setting)

    def _option_distance(self, setting: Setting) -> float:
        """The part of the penalty that all edits to this option have."""
        sublayer = sublayer_of(setting.path)
        site = sublayer, setting.option
        distance = self._distance(sublayer or str(setting.path[0]), setting.option)
        if self._is_of_another_block(setting):
            distance += _FAR
        if self.structural:
            words = set(re.split("[._]", f"{sublayer}.{setting.option}"))
            changes_no_shape = 0.6 if self.built and not _SHAPING.search(setting.option) else 0
            distance += changes_no_shape - 0.3 * min(2, len(words & self.unmatched_words))
        if not setting.given:
            return distance - self._favoured(site) / 2
        if self._suspect(keys_under(setting.value)):
            distance -= 0.6
        return distance - self._outdated(site, setting.value)

    def _is_of_another_block(self, setting: Setting) -> bool:
        """Whether an option is in the sublayer that diverges, but in a case for another kind of layer."""
        if not self.block or sublayer_of(setting.path) != self.part or setting.option.startswith(SUBLAYER_KEYS):
            return False
        blocks = (at(self.tree, (*setting.path[:depth], "block")) for depth in range(len(setting.path) - 1, 1, -1))
        return next((block for block in blocks if block in BUILT_IN), self.block) != self.block

    def _groups(self, distance: float, setting: Setting) -> Iterator[Edit]:
        """A part that the candidate lacks, with one of its numbers read from an unread key."""
        snippets = self.library.options.get((sublayer_of(setting.path), setting.option), {}).values()
        simple = [snippet for snippet in snippets if isinstance(snippet.node, Map) and "match" not in snippet.text]
        for guess in self.guesser.parts(setting.option, setting.field):
            keys = keys_under(guess.node)
            if self.unread.keys() & keys:
                yield Edit(distance + 0.6, self._declarations(keys) | {setting.path: guess.node})
        for model in models_in(setting.field.annotation):
            for name, field in model.model_fields.items():
                sizes = [v for v in samples(field) if type(v) is int or (type(v) is float and self.suspects)]
                for edit in self._readings(distance + 0.3, (*setting.path, name), sizes):
                    yield edit
                    for snippet in (snippet for snippet in simple if name not in snippet.node):
                        yield Edit(edit.penalty + 0.1, {setting.path: snippet.node, **edit.changes}, snippet)

    def _rules(self) -> Iterator[Edit]:
        """Other rules for the config keys and derived values that the candidate reads."""
        derived = at(self.tree, ("config", "derived"), {})
        used = {*used_keys(as_spec(self.tree)), *keys_under(self.tree.without("fuzz", "config"))}
        for name in sorted(used | set(keys_under([derived.get(key) for key in used]))):
            path = ("config", "derived", name)
            old = derived.get(name, ABSENT)
            distance = 0.5
            if self._suspect([name]):
                distance -= 0.6
            for kind, snippet in self.library.rules.get(name, {}).values():
                favour = self._favoured(("config", name), snippet.text)
                yield from self._snippet_edits(distance - favour, ("config", kind, name), snippet)
            if name in _OLDER_NAMES:
                for key in (key for key in self.unread if re.search(_OLDER_NAMES[name], key)):
                    stated = type(self.fitter.fields.by_key[key].default) in (int, float)
                    fallback = "" if stated else f" or {shown(self.fitter.rope.get(name))}"
                    yield self._reading(distance - 0.8, path, key, f"${key}{fallback}")
            if self.given.get(self.fitter.spelling(name, self.tree) or name, ABSENT) is None:
                yield from (Edit(distance + 0.5, {("config", "if_null", name): value}) for value in (False, 1))
            if old is ABSENT or isinstance(old, Map):
                continue
            yield from self._readings(-0.5, path, (1,) if keys_under(old) else (old,))
            if name in keys_under(old):  # the key as it is given
                yield Edit(distance + 0.5, {path: REMOVE})
            if type(old) is bool:
                yield Edit(0.6, {path: not old})
            elif type(old) is int:
                yield from (Edit(0.6, {path: number}) for number in (0, 1, 2))

    def _sublayers(self) -> Iterator[Edit]:
        """Other blocks for each sublayer, other places for its norm, and running it in parallel or not."""
        for sublayer, node in self.tree["layer"].items():
            path = ("layer", sublayer)
            other = _OTHER_MLP.get(at(node, ("block",))) if self.structural else None
            if other:
                yield Edit(0.5, {(*path, "block"): other})
            if self.structural and self.built and len(self.tree["layer"]) > 1:
                yield Edit(0.8 if self.part == sublayer else 1.2, {path: REMOVE, (*NAMES, *path): REMOVE})
            norm = self._distance(sublayer, "norm") + 1
            yield from (Edit(norm, {(*path, "norm"): each}) for each in _PLACEMENTS if each != at(node, ("norm",)))
            if sublayer != next(iter(self.tree["layer"])):
                yield Edit(0.7, {(*path, "norm"): "shared", (*path, "parallel"): True})
                yield Edit(0.7, {(*path, "norm"): "before", (*path, "parallel"): REMOVE})
            for snippet in self.library.options.get((sublayer, ""), {}).values():
                distance = (0.9 if self.structural else 1.5) + self._distance(sublayer, "")
                distance -= self._favoured((sublayer, ""), snippet.text) / 2
                if isinstance(node, Map) and isinstance(
                    snippet.node, Map
                ):  # the block, under the candidate's own norms
                    snippet = Snippet(
                        merge(snippet.node.without(*SUBLAYER_KEYS), node.only(SUBLAYER_KEYS)), snippet.source
                    )
                yield from self._snippet_edits(distance, path, snippet)

    def _tensors(self) -> Iterator[Edit]:
        """Other ways to read the tensors: swapped, transposed, or fused in another order."""
        entries = [
            ((*path, key), node)
            for path, group in walk(at(self.tree, NAMES), NAMES)
            if isinstance(group, Map) and not group.keys() & set(ENTRY_KEYS)
            for key, node in group.items()
            if key not in ("prefix", "skip") and (isinstance(node, str) or (isinstance(node, Map) and "name" in node))
        ]
        for (first, a), (second, b) in combinations(entries, 2):
            norms = all(str(path[-1]).endswith("norm") and len(path) in (3, 5) for path in (first, second))
            if (norms or first[:-1] == second[:-1]) and self._shapes_of(a) & self._shapes_of(b):
                penalty = 1.3 if norms else 0.5  # shapes could not tell these apart when they were placed
                yield Edit(penalty + self._tensor_distance(first, second), {first: b, second: a})
        for path, node in entries:
            entry = plain(node) if isinstance(node, Map) else {"name": node}
            if str(path[-1]).endswith("norm"):
                continue
            distance = self._tensor_distance(path)
            changes: list[dict[str, Any]] = [{"transpose": not entry.get("transpose")}]
            roles = str(path[-1]).split("+")
            if len(roles) > 1:
                changes += [{"ungroup": axis} for axis in (None, "kv_heads", "heads", "key_heads", "width")]
                for order in ([*roles[:-2], roles[-1], roles[-2]], roles[::-1]):
                    other = (*path[:-1], "+".join(order))
                    yield Edit(1.3 + distance, {path: REMOVE, other: node})
                    yield from (Edit(1.7 + distance, {path: REMOVE, other: _set(entry, each)}) for each in changes[2:])
            yield from (Edit(0.9 + distance, {path: _set(entry, change)}) for change in changes)

    def _shapes_of(self, entry: Any) -> set[tuple[int, ...]]:
        """Of the stored tensors whose names end as an entry of the weight map does."""
        name = str(entry["name"] if isinstance(entry, Map) else entry).rpartition("}")[2].strip("/.")
        endings = (name, f"{name}.weight")
        return {shape for stored, shape in self.shapes.items() if stored.endswith(endings)}

    def _favoured(self, site: tuple[str, str], text: str = "") -> float:
        """A bonus, if the reference's code resembles that of the specs with this value. With no `text`, any value."""
        return _CODE_BONUS * self.code_diff.in_favour(self.library.users.get((*site, text), 0))

    def _outdated(self, site: tuple[str, str], node: Any) -> float:
        """A bonus for changing this value, if the reference lacks code that the specs with this value have."""
        return _CODE_BONUS / 2 * self.code_diff.against(self.library.users.get((*site, repr(node)), 0))

    def _tensor_distance(self, *paths: KeyPath) -> float:
        places = (str(path[3] if path[2] == "layer" else path[2]) for path in paths)
        return min(self._distance(place, "norm") for place in places)

    def _distance(self, place: str, option: str) -> float:
        """A penalty for how far an option is from the part that diverges. It is finite, so nothing is ruled out."""
        if self.structural and place != "norm":
            if ("layer" if place in self.tree["layer"] else "ends") not in self.unmatched_words:
                return _FAR
            in_another_sublayer = place in self.tree["layer"] and self.part not in (None, place)
            return 0.5 if in_another_sublayer else 0.0
        if self.part is None:
            return 0.0
        sublayer, _, norm = self.part.partition(".")
        shapes_the_layer = option.partition(".")[0] in ("", *SUBLAYER_KEYS) and place in self.tree["layer"]
        if place == "norm":
            return 0.0 if norm or sublayer == "final_norm" else 1.0
        if sublayer == "output" or norm:
            return 0.0 if shapes_the_layer else _FAR
        if place == sublayer:
            return 0.0
        return 1.0 if shapes_the_layer else _FAR

    def _readings(self, distance: float, path: KeyPath, like: Sequence[Any]) -> Iterator[Edit]:
        """Expressions on unread keys whose values are of the same kind as those in `like`."""
        kinds = {type(sample) for sample in like}
        for key, value in self.readable.items():
            forms: tuple[str, ...] = ()
            if type(value) is bool and bool in kinds:
                forms = ("${}", "not ${}")
            elif type(value) is float and 0 < value < _EPSILON:
                if float in kinds and "eps" in str(path[-1]):
                    forms = ("${}",)
            elif type(value) in (int, float) and float in kinds:
                forms = ("${}", "1 / ${}", "${} ** -0.5")
            elif type(value) in kinds:
                forms = ("${}",)
            yield from (self._reading(distance, path, key, form.format(key)) for form in forms)

    def _reading(self, distance: float, path: KeyPath, key: str, node: Any, like: str = "") -> Edit:
        """An edit that declares `key` and sets `path` to `node`. It is likelier if their names are alike."""
        alike = any(word[:4] in key for word in re.split(r"[_.]", f"{path[-1]}.{like}") if len(word) > 2)
        alike = alike or likeness(str(path[-1]), key) >= 0.5
        penalty = distance + 1.6
        if key in self.suspects:
            penalty -= 1.3
        if alike:
            penalty -= 0.9
        return Edit(penalty, self._declarations([key]) | {path: node})

    def _declarations(self, keys: Iterable[str]) -> dict[KeyPath, Any]:
        defaults = {key: self.fitter.fields.by_key[key].default for key in keys if key in self.unread}
        return {
            ("config", "defaults", key): default if isinstance(default, int | float | str) else None
            for key, default in defaults.items()
        }

    def _suspect(self, keys: Iterable[str]) -> bool:
        """Whether one of these keys is a suspect, or is derived from one."""
        derived = at(self.tree, ("config", "derived"), {})
        indirect_keys = {other for key in keys for other in (key, *keys_under(derived.get(key)))}
        return any(
            key in self.suspects or self.fitter.spelling(key, self.tree) in self.suspects for key in indirect_keys
        )

    def _snippet_edits(self, distance: float, path: KeyPath, snippet: Snippet) -> Iterator[Edit]:
        """Edits that copy a snippet to `path`. The likeliest read keys that the candidate has so far ignored."""
        rules = snippet.source.tree.get("config", {})
        own = at(self.tree, path, ABSENT)
        if "$rope_parameters[" in snippet.text and not self.fitter.rope_by_kind:
            return
        not_config_keys = {"layer", *rules.get("derived", ())} - self.unread.keys()
        keys = (snippet.keys | snippet.indirect_keys) - not_config_keys
        names = {key: self.fitter.spelling(key.partition(".")[0], snippet.source.tree) for key in keys}
        lacking = [key for key in keys if not names[key]]  # the reference has no such key
        newly_read = self.unread.keys() & set(names.values())
        no_longer_read = set(keys_under(own)) - snippet.keys - snippet.indirect_keys

        penalty = distance + 0.9 - 0.5 * len(newly_read) ** 0.5
        if self.suspects & newly_read:
            penalty -= 0.4
        penalty += 0.6 * len(lacking)
        if lacking and not newly_read:  # it comes to a constant, which is better written as one
            penalty += _CODE_BONUS
        if any(self.fitter.spelling(key, self.tree) for key in no_longer_read - self.suspects):
            penalty += 0.5

        loses_rope_scaling = snippet.node and self.fitter.rope and "rope_parameters" in no_longer_read
        nodes = [] if loses_rope_scaling else [snippet.node]
        if isinstance(own, Map) and isinstance(snippet.node, Map) and "match" in snippet.node:
            nodes.append(merge(own.without("match", "cases"), snippet.node.only(("match", "cases"))))
        for node in nodes:
            if node != own:
                yield Edit(penalty, {path: node}, snippet)
            if snippet.indirect_keys:
                yield Edit(penalty + 0.1, {path: node}, snippet, with_rules=True)

        if loses_rope_scaling or len(lacking) != 1 or lacking[0] not in snippet.keys:
            return
        # The reference may have the one lacking key under another name.
        old = lacking[0]
        kind = type(at(rules, ("defaults", old)))
        for key, value in self.readable.items():
            if type(value) is kind:
                edit = self._reading(penalty - 1.5, path, key, _renamed(snippet.node, old, key), old)
                yield replace(edit, snippet=snippet)


def _set(entry: dict[str, Any], change: dict[str, Any]) -> dict[str, Any]:
    return {key: item for key, item in (entry | change).items() if item}


def _renamed(node: Any, old: str, new: str) -> Any:
    if isinstance(node, dict):
        return {key: _renamed(value, old, new) for key, value in node.items()}
    return re.sub(rf"\${re.escape(old)}\b", f"${new}", node) if isinstance(node, str) else node
