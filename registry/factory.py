"""From a spec and a config to a model's blocks. Nothing is allocated here."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

from pydantic import ValidationError

from specloom.blocks.core.blame import blaming
from specloom.blocks.core.builder import Builder, whole
from specloom.blocks.core.options import OptionError
from specloom.blocks.core.parameters import Axis, Parameter, Place
from specloom.blocks.core.shared_tensors import SharedTensors
from specloom.blocks.stack.decoder import Decoder
from specloom.blocks.stack.ends import Embedding, Head
from specloom.blocks.stack.layer import Layer
from specloom.blocks.stack.layer_inputs import LayerInputs
from specloom.blocks.stack.residual import RESIDUAL, Residual
from specloom.blocks.stack.sublayer import Sublayer, SublayerOptions
from specloom.errors import SpecloomError
from specloom.kernels.protocols import Collective, SingleRank
from specloom.messages import dotted, first_of, sentence
from specloom.registry.config.refusals import refuse_quantized, refuse_unimplemented
from specloom.registry.config.scope import Scope
from specloom.registry.language.ends import Ends
from specloom.registry.language.files import ModelT
from specloom.registry.language.tree import KeyPath, Map, locate, merge, trail
from specloom.registry.layer_names import stored_names
from specloom.registry.spec import Spec
from specloom.registry.validate.validation import block_of, rule_of, steps_of, validate
from specloom.registry.weight_maps import mlx_weight_map, names_in_layer, weight_map
from specloom.weights.mapping.plan import LoadPlan, Planner
from specloom.weights.readers.converted import planner_for
from specloom.weights.readers.mlx_layout import MlxPlanner, is_from_mlx
from specloom.weights.readers.quantized.config import read_quantization
from specloom.weights.readers.quantized.description import Quantization
from specloom.weights.tensors import Tensors

SUBLAYER_WORK = 25  # building a sublayer costs about as much as binding this many nodes
MAX_TENSORS = 2**19  # of one model, with each expert's counted apart
MAX_CONSTANTS = 2**24  # values in its rotary tables and the like

_SIZES = ("hidden_size", "vocab_size")


@dataclass(eq=False)
class Blueprint:
    """A model's structure, and where each part of it came from."""

    scope: Scope
    decoder: Decoder
    planner: Planner
    ends: Map  # the spec outside its layers, bound to the config
    layers: list[Map]  # its `layer` node, as each layer binds it
    builder: Builder
    format: str = "safetensors"  # whose map of names the planner follows

    @property
    def ranks(self) -> int:
        return self.builder.collective.size

    @property
    def spec(self) -> Spec:
        return self.scope.spec

    @property
    def model_type(self) -> str:
        own = self.scope.outer.get("model_type")
        return own if own in self.spec.schema.model_type else self.spec.model_type

    @cached_property
    def quantization(self) -> Quantization | None:
        return read_quantization(self.scope.outer, self.scope.origin)

    def again(self, collective: Collective | None = None) -> "Blueprint":
        """The same model, with blocks of its own. Given a `collective`, that rank's share of it."""
        return build(self.spec, self.scope.outer, self.scope.origin, self.format, collective or self.builder.collective)

    def plan(self, tensors: Tensors) -> LoadPlan:
        planner = self.planner
        if is_from_mlx(tensors):
            planner = MlxPlanner(planner, mlx_weight_map(self.scope), tensors)
        return planner_for(tensors, self.decoder, planner).match(tensors, self._explain)

    def keys_behind(self, parameters: Sequence[Parameter]) -> set[str]:
        """Those of the config that set their shapes."""
        keys: set[str] = set()
        for parameter in parameters:
            place = parameter.place
            node = self.ends
            if RESIDUAL in place.path[-1:] and self.decoder.residual:
                node = self.ends[RESIDUAL]
            elif place.layer is not None:
                node = self.layers[place.layer][place.path[0]]
            for axis in parameter.axes:
                for option in (axis.name, *axis.options):
                    nested = _keys_behind(self.scope, node, [".".join((*place.path[1:], option))])
                    keys |= nested or _keys_behind(self.scope, node, [option])
        return keys

    def _explain(self, parameters: Sequence[Parameter]) -> str:
        keys = self.keys_behind(parameters)
        return f"{self.scope.describe(keys)} {'by its metadata' if self.format == 'gguf' else 'in config.json'}"


