"""Reading a config through a spec's rules, and binding the spec's nodes to it."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from enum import Enum
from functools import cached_property
from typing import Any

from specloom.errors import ConfigError, SpecError, SpecloomError
from specloom.messages import shown
from specloom.registry.config.layer_overrides import KEY, layer_overrides
from specloom.registry.config.rope_keys import rope_parameters
from specloom.registry.language.document import scalar
from specloom.registry.language.expressions import ExpressionError, evaluate, is_expression
from specloom.registry.language.schema import ConfigRules
from specloom.registry.language.tree import REMOVE, Map, Where, locate, merge
from specloom.registry.spec import Spec

MAX_LAYERS = 4096
MAX_VALUES = 100_000  # in the value of one key, with its lists and objects written out
MAX_WORK = 600_000  # nodes bound for one config; a layer of a shipped spec takes about 80 to 220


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


def declared_keys(rules: ConfigRules) -> list[str]:
    """The keys of a config that a spec may read."""
    own = (*rules.required, *rules.defaults, *rules.if_null, *rules.per_layer)
    return list(dict.fromkeys((*STANDARD_REQUIRED, *own, *STANDARD_DEFAULTS)))


def case_names(key: str) -> list[str]:
    return [name.strip() for name in key.split("|")]


def case_word(value: Any) -> str:
    return value if isinstance(value, str) else shown(value)


def chosen(node: Map, case: Any) -> Any:
    """What a `match` node comes to, given the value of one of its cases."""
    return merge(node.without("match", "cases"), case)


class Scope:
    """The values of `$name`, for one config."""

    def __init__(self, spec: Spec, config: Mapping[str, Any], origin: str) -> None:
        self.spec = spec
        self.rules = spec.schema.config
        self.origin = origin
        self.outer = config
        section = config.get(self.rules.section) if self.rules.section else None
        if section is not None and not isinstance(section, Mapping):
            raise ConfigError(f"{origin}: {self.rules.section} must be an object.")
        self.inner = config if section is None else section
        self.layer: int | None = None
        self.values: dict[str, Any] = {}  # of every config key read so far
        self._declared = set(declared_keys(self.rules))
        self._known: dict[tuple[str, bool, int | None], tuple[Any, frozenset[str], int]] = {}
        self._work = 0.0
        self._foreseen = 0.0
        self._pending: list[tuple[str, bool]] = []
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
        """Within it, keys are read as the rule of the derived value `name` reads them."""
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
            own = self._overrides.get(self.read("layer"), {})
            if name in own:
                self._reads.add(KEY)
                return own[name]
        known = self._known.get((name, derived, None)) or self._known.get((name, derived, self.layer))
        value, reads, size = known or self._work_out(name, derived)
        self._work += size / 1000  # what a comparison with it, or a search of it, costs
        self._reads |= reads
        return value

    def read_if_set(self, name: str) -> Any:
        """As `read`, but a null value is not held to account for what follows."""
        outer = self._reads
        self._reads = set()
        try:
            value = self.read(name)
        finally:
            reads = self._reads
            self._reads = outer
        self._reads |= reads if value is not None else set()
        return value

    def given(self, name: str) -> Any:
        """What the config itself says of a key, under any of its spellings, or ABSENT."""
        found = {spelling: self._stored(spelling) for spelling in (name, *self.rules.aliases.get(name, ()))}
        found = {spelling: value for spelling, value in found.items() if value is not ABSENT}
        values = [value for value in found.values() if value is not None]
        if any(value != values[0] for value in values):
            both = " and ".join(f"{spelling} = {shown(value)}" for spelling, value in found.items())
            raise ConfigError(f"{self.origin}: {both} are one setting, and disagree. Remove one.", [name])
        return values[0] if values else None if found else ABSENT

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
        """`key = value` for each, spelt as the config has it."""

        def one(key: str) -> str:
            stored = [name for name in (key, *self.rules.aliases.get(key, ())) if self._stored(name) is not ABSENT]
            return f"{(stored or [key])[0]} = {shown(self.values[key])}" + ("" if stored else " (by default)")

        return ", ".join(one(key) for key in sorted(keys) if key in self.values)

    def fault(
        self, message: str, keys: Iterable[str], where: Where | None, kind: type[ConfigError] = ConfigError
    ) -> SpecloomError:
        """The config's fault if any of its keys had a part in it, else the spec's."""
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
    def _overrides(self) -> dict[int, Mapping[str, Any]]:
        given = self.given(KEY)
        return {} if given is ABSENT or given is None else layer_overrides(self, given)

    def spend(self, work: float, where: Where) -> None:
        """The first layer's work is taken to recur in every layer, so that most refusals come at once."""
        self._work += work
        if self.layer == 0 and type(layers := self.values.get("num_hidden_layers")) is int:
            self._foreseen += work * layers
        if max(self._work, self._foreseen) > MAX_WORK:
            raise SpecError(
                f"{where}: working out {self.spec.path.name} for {self.origin} passes the limit of {MAX_WORK:,} "
                "values over all layers. Use fewer layers, or a simpler spec."
            )

    def _work_out(self, name: str, derived: bool) -> tuple[Any, frozenset[str], int]:
        if (name, derived) in self._pending:
            raise ExpressionError(f"${name} depends on itself")
        if len(self._pending) > 32:
            raise ExpressionError("values depend on each other more than 32 deep")
        self._pending.append((name, derived))
        try:
            with self.tracking() as reads:
                value = self.rule("derived", name) if derived else self._key(name)
        finally:
            self._pending.pop()
        size = _size(value)
        if size > MAX_VALUES:
            where = locate(self.spec.tree, ("config", "derived", name)) if derived else None
            message = f"${name} passes the limit of {MAX_VALUES:,} values, with its lists written out."
            raise SpecError(f"{where}: {message}") if derived else self.fault(message, [name], None)
        self._work += size / 8
        known = self._known[name, derived, self.layer if "layer" in reads else None] = value, frozenset(reads), size
        return known

    def _key(self, name: str) -> Any:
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
        with self.tracking() as reads:
            value = self.bind(node["match"], node.where["match"])
        self.spend((len(node) + len(node["cases"])) / 4, node.where["match"])
        cases = {name: case for key, case in node["cases"].items() for name in case_names(key)}
        is_flag = cases.keys() <= {"true", "false"}
        word = case_word(bool(value) if is_flag else value)
        if word in cases or "else" in cases:
            return chosen(node, cases[word if word in cases else "else"])
        if is_flag:
            return node.without("match", "cases") or None
        message = f"{shown(value)} is not implemented. It must be one of {', '.join(cases)}."
        raise self.fault(message, reads, node.where["match"])


def _size(value: Any) -> int:
    """How many values it holds with its lists and objects written out, counted no further than past the limit."""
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
