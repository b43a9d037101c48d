"""Building the vision tower that a spec declares under `vision`. Nothing is allocated here."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

from specloom.blocks.attention.rope import Rope
from specloom.blocks.core.builder import Builder, whole
from specloom.blocks.core.options import OptionError
from specloom.blocks.core.parameters import Axis
from specloom.blocks.vision.patches import PatchEmbedding
from specloom.blocks.vision.projector import Projector
from specloom.blocks.vision.tower import Tower
from specloom.errors import CheckpointError, ConfigError, SpecError, SpecloomError, did_you_mean
from specloom.registry.config.refusals import refuse_unimplemented
from specloom.registry.config.scope import ABSENT, Scope, declared_keys
from specloom.registry.factory import Blueprint, build_layers, fault_in, options_of
from specloom.registry.language.ends import Ends
from specloom.registry.language.files import validated
from specloom.registry.language.schema import SpecFile
from specloom.registry.language.tower import ImagePromptOptions, TowerEnds
from specloom.registry.language.tree import Map, Where, locate
from specloom.registry.layer_names import renumbered
from specloom.registry.spec import VISION, Spec
from specloom.registry.validate.expansion import Expansion
from specloom.registry.validate.validation import Variant, check_options, validate
from specloom.registry.weight_maps import weight_map
from specloom.weights.mapping.names import alternatives
from specloom.weights.mapping.plan import LoadPlan, Planner
from specloom.weights.tensors import Tensors

SHARED_KEYS = ("config", "norm", "layer", "final_norm", "weights", "fuzz")  # as the text model has them
MAX_PATCHES = 2**20  # of one image
_TEXT = "text"
_ADDED = "added"

_specs: WeakKeyDictionary[Spec, Spec] = WeakKeyDictionary()


class TowerScope(Scope):
    """`$text.key` is a key of the text model's config."""

    def __init__(self, spec: Spec, config: Mapping[str, Any], text: Scope) -> None:
        super().__init__(spec, config, text.origin)
        self._text = text

    def read(self, name: str) -> Any:
        first, _, key = name.partition(".")
        if first != _TEXT:
            return super().read(name)
        self._reads.add(name)
        if key.partition(".")[0] in declared_keys(self._text.rules):
            return self._text.read(key)
        value = self._text.given(key)
        return None if value is ABSENT else value

    def fault(
        self, message: str, keys: Iterable[str], where: Where | None, kind: type[ConfigError] = ConfigError
    ) -> SpecloomError:
        """A key of the text model is the config's fault too."""
        keys = set(keys)
        error = super().fault(message, keys, where, kind)
        of_text = sorted(key.removeprefix(f"{_TEXT}.") for key in keys if key.startswith(f"{_TEXT}."))
        if isinstance(error, SpecError) and of_text:
            return kind(f"{self.origin}: {', '.join(of_text)}: {message} ({where})")
        return error


@dataclass(eq=False)
class TowerBlueprint:
    scope: Scope
    tower: Tower
    planner: Planner
    prompt: ImagePromptOptions
    axes: Sequence[int]  # of each of the text model's rotary pairs. Empty if it has one axis

    def is_stored(self, tensors: Tensors) -> bool:
        ways = (way for parameter in self.planner.parameters for way in self.planner.ways(parameter))
        return any(way.name in tensors.stored for way in ways)

    def plan(self, tensors: Tensors) -> LoadPlan:
        """Each tensor under one of the tower's prefixes is used, or skipped by its rules."""
        names = self.planner.weights
        planner = Planner(self.planner.parameters, replace(names, skip=["*"]))
        plan = planner.match(tensors, lambda _: f"the tower's settings in {self.scope.origin}")
        groups = (names.model, names.model.get("projector") or {})
        prefixes = tuple(f"{own.lstrip('/')}." for group in groups for own in alternatives(group.get("prefix")))
        for name in plan.skipped:
            if name.startswith(prefixes) and not names.skips(name):
                raise CheckpointError(f"{tensors.stored[name].file}: no part of the vision tower uses {name}.")
        return plan


def has_tower(spec: Spec, config: Mapping[str, Any]) -> bool:
    """Whether the spec describes one, and the config is that of a model with one."""
    rules = spec.vision.get("config") if spec.vision else None
    return isinstance(rules, Map) and isinstance(config.get(str(rules.get("section"))), Mapping)