def build(
    spec: Spec,
    config: Mapping[str, Any],
    origin: str = "config.json",
    format: str = "safetensors",
    collective: Collective | None = None,
) -> Blueprint:
    validate(spec)
    blueprint = assemble(spec, config, origin, format, collective)
    blueprint.planner.require_names(str(spec.tree["weights"].where[format]))
    return blueprint


def assemble(
    spec: Spec,
    config: Mapping[str, Any],
    origin: str,
    format: str = "safetensors",
    collective: Collective | None = None,
) -> Blueprint:
    """As `build`, for an unfinished spec: only the cases that `config` takes are checked, and names may be missing."""
    refuse_quantized(config, origin)
    scope = Scope(spec, config, origin)
    refuse_unimplemented(scope)

    ends = scope.bind(ends_of(spec), locate(spec.tree, ()))
    options = options_of(scope, Ends, ends.without(RESIDUAL), ())
    hidden, vocabulary = (Axis(name, scope.size(name)) for name in _SIZES)
    builder = Builder(
        hidden, scope.size("max_position_embeddings"), options.norm, collective=collective or SingleRank()
    )
    embedding = Embedding(options.embedding, vocabulary, builder)
    per_layer = options.embedding.per_layer
    layer_inputs = LayerInputs(per_layer, vocabulary, scope.layer_count(), builder) if per_layer else None

    names = spec.names(format)
    rule, builder = build_residual(scope, ends.get(RESIDUAL), builder)
    layers, bound_layers, layer_names = build_layers(scope, builder, names, rule)
    final_norm = builder.norm("final_norm", whole(hidden), options.final_norm) if options.final_norm else None
    learned = options.embedding.learned_positions
    if learned and learned.padding_token is not None and not (learned.offset and builder.cache_layout.both_ways):
        message = "a padding token needs an offset, and layers that see all keys."
        raise fault_in(scope, ends, ("embedding",), message, ["embedding.learned_positions.padding_token"])
    head = Head(options.head, embedding, builder)
    decoder = Decoder(
        builder.weights,
        builder.cache_layout,
        builder.context,
        embedding,
        layers,
        final_norm,
        head,
        layer_inputs,
        rule.block if rule else None,
    )

    planner = Planner(builder.weights.parameters, weight_map(scope, names, layer_names, format))
    return Blueprint(scope, decoder, planner, ends, bound_layers, builder, format)


class Rule(NamedTuple):
    """A stack's residual rule."""

    name: str
    block: Residual[Any]


def build_residual(scope: Scope, node: Map | None, builder: Builder) -> tuple[Rule | None, Builder]:
    """The rule that the bound `node` gives, if any, and a builder that knows the streams."""
    if node is None:
        return None, _with_streams(builder, 1)
    block = rule_of(scope.spec, node)
    options = options_of(scope, block.options_type, node.without("block"), (RESIDUAL,))
    builder = _with_streams(builder, options.streams)
    own = replace(builder, place=Place(None, (RESIDUAL,), node["block"])).alone()
    try:
        with blaming(block):
            return Rule(node["block"], block(options, own)), builder
    except OptionError as error:
        raise fault_in(scope, node, (RESIDUAL,), f"{error}.", error.options) from None


def _with_streams(builder: Builder, count: int) -> Builder:
    return replace(builder, streams=Axis("streams", count, builder.hidden.size, ("hidden_size",)))


def build_layers(
    scope: Scope, builder: Builder, names: Map, rule: Rule | None
) -> tuple[list[Layer], list[Map], list[Any]]:
    """The layers, with the spec's `layer` node and that of the weight map `names` as each one binds them."""
    spec = scope.spec
    layers = []
    bound_layers = []
    layer_names: list[Any] = []
    builder = replace(builder, shared_tensors=SharedTensors(partial(stored_names, layer_names)))
    tensors = 0
    for index in range(scope.layer_count()):
        declared = len(builder.weights.parameters)
        with scope.in_layer(index):
            bound_layers.append(scope.bind(spec.tree["layer"], spec.tree.where["layer"]))
            layer_names.append(names_in_layer(scope, names))
        layers.append(_layer(scope, bound_layers[-1], rule, replace(builder, place=Place(index))))
        tensors += sum(p.stack.size if p.stack else 1 for p in builder.weights.parameters[declared:])
        _require_within_limits(scope, builder, tensors)
    return layers, bound_layers, layer_names


