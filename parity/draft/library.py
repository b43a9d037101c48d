"""What the registered specs know: whole architectures, ways to set each option, and names for each tensor."""

from collections import Counter, defaultdict
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from specloom.errors import SpecError
from specloom.registry import discovery
from specloom.registry.files import SpecSource
from specloom.registry.outline import branches, settings
from specloom.registry.spec import Spec, resolve
from specloom.registry.tree import Map, plain, walk
from specloom.registry.validation import validate
from specloom.weights.names import alternatives

RULE_KINDS = ("derived", "per_layer", "if_null")


@dataclass(frozen=True)
class Loan:
    """A node of another spec, whose config section declares the keys that it reads."""

    node: Any
    lender: Spec


class Library:
    def __init__(self, specs: Collection[Spec]) -> None:
        self.specs = list(specs)
        self.options: dict[tuple[str, str], dict[str, Loan]] = defaultdict(dict)  # by step (or "") and option
        self.rules: dict[str, dict[str, tuple[str, Loan]]] = defaultdict(dict)  # by key, each with its kind
        self.names: dict[str, Counter[str]] = defaultdict(Counter)  # by role: last words of tensors' names
        self.spellings: dict[str, set[str]] = defaultdict(set)
        for spec in self.specs:
            self._learn(spec)

    @staticmethod
    def registered(without: Collection[str] = ()) -> "Library":
        """Leaves out the specs of the given types, and all that take any line from their files."""
        sources: list[SpecSource] = [s for level in discovery.levels() for s in level.sources if s.header.model_type]
        hidden = {source.path for source in sources if set(without) & set(source.header.model_type)}
        specs = []
        for source in sources:
            with suppress(SpecError):
                spec = resolve(source)
                files = {w.file for _, node in walk(spec.tree) if isinstance(node, Map) for w in node.where.values()}
                if not files & hidden:
                    validate(spec)
                    specs.append(spec)
        return Library(specs)

    def _learn(self, spec: Spec) -> None:
        def lend(shelf: dict[str, Loan], node: Any) -> None:
            shelf.setdefault(repr(plain(node)), Loan(node, spec))

        for setting in settings(spec):
            step = str(setting.path[1]) if setting.path[0] == "layer" else ""
            if setting.given:
                node: Any = spec.tree
                for key in setting.path[: _last_index(setting.path, setting.option.rpartition(".")[2]) + 1]:
                    node = node[key]
                lend(self.options[step, setting.option], node)
                lend(self.options[step, setting.option], setting.value)
        for _, layer in branches(spec.tree["layer"], ()):
            for step, node in layer.items() if isinstance(layer, Map) else ():
                lend(self.options[step, ""], node)
        for kind in RULE_KINDS:
            for key, node in spec.tree.get("config", {}).get(kind, {}).items():
                self.rules[key].setdefault(repr(plain(node)), (kind, Loan(node, spec)))
        for key, others in spec.schema.config.aliases.items():
            self.spellings[key].update(others)
        for path, group in walk(spec.tree["weights"]["safetensors"]):
            for role, node in group.items() if isinstance(group, Map) else ():
                for entry in alternatives(node):
                    name = entry.get("name") if isinstance(entry, Map) else entry
                    step = str(path[1]) if role.endswith("norm") and path[:1] == ("layer",) and path[1:] else ""
                    if isinstance(name, str):
                        self.names[f"{step}.{role}"][name.lstrip("/").rpartition(".")[2]] += 1


def _last_index(path: tuple[str | int, ...], key: str) -> int:
    return len(path) - 1 - path[::-1].index(key)
