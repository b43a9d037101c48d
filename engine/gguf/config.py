"""From a GGUF file's metadata to the spec that serves it, and to the config that the spec reads."""

from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from functools import cache, reduce
from pathlib import Path
from typing import Any, Protocol

from specloom.blocks.attention.rope_scaling import yarn_gain
from specloom.engine.gguf.metadata import MetadataWriter, full_key, metadata_key, reads_key, rules_of
from specloom.errors import CheckpointError, ConfigError, SpecError, SpecloomError
from specloom.messages import shown
from specloom.registry import discovery
from specloom.registry.comparison import alike
from specloom.registry.config.scope import MAX_LAYERS, Scope
from specloom.registry.language.editing import at
from specloom.registry.language.expressions import ExpressionError, is_expression, parse
from specloom.registry.language.files import SpecSource
from specloom.registry.language.schema import listed
from specloom.registry.language.tree import Map, Where, plain, walk
from specloom.registry.spec import LOCAL_SPEC, Spec, SpecLike, gguf_architectures, load_spec, resolve
from specloom.registry.validate.outline import keys_under
from specloom.registry.validate.validation import validate
from specloom.weights.tensors import Stored

_DTYPES = {"F32": "float32", "F64": "float32", "F16": "float16"}  # any other runs in bfloat16


class Contents(Protocol):
    """What a spec's rules can see of a file."""

    origin: str
    metadata: dict[str, Any]
    stored: dict[str, Stored]
    main_type: str

    def vector(self, name: str) -> list[float] | None: ...


def gguf_spec(file: Contents, spec: SpecLike | None, folder: Path | None) -> Spec:
    name = _architecture(file)
    if spec is not None:
        found = load_spec(spec)
        if name not in gguf_architectures(found.tree):
            raise SpecError(
                f'{found.path} has no map for GGUF files of the architecture "{name}", as {file.origin} is. A spec '
                "claims one under weights.gguf.architecture, which is never inherited."
            )
        return found
    if folder and (folder / LOCAL_SPEC).exists():
        local = load_spec(folder / LOCAL_SPEC)
        if name in gguf_architectures(local.tree):
            return local
    for level in discovery.levels(name):
        specs = [resolve(source) for source in level.sources if name in _claims(source)]
        by_condition = [each for each in specs if rules_of(each).get("when") and Metadata(each, file).holds()]
        specs = by_condition or [each for each in specs if rules_of(each).get("when") is None]
        if len(specs) > 1:
            raise SpecError(f"{specs[0].path} and {specs[1].path} both claim {file.origin}. Name one with --spec.")
        if specs:
            return specs[0]
    claimed = {str(claim) for level in discovery.levels() for source in level.sources for claim in _claims(source)}
    if name in claimed:
        raise ConfigError(f'{file.origin}: no spec of the GGUF architecture "{name}" takes a file with its keys.')
    raise ConfigError(
        f'{file.origin}: no spec has a map for the GGUF architecture "{name}". There are maps for '
        f"{', '.join(sorted(claimed))}. Use the model's safetensors release, or add weights.gguf to its spec."
    )


def gguf_config(spec: Spec, file: Contents) -> dict[str, Any]:
    metadata = Metadata(spec, file)
    implied = metadata.refuse_unimplemented()
    metadata.layer_count()
    config: dict[str, Any] = {"model_type": spec.model_type, "dtype": _DTYPES.get(file.main_type, "bfloat16")}
    for key in rules_of(spec)["config"]:
        if key.startswith("_"):
            continue
        try:
            value = metadata.config_value(key)
        except ConfigError:
            if reads_key(spec, key):
                raise
            continue  # a shared rule, for a key that this family does not have
        if key == "per_layer_config":  # a config holds it by the numbers of the layers
            value = {str(layer): entry for layer, entry in enumerate(value)}
        *parents, last = key.split(".")
        reduce(lambda node, name: node.setdefault(name, {}), parents, config)[last] = value
    metadata.refuse_unless_implied(implied, config)
    return config


def gguf_notices(file: Contents, config: Mapping[str, Any]) -> list[str]:
    """What the user should be told of metadata that `config` does not follow."""
    key = f"{_architecture(file)}.rope.scaling.yarn_attn_factor"
    value = file.metadata.get(key)
    nested = at(config, ("rope_parameters", "full_attention"))
    rope = nested or config.get("rope_parameters")
    if not isinstance(value, int | float) or not isinstance(rope, Mapping):
        return []
    if rope.get("rope_type") != "yarn" or rope.get("attention_factor") is not None:
        return []
    if alike(value, yarn_gain(rope.get("factor") or 1.0)):
        return []
    setting = "rope_parameters.full_attention" if nested else "rope_parameters"
    return [
        f"{file.origin}: {key} = {value:g} is ignored, as llama.cpp ignores it. If the source's config calls it "
        f"attention_factor, and not attn_factor, pass --set {setting}.attention_factor={value:g}."
    ]