def _require_within_limits(scope: Scope, builder: Builder, tensors: int) -> None:
    if tensors > MAX_TENSORS:
        message = f"the model passes the limit of {MAX_TENSORS:,} tensors, with each expert's counted apart."
        raise scope.fault(message, ["num_hidden_layers"], scope.spec.tree.where["layer"])
    if sum(values.numel() for _, values in builder.weights.constants.values()) > MAX_CONSTANTS:
        message = f"the model's rotary and other tables pass the limit of {MAX_CONSTANTS:,} values."
        raise scope.fault(message, ["num_hidden_layers"], scope.spec.tree.where["layer"])


def ends_of(spec: Spec) -> Map:
    """What a spec says outside its layers, with the head tied as the config says unless the spec decides."""
    ends = spec.tree.only((*Ends.model_fields, RESIDUAL))
    head = Map()
    where = locate(ends, ["head"])
    head.put("tied", "$tie_word_embeddings", where)
    ends.put("head", merge(head, ends.get("head", Map())), where)
    return ends


def _layer(scope: Scope, node: Map, rule: Rule | None, builder: Builder) -> Layer:
    residual = rule.block if rule else None
    sublayers: list[Sublayer] = []
    for name, step in steps_of(scope.spec, node):
        sublayer = _sublayer(scope, name, step, residual, builder)
        if sublayers and sublayer.options.parallel and sublayer.options.direct != sublayers[-1].options.direct:
            message = "sublayers that run side by side must have the same `direct`."
            raise fault_in(scope, step, ("layer", name), message, ["parallel"])
        sublayers.append(sublayer)
    place = replace(builder.place, block=rule.name if rule else None)
    return Layer.of(sublayers, residual, replace(builder, place=place).alone())


def _sublayer(scope: Scope, name: str, node: Map, residual: Residual[Any] | None, builder: Builder) -> Sublayer:
    path = ("layer", name)
    block = block_of(scope.spec, name, node)
    scope.spend(SUBLAYER_WORK, node.where["block"])
    sublayer_options = options_of(scope, SublayerOptions, node.only(SublayerOptions.model_fields), path)
    options = options_of(scope, block.options_type, node.without(*SublayerOptions.model_fields), path)

    def construct(inner: Builder) -> Any:
        with blaming(block):
            return block(options, inner)

    try:
        sublayer_options.check_under(residual)
        return Sublayer(name, sublayer_options, construct, builder)
    except OptionError as error:
        raise fault_in(scope, node, path, f"{error}.", error.options) from None


def options_of(scope: Scope, model: type[ModelT], node: Map, path: KeyPath) -> ModelT:
    try:
        return model.model_validate(node)
    except ValidationError as invalid:
        error = first_of(invalid.errors())
        inner, message = sentence(error, model, dotted(path) or "the spec", "option")
        given = len(trail(node, inner))  # the rest of the path lies within a value from the config
        message = f"{dotted(inner[given:])}: {message}" if inner[given:] else message
        raise fault_in(scope, node, (*path, *inner[:given]), message, [dotted(inner[:given])]) from None


def fault_in(scope: Scope, node: Map, path: KeyPath, message: str, options: Sequence[str]) -> SpecloomError:
    keys = _keys_behind(scope, node, options)
    own = trail(node, options[0].split(".")) if options else []
    where = own[-1][0].where[own[-1][1]] if own else locate(scope.spec.tree, path)
    return scope.fault(message if keys else f"{dotted(path)}: {message}", keys, where)


def _keys_behind(scope: Scope, node: Map, options: Iterable[str]) -> set[str]:
    """The config keys from which the given dotted options got their values."""
    keys: set[str] = set()
    for option in options:
        steps = trail(node, option.split("."))
        if len(steps) == option.count(".") + 1:
            keys |= steps[-1][0].reads[steps[-1][1]]
        elif option in _SIZES:
            with scope.tracking() as reads:
                scope.read(option)
            keys |= reads
    return keys - {"layer"}
