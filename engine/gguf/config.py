"""From a GGUF file's metadata to the spec that serves it, and to the config that the spec reads."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from specloom.engine.gguf.tensors import GgufTensors
from specloom.errors import CheckpointError, ConfigError, SpecError, SpecloomError
from specloom.messages import shown
from specloom.registry import discovery
from specloom.registry.config.scope import MAX_LAYERS, Scope
from specloom.registry.language.expressions import is_expression, key_of, parse
from specloom.registry.language.files import SpecSource
from specloom.registry.language.tree import Map, Where, plain
from specloom.registry.spec import LOCAL_SPEC, Spec, SpecLike, gguf_architecture, load_spec, resolve
from specloom.registry.validate.outline import keys_under
from specloom.registry.validate.validation import validate

_DTYPES = {"F32": "float32", "F64": "float32", "F16": "float16"}  # any other runs in bfloat16


def gguf_spec(file: GgufTensors, spec: SpecLike | None, folder: Path) -> Spec:
    name = _architecture(file)
    if spec is not None:
        found = load_spec(spec)
        if gguf_architecture(found.tree) != name:
            raise SpecError(
                f'{found.path} has no map for GGUF files of the architecture "{name}", as {file.origin} is. A spec '
                "claims one under weights.gguf.architecture, which is never inherited."
            )
        return found
    if (folder / LOCAL_SPEC).exists():
        local = load_spec(folder / LOCAL_SPEC)
        if gguf_architecture(local.tree) == name:
            return local
    for level in discovery.levels(name):
        specs = [resolve(source) for source in level.sources if _claim(source) == name]
        by_condition = [each for each in specs if "when" in _rules(each) and Metadata(each, file).holds()]
        specs = by_condition or [each for each in specs if "when" not in _rules(each)]
        if len(specs) > 1:
            raise SpecError(f"{specs[0].path} and {specs[1].path} both claim {file.origin}. Name one with --spec.")
        if specs:
            return specs[0]
    claimed = {str(claim) for level in discovery.levels() for source in level.sources if (claim := _claim(source))}
    raise ConfigError(
        f'{file.origin}: no spec has a map for the GGUF architecture "{name}". There are maps for '
        f"{', '.join(sorted(claimed))}. Use the model's safetensors release, or add weights.gguf to its spec."
    )


def gguf_config(spec: Spec, file: GgufTensors) -> dict[str, Any]:
    metadata = Metadata(spec, file)
    rules = _rules(spec)
    metadata.refuse_unimplemented()
    config: dict[str, Any] = {"model_type": spec.model_type, "dtype": _DTYPES.get(file.main_type, "bfloat16")}
    entries = rules["config"]
    config |= {key: metadata.value(entries, key) for key in entries if key not in spec.schema.config.per_layer}
    count: Any = config.get("num_hidden_layers")
    if type(count) is not int or not 1 <= count <= MAX_LAYERS:
        raise ConfigError(
            f"{file.origin}: the count of layers is {shown(count)}, and must be from 1 to {MAX_LAYERS:,}."
        )
    for key in entries.keys() & spec.schema.config.per_layer.keys():
        config[key] = [metadata.value(entries, key, layer) for layer in range(count)]
    return config


def gguf_notices(file: GgufTensors, config: Mapping[str, Any]) -> list[str]:
    """What the user should be told of metadata that `config` does not follow."""
    key = f"{_architecture(file)}.rope.scaling.yarn_attn_factor"
    value = file.metadata.get(key)
    rope = config.get("rope_parameters")
    if not isinstance(value, int | float) or not isinstance(rope, Mapping):
        return []
    if rope.get("rope_type") != "yarn" or rope.get("attention_factor") is not None:
        return []
    return [
        f"{file.origin}: {key} = {value:g} is ignored, as llama.cpp ignores it. If the source's config calls it "
        f"attention_factor, and not attn_factor, pass --set rope_parameters.attention_factor={value:g}."
    ]


class Metadata(Scope):
    """The values of `$name` in a spec's rules for GGUF."""

    def __init__(self, spec: Spec, file: GgufTensors) -> None:
        validate(spec)
        super().__init__(spec, {}, file.origin)
        self._file = file
        self._prefix = f"{_architecture(file)}."
        self._shapes = {name: list(stored.shape) for name, stored in file.stored.items()}

    def read(self, name: str) -> Any:
        if name == "layer":
            return super().read(name)
        if name in ("shapes", "vectors"):
            return self._shapes if name == "shapes" else _Vectors(self._file)
        key = self._full_key(name)
        self._reads.add(key)
        self.values[key] = self._file.metadata.get(key)
        return self.values[key]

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
        return bool(self.value(_rules(self.spec), "when", required=False))

    def value(self, node: Map, key: str, layer: int | None = None, required: bool = True) -> Any:
        """Evaluate a rule. If the rule is just `$key`, the file must have that key: a default would be a guess."""
        alone = key_of(parse(node[key])) if is_expression(node[key]) else None
        if required and alone and alone != "layer" and self.read(alone) is None:
            raise ConfigError(f"{self.origin} lacks {self._full_key(alone)}, which {self.spec.path.name} needs.")
        with self.in_layer(layer):
            return plain(self.bind(node[key], node.where[key]))

    def refuse_unimplemented(self) -> None:
        rules = _rules(self.spec)
        fixed: Mapping[str, Any] = rules.get("fixed", {})
        for name in fixed:
            value = self.read(name)
            if value is None:
                continue
            supported = self.value(rules["fixed"], name, required=False)
            allowed = supported if isinstance(supported, list) else [supported]
            if value not in allowed:
                only = " or ".join(map(shown, allowed))
                message = "this is not implemented." if supported is None else f"only {only} is implemented."
                raise self.fault(message, [self._full_key(name)], None)
        known = {*fixed, *keys_under(rules.only(("when", "config", "fixed")))}
        inert = self.spec.schema.weights.gguf.inert if self.spec.schema.weights.gguf else []
        for key, value in self._file.metadata.items():
            name = key.removeprefix(self._prefix)
            if name != key and name not in known and not any(fnmatchcase(name, pattern) for pattern in inert):
                raise ConfigError(
                    f"{self.origin}: {key} = {shown(value)} is not implemented. If it cannot change the result, "
                    f"list {name} under weights.gguf.inert in the spec."
                )

    def _full_key(self, name: str) -> str:
        return name.removeprefix("outer.") if name.startswith("outer.") else self._prefix + name


class _Vectors(dict[str, Any]):
    """Reads a tensor only when an expression asks for it."""

    def __init__(self, file: GgufTensors) -> None:
        self._file = file

    def get(self, name: str, default: Any = None) -> Any:
        return self._file.vector(name)


def _claim(source: SpecSource) -> Any:
    return gguf_architecture(source.tree) if source.header.model_type else None


def _rules(spec: Spec) -> Map:
    return spec.tree["weights"]["gguf"]


def _architecture(file: GgufTensors) -> str:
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
