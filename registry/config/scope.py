"""Reading a config through a spec's rules, and binding the spec's nodes to it."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from enum import Enum
from functools import cached_property
from typing import Any, NamedTuple

from specloom.errors import ConfigError, SpecError, SpecloomError
from specloom.messages import shown
from specloom.registry.config.rope_keys import rope_parameters
from specloom.registry.language.document import scalar
from specloom.registry.language.expressions import ExpressionError, evaluate, is_expression
from specloom.registry.language.schema import ConfigRules
from specloom.registry.language.tree import REMOVE, Map, Where, locate, merge
from specloom.registry.spec import Spec

MAX_LAYERS = 4096
MAX_VALUES = 100_000  # in the value of one key, with its lists and objects written out
MAX_WORK = 600_000  # nodes bound for one config; a layer of a shipped spec takes about 80 to 220

_PER_LAYER_CONFIG = "per_layer_config"  # values that single layers have in place of the config's own


class _Absent(Enum):
    ABSENT = "absent"


ABSENT: Any = _Absent.ABSENT  # what a config has for a key that it leaves out

# Keys that every spec may read without declaring them.
STANDARD_REQUIRED = ("vocab_size", "hidden_size", "num_hidden_layers")
STANDARD_DEFAULTS = {
    "max_position_embeddings": 2048,
    "tie_word_embeddings": False,
    "rope_parameters": None,
    "rope_scaling": None,
    "rope_theta": 10000.0,
    "partial_rotary_factor": None,
    "original_max_position_embeddings": None,
}


class Unevaluable(ConfigError):
    """An expression has no value for this config."""


class _Resolved(NamedTuple):
    value: Any
    reads: frozenset[str]  # the config keys that it depends on
    size: int


def declared_keys(rules: ConfigRules) -> list[str]:
    """The keys of a config that a spec may read."""
    own = (*rules.required, *rules.defaults, *rules.if_null, *rules.per_layer)
    return list(dict.fromkeys((*STANDARD_REQUIRED, *own, *STANDARD_DEFAULTS)))


def case_names(key: str) -> list[str]:
    return [name.strip() for name in key.split("|")]


def case_word(value: Any) -> str:
    return value if isinstance(value, str) else shown(value)


def chosen(node: Map, case: Any) -> Any:
    """A `match` node, with the body of one of its cases merged over it."""
    return merge(node.without("match", "cases"), case)


class Scope:
    """Gives each `$name` of a spec its value for one config, and records which config keys each value depends on."""

    def __init__(self, spec: Spec, config: Mapping[str, Any], origin: str) -> None:
        self.spec = spec
        self.rules = spec.schema.config
        self.origin = origin
        self.outer = config  # the whole config
        section = config.get(self.rules.section) if self.rules.section else None
        if section is not None and not isinstance(section, Mapping):
            raise ConfigError(f"{origin}: {self.rules.section} must be an object.")
        self.inner = config if section is None else section  # the text model's keys
        self.layer: int | None = None
        self.values: dict[str, Any] = {}  # of every config key read so far
        self._declared = set(declared_keys(self.rules))
        # By name, whether it is derived, and layer. The layer is None for a value that does not read $layer.
        self._resolved: dict[tuple[str, bool, int | None], _Resolved] = {}
        self._work = 0.0
        self._projected_work = 0.0  # if every layer costs as much as the first
        self._pending: list[tuple[str, bool]] = []  # the names being resolved, and whether each is derived
        self._reads: set[str] = set()

    @contextmanager
    def in_layer(self, layer: int | None) -> Iterator[None]:
        outer = self.layer
        self.layer = layer
        try:
            yield
        finally:
            self.layer = outer

    @contextmanager
    def deriving(self, name: str) -> Iterator[None]:
        """Read keys as the rule of the derived value `name` does: there, `$name` is the config's own key."""
        self._pending.append((name, True))
        try:
            yield
        finally:
            self._pending.pop()

    @contextmanager
    def tracking(self) -> Iterator[set[str]]:
        """Collects the config keys that are read within it."""
        outer = self._reads
        self._reads = set()
        try:
            yield self._reads
        finally:
            outer |= self._reads
            self._reads = outer

    def read(self, name: str) -> Any:
        if name == "layer":
            if self.layer is None:
                raise ExpressionError("$layer has a value only within a layer")
            self._reads.add("layer")
            return self.layer
        derived = name in self.rules.derived and self._pending[-1:] != [(name, True)]
        if not derived and name not in self._declared:
            outer, _, last = name.rpartition(".")
            if not outer:
                raise ExpressionError(f"${name} is not declared under config")
            whole = self.outer if outer == "outer" else self.read(outer)
            return whole.get(last) if isinstance(whole, Mapping) else None
        if not derived and name in self.rules.layer_overrides:
            own = self._layer_overrides.get(self.read("layer"), {})
            if name in own:
                self._reads.add(_PER_LAYER_CONFIG)
                return own[name]
        cached = self._resolved.get((name, derived, None)) or self._resolved.get((name, derived, self.layer))
        value, reads, size = cached or self._resolve(name, derived)
        self._work += size / 1000  # what a comparison with it, or a search of it, costs
        self._reads |= reads
        return value

    def read_if_set(self, name: str) -> Any:
        """Like `read`, but a key whose value is null is not tracked, so no error will blame it."""
        outer = self._reads
        self._reads = set()
        try:
            value = self.read(name)
        finally:
            reads = self._reads
            self._reads = outer
        if value is not None:
            self._reads |= reads
        return value

    def given(self, name: str) -> Any:
        """What the config itself says of a key, under any of its spellings, or ABSENT."""
        found = {spelling: self._stored(spelling) for spelling in (name, *self.rules.aliases.get(name, ()))}
        found = {spelling: value for spelling, value in found.items() if value is not ABSENT}
        values = [value for value in found.values() if value is not None]
        if any(value != values[0] for value in values):
            both = " and ".join(f"{spelling} = {shown(value)}" for spelling, value in found.items())
            raise ConfigError(f"{self.origin}: {both} are one setting, and disagree. Remove one.", [name])
        if values:
            return values[0]
        return None if found else ABSENT

    def bind(self, node: Any, where: Where) -> Any:
        """`node` with its expressions evaluated and its cases chosen."""
        if is_expression(node):
            return self.evaluate(node, where)
        self.spend(1, where)
        if isinstance(node, list):
            return [self.bind(item, where) for item in node]
        if not isinstance(node, Map):
            return node
        if "match" in node:
            return self.bind(self.choose(node), where)
        bound = Map()
        for key, value in node.items():
            if value != REMOVE:
                with self.tracking() as reads:
                    bound.put(key, self.bind(value, node.where[key]), node.where[key])
                bound.reads[key] = frozenset(reads)
        return bound

    def evaluate(self, text: str, where: Where) -> Any:
        self.spend(1 + len(text) / 32, where)
        with self.tracking() as reads:
            try:
                return evaluate(text, self.read)
            except ExpressionError as error:
                raise self.fault(f"`{text}` has no value: {error}.", reads, where, Unevaluable) from None

    def describe(self, keys: Iterable[str]) -> str:
        """`key = value` for each key, spelt as the config has it."""
        return ", ".join(self._describe_key(key) for key in sorted(keys) if key in self.values)

    def _describe_key(self, key: str) -> str:
        value = shown(self.values[key])
        for spelling in (key, *self.rules.aliases.get(key, ())):
            if self._stored(spelling) is not ABSENT:
                return f"{spelling} = {value}"
        return f"{key} = {value} (by default)"

    def fault(
        self, message: str, keys: Iterable[str], where: Where | None, kind: type[ConfigError] = ConfigError
    ) -> SpecloomError:
        """The error to raise. It blames the config if one of `keys` was read from it, and otherwise the spec."""
        keys = sorted(key for key in keys if key in self.values)
        if not keys:
            return SpecError(f"{where}: {message}")
        line = f" ({where})" if where else ""
        return kind(f"{self.origin}: {self.describe(keys)}: {message}{line}", keys)

    def layer_count(self) -> int:
        return self.size("num_hidden_layers", MAX_LAYERS)

    def size(self, name: str, limit: int = 2**31 - 1) -> int:
        with self.tracking() as reads:
            value = self.read(name)
        if type(value) is not int or not 1 <= value <= limit:
            where = locate(self.spec.tree, ("config", "derived", name))
            raise self.fault(f"{name} must be a whole number from 1 to {limit:,}.", reads, None if reads else where)
        return value

    def rule(self, kind: str, name: str) -> Any:
        rules = self.spec.tree["config"][kind]
        return self.bind(rules[name], rules.where[name])

    @cached_property
    def _layer_overrides(self) -> dict[int, Mapping[str, Any]]:
        """`per_layer_config`, by layer. It may hold only the keys that the spec lists under `layer_overrides`."""
        given = self.given(_PER_LAYER_CONFIG)
        if given is ABSENT or given is None:
            return {}
        self.values[_PER_LAYER_CONFIG] = given
        if not isinstance(given, Mapping) or not all(isinstance(entry, Mapping) for entry in given.values()):
            message = "an object is needed, with an object under the index of each layer."
            raise self.fault(message, [_PER_LAYER_CONFIG], None)
        layers = {str(layer): layer for layer in range(self.layer_count())}
        overrides = {}
        for name, entry in given.items():
            index = str(name).lstrip("0") or str(name)[:1]  # saved configs pad it with zeros
            if index not in layers:
                raise self.fault(f"there is no layer {name}.", [_PER_LAYER_CONFIG, "num_hidden_layers"], None)
            if unlisted := sorted(entry.keys() - set(self.rules.layer_overrides)):
                raise self.fault(f"a layer's own {unlisted[0]} is not implemented.", [_PER_LAYER_CONFIG], None)
            overrides[layers[index]] = entry
        return overrides

    def spend(self, work: float, where: Where) -> None:
        """Count work against MAX_WORK. The first layer's is projected over all layers, so a refusal comes early."""
        self._work += work
        layers = self.values.get("num_hidden_layers")
        if self.layer == 0 and type(layers) is int:
            self._projected_work += work * layers
        if max(self._work, self._projected_work) > MAX_WORK:
            raise SpecError(
                f"{where}: working out {self.spec.path.name} for {self.origin} passes the limit of {MAX_WORK:,} "
                "values over all layers. Use fewer layers, or a simpler spec."
            )

    def _resolve(self, name: str, derived: bool) -> _Resolved:
        if (name, derived) in self._pending:
            raise ExpressionError(f"${name} depends on itself")
        if len(self._pending) > 32:
            raise ExpressionError("values depend on each other more than 32 deep")
        self._pending.append((name, derived))
        try:
            with self.tracking() as reads:
                value = self.rule("derived", name) if derived else self._config_value(name)
        finally:
            self._pending.pop()
        size = _size(value)
        if size > MAX_VALUES:
            message = f"${name} passes the limit of {MAX_VALUES:,} values, with its lists written out."
            if derived:
                raise SpecError(f"{locate(self.spec.tree, ('config', 'derived', name))}: {message}")
            raise self.fault(message, [name], None)
        self._work += size / 8
        resolved = _Resolved(value, frozenset(reads), size)
        layer = self.layer if "layer" in reads else None
        self._resolved[name, derived, layer] = resolved
        return resolved

    def _config_value(self, name: str) -> Any:
        """The config's value for a key, or else the one that the spec's rules supply."""
        value = self.given(name)
        if value is ABSENT and name in self.rules.defaults:
            value = self.rule("defaults", name)
        if (value is ABSENT or value is None) and name in self.rules.if_null:
            value = self.rule("if_null", name)
        if name in self.rules.per_layer:
            value = self._per_layer(name, value)
        if value is ABSENT and name not in self.rules.required:
            value = STANDARD_DEFAULTS.get(name, ABSENT)
        if value is ABSENT:
            spellings = " or ".join((name, *self.rules.aliases.get(name, ())))
            raise ConfigError(f"{self.origin} lacks {spellings}, which {self.spec.path.name} needs.", [name])
        self.values[name] = value
        if isinstance(value, str) and isinstance(scalar(value.strip()), int | float):
            raise self.fault("this is text. Write numbers, true and false without quotes.", [name], None)
        if name != "rope_parameters" or value is not None:
            self._reads.add(name)
        return rope_parameters(self, value) if name == "rope_parameters" else value

    def _per_layer(self, name: str, value: Any) -> Any:
        if value is ABSENT or value is None:
            value = []
            for layer in range(self.layer_count()):
                with self.in_layer(layer):
                    value.append(self.rule("per_layer", name))
            self._reads.discard("layer")
        elif not isinstance(value, list | str) or len(value) < self.layer_count():
            self.values[name] = value
            raise self.fault("each layer needs an entry.", [name, "num_hidden_layers"], None)
        return value

    def _stored(self, name: str) -> Any:
        node: Any = self.outer if name.startswith("outer.") else self.inner
        for key in name.removeprefix("outer.").split("."):
            if not isinstance(node, Mapping) or key not in node:
                return ABSENT
            node = node[key]
        return node

    def choose(self, node: Map) -> Any:
        """Evaluate a `match` node, and return it with the matching case merged in."""
        with self.tracking() as reads:
            value = self.bind(node["match"], node.where["match"])
        self.spend((len(node) + len(node["cases"])) / 4, node.where["match"])
        cases = {name: case for key, case in node["cases"].items() for name in case_names(key)}
        is_flag = cases.keys() <= {"true", "false"}
        word = case_word(bool(value) if is_flag else value)
        if word in cases:
            return chosen(node, cases[word])
        if "else" in cases:
            return chosen(node, cases["else"])
        if is_flag:
            return node.without("match", "cases") or None
        message = f"{shown(value)} is not implemented. It must be one of {', '.join(cases)}."
        raise self.fault(message, reads, node.where["match"])


def _size(value: Any) -> int:
    """How many values `value` holds, with its lists and objects written out. Counting stops past MAX_VALUES."""
    size = 1
    pending = [value]
    while pending and size <= MAX_VALUES:
        item = pending.pop()
        if isinstance(item, str):
            size += len(item) // 16
        elif isinstance(item, list | dict):
            size += len(item)
            pending += item.values() if isinstance(item, dict) else item
    return size