def tower_spec(spec: Spec) -> Spec:
    """The tower as a spec of its own, checked."""
    if spec not in _specs:
        assert spec.vision
        known = (*SHARED_KEYS, *TowerEnds.model_fields)
        for key in spec.vision.without(*known):
            raise SpecError(f'{spec.vision.where[key]}: {VISION} has no key "{key}".{did_you_mean(key, known)}')
        tree = spec.tree.only(("spec_version", "model_type"))
        tree.update(spec.vision)
        tree.where.update(spec.vision.where)
        schema = validated(SpecFile, tree.without(*TowerEnds.model_fields), tree, VISION)
        schema.config = schema.config.model_copy(update={"required": [*schema.config.required, _TEXT]})
        own = Spec(spec.path, tree, schema)
        validate(own)
        for ends in Expansion(own).of(tree.only(TowerEnds.model_fields)):
            check_options(own, Variant((), ends, TowerEnds, VISION))
        _specs[spec] = own
    return _specs[spec]


def build_tower(spec: Spec, config: Mapping[str, Any], text: Blueprint, format: str = "safetensors") -> TowerBlueprint:
    """`spec` is the tower's own."""
    scope = TowerScope(spec, config, text.scope)
    refuse_unimplemented(scope)
    bound = scope.bind(spec.tree.only((*Ends.model_fields, *TowerEnds.model_fields)), locate(spec.tree, ()))
    norms = options_of(scope, Ends, bound.only(Ends.model_fields), (VISION,))
    ends = options_of(scope, TowerEnds, bound.only(TowerEnds.model_fields), (VISION,))
    builder = Builder(Axis("hidden_size", scope.size("hidden_size")), MAX_PATCHES, norms.norm)
    names = spec.names(format)
    layers, _, layer_names = build_layers(scope, builder, names, None)
    if builder.cache_layout.slots:
        raise SpecError(f"{spec.tree.where['layer']}: the layers of a tower can have no recurrent state.")
    try:
        final_norm = None
        if norms.final_norm and not ends.reads:
            final_norm = builder.norm("final_norm", whole(builder.hidden), norms.final_norm)
        width = text.decoder.embedding.width
        reads = _reads(ends, len(layers))
        read = replace(builder.hidden, count=builder.hidden.count * max(1, len(reads)))
        tower = Tower(
            builder.weights,
            builder.cache_layout,
            PatchEmbedding(ends.patches, builder),
            layers,
            final_norm,
            builder.values.find("rope", Rope),
            Projector(ends.projector, read, ends.patches.merge**2, width, builder.within("projector")),
            reads,
            _added(ends, len(layers), width, builder),
            dropped=int(ends.prompt.drop_first),
        )
        axes = _axes(ends.prompt, text)
    except OptionError as error:
        raise fault_in(scope, bound, (VISION,), f"{error}.", error.options) from None
    weights = weight_map(scope, names.without(_ADDED), layer_names, format)
    groups = {}
    for index in range(len(ends.added.layers) if ends.added else 0):
        with scope.in_layer(index):
            groups[f"{_ADDED}{index}"] = renumbered(scope.bind(names.get(_ADDED), locate(names, [_ADDED])), index)
    planner = Planner(builder.weights.parameters, replace(weights, model={**weights.model, **groups}))
    planner.require_names(f"{spec.tree['weights'].where[format]}: {VISION}")
    return TowerBlueprint(scope, tower, planner, ends.prompt, axes)


def _reads(ends: TowerEnds, layers: int) -> list[int]:
    if not all(-layers - 1 <= place <= layers for place in ends.reads):
        raise OptionError(f"the tower has only {layers} layers", "reads")
    return [place % (layers + 1) for place in ends.reads]


def _added(ends: TowerEnds, layers: int, width: Axis, builder: Builder) -> dict[int, Projector]:
    options = ends.added
    if options is None:
        return {}
    if len(set(options.layers)) < len(options.layers) or max(options.layers, default=0) >= layers:
        raise OptionError(f"each must be another of the tower's {layers} layers", "added.layers")
    projectors = {
        layer: Projector(options, builder.hidden, ends.patches.merge**2, width, builder.within(f"{_ADDED}{index}"))
        for index, layer in enumerate(options.layers)
    }
    return {layer: projectors[layer] for layer in sorted(projectors)}


def _axes(prompt: ImagePromptOptions, text: Blueprint) -> list[int]:
    rope = text.builder.values.find("rope", Rope)
    if not (prompt.rotary_axes and rope):
        return []
    axes = prompt.rotary_axes.axes(rope.width // 2)
    if len(axes) != rope.width // 2:
        raise OptionError(f"they must add up to a head's {rope.width // 2} pairs", "prompt.rotary_axes.sections")
    return axes
