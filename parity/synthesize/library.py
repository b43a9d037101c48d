"""What the registered specs know: whole architectures, ways to set each option, and names for each tensor."""

from collections import Counter, defaultdict
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from specloom.errors import SpecError
from specloom.parity.synthesize.similarity import Specs
from specloom.parity.synthesize.sites import option_sites, step_of
from specloom.registry import discovery
from specloom.registry.language.editing import at
from specloom.registry.language.files import SpecSource
from specloom.registry.language.tree import Map, walk
from specloom.registry.spec import Spec, resolve
from specloom.registry.validate.outline import branches, keys_under, used_keys
from specloom.registry.validate.validation import validate
from specloom.weights.mapping.names import alternatives

RULE_KINDS = ("derived", "per_layer", "if_null")


@dataclass(frozen=True)
class Loan:
    """A node of another spec, whose config section declares the keys that it reads."""

    node: Any
    lender: Spec

    @cached_property
    def keys(self) -> frozenset[str]:
        return frozenset(keys_under(self.node)) - {"layer"}

    @cached_property
    def behind(self) -> frozenset[str]:
        """The keys that the lender's rules read, to work out `keys`."""
        rules = self.lender.tree.get("config", {})
        return frozenset(keys_under([at(rules, (kind, key)) for key in self.keys for kind in RULE_KINDS[:2]]))

    @cached_property
    def text(self) -> str:
        return repr(self.node)


class SpecLibrary:
    def __init__(self, specs: Collection[Spec]) -> None:
        self.specs = [spec.without_gguf() for spec in specs]
        self.options: dict[tuple[str, str], dict[str, Loan]] = defaultdict(dict)  # by step (or "") and option
        self.rules: dict[str, dict[str, tuple[str, Loan]]] = defaultdict(dict)  # by key, each with its kind
        self.names: dict[str, Counter[str]] = defaultdict(Counter)  # by role: last words of tensors' names
        self.spellings: dict[str, set[str]] = defaultdict(set)
        self.keys = {spec: used_keys(spec) for spec in self.specs}
        self.users: dict[tuple[str, str, str], Specs] = defaultdict(int)  # by option and node, or "" for any node
        for index, spec in enumerate(self.specs):
            self._learn(spec, 1 << index)

    @staticmethod
    def registered(without: Collection[str] = ()) -> "SpecLibrary":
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
        return SpecLibrary(specs)

    def obeys(self, key: str) -> bool:
        return any(key in keys and key not in spec.schema.config.fixed for spec, keys in self.keys.items())

    def _learn(self, spec: Spec, bit: Specs) -> None:
        def lend(step: str, option: str, node: Any) -> None:
            self.options[step, option].setdefault(repr(node), Loan(node, spec))
            self.users[step, option, repr(node)] |= bit
            self.users[step, option, ""] |= bit * bool(node)

        for setting in option_sites(spec):
            if setting.given:
                lend(step_of(setting.path), setting.option, setting.value)
        for _, layer in branches(spec.tree["layer"], ()):
            for step, node in layer.items() if isinstance(layer, Map) else ():
                lend(step, "", node)
        for kind in RULE_KINDS:
            for key, node in spec.tree.get("config", {}).get(kind, {}).items():
                self.rules[key].setdefault(repr(node), (kind, Loan(node, spec)))
                self.users["config", key, repr(node)] |= bit
        for key, others in spec.schema.config.aliases.items():
            for spelling in (key, *others):
                self.spellings[spelling].update((key, *others))
        for path, group in walk(spec.tree["weights"]["safetensors"]):
            for role, node in group.items() if isinstance(group, Map) else ():
                for entry in alternatives(node):
                    name = entry.get("name") if isinstance(entry, Map) else entry
                    step = str(path[1]) if role.endswith("norm") and path[:1] == ("layer",) and path[1:] else ""
                    if isinstance(name, str):
                        self.names[f"{step}.{role}"][name.lstrip("/").rpartition(".")[2]] += 1
