"""From a source to a running model. Whatever can be refused is refused before a weight is read."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from rich.console import Console
from rich.progress import Progress

from specloom.engine.cache import CacheCost, allocate_cache
from specloom.engine.loop import Engine
from specloom.engine.model import Model, TextSettings
from specloom.engine.modes import plain_torch
from specloom.engine.placement import (
    DTYPES,
    Placement,
    available_memory,
    choose_backend,
    choose_device,
    choose_dtype,
    dtype_name,
    in_units,
)
from specloom.engine.prompts import end_tokens, load_tokenizer
from specloom.engine.runner import Runner
from specloom.engine.sampling import checkpoint_defaults
from specloom.engine.sources import Source, config_source, open_source
from specloom.errors import RequestError, ResourceError
from specloom.registry.factory import Blueprint
from specloom.registry.spec import SpecLike
from specloom.weights.plan import Plan
from specloom.weights.tensors import FLOAT_TYPES, Tensors
from specloom.weights.transfer import randomize, transfer

MAX_BATCH_TOKENS = 512
CACHE_SHARE = 0.8  # of the memory that the weights leave; the rest is for the workspace and the caller


def load(
    source: Any,
    dtype: str | torch.dtype = "auto",
    device: str | torch.device = "auto",
    backend: str = "auto",
    spec: SpecLike | None = None,
    *,
    config: Any = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    config_overrides: Mapping[str, Any] | None = None,
    max_context: int | None = None,
    max_batch_tokens: int | None = None,
) -> Model:
    """Load a folder, a hub id, a transformers model, or a state dict with its `config`.

    `spec`, a model type or a file, takes the place of the one that the config's `model_type` finds.
    """
    model, read_weights = prepare(
        source,
        dtype,
        device,
        backend,
        spec,
        config=config,
        revision=revision,
        trust_remote_code=trust_remote_code,
        config_overrides=config_overrides,
        max_context=max_context,
        max_batch_tokens=max_batch_tokens,
    )
    read_weights()
    return model


@plain_torch()
def prepare(
    source: Any,
    dtype: str | torch.dtype,
    device: str | torch.device,
    backend: str,
    spec: SpecLike | None,
    *,
    config: Any = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    config_overrides: Mapping[str, Any] | None = None,
    max_context: int | None = None,
    max_batch_tokens: int | None = None,
) -> tuple[Model, Callable[[], None]]:
    """`load` in two halves: a model that can already refuse a request, and the call that lets it run one."""
    wanted, where = choose_dtype(dtype), choose_device(device, backend)
    if where.type == "meta":
        raise RequestError("weights cannot be loaded onto the meta device. Use from_config.")
    kernels = choose_backend(backend, where)
    opened = open_source(source, config, revision, trust_remote_code)
    blueprint = opened.blueprint(spec, config_overrides)
    limits = _limits(blueprint, max_context, max_batch_tokens)
    wanted = wanted or declared_dtype(blueprint)
    _spare_memory(blueprint, wanted or torch.bfloat16, where)  # before a download

    tensors, plan = opened.match(blueprint)
    placement = Placement(wanted or _stored_dtype(tensors, plan), where, kernels)
    text = _text_settings(opened, blueprint, trust_remote_code)
    engine = start_engine(blueprint, placement, *limits)
    return Model(blueprint.model_type, engine, text), partial(_read_weights, plan, tensors)


@plain_torch()
def from_config(
    config: Any,
    device: str | torch.device = "meta",
    *,
    dtype: str | torch.dtype = "auto",
    backend: str = "auto",
    spec: SpecLike | None = None,
    seed: int = 0,
    config_overrides: Mapping[str, Any] | None = None,
    max_context: int | None = None,
    max_batch_tokens: int | None = None,
) -> Model:
    """Build a model from a config, a dict or a path, alone. Off the meta device its weights are random."""
    if type(seed) is not int or not 0 <= seed < 2**63:
        raise RequestError(f"seed must be a whole number from 0, not {seed!r}.")
    wanted, where = choose_dtype(dtype), choose_device(device, backend)
    opened = config_source(config)
    blueprint = opened.blueprint(spec, config_overrides)
    placement = Placement(wanted or declared_dtype(blueprint) or torch.float32, where, choose_backend(backend, where))
    engine = start_engine(blueprint, placement, *_limits(blueprint, max_context, max_batch_tokens))
    if where.type != "meta":
        randomize(blueprint.decoder.inventory.parameters, seed)
    return Model(blueprint.model_type, engine, _text_settings(opened, blueprint, False))


def start_engine(blueprint: Blueprint, placement: Placement, context: int, max_batch_tokens: int) -> Engine:
    """Allocate the weights, which are then still to be filled, and the cache."""
    spare = _spare_memory(blueprint, placement.dtype, placement.device)
    blueprint.decoder.inventory.allocate(placement.backend, placement.dtype, placement.device)
    bounds = allocate_cache(blueprint.decoder, placement, context, int(spare * CACHE_SHARE))
    return Engine(Runner(blueprint.decoder, placement, bounds), max_batch_tokens)


def declared_dtype(blueprint: Blueprint) -> torch.dtype | None:
    configs = (blueprint.scope.outer, blueprint.scope.inner)
    names = (dtype_name(config.get(key)) for config in configs for key in ("dtype", "torch_dtype"))
    return next((DTYPES[name] for name in names if name in DTYPES), None)


def _read_weights(plan: Plan, tensors: Tensors) -> None:
    console = Console(stderr=True)
    progress = Progress(console=console, transient=True, disable=not console.is_terminal)
    with plain_torch(), progress:
        task = progress.add_task("Loading", total=sum(math.prod(fill.shape) for fill in plan.fills))
        transfer(plan, tensors, lambda count: progress.advance(task, count))


def _stored_dtype(tensors: Tensors, plan: Plan) -> torch.dtype:
    largest = max(plan.fills, key=lambda fill: math.prod(fill.shape))
    return DTYPES.get(dtype_name(FLOAT_TYPES[tensors.stored[largest.name].dtype]), torch.float32)


def _limits(blueprint: Blueprint, max_context: int | None, max_batch_tokens: int | None) -> tuple[int, int]:
    for name, value in (("max_context", max_context), ("max_batch_tokens", max_batch_tokens)):
        if value is not None and (type(value) is not int or value < 1):
            raise RequestError(f"{name} must be a whole number from 1, not {value!r}.")
    context = blueprint.decoder.context
    if max_context is not None and max_context > context:
        raise RequestError(
            f"max_context is {max_context:,}, but the model's config allows {context:,}. "
            f"To go further, pass --set max_position_embeddings={max_context}."
        )
    return max_context or context, max_batch_tokens or MAX_BATCH_TOKENS


def _spare_memory(blueprint: Blueprint, dtype: torch.dtype, device: torch.device) -> int:
    """What the weights would leave."""
    if device.type == "meta":
        return 0
    inventory = blueprint.decoder.inventory
    weights, cost = inventory.weight_bytes(dtype), CacheCost.of(inventory, dtype)
    available = available_memory(device)
    if weights + cost.page + cost.slot > available:
        remedy = "--dtype bfloat16, which halves that, " * (dtype == torch.float32)
        raise ResourceError(
            f"the model is too large for this machine's memory: its weights take {in_units(weights)} in "
            f"{dtype_name(dtype)} and one sequence {in_units(cost.page + cost.slot)} or more, but {device} has "
            f"{in_units(available)} free. Use {remedy}a smaller model or a larger machine."
        )
    return available - weights


def _text_settings(source: Source, blueprint: Blueprint, trust_remote_code: bool) -> TextSettings:
    checkpoint, scope = source.checkpoint, blueprint.scope
    tokenizer = load_tokenizer(checkpoint.folder, checkpoint.name, trust_remote_code) if checkpoint else None
    ends = end_tokens(tokenizer, scope.outer, scope.inner, source.generation_config)
    return TextSettings(tokenizer, ends, checkpoint_defaults(source.generation_config))
