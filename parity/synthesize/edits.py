"""The small changes that the search tries on a draft, likeliest first."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

from specloom.errors import SpecError
from specloom.messages import models_in, shown
from specloom.parity.synthesize.config.adapting import Adapter, as_spec, borrow
from specloom.parity.synthesize.evidence import Lesson
from specloom.parity.synthesize.library import Loan
from specloom.parity.synthesize.placing import NAMES
from specloom.parity.synthesize.similarity import Signs
from specloom.parity.synthesize.sites import option_sites, step_of
from specloom.parity.synthesize.specimens import MISPLACED, Score
from specloom.parity.synthesize.values import constants, formulas, samples, variants
from specloom.registry.config.scope import ABSENT
from specloom.registry.language.editing import at, edited
from specloom.registry.language.tree import REMOVE, SUBLAYER_KEYS, KeyPath, Map, merge, plain, walk
from specloom.registry.validate.outline import Setting, keys_under, used_keys
from specloom.weights.mapping.names import ENTRY_KEYS

_BOOKKEEPING = re.compile("token_(id|index)|drop|initializer|init_std|use_cache|output_router|loss_coef|jitter")
_SHAPING = re.compile("bias|norm|gate|shared|sinks|tied|dim|width|heads|experts|positions|rows")
_OLDER_NAMES = {"rope_theta": "(rope|rotary).*(base|theta)", "partial_rotary_factor": "(rope|rotary).*(pct|perc|fac)"}
_PLACEMENTS = ("before", "after", "after_sum", ["before", "after"])
_EPSILON = 1e-3  # a smaller number is no multiplier
_FAINT = 0.005  # an error this small may first show well after its cause
_FAR = 1.8
_SIGN = 0.8  # the most doubt that shared code takes away
_OTHER_MLP = {"mlp": "gated_mlp", "gated_mlp": "mlp"}


@dataclass(frozen=True)
class Edit:
    doubt: float  # the least are tried first
    changes: Mapping[KeyPath, Any]
    loan: Loan | None = None
    with_rules: bool = False  # the lender's rules replace the draft's, for the keys that the loan reads

    def applied(self, tree: Map) -> Map:
        for path, value in self.changes.items():
            tree = edited(tree, path, value)
        return borrow(tree, self.loan, self.with_rules) if self.loan else tree


class Editor:
    def __init__(self, adapter: Adapter, signs: Signs, score: Score, lesson: Lesson) -> None:
        self.library = adapter.library
        self.adapter = adapter
        self.tree = score.tree
        self.part = score.part if score.cost >= MISPLACED or score.cost % 1 > _FAINT else None
        self.structural = score.cost >= MISPLACED
        self.misfits = score.misfits
        unread = {k: v for k, v in adapter.unread(self.tree).items() if not _BOOKKEEPING.search(k)}
        self.unread = {key: lesson.given.get(key, default) for key, default in unread.items()}
        # A flag that is left out explains nothing that a constant would not.
        self.readable = {k: value for k, value in self.unread.items() if type(value) is not bool or k in lesson.given}
        self.signs = signs
        self.given = lesson.given
        self.suspects = set(lesson.suspects)

    def drafts(self) -> Iterator[Map]:
        found = [*self._options(), *self._rules(), *self._steps(), *([] if self.structural else self._tensors())]
        found += [twin for edit in found if (twin := self._in_every_step(edit))]
        for edit in sorted(found, key=lambda edit: edit.doubt):
            with suppress(SpecError):
                yield self.adapter.fit(edit.applied(self.tree))

    def _in_every_step(self, edit: Edit) -> Edit | None:
        """Steps mostly agree in how they are normalised and scaled."""
        changes = dict(edit.changes)
        for path, value in edit.changes.items():
            if path[0] == "layer" and len(path) == 3 and path[2] in (*SUBLAYER_KEYS, "bias") and path[2] != "parallel":
                changes |= {("layer", step, path[2]): value for step in self.tree["layer"]}
        return replace(edit, doubt=edit.doubt - 0.05, changes=changes) if len(changes) > len(edit.changes) else None

    def _options(self) -> Iterator[Edit]:
        for setting in option_sites(as_spec(self.tree)):
            path = setting.path
            step = step_of(setting.path)
            distance = self._distance(step or str(path[0]), setting.option)
            if self.structural:
                words = set(re.split("[._]", f"{step}.{setting.option}"))
                distance += 0.6 * (not _SHAPING.search(setting.option)) - 0.3 * min(2, len(words & self.misfits))
            distance -= 0.6 * (setting.given and self._suspect(keys_under(setting.value)))
            shelf = step, setting.option
            distance -= self._outdated(shelf, setting.value) if setting.given else self._favoured(shelf) / 2
            for loan in self.library.options.get(shelf, {}).values():
                yield from self._loans(distance - self._favoured(shelf, loan.text), path, loan)
            for value in constants(setting):
                yield Edit(distance + 1 - self._favoured(shelf, repr(value)), {path: value})
            yield from (Edit(distance + 1.1 + 0.3 * (not setting.given), {path: each}) for each in variants(setting))
            yield from (Edit(distance + 1.5, {path: each}) for each in formulas(setting))
            yield from self._readings(distance, path, samples(setting.field))
            yield from () if setting.given else self._groups(distance, setting)

    def _groups(self, distance: float, setting: Setting) -> Iterator[Edit]:
        """A part that the draft lacks, with one of its numbers read from an unread key."""
        loans = self.library.options.get((step_of(setting.path), setting.option), {}).values()
        simple = [loan for loan in loans if isinstance(loan.node, Map) and "match" not in loan.text]
        for model in models_in(setting.field.annotation):
            for name, field in model.model_fields.items():
                sizes = [v for v in samples(field) if type(v) is int or (type(v) is float and self.suspects)]
                for edit in self._readings(distance + 0.3, (*setting.path, name), sizes):
                    yield edit
                    for loan in (loan for loan in simple if name not in loan.node):
                        yield Edit(edit.doubt + 0.1, {setting.path: loan.node, **edit.changes}, loan)

    def _rules(self) -> Iterator[Edit]:
        derived = at(self.tree, ("config", "derived"), {})
        used = {*used_keys(as_spec(self.tree)), *keys_under(self.tree.without("fuzz", "config"))}
        for name in sorted(used | set(keys_under([derived.get(key) for key in used]))):
            path = ("config", "derived", name)
            old = derived.get(name, ABSENT)
            distance = 0.5 - 0.6 * self._suspect([name])
            for kind, loan in self.library.rules.get(name, {}).values():
                favour = self._favoured(("config", name), loan.text)
                yield from self._loans(distance - favour, ("config", kind, name), loan)
            if name in _OLDER_NAMES:
                for key in (key for key in self.unread if re.search(_OLDER_NAMES[name], key)):
                    stated = type(self.adapter.fields.by_key[key].default) in (int, float)
                    fallback = "" if stated else f" or {shown(self.adapter.rope.get(name))}"
                    yield self._reading(distance - 0.8, path, key, f"${key}{fallback}")
            if self.given.get(self.adapter.spelling(name, self.tree) or name, ABSENT) is None:
                yield from (Edit(distance + 0.5, {("config", "if_null", name): value}) for value in (False, 1))
            if old is ABSENT or isinstance(old, Map):
                continue
            yield from self._readings(-0.5, path, (1,) if keys_under(old) else (old,))
            if name in keys_under(old):  # the key as it is given
                yield Edit(distance + 0.5, {path: REMOVE})
            others = (not old,) if type(old) is bool else (0, 1, 2) if type(old) is int else ()
            yield from (Edit(0.6, {path: other}) for other in others)

    def _steps(self) -> Iterator[Edit]:
        for step, node in self.tree["layer"].items():
            path = ("layer", step)
            if self.structural and (other := _OTHER_MLP.get(at(node, ("block",)))):
                yield Edit(0.5, {(*path, "block"): other})
            norm = self._distance(step, "norm") + 1
            yield from (Edit(norm, {(*path, "norm"): each}) for each in _PLACEMENTS if each != at(node, ("norm",)))
            if step != next(iter(self.tree["layer"])):
                yield Edit(0.7, {(*path, "norm"): "shared", (*path, "parallel"): True})
                yield Edit(0.7, {(*path, "norm"): "before", (*path, "parallel"): REMOVE})
            for loan in self.library.options.get((step, ""), {}).values():
                distance = (0.9 if self.structural else 1.5) + self._distance(step, "")
                distance -= self._favoured((step, ""), loan.text) / 2
                if isinstance(node, Map) and isinstance(loan.node, Map):  # the block, under the draft's own norms
                    loan = Loan(merge(loan.node.without(*SUBLAYER_KEYS), node.only(SUBLAYER_KEYS)), loan.lender)
                yield from self._loans(distance, path, loan)

    def _tensors(self) -> Iterator[Edit]:
        entries = [
            ((*path, key), node)
            for path, group in walk(at(self.tree, NAMES), NAMES)
            if isinstance(group, Map) and not group.keys() & set(ENTRY_KEYS)
            for key, node in group.items()
            if key not in ("prefix", "skip") and (isinstance(node, str) or (isinstance(node, Map) and "name" in node))
        ]
        for (first, a), (second, b) in combinations(entries, 2):
            norms = all(str(path[-1]).endswith("norm") and len(path) in (3, 5) for path in (first, second))
            if norms or first[:-1] == second[:-1]:
                yield Edit(1.3 + self._tensor_distance(first, second), {first: b, second: a})
        for path, node in entries:
            entry = plain(node) if isinstance(node, Map) else {"name": node}
            if str(path[-1]).endswith("norm"):
                continue
            distance = self._tensor_distance(path)
            changes: list[dict[str, Any]] = [{"transpose": not entry.get("transpose")}]
            if len(roles := str(path[-1]).split("+")) > 1:
                changes += [{"ungroup": axis} for axis in (None, "kv_heads", "heads", "key_heads", "width")]
                for order in ([*roles[:-2], roles[-1], roles[-2]], roles[::-1]):
                    other = (*path[:-1], "+".join(order))
                    yield Edit(1.3 + distance, {path: REMOVE, other: node})
                    yield from (Edit(1.7 + distance, {path: REMOVE, other: _set(entry, each)}) for each in changes[2:])
            yield from (Edit(0.9 + distance, {path: _set(entry, change)}) for change in changes)

    def _favoured(self, shelf: tuple[str, str], text: str = "") -> float:
        """By the reference's code: this node, or with no `text`, setting the option at all."""
        return _SIGN * self.signs.in_favour(self.library.users.get((*shelf, text), 0))

    def _outdated(self, shelf: tuple[str, str], node: Any) -> float:
        return _SIGN / 2 * self.signs.against(self.library.users.get((*shelf, repr(node)), 0))

    def _tensor_distance(self, *paths: KeyPath) -> float:
        places = (str(path[3] if path[2] == "layer" else path[2]) for path in paths)
        return min(self._distance(place, "norm") for place in places)

    def _distance(self, place: str, option: str) -> float:
        """From the part that diverges. None is ruled out."""
        if self.structural and place != "norm":
            if ("layer" if place in self.tree["layer"] else "ends") not in self.misfits:
                return _FAR
            return 0.5 * (place in self.tree["layer"] and self.part not in (None, place))
        if self.part is None:
            return 0.0
        step, _, norm = self.part.partition(".")
        shapes_the_layer = option.partition(".")[0] in ("", *SUBLAYER_KEYS) and place in self.tree["layer"]
        if place == "norm":
            return 0.0 if norm or step == "final_norm" else 1.0
        if step == "output" or norm:
            return 0.0 if shapes_the_layer else _FAR
        return 0.0 if place == step else 1.0 if shapes_the_layer else _FAR

    def _readings(self, distance: float, path: KeyPath, like: Sequence[Any]) -> Iterator[Edit]:
        """Expressions on unread keys whose values are of the same kind as those in `like`."""
        kinds = {type(sample) for sample in like}
        for key, value in self.readable.items():
            forms: tuple[str, ...] = ()
            if type(value) is bool and bool in kinds:
                forms = ("${}", "not ${}")
            elif type(value) is float and 0 < value < _EPSILON:
                forms = ("${}",) * (float in kinds and "eps" in str(path[-1]))
            elif type(value) in (int, float) and float in kinds:
                forms = ("${}", "1 / ${}", "${} ** -0.5")
            elif type(value) in kinds:
                forms = ("${}",)
            yield from (self._reading(distance, path, key, form.format(key)) for form in forms)

    def _reading(self, distance: float, path: KeyPath, key: str, node: Any, like: str = "") -> Edit:
        default = self.adapter.fields.by_key[key].default
        alike = any(word[:4] in key for word in re.split(r"[_.]", f"{path[-1]}.{like}") if len(word) > 2)
        doubt = distance + 1.6 - 1.3 * (key in self.suspects) - 0.9 * alike
        declared = default if isinstance(default, int | float | str) else None
        return Edit(doubt, {("config", "defaults", key): declared, path: node})

    def _suspect(self, keys: Iterable[str]) -> bool:
        derived = at(self.tree, ("config", "derived"), {})
        behind = {other for key in keys for other in (key, *keys_under(derived.get(key)))}
        return any(key in self.suspects or self.adapter.spelling(key, self.tree) in self.suspects for key in behind)

    def _loans(self, distance: float, path: KeyPath, loan: Loan) -> Iterator[Edit]:
        """Least doubtful is a node that reads what the draft has so far ignored."""
        rules = loan.lender.tree.get("config", {})
        own = at(self.tree, path, ABSENT)
        if "$rope_parameters[" in loan.text and not self.adapter.rope_by_kind:
            return
        keys = (loan.keys | loan.behind) - ({"layer", *rules.get("derived", ())} - self.unread.keys())
        names = {key: self.adapter.spelling(key.partition(".")[0], loan.lender.tree) for key in keys}
        lacking = [key for key in keys if not names[key]]
        fresh = self.unread.keys() & set(names.values())
        doubt = distance + 0.9 - 0.5 * len(fresh) ** 0.5 - 0.4 * bool(self.suspects & fresh) + 0.6 * len(lacking)
        doubt += _SIGN * (bool(lacking) and not fresh)  # it comes to a constant, which is better said plainly
        dropped = set(keys_under(own)) - loan.keys - loan.behind
        doubt += 0.5 * any(self.adapter.spelling(key, self.tree) for key in dropped - self.suspects)
        whole = not (loan.node and self.adapter.rope and "rope_parameters" in dropped)  # else scalings would be lost
        nodes = [loan.node] * whole
        if isinstance(own, Map) and isinstance(loan.node, Map) and "match" in loan.node:
            nodes.append(merge(own.without("match", "cases"), loan.node.only(("match", "cases"))))
        for node in nodes:
            if node != own:
                yield Edit(doubt, {path: node}, loan)
            if loan.behind:
                yield Edit(doubt + 0.1, {path: node}, loan, with_rules=True)
        if whole and len(lacking) == 1 and lacking[0] in loan.keys:  # the reference may have it under another name
            kind = type(at(rules, ("defaults", lacking[0])))
            for key in (key for key, value in self.readable.items() if type(value) is kind):
                edit = self._reading(doubt - 1.5, path, key, _renamed(loan.node, lacking[0], key), lacking[0])
                yield replace(edit, loan=loan)


def _set(entry: dict[str, Any], change: dict[str, Any]) -> dict[str, Any]:
    return {key: item for key, item in (entry | change).items() if item}


def _renamed(node: Any, old: str, new: str) -> Any:
    if isinstance(node, dict):
        return {key: _renamed(value, old, new) for key, value in node.items()}
    return re.sub(rf"\${re.escape(old)}\b", f"${new}", node) if isinstance(node, str) else node
