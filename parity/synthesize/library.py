"""What the registered specs know: whole architectures, ways to set each option, and names for each tensor."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from specloom.blocks.catalog import BUILT_IN
from specloom.errors import SpecError
from specloom.parity.synthesize.similarity import Specs
from specloom.parity.synthesize.sites import option_sites, sublayer_of
from specloom.registry import discovery
from specloom.registry.config.scope import chosen
from specloom.registry.language.editing import at
from specloom.registry.language.files import SpecSource
from specloom.registry.language.tree import SUBLAYER_KEYS, Map, settled, walk
from specloom.registry.spec import Spec, resolve
from specloom.registry.validate.outline import branches, keys_under, used_keys
from specloom.registry.validate.validation import validate
from specloom.weights.mapping.names import alternatives

RULE_KINDS = ("derived", "per_layer", "if_null")
_SUBLAYER_ROLES = ("norm", "post_norm", "joint_norm", "sum_norm", "learned_scale", "residual")


@dataclass(frozen=True)
class Snippet:
    """A node that can be copied from another spec. That spec's config section declares the keys that it reads."""

    node: Any
    source: Spec

    @cached_property
    def keys(self) -> frozenset[str]:
        return frozenset(keys_under(self.node)) - {"layer"}

    @cached_property
    def indirect_keys(self) -> frozenset[str]:
        """The keys that the source spec's rules read to work out `keys`."""
        rules = self.source.tree.get("config", {})
        return frozenset(keys_under([at(rules, (kind, key)) for key in self.keys for kind in RULE_KINDS[:2]]))

    @cached_property
    def text(self) -> str:
        return repr(self.node)


@dataclass(frozen=True)
class BlockUse:
    """One block as one spec sets it, with the cases that lead to it merged in."""

    snippet: Snippet
    names: Map  # of its tensors

    @property
    def node(self) -> Map:
        node: Map = self.snippet.node
        return node

    @cached_property
    def tensor_names(self) -> frozenset[str]:
        """The last word of each."""
        texts = (node for path, node in walk(self.names) if isinstance(node, str) and path[-1] != "prefix")
        return frozenset(text.rpartition(".")[2] for text in texts)


class SpecLibrary:
    def __init__(self, specs: Collection[Spec]) -> None:
        self.specs = [spec.without_gguf() for spec in specs]
        # By sublayer and option. The sublayer is "" outside the layers, and the option is "" for a whole sublayer.
        self.options: dict[tuple[str, str], dict[str, Snippet]] = defaultdict(dict)
        self.rules: dict[str, dict[str, tuple[str, Snippet]]] = defaultdict(dict)  # by key, each with its kind
        self.names: dict[str, Counter[str]] = defaultdict(Counter)  # by role: the last words of tensors' names
        self.spellings: dict[str, set[str]] = defaultdict(set)
        self.blocks: dict[str, list[BlockUse]] = defaultdict(list)
        self.keys_of_option: dict[str, set[str]] = defaultdict(set)  # by the last word of the option's name
        self.keys = {spec: used_keys(spec) for spec in self.specs}
        # The specs that use a value, by sublayer, option and the value's text. The text "" stands for any value.
        self.users: dict[tuple[str, str, str], Specs] = defaultdict(int)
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
                if spec.has_head and not files & hidden:
                    validate(spec)
                    specs.append(spec)
        return SpecLibrary(specs)

    def obeys(self, key: str) -> bool:
        """Whether some spec reads the key, and allows it more than a fixed value."""
        return any(key in keys and key not in spec.schema.config.fixed for spec, keys in self.keys.items())

    def _learn(self, spec: Spec, bit: Specs) -> None:
        def add_snippet(sublayer: str, option: str, node: Any) -> None:
            self.options[sublayer, option].setdefault(repr(node), Snippet(node, spec))
            self.users[sublayer, option, repr(node)] |= bit
            self.users[sublayer, option, ""] |= bit if node else 0

        for setting in option_sites(spec):
            if setting.given:
                add_snippet(sublayer_of(setting.path), setting.option, setting.value)
                if isinstance(setting.value, str) and re.fullmatch(r"\$\w+", setting.value):
                    self.keys_of_option[setting.option.rpartition(".")[2]].add(setting.value[1:])
        for _, layer in branches(spec.tree["layer"], ()):
            if isinstance(layer, Map):
                for sublayer, node in layer.items():
                    add_snippet(sublayer, "", node)
                    self._learn_blocks(spec, sublayer, node)
        for kind in RULE_KINDS:
            for key, node in spec.tree.get("config", {}).get(kind, {}).items():
                self.rules[key].setdefault(repr(node), (kind, Snippet(node, spec)))
                self.users["config", key, repr(node)] |= bit
        for key, others in spec.schema.config.aliases.items():
            for spelling in (key, *others):
                self.spellings[spelling].update((key, *others))
        self._learn_tensor_names(spec)

    def _learn_blocks(self, spec: Spec, sublayer: str, node: Any) -> None:
        if not isinstance(node, Map):
            return
        if "match" in node:
            cases = list(node["cases"].values())
            if node["cases"].keys() in ({"true"}, {"false"}):
                cases.append(Map())
            for case in cases:
                self._learn_blocks(spec, sublayer, settled(chosen(node, case)))
            return
        block = node.get("block")
        names = at(spec.tree, ("weights", "safetensors", "layer", sublayer))
        if isinstance(block, str) and isinstance(names, Map):
            own = names.get(block) or names.without(*_SUBLAYER_ROLES, *BUILT_IN)
            self.blocks[block].append(BlockUse(Snippet(node.without(*SUBLAYER_KEYS), spec), own))

    def _learn_tensor_names(self, spec: Spec) -> None:
        for path, group in walk(spec.tree["weights"]["safetensors"]):
            if not isinstance(group, Map):
                continue
            in_sublayer = len(path) > 1 and path[0] == "layer"
            for role, node in group.items():
                # Every sublayer has a role called "norm", so norms are counted for each sublayer.
                sublayer = str(path[1]) if in_sublayer and role.endswith("norm") else ""
                for entry in alternatives(node):
                    name = entry.get("name") if isinstance(entry, Map) else entry
                    if isinstance(name, str):
                        self.names[f"{sublayer}.{role}"][name.lstrip("/").rpartition(".")[2]] += 1
