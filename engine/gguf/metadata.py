"""From a config to GGUF metadata: a spec's rules, run backwards."""

import ast
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any

import numpy as np

from specloom.errors import ConfigError, SpecError
from specloom.messages import shown
from specloom.registry.config.scope import Scope
from specloom.registry.language.editing import at, edited
from specloom.registry.language.expressions import is_expression, key_of, parse
from specloom.registry.language.tree import Map, merge, plain
from specloom.registry.spec import Spec, gguf_architectures
from specloom.registry.validate.outline import keys_under, used_keys

_ARCHITECTURE = "outer.general.architecture"
_NOT_METADATA = ("layer", "shapes", "vectors", "config")
# llama.cpp refuses a whole number under these keys, and a config may give one.
_REAL = ("*epsilon", "*scale", "*freq_base*", "*factor", "*capping", "*clamp*", "*alpha*", "*beta*", "*multiplier",
         "*alibi_bias", "*lower_bound")  # fmt: skip


def rules_of(spec: Spec) -> Map:
    return spec.tree["weights"]["gguf"]


def full_key(architecture: str, name: str) -> str:
    return name.removeprefix("outer.") if name.startswith("outer.") else f"{architecture}.{name}"


def metadata_key(node: ast.expr) -> str | None:
    """The metadata that a node of a reading rule stands for, if it is just `$key`."""
    key = key_of(node)
    return None if key is None or key.partition(".")[0] in _NOT_METADATA else key


def reads_key(spec: Spec, key: str) -> bool:
    """Whether this key of a config, or a part of it, can have an effect under the spec."""
    return any(f"{key}.".startswith(f"{used}.") or used.startswith(f"{key}.") for used in _keys_with_effect(spec))


@lru_cache(16)
def _keys_with_effect(spec: Spec) -> set[str]:
    rules = spec.schema.config
    keys = {*used_keys(spec), *rules.fixed, *keys_under([spec.names("gguf"), spec.tree.get("draft")])}
    keys |= {alias for key in keys for alias in rules.aliases.get(key, ())}
    return {key.removeprefix("outer.") for key in keys}


class MetadataWriter(Scope):
    """The values of `$name` in the rules for writing. Those are shared, so a key that the spec lacks is null."""

    def __init__(self, spec: Spec, config: Mapping[str, Any], origin: str) -> None:
        self._original = spec
        self._stated: dict[str, Any] = {}
        self._rules = rules_of(spec)
        derived = merge(at(spec.tree, ("config", "derived"), Map()), self._rules.get("derived", Map()))
        super().__init__(Spec.of(spec.path, edited(spec.tree, ("config", "derived"), derived)), config, origin)

    def read(self, name: str) -> Any:
        if name.removeprefix("metadata.") in self._rules.get("metadata", ()) and name.startswith("metadata."):
            return self.stated("metadata", name.removeprefix("metadata."))
        derived = name in self.rules.derived and self._pending[-1:] != [(name, True)]
        known = derived or name in self._declared or name == "layer" or "." in name
        idle = name == "rope_parameters" and not reads_key(self._original, name)
        return super().read(name) if known and not idle else None

    def unmet(self, section: str) -> Iterator[tuple[str, set[str]]]:
        """The reason for each condition of a section that fails in some layer, with the config keys that it reads."""
        conditions = self._rules.get(section, Map())
        for condition, reason in conditions.items():
            for layer in range(self.layer_count()):
                with self.in_layer(layer), self.tracking() as reads:
                    holds = self.evaluate(condition, conditions.where[condition])
                if not holds:
                    yield reason.rstrip("."), reads
                    break

    def architecture(self) -> str:
        names = gguf_architectures(self.spec.tree)
        chosen = self.stated("metadata", _ARCHITECTURE) if _ARCHITECTURE in self._rules.get("metadata", ()) else None
        if chosen not in (*names, None):
            raise SpecError(f"{self._rules['metadata'].where[_ARCHITECTURE]}: {shown(chosen)} is not in architecture.")
        return str(chosen or names[0])

    def metadata(self) -> dict[str, Any]:
        """By full key, with real numbers as float32 holds them."""
        stated = self._rules.get("metadata", Map())
        values: dict[str, Any] = {}
        for name, key in self._reversible():
            if name not in stated and values.get(name) is None:
                values[name] = self._config_key(key)
        values |= {name: self.stated("metadata", name) for name in stated if name != _ARCHITECTURE and name[0] != "_"}
        architecture = self.architecture()
        return {
            full_key(architecture, name): _as_stored(value, any(fnmatchcase(name, real) for real in _REAL))
            for name, value in values.items()
            if value is not None
        }

    def tensors(self, section: str) -> dict[str, list[Any]]:
        """The lists that `vectors` or `unused` give, by tensor. A name with `{layer}` stands for one in each layer."""
        node = self._rules.get(section, Map())
        found = {}
        for name in node:
            for layer in range(self.layer_count() if "{layer}" in name else 1):
                with self.in_layer(layer):
                    value = self.bind(node[name], node.where[name])
                if not isinstance(value, list | None):
                    raise SpecError(f"{node.where[name]}: {name} needs a list or null, not {shown(value)}.")
                if value:
                    found[name.replace("{layer}", str(layer))] = _as_stored(value, section == "vectors")
        return found

    def stated(self, section: str, name: str) -> Any:
        """The result of a rule. It is a list if the rule reads `$layer`."""
        node = self._rules[section]
        place = f"{section}.{name}"
        if (place, True) in self._pending:
            raise SpecError(f"{node.where[name]}: the rule for {name} depends on itself.")
        if place not in self._stated:
            with self.deriving(place), self.tracking() as reads:
                self._stated[place] = self._by_layer(node, name)
                reads.discard("layer")
        return self._stated[place]

    def _by_layer(self, node: Map, name: str) -> Any:
        values = []
        for layer in range(self.layer_count()):
            with self.in_layer(layer), self.tracking() as reads:
                values.append(plain(self.bind(node[name], node.where[name])))
            if layer == 0 and "layer" not in reads:
                return values[0]
        return None if None in values else values

    def _reversible(self) -> Iterator[tuple[str, str]]:
        """The metadata and the config key of each rule that is `$key`, or that starts `$key or`."""
        for key, rule in self._rules["config"].items():
            tree = parse(rule) if is_expression(rule) else None
            if isinstance(tree, ast.BoolOp) and isinstance(tree.op, ast.Or):
                tree = tree.values[0]
            if tree and (name := metadata_key(tree)) and reads_key(self._original, key):
                yield name, key

    def _config_key(self, key: str) -> Any:
        name = next((name for name, aliases in self.rules.aliases.items() if key in aliases), key)
        try:
            with self.in_layer(0):
                return plain(self.read(key if key in self._declared else name))
        except ConfigError:  # the model was built, so no layer of it reads this key
            return None


def _as_stored(value: Any, real: bool) -> Any:
    if isinstance(value, list):
        real = real or any(isinstance(item, float) for item in value)
        return [_as_stored(item, real) for item in value]
    return float(np.float32(value)) if isinstance(value, float) or (real and type(value) is int) else value
