"""A spec with `extends` resolved."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from specloom.errors import ConfigError, SpecError, did_you_mean
from specloom.registry import discovery
from specloom.registry.language.document import to_yaml
from specloom.registry.language.editing import at, edited
from specloom.registry.language.files import SpecSource, read_source, validated
from specloom.registry.language.schema import Header, SpecFile
from specloom.registry.language.tree import Map, locate, merge, settled, trail
from specloom.registry.unknown import no_spec_for
from specloom.registry.wrappers import wrapping
from specloom.weights.text_files import user_path

MAX_EXTENDS_DEPTH = 16
LOCAL_SPEC = "specloom.yaml"
VISION = "vision"
_GGUF = ("weights", "gguf")


@dataclass(frozen=True, eq=False)
class Spec:
    path: Path
    tree: Map  # the text model
    schema: SpecFile
    vision: Map | None = None  # the tower, which has config keys and names of its own

    @staticmethod
    def of(path: Path, tree: Map) -> "Spec":
        schema = validated(SpecFile, tree, tree)
        if not schema.model_type:
            raise SpecError(f"{path} has no model_type, so it is a fragment and not a model. Add one.")
        return Spec(path, tree.without(VISION), schema, tree.get(VISION))

    @property
    def whole(self) -> Map:
        """Its tree, with the tower."""
        tree = self.tree.only(self.tree)
        if self.vision:
            tree.put(VISION, self.vision, locate(self.vision, ()))
        return tree

    @property
    def has_head(self) -> bool:
        return at(self.tree, ("head", "logits"), True) is not False

    @property
    def model_type(self) -> str:
        return self.schema.model_type[0]

    def names(self, format: str) -> Map:
        """The map of tensors' names for a format that the spec has."""
        own = self.tree["weights"][format]
        return own["names"] if format == "gguf" else own

    def without_gguf(self) -> "Spec":
        """For a copy that is to become another family's spec, which must not claim this one's files."""
        tree = _without(_without(self.tree, _GGUF), ("weights", "mlx"))
        return Spec.of(self.path, tree) if self.vision or self.tree["weights"].keys() & {"gguf", "mlx"} else self

    def to_yaml(self) -> str:
        return to_yaml(self.whole.only(SpecFile.model_fields))


SpecLike = Spec | str | os.PathLike[str]


def is_spec_path(value: str | os.PathLike[str]) -> bool:
    return Path(value).suffix.lower() in discovery.SUFFIXES


def load_spec(spec: SpecLike) -> Spec:
    """From a model type, or the path of a file."""
    if isinstance(spec, Spec):
        return spec
    if not isinstance(spec, str | os.PathLike):
        raise SpecError(f"a spec is a model type or the path of a YAML file, not a {type(spec).__name__}.")
    if not isinstance(spec, str) or is_spec_path(spec) or os.sep in spec:
        return resolve(read_source(user_path(spec)))
    if source := discovery.find(spec):
        return resolve(source)
    if rule := wrapping.named(spec):
        return _wrapped(resolve(rule.text_source()), rule)
    raise discovery.unknown_type(spec)


def spec_for(config: Mapping[str, Any], origin: str, spec: SpecLike | None, folder: Path | None) -> Spec:
    """The spec for a config: the one asked for, else the one in its folder, else the one that claims it."""
    if spec is not None:
        chosen = load_spec(spec)
        rule = wrapping.around(chosen.schema, config, origin)
        return _wrapped(chosen, rule, chosen.vision) if rule else chosen
    if folder and (folder / LOCAL_SPEC).exists():
        return load_spec(folder / LOCAL_SPEC)
    model_type = config.get("model_type")
    classes = config.get("architectures")
    if model_type:
        if not isinstance(model_type, str):
            raise ConfigError(f"{origin}: model_type must be text.")
        if source := discovery.find(model_type):
            return resolve(source)
        if rule := wrapping.of_config(config, origin):
            return _wrapped(resolve(rule.text_source()), rule)
        raise no_spec_for(model_type, config, origin)
    for name in classes if isinstance(classes, list) else []:
        if source := discovery.find(str(name), by="architectures"):
            return resolve(source)
    known = f", and no spec lists its architectures {classes}" if classes else ""
    raise ConfigError(f"{origin} has no model_type{known}. Add the key, or name a spec with --spec.")


