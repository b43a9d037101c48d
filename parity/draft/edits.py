"""The small changes that the search tries on a draft, likeliest first."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

from specloom.errors import SpecError
from specloom.parity.draft.adapting import Adapter, as_spec, borrow
from specloom.parity.draft.library import Library, Loan
from specloom.parity.draft.placing import NAMES
from specloom.parity.draft.specimens import MISPLACED, Score
from specloom.registry.editing import at, edited
from specloom.registry.expressions import is_expression
from specloom.registry.outline import ROPE_KEYS, Setting, drawn_for, keys_under, settings, used_keys
from specloom.registry.problems import models_in
from specloom.registry.scope import ABSENT
from specloom.registry.tree import REMOVE, STEP_KEYS, KeyPath, Map, plain, walk
from specloom.weights.names import ENTRY_KEYS

_BOOKKEEPING = re.compile("token_(id|index)|drop|initializer|init_std|use_cache|output_router|loss_coef|jitter")
_FAR = 1.8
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
    """`given` is the config of the case at hand, with dotted keys."""

    def __init__(self, library: Library, adapter: Adapter, score: Score, given: Mapping[str, Any]) -> None:
        self.library, self.adapter, self.tree, self.part = library, adapter, score.tree, score.part
        self.structural = score.cost >= MISPLACED
        unread = {k: v for k, v in adapter.unread(self.tree).items() if not _BOOKKEEPING.search(k)}
        self.unread = {key: given.get(key, default) for key, default in unread.items()}
        self.suspects = sorted(self.unread.keys() & given.keys())  # the case was shrunk, so those left in it matter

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
            if path[0] == "layer" and len(path) == 3 and path[2] in (*STEP_KEYS, "bias") and path[2] != "parallel":
                changes |= {("layer", step, path[2]): value for step in self.tree["layer"]}
        return replace(edit, doubt=edit.doubt - 0.05, changes=changes) if len(changes) > len(edit.changes) else None

    def _options(self) -> Iterator[Edit]:
        for setting in settings(as_spec(self.tree)):
            path, step = setting.path, str(setting.path[1]) if setting.path[0] == "layer" else ""
            distance = self._distance(step or str(path[0]), setting.option)
            distance += 0.6 * (
                self.structural and not re.search("bias|norm|gate|shared|sinks|tied|dim|width", setting.option)
            )
            for loan in self.library.options.get((step, setting.option), {}).values():
                yield from self._loans(distance, path, loan)
            yield from (Edit(distance + 1, {path: value}) for value in self._values(setting))
            yield from (Edit(distance + 1.1, {path: group}) for group in _spelt_out(setting))
            samples = setting.draw.values if setting.draw else ()
            yield from self._readings(distance, path, samples)
            for key in (key for key, value in self.unread.items() if type(value) is bool):
                for word in ("after_sum", "after") if setting.option == "norm" and step else ():
                    yield self._reading(distance, path, key, f"before if ${key} else {word}")
                for word in _shorthands(setting):
                    yield self._reading(distance, path, key, f"{word} if ${key} else false")
            if None in samples and is_expression(setting.value):  # a flag may switch it off
                for key in (key for key, value in self.unread.items() if type(value) is bool):
                    yield self._reading(distance, path, key, f"({setting.value}) if ${key} else null")

    def _rules(self) -> Iterator[Edit]:
        derived = at(self.tree, ("config", "derived"), {})
        for name in sorted({*used_keys(as_spec(self.tree)), *keys_under(self.tree.without("fuzz"))}):
            for kind, loan in self.library.rules.get(name, {}).values():
                yield from self._loans(0.5, ("config", kind, name), loan)
            if name in ROPE_KEYS[2:]:  # a reference may have older names for these
                for key in (key for key in self.suspects if type(self.unread[key]) in (int, float)):
                    yield self._reading(0, ("config", "derived", name), key, f"${key}")
            if name in derived and not isinstance(derived[name], Map):
                path, old = ("config", "derived", name), derived[name]
                yield from self._readings(-0.5, path, (1,) if keys_under(old) else (old,))
                yield from [Edit(0.5, {path: not old})] * isinstance(old, bool)

    def _steps(self) -> Iterator[Edit]:
        for step, node in self.tree["layer"].items():
            if self.structural and (other := _OTHER_MLP.get(at(node, ("block",)))):
                yield Edit(0.5, {("layer", step, "block"): other})
            if step != next(iter(self.tree["layer"])):
                yield Edit(0.7, {("layer", step, "norm"): "shared", ("layer", step, "parallel"): True})
                yield Edit(0.7, {("layer", step, "norm"): "before", ("layer", step, "parallel"): REMOVE})
            for loan in self.library.options.get((step, ""), {}).values():
                yield from self._loans(2 + self._distance(step, ""), ("layer", step), loan)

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
                    yield Edit(1.3 + distance, {path: REMOVE, (*path[:-1], "+".join(order)): node})
            for change in changes:
                yield Edit(0.9 + distance, {path: {key: item for key, item in (entry | change).items() if item}})

    def _tensor_distance(self, *paths: KeyPath) -> float:
        places = (str(path[3] if path[2] == "layer" else path[2]) for path in paths)
        return min(self._distance(place, "norm") for place in places)

    def _distance(self, place: str, option: str) -> float:
        """From the part that diverges. A faint error may show only after its cause, so none is ruled out."""
        if self.part is None:
            return 0.0
        step, _, norm = self.part.partition(".")
        shapes_the_layer = option.partition(".")[0] in ("", *STEP_KEYS) and place in self.tree["layer"]
        if place == "norm":
            return 0.0 if norm or step == "final_norm" else 1.0
        if step == "output" or norm:
            return 0.0 if shapes_the_layer else _FAR
        return 0.0 if place == step else 1.0 if shapes_the_layer else _FAR

    def _values(self, setting: Setting) -> Iterator[Any]:
        """Sizes come from a config; flags and names may be constant."""
        if setting.given and not setting.field.is_required():
            yield REMOVE
        values = setting.draw.values if setting.draw else ()
        if all(isinstance(value, bool | str) for value in values):
            yield from (value for value in (*values, *_shorthands(setting)) if value != setting.value)

    def _readings(self, distance: float, path: KeyPath, samples: Sequence[Any]) -> Iterator[Edit]:
        """Expressions on unread keys whose values are of the same kind as `samples`."""
        kinds = {type(sample) for sample in samples}
        for key, value in self.unread.items():
            forms: tuple[str, ...] = ()
            if type(value) is bool and bool in kinds:
                forms = ("${}", "not ${}")
            elif type(value) in (int, float) and float in kinds:
                forms = ("${}", "1 / ${}", "${} ** -0.5")
            elif type(value) in kinds:
                forms = ("${}",)
            yield from (self._reading(distance, path, key, form.format(key)) for form in forms)

    def _reading(self, distance: float, path: KeyPath, key: str, text: str) -> Edit:
        default = self.adapter.fields.by_key[key].default
        alike = set(re.split(r"[_.]", key)) & set(re.split(r"[_.]", str(path[-1])))
        doubt = distance + 1.6 - 0.8 * (key in self.suspects) - 0.7 * bool(alike)
        declared = default if isinstance(default, int | float | str) else None
        return Edit(doubt, {("config", "defaults", key): declared, path: text})

    def _loans(self, distance: float, path: KeyPath, loan: Loan) -> Iterator[Edit]:
        """Least doubtful is a node that reads what the draft has so far ignored."""
        rules = loan.lender.tree.get("config", {})
        if "rope_by_kind" in rules and not self.adapter.rope_by_kind and re.search("rope|rotary", repr(loan.node)):
            return
        keys = set(keys_under(loan.node))
        behind = {k for key in keys for kind in ("derived", "per_layer") for k in keys_under(at(rules, (kind, key)))}
        keys = (keys | behind) - ({"layer", *rules.get("derived", ())} - self.unread.keys())
        lacking = sum(self.adapter.spelling(key, loan.lender.tree) is None for key in keys)
        doubt = (
            distance
            + 0.9
            - 0.5 * bool(keys & self.unread.keys())
            - 0.4 * bool(keys.intersection(self.suspects))
            + 0.6 * lacking
        )
        if plain(loan.node) != plain(at(self.tree, path, ABSENT)):
            yield Edit(doubt, {path: loan.node}, loan)
        if behind:
            yield Edit(doubt + 0.1, {path: loan.node}, loan, with_rules=True)


def _shorthands(setting: Setting) -> list[str]:
    """The words that may stand for a whole group of options."""
    draws = (
        drawn_for(field)
        for model in models_in(setting.field.annotation)
        for name, field in model.model_fields.items()
        if name == "over"
    )
    return [word for draw in draws if draw for word in draw.values]


def _spelt_out(setting: Setting) -> Iterator[dict[str, Any]]:
    """A group that is given by its shorthand, with each of its flags set in turn."""
    if setting.given and (setting.value is True or setting.value in _shorthands(setting)):
        short = {} if setting.value is True else {"over": setting.value}
        for model in models_in(setting.field.annotation):
            for name, field in model.model_fields.items():
                if (draw := drawn_for(field)) and draw.values == (False, True):
                    yield from ({**short, name: flag} for flag in draw.values if flag != field.default)
