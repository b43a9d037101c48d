"""The small changes that the search tries on a draft, likeliest first."""

import re
from collections.abc import Iterator, Mapping
from itertools import combinations
from typing import Any

from specloom.parity.draft.adapting import Adapter, as_spec, borrow
from specloom.parity.draft.library import Library, Loan
from specloom.parity.draft.placing import NAMES
from specloom.parity.draft.specimens import MISPLACED, Score
from specloom.registry.editing import at, edited
from specloom.registry.outline import Setting, keys_under, settings, used_keys
from specloom.registry.scope import ABSENT
from specloom.registry.tree import REMOVE, KeyPath, Map, plain, walk
from specloom.weights.names import ENTRY_KEYS

_BOOKKEEPING = re.compile("token_(id|index)|drop|initializer|init_std|use_cache|output_router|loss_coef|jitter")

Edit = tuple[float, Any]  # how far it is from likely, and a function that makes it


class Editor:
    """`given` is the config of the case at hand, with dotted keys."""

    def __init__(self, library: Library, adapter: Adapter, score: Score, given: Mapping[str, Any]) -> None:
        self.library, self.adapter, self.tree, self.part = library, adapter, score.tree, score.part
        self.structural = score.cost >= MISPLACED
        unread = {k: v for k, v in adapter.unread(self.tree).items() if not _BOOKKEEPING.search(k)}
        self.unread = {key: given.get(key, default) for key, default in unread.items()}
        self.suspects = self.unread.keys() & given.keys()  # the case was shrunk, so those left in it matter

    def edits(self) -> Iterator[Map]:
        found = [*self._options(), *self._rules(), *self._steps(), *([] if self.structural else self._tensors())]
        for _, make in sorted(found, key=lambda edit: edit[0]):
            yield self.adapter.fit(make())

    def _options(self) -> Iterator[Edit]:
        for setting in settings(as_spec(self.tree)):
            step = str(setting.path[1]) if setting.path[0] == "layer" else ""
            distance = self._distance(step or str(setting.path[0]), setting.option)
            if distance is None:
                continue
            path = setting.path
            for loan in self.library.options.get((step, setting.option), {}).values():
                if plain(loan.node) != plain(at(self.tree, path, ABSENT)):
                    yield (
                        distance + self._strangeness(loan),
                        lambda p=path, x=loan: borrow(edited(self.tree, p, x.node), x),
                    )
            for value in self._values(setting):
                yield distance + 1, lambda p=path, v=value: edited(self.tree, p, v)
            for key, text in self._readings(setting.draw.values if setting.draw else ()):
                yield distance + self._doubt(key, setting.option), lambda p=path, k=key, t=text: self._reading(p, k, t)

    def _rules(self) -> Iterator[Edit]:
        derived = at(self.tree, ("config", "derived"), {})
        read = {*used_keys(as_spec(self.tree)), *keys_under(self.tree.without("fuzz"))}
        for name in sorted(read):
            for kind, loan in self.library.rules.get(name, {}).values():
                path = ("config", kind, name)
                if plain(loan.node) != plain(at(self.tree, path, ABSENT)):
                    yield 0.5 + self._strangeness(loan), lambda p=path, x=loan: borrow(edited(self.tree, p, x.node), x)
            if name in derived and not isinstance(derived[name], Map):
                path, old = ("config", "derived", name), derived[name]
                samples = (1,) if keys_under(old) else (old,)
                for key, text in self._readings(samples):
                    yield self._doubt(key, name) - 0.5, lambda p=path, k=key, t=text: self._reading(p, k, t)
                if isinstance(old, bool):
                    yield 0.5, lambda p=path, v=not old: edited(self.tree, p, v)

    def _steps(self) -> Iterator[Edit]:
        for step, node in self.tree["layer"].items():
            if self.structural and isinstance(node, Map) and node.get("block") in ("mlp", "gated_mlp"):
                other = "mlp" if node["block"] == "gated_mlp" else "gated_mlp"
                yield 0.5, lambda s=step, b=other: edited(self.tree, ("layer", s, "block"), b)
            for loan in (
                self.library.options.get((step, ""), {}).values() if self._distance(step, "") is not None else ()
            ):
                yield (
                    2 + self._strangeness(loan),
                    lambda s=step, x=loan: borrow(edited(self.tree, ("layer", s), x.node), x),
                )

    def _tensors(self) -> Iterator[Edit]:
        entries = [
            ((*path, key), node)
            for path, group in walk(at(self.tree, NAMES), NAMES)
            if isinstance(group, Map) and not group.keys() & set(ENTRY_KEYS)
            for key, node in group.items()
            if key not in ("prefix", "skip") and (isinstance(node, str) or (isinstance(node, Map) and "name" in node))
        ]
        for (first, a), (second, b) in combinations(entries, 2):
            norms = all(str(path[-1]).endswith("norm") and len(path) == 5 for path in (first, second))
            if (norms or first[:-1] == second[:-1]) and (distance := self._tensor_distance(first, second)) is not None:
                yield 1.5 + distance, lambda p=first, q=second, a=a, b=b: edited(edited(self.tree, p, b), q, a)
        for path, node in entries:
            entry = plain(node) if isinstance(node, Map) else {"name": node}
            if (distance := self._tensor_distance(path)) is None or str(path[-1]).endswith("norm"):
                continue
            changes: list[dict[str, Any]] = [{"transpose": not entry.get("transpose")}]
            if "+" in str(path[-1]):
                changes += [{"ungroup": axis} for axis in (None, "kv_heads", "heads", "key_heads", "width")]
                roles = str(path[-1]).split("+")
                for order in ([*roles[:-2], roles[-1], roles[-2]], roles[::-1]):
                    moved = (*path[:-1], "+".join(order))
                    yield 1.5 + distance, lambda p=path, q=moved, n=node: edited(edited(self.tree, p), q, n)
            for change in changes:
                value = {key: item for key, item in (entry | change).items() if item}
                yield 1.2 + distance, lambda p=path, v=value: edited(self.tree, p, v)

    def _tensor_distance(self, *paths: KeyPath) -> float | None:
        places = (str(path[3] if path[2] == "layer" else path[2]) for path in paths)
        return min((d for place in places if (d := self._distance(place, "norm")) is not None), default=None)

    def _distance(self, place: str, option: str) -> float | None:
        """From the part that diverges; None where an option cannot bear on it."""
        if self.part is None:
            return 0.0
        step, _, norm = self.part.partition(".")
        is_step_option = option.partition(".")[0] in (
            "",
            "norm",
            "parallel",
            "branch_scale",
            "skip_scale",
            "skip_from_norm",
        )
        if place == "norm":
            return 0.0 if norm or step == "final_norm" else 1.0
        if step == "output" or norm:
            return 0.0 if is_step_option and place in self.tree["layer"] else None
        return 0.0 if place == step else 1.0 if is_step_option and place in self.tree["layer"] else None

    def _values(self, setting: Setting) -> Iterator[Any]:
        """Sizes come from a config; flags and names may be constant."""
        if setting.given and not setting.field.is_required():
            yield REMOVE
        values = setting.draw.values if setting.draw else ()
        if all(isinstance(value, bool | str) for value in values):
            yield from (value for value in values if value != setting.value)

    def _readings(self, samples: tuple[Any, ...]) -> Iterator[tuple[str, str]]:
        """Expressions on unread keys whose values are of the same kind as `samples`."""
        kinds = {type(sample) for sample in samples}
        for key, value in self.unread.items():
            if type(value) is bool and bool in kinds:
                yield from ((key, f"${key}"), (key, f"not ${key}"))
            elif type(value) in (int, float) and float in kinds:
                yield from ((key, text) for text in (f"${key}", f"1 / ${key}", f"${key} ** -0.5"))
            elif type(value) in kinds - {type(None)} or (value is None and type(None) in kinds):
                yield key, f"${key}"

    def _reading(self, path: KeyPath, key: str, text: str) -> Map:
        default = self.adapter.fields.by_key[key].default
        declared = edited(
            self.tree, ("config", "defaults", key), default if isinstance(default, int | float | str) else None
        )
        return edited(declared, path, text)

    def _doubt(self, key: str, option: str) -> float:
        shared = set(re.split(r"[_.]", key)) & set(re.split(r"[_.]", option))
        return 1.6 - 0.8 * (key in self.suspects) - 0.7 * bool(shared)

    def _strangeness(self, loan: Loan) -> float:
        """Least for a node that reads what the draft has so far ignored."""
        rules = loan.lender.tree.get("config", {})
        keys = set(keys_under(loan.node))
        keys |= {
            k for key in keys for kind in ("derived", "per_layer") for k in keys_under(rules.get(kind, {}).get(key))
        }
        keys -= {"layer", *rules.get("derived", ())} - self.unread.keys()
        lacking = sum(self.adapter.spelling(key, loan.lender.tree) is None for key in keys)
        return 0.9 - 0.5 * bool(keys & self.unread.keys()) - 0.4 * bool(keys & self.suspects) + 0.6 * lacking