def _wrapped(text: Spec, rule: wrapping.Wrapping, vision: Map | None = None) -> Spec:
    """A wrapper is written to GGUF as its text model, and such a file is read by the text model's own spec."""
    tree = edited(text.tree, (*_GGUF, "when"), False) if gguf_architectures(text.tree) else text.tree
    wrapped = Spec.of(text.path, rule.applied_to(tree))
    return replace(wrapped, vision=vision or tower_from(rule.tower_parts))


def tower_from(parts: Sequence[str]) -> Map | None:
    """The tower that some shipped fragments describe."""
    body = Map()
    for name in parts:
        body = merge(body, inherited(read_source(discovery.SHIPPED / f"{name}.yaml")))
    return settled(body.get(VISION))


def resolve(source: SpecSource) -> Spec:
    tree = source.tree.only(("spec_version", "model_type", "architectures"))
    body = settled(inherited(source))
    has_own_gguf_map = len(trail(source.tree, _GGUF)) == len(_GGUF)
    if not has_own_gguf_map:
        body = _without(body, _GGUF)  # a relative's map of names proves nothing about this family's files
    tree.update(body)
    tree.where.update(body.where)
    return Spec.of(source.path, tree)


def inherited(source: SpecSource, chain: tuple[Path, ...] = (), done: dict[Path, Map] | None = None) -> Map:
    """The body of `source`, merged over those of its parents."""
    done = {} if done is None else done
    if source.path not in done:
        chain = (*chain, source.path)
        body = Map()
        for name in source.header.extends:
            parent = _parent(source, name)
            where = source.tree.where["extends"]
            if parent.path in chain:
                cycle = " -> ".join(path.name for path in (*chain[chain.index(parent.path) :], parent.path))
                raise SpecError(f"{where}: extends forms a cycle: {cycle}.")
            if len(chain) >= MAX_EXTENDS_DEPTH:
                raise SpecError(f"{where}: extends goes deeper than the limit of {MAX_EXTENDS_DEPTH} files.")
            body = merge(body, _without_gguf_claim(inherited(parent, chain, done)))
        done[source.path] = merge(body, source.tree.without(*Header.model_fields))
    return done[source.path]


def gguf_architectures(tree: Map) -> list[Any]:
    """The `general.architecture` of each kind of GGUF file that a spec has a map for."""
    found = at(tree, (*_GGUF, "architecture"), [])
    return found if isinstance(found, list) else [found]


def _without_gguf_claim(body: Map) -> Map:
    return _without(_without(body, (*_GGUF, "architecture")), (*_GGUF, "when"))


def _without(node: Any, path: tuple[str, ...]) -> Any:
    if not (isinstance(node, Map) and path[0] in node):
        return node
    if len(path) == 1:
        return node.without(path[0])
    copy = node.only(node)
    copy[path[0]] = _without(node[path[0]], path[1:])
    return copy


def _parent(child: SpecSource, name: str) -> SpecSource:
    """A file beside the child comes first, so that shipped specs never inherit from a user's."""
    if is_spec_path(name) and os.path.isfile(child.path.parent / name):
        return read_source(child.path.parent / name)

    def under(folder: Path) -> Path | None:
        paths = (folder / f"{name}{suffix}" for suffix in discovery.SUFFIXES)
        return next((path for path in paths if os.path.isfile(path) and path.resolve() != child.path), None)

    if path := under(child.path.parent):
        return read_source(path)
    if source := discovery.find(name, skip=child.path):
        return source
    for folder in (root for level in discovery.roots() for root in level):
        if path := under(folder):
            return read_source(path)
    where = child.tree.where["extends"]
    if name in (child.path.stem, *child.header.model_type):
        raise SpecError(f'{where}: extends forms a cycle: "{name}" is this spec itself.')
    raise SpecError(
        f'{where}: extends: there is no spec or file "{name}".{did_you_mean(name, discovery.model_types())}'
    )