class Metadata(Scope):
    """The values of `$name` in a spec's rules for GGUF."""

    def __init__(self, spec: Spec, file: Contents) -> None:
        validate(spec)
        super().__init__(spec, {}, file.origin)
        self._file = file
        self._architecture = _architecture(file)
        self._rules = rules_of(spec)
        self._config: dict[str, Any] = {}
        self._shape_of = cache(self._first_shape)

    def read(self, name: str) -> Any:
        if name == "layer":
            return super().read(name)
        if name in ("shapes", "vectors"):
            return _Lookup(self._shape_of if name == "shapes" else self._file.vector, self.layer)
        if name.startswith("config."):
            return self._other_rule(name.removeprefix("config."))
        key = full_key(self._architecture, name)
        self._reads.add(key)
        self.values[key] = self._file.metadata.get(key)
        return self.values[key]

    def layer_count(self) -> int:
        count = self.config_value("num_hidden_layers") if "num_hidden_layers" in self._rules["config"] else None
        if type(count) is not int or not 1 <= count <= MAX_LAYERS:
            raise ConfigError(
                f"{self.origin}: the count of layers is {shown(count)}, and must be from 1 to {MAX_LAYERS:,}."
            )
        return count

    def config_value(self, key: str) -> Any:
        """The result of a rule under `config`. It is a list if the rule is about one layer."""
        entries = self._rules["config"]
        if key not in self._config:
            if (key, True) in self._pending:
                raise SpecError(f"{entries.where[key]}: the rule for {key} depends on itself.")
            with self.deriving(key):
                if key in self.rules.per_layer or _about_a_layer(entries[key]):
                    self._config[key] = [self.value(entries, key, layer) for layer in range(self.layer_count())]
                else:
                    self._config[key] = self.value(entries, key)
        return self._config[key]

    def describe(self, keys: Iterable[str]) -> str:
        given = [f"{key} = {shown(self.values[key])}" for key in keys if self.values[key] is not None]
        return ", ".join(given + [f"{key} is missing" for key in keys if self.values[key] is None])

    def fault(
        self, message: str, keys: Iterable[str], where: Where | None, kind: type[ConfigError] = ConfigError
    ) -> SpecloomError:
        keys = list(keys)
        return super().fault(message, keys, where, kind) if keys else kind(f"{self.origin}: {message} ({where})")

    def holds(self) -> bool:
        """Whether the file meets the spec's `when` condition."""
        return bool(self.value(self._rules, "when", required=False))

    def value(self, node: Map, key: str, layer: int | None = None, required: bool = True) -> Any:
        """Evaluate a rule. If the rule is just `$key`, the file must have that key: a default would be a guess."""
        alone = metadata_key(parse(node[key])) if is_expression(node[key]) else None
        if required and alone and self.read(alone) is None:
            lacking = full_key(self._architecture, alone)
            raise ConfigError(f"{self.origin} lacks {lacking}, which {self.spec.path.name} needs.")
        with self.in_layer(layer):
            return plain(self.bind(node[key], node.where[key]))

    def refuse_unimplemented(self) -> list[str]:
        """Returns the file's keys that the spec only writes, whose values must follow from the config."""
        fixed = self._rules.get("fixed", Map())
        for name in fixed:
            if self.read(name) is None:
                continue
            supported = self.value(fixed, name, required=False)
            allowed = supported if isinstance(supported, list) else [supported]
            if not any(alike(self.read(name), each) for each in (supported, *allowed)):
                only = " or ".join(map(shown, allowed))
                message = "this is not implemented." if supported is None else f"only {only} is implemented."
                raise self.fault(message, [full_key(self._architecture, name)], None)
        known = {*fixed, *keys_under(self._rules.only(("when", "config", "fixed")))}
        known.update(listed(self._rules.get("integers", [])))
        inert = self.spec.schema.weights.gguf.inert if self.spec.schema.weights.gguf else []
        implied = []
        for key, value in self._file.metadata.items():
            name = key.removeprefix(f"{self._architecture}.")
            if name == key or name in known or any(fnmatchcase(name, pattern) for pattern in inert):
                continue
            if name not in self._rules.get("metadata", ()):
                raise ConfigError(
                    f"{self.origin}: {key} = {shown(value)} is not implemented. If it cannot change the result, "
                    f"list {name} under weights.gguf.inert in the spec."
                )
            implied.append(name)
        return implied

    def refuse_unless_implied(self, names: Iterable[str], config: Mapping[str, Any]) -> None:
        writer = MetadataWriter(self.spec, config, self.origin)
        for name in names:
            expected = writer.stated("metadata", name)
            if not alike(self.read(name), expected):
                message = "this is not" if expected is None else f"with its other keys, only {shown(expected)} is"
                raise self.fault(f"{message} implemented.", [full_key(self._architecture, name)], None)

    def _other_rule(self, name: str) -> Any:
        key, _, inner = (name, "", "") if name in self._rules["config"] else name.partition(".")
        if key not in self._rules["config"]:
            raise ExpressionError(f"there is no rule for {key}")
        value = self.config_value(key)
        return at(value, tuple(inner.split("."))) if inner else value

    def _first_shape(self, pattern: str) -> list[int] | None:
        stored = self._file.stored
        names = (name for name in stored if fnmatchcase(name, pattern)) if "*" in pattern else [pattern]
        return next((list(stored[name].shape) for name in names if name in stored), None)


class _Lookup(dict[str, Any]):
    """Looks at a tensor only when an expression asks for it."""

    def __init__(self, find: Callable[[str], Any], layer: int | None) -> None:
        self._find = find
        self._layer = layer

    def get(self, name: str, default: Any = None) -> Any:
        return self._find(str(name).replace("{layer}", str(self._layer)))


def _about_a_layer(rule: Any) -> bool:
    return "layer" in keys_under(rule) or any(is_expression(text) and "{layer}" in text for _, text in walk(rule))


def _claims(source: SpecSource) -> list[Any]:
    return gguf_architectures(source.tree) if source.header.model_type else []


def _architecture(file: Contents) -> str:
    name = file.metadata.get("general.architecture")
    kind = file.metadata.get("general.type", "model")
    if not (isinstance(name, str) and name.isprintable()):
        raise CheckpointError(f"{file.origin} has no general.architecture, so it is not a model.")
    if kind != "model":
        raise CheckpointError(
            f"{file.origin} is not a model: its general.type is {shown(kind)}. Give the model's file."
        )
    if not file.stored:
        raise CheckpointError(f"{file.origin} has no tensors: it is only a vocabulary. Give the model's file.")
    return name[:80]
