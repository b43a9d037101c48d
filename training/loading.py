"""`specloom.module`: from a checkpoint or a config to a module that trains."""

import copy
import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from transformers import GenerationConfig

from specloom.arguments import public
from specloom.blocks.core.integers import Integers
from specloom.engine.execute.placement import choose_dtype, dtype_name
from specloom.engine.load import tying
from specloom.engine.load.dtypes import declared_dtype, stored_dtype
from specloom.engine.load.opening import config_source, open_source
from specloom.engine.load.source import Source
from specloom.errors import CheckpointError, RequestError
from specloom.registry.config.overrides import overridden
from specloom.registry.factory import Blueprint, build
from specloom.registry.spec import SpecLike
from specloom.registry.untying import untied
from specloom.training.architecture import Architecture
from specloom.training.images import FrozenTower
from specloom.training.initial import FreshWeights
from specloom.training.layout import Shapes, TensorLayout, described, preferred_shapes, with_tied_names
from specloom.training.model import SpecForCausalLM
from specloom.training.saving import Carried
from specloom.training.skeleton import config_object, skeleton_of, states_of
from specloom.training.states import read_state
from specloom.weights.mapping.plan import LoadPlan
from specloom.weights.readers.quantized.config import unquantized
from specloom.weights.tensors import Tensors

_log = logging.getLogger("specloom.loading")


@public
def module(
    source: Any,
    spec: SpecLike | None = None,
    dtype: str | torch.dtype = "auto",
    seed: int = 0,
    *,
    adapter: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    config_overrides: Mapping[str, Any] | None = None,
) -> SpecForCausalLM:
    """A transformers model on the CPU that runs a spec's blocks under autograd.

    From a checkpoint (a folder, a hub id, a GGUF file or a transformers model) it has those weights, and is in
    evaluation mode. From a config (a dict, a transformers config or a JSON file) it has fresh weights drawn with
    `seed`, and is in training mode.
    """
    if type(seed) is not int or not 0 <= seed < 2**63:
        raise RequestError(f"seed must be a whole number from 0, not {seed!r}.")
    chosen = choose_dtype(dtype)
    is_config = _is_config(source)
    if is_config and adapter is not None:
        raise RequestError("an adapter needs its base's weights, and source is a config.")
    opened = config_source(source, revision) if is_config else open_source(source, revision=revision, adapter=adapter)
    blueprint = opened.blueprint(spec, config_overrides)
    if not blueprint.scope.spec.has_head:
        raise RequestError(f"{blueprint.model_type} is an encoder, and specloom.module trains models that generate.")
    if is_config or _lacks_weights(opened):
        built = _fresh(blueprint, seed, chosen)
    else:
        built = _stored(opened, blueprint, chosen)
    if opened.generation_config:
        with suppress(ValueError):  # transformers refuses some settings that checkpoints have
            built.generation_config = GenerationConfig.from_dict(dict(opened.generation_config))
    if opened.checkpoint:
        built.name_or_path = opened.checkpoint.name
        built.config.name_or_path = opened.checkpoint.name
    return built


def _is_config(source: Any) -> bool:
    if isinstance(source, str | os.PathLike):
        return os.fspath(source).endswith(".json")
    return isinstance(source, Mapping) or (hasattr(source, "to_dict") and not isinstance(source, torch.nn.Module))


def _lacks_weights(source: Source) -> bool:
    """A folder with a config, perhaps a spec and a tokenizer, and no trace of weights."""
    checkpoint = source.checkpoint
    if not checkpoint or source.adapter or checkpoint.on_hub or source.format != "safetensors":
        return False
    if any(path.suffix in (".safetensors", ".bin", ".gguf", ".pt", ".pth") for path in checkpoint.folder.iterdir()):
        return False
    if checkpoint.weight_files():
        return False
    _log.warning("%s has no weights, so the module starts from fresh ones.", checkpoint.name)
    return True


def _fresh(blueprint: Blueprint, seed: int, dtype: torch.dtype | None) -> SpecForCausalLM:
    dtype = dtype or declared_dtype(blueprint) or torch.float32
    config, skeleton, architecture = _designed(blueprint, dtype)
    layout = architecture.layout
    fresh = FreshWeights(architecture, seed)
    names = [name for name in layout.stored if name not in layout.tied]
    state = {name: layout.gather(name, fresh.read, layout.dtype_of(name, dtype)) for name in names}
    built: SpecForCausalLM = SpecForCausalLM(config, architecture, state, skeleton).train()
    return built


def _stored(source: Source, blueprint: Blueprint, dtype: torch.dtype | None) -> SpecForCausalLM:
    tensors, plan = source.match(blueprint)
    if tying.head_differs(blueprint, tensors, plan):
        _log.warning("%s", tying.notice(source))
        blueprint = _untied(blueprint)
        plan = blueprint.plan(tensors)
    dtype = dtype or declared_dtype(blueprint) or stored_dtype(tensors, plan)
    config, skeleton, architecture = _designed(blueprint, dtype, _shapes_of(tensors, plan))
    carried = Carried.of(source, plan, tensors)
    state = read_state(architecture.layout, blueprint, plan, tensors, dtype)
    built: SpecForCausalLM = SpecForCausalLM(config, architecture, state, skeleton).eval()
    built.provenance.carried = carried
    if tower := source.tower(blueprint, tensors, plan, None):
        built._trunks[0].tower = FrozenTower(tower)
    return built


def _untied(blueprint: Blueprint) -> Blueprint:
    """In the config where that is enough, so that what is saved says so to transformers too."""
    scope = blueprint.scope
    config = {**overridden(scope.outer, {"tie_word_embeddings": False}, scope.spec), "tie_word_embeddings": False}
    changed = build(scope.spec, config, scope.origin, blueprint.format)
    return untied(changed) if changed.decoder.head.options.tied else changed


def _designed(blueprint: Blueprint, dtype: torch.dtype, own: Shapes | None = None) -> tuple[Any, Any, Architecture]:
    """The config and the model that transformers has, and the architecture under the best names that the spec knows."""
    scope = blueprint.scope
    values = {"model_type": blueprint.model_type, **unquantized(copy.deepcopy(dict(scope.outer)))}
    values.pop("torch_dtype", None)
    values["dtype"] = dtype_name(dtype)
    config = config_object(values)
    config.dtype = dtype
    skeleton = skeleton_of(config)
    named = blueprint if blueprint.format == "safetensors" else build(scope.spec, values, scope.origin)
    for shapes in _layouts(named, skeleton, own):
        with suppress(CheckpointError):
            TensorLayout(named, shapes)
            break
    return config, skeleton, Architecture(scope.spec, values, scope.origin, shapes)


def _layouts(blueprint: Blueprint, skeleton: Any, own: Shapes | None) -> Iterator[Shapes]:
    for state in states_of(skeleton):
        yield {name: described(tuple(tensor.shape), tensor.dtype == torch.int64) for name, tensor in state.items()}
    if own:
        yield with_tied_names(blueprint, own)
    yield preferred_shapes(blueprint)


def _shapes_of(tensors: Tensors, plan: LoadPlan) -> Shapes:
    return {
        fill.name: described(tensors.stored[fill.name].shape, isinstance(fill.parts[0], Integers))
        for fill in plan.fills
    }
