"""From a source to a running model. Whatever can be refused is refused before a weight is read."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from rich.console import Console
from rich.progress import Progress

from specloom.blocks.decoder import Decoder
from specloom.engine.assembly import assemble_engine
from specloom.engine.budget import require_memory, weight_bytes
from specloom.engine.model import Loaded, Model, TextSettings
from specloom.engine.modes import plain_torch
from specloom.engine.placement import (
    DTYPES,
    Placement,
    available_memory,
    choose_backend,
    choose_device,
    choose_dtype,
    dtype_name,
)
from specloom.engine.prompts import end_tokens
from specloom.engine.sampling import checkpoint_defaults
from specloom.engine.settings import Settings
from specloom.engine.sources import Source, config_source, open_source
from specloom.engine.streaming import announce, leave_on_disk, streamable
from specloom.errors import RequestError
from specloom.registry.draft import build_draft
from specloom.registry.factory import Blueprint
from specloom.registry.spec import SpecLike
from specloom.weights.plan import Plan
from specloom.weights.precision import Precision, choose_storage
from specloom.weights.tensors import FLOAT_TYPES, Tensors
from specloom.weights.transfer import randomize, transfer

_log = logging.getLogger("specloom.loading")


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
    quantize: str | Mapping[str, str] | None = None,
    max_context: int | None = None,
    max_batch_tokens: int | None = None,
    memory: str | int | None = None,
    kv_dtype: str = "auto",
    prefix_cache: bool = True,
    speculate: int = 0,
    cuda_graphs: bool = True,
    embedding_device: str | torch.device | None = None,
    expert_cache: str | int | None = None,
    expert_prefetch: bool = True,
) -> Model:
    """Load a folder, a hub id, a transformers model, or a state dict with its `config`.

    Given a loaded Model, it starts a second engine over the same weights.

    `spec`, a model type or a file, takes the place of the one that the config's `model_type` finds.
    `quantize` is "int8", "int4", "fp8", "nvfp4", or a plan by role such as "experts=int4,default=int8".
    `memory`, such as "10GiB", bounds the weights, workspace and caches together. `kv_dtype="int8"`
    about halves the pages. `speculate` is the number of tokens to guess ahead of each step.
    `expert_cache`, a size or a count of experts a layer, leaves the experts on disk and caches that many;
    a model that would not fit gets one unasked, unless it is "off".
    """
    model, read_weights = prepare(**locals())
    read_weights()
    return model


@plain_torch()
def prepare(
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
    quantize: str | Mapping[str, str] | None = None,
    **options: Any,
) -> tuple[Model, Callable[[], None]]:
    """`load` in two halves: a model that can already refuse a request, and the call that lets it run one."""
    settings, precision = Settings.of(options), Precision.of(quantize)
    if isinstance(source, Model):
        fixed = {"spec": spec, "config": config, "revision": revision, "config_overrides": config_overrides or None}
        if precision != Precision.of_stack(source._loaded.stacks[0]):
            fixed["quantize"] = quantize
        _require_same_weights(source, dtype, device, backend, [name for name in fixed if fixed[name] is not None])
        return _second_engine(source._loaded, settings)
    wanted, where = choose_dtype(dtype), choose_device(device, backend)
    if where.type == "meta":
        raise RequestError("weights cannot be loaded onto the meta device. Use from_config.")
    kernels = choose_backend(backend, where)
    opened = open_source(source, config, revision, trust_remote_code)
    blueprint = opened.blueprint(spec, config_overrides)
    wanted = wanted or declared_dtype(blueprint)
    stacks, placement = [blueprint.decoder], Placement(wanted or torch.bfloat16, where, kernels)
    placement = settings.placed(placement, blueprint.decoder)
    choose_storage(precision, stacks)
    memory = None
    if not opened.quantized and (wanted or weight_bytes(stacks, placement) > available_memory(where)):
        memory = require_memory(stacks, placement, settings)  # before a download

    tensors, plan = opened.match(blueprint)
    plans = [plan]
    if (draft := build_draft(blueprint) if settings.speculate else None) and (found := draft.plan(tensors)):
        stacks, plans, memory = [*stacks, draft.decoder], [plan, found], None
    for notice in choose_storage(precision, stacks, plans, tensors):
        _log.warning("%s", notice)
    if any(band.storage for stack in stacks for bands in stack.inventory.bands.values() for band in bands):
        memory = None
    settings = streamable(settings, plans, tensors)
    if memory and memory.experts and settings.expert_cache == "off":
        memory = None
    placement = replace(placement, dtype=wanted or _stored_dtype(tensors, plan))
    memory = memory or require_memory(stacks, placement, settings)
    text = _text_settings(opened, blueprint, trust_remote_code)
    engine = assemble_engine(stacks, placement, settings, memory)
    announce(memory.experts, settings)
    plans = leave_on_disk(stacks, plans, tensors)
    if blueprint.scope.inner is not blueprint.scope.outer:
        _log.warning("%s is multimodal: only its text model is loaded.", opened.name)
    loaded = Loaded(blueprint, stacks, placement, text, opened.reopener(blueprint))
    return Model(loaded, engine), partial(_read_weights, plans, tensors)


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
    quantize: str | Mapping[str, str] | None = None,
    **options: Any,
) -> Model:
    """Build a model from a config, a dict or a path, alone. Off the meta device its weights are random.

    The other options are those of `load`, from `max_context` on.
    """
    if type(seed) is not int or not 0 <= seed < 2**63:
        raise RequestError(f"seed must be a whole number from 0, not {seed!r}.")
    settings, wanted, where = Settings.of(options), choose_dtype(dtype), choose_device(device, backend)
    if where.type != "meta":
        settings = settings.resident("random weights are in no file. Load a checkpoint")
    opened = config_source(config)
    blueprint = opened.blueprint(spec, config_overrides)
    placement = Placement(wanted or declared_dtype(blueprint) or torch.float32, where, choose_backend(backend, where))
    placement = settings.placed(placement, blueprint.decoder)
    draft = build_draft(blueprint) if settings.speculate else None
    stacks = [blueprint.decoder, *([draft.decoder] if draft else [])]
    for notice in choose_storage(Precision.of(quantize), stacks):
        _log.warning("%s", notice)
    engine = assemble_engine(stacks, placement, settings, require_memory(stacks, placement, settings))
    if where.type != "meta":
        _randomize(stacks, seed)
    return Model(Loaded(blueprint, stacks, placement, _text_settings(opened, blueprint, False), seed=seed), engine)


def declared_dtype(blueprint: Blueprint) -> torch.dtype | None:
    configs = (blueprint.scope.outer, blueprint.scope.inner)
    names = (dtype_name(config.get(key)) for config in configs for key in ("dtype", "torch_dtype"))
    return next((DTYPES[name] for name in names if name in DTYPES), None)


def _require_same_weights(model: Model, dtype: Any, device: Any, backend: str, changes: list[str]) -> None:
    if choose_dtype(dtype) not in (None, model.dtype):
        changes.append("dtype")
    if device != "auto":
        asked, own = choose_device(device, backend), model.device
        changes += ["device"] * ((asked.type, asked.index or 0) != (own.type, own.index or 0))
    if backend not in ("auto", model.backend):
        changes.append("backend")
    if changes:
        raise _cannot_change(changes[0])


def _cannot_change(option: str) -> RequestError:
    return RequestError(
        f"a second engine shares the model's weights, so it cannot have another {option}. Load the checkpoint again."
    )


def _second_engine(first: Loaded, settings: Settings) -> tuple[Model, Callable[[], None]]:
    """Blocks hold the handles of their pages, so it has blocks of its own. It reads a draft that `first` skipped."""
    settings = settings.resident("a second engine shares the model's weights and their cache. Load it again")
    placement = settings.placed(first.placement, first.stacks[0])
    if placement.host_embedding != first.placement.host_embedding:
        raise _cannot_change("embedding_device")
    blueprint = first.blueprint.again()
    stacks, fill = [blueprint.decoder], lambda: None
    draft, precision = build_draft(blueprint) if settings.speculate else None, Precision.of_stack(first.stacks[0])
    choose_storage(precision, [*stacks, draft.decoder] if draft else stacks)
    if draft:
        if len(first.stacks) > 1:
            stacks.append(draft.decoder)
        elif first.seed is not None and placement.device.type != "meta":
            stacks, fill = [*stacks, draft.decoder], partial(_randomize, [draft.decoder], first.seed + 1)
        elif first.reopen and (plan := draft.plan(tensors := first.reopen())):
            choose_storage(precision, [draft.decoder], [plan], tensors)
            stacks, fill = [*stacks, draft.decoder], partial(_read_weights, [plan], tensors)
    shared = first.stacks[: len(stacks)]
    for stack, twin in zip(stacks, shared, strict=False):
        stack.inventory.store_like(twin.inventory)
    memory = require_memory(stacks, placement, settings, weight_bytes(shared, placement))
    engine = assemble_engine(stacks, placement, settings, memory, shared)
    return Model(replace(first, blueprint=blueprint, stacks=stacks, placement=placement), engine), fill


@plain_torch()
def _randomize(stacks: Sequence[Decoder], seed: int) -> None:
    for index, stack in enumerate(stacks):
        randomize(stack.inventory.parameters, seed + index)


def _read_weights(plans: Sequence[Plan], tensors: Tensors) -> None:
    console = Console(stderr=True)
    progress = Progress(console=console, transient=True, disable=not console.is_terminal)
    with plain_torch(), progress:
        task = progress.add_task("Loading", total=sum(math.prod(fill.shape) for plan in plans for fill in plan.fills))
        for plan in plans:
            transfer(plan, tensors, lambda count: progress.advance(task, count))


def _stored_dtype(tensors: Tensors, plan: Plan) -> torch.dtype:
    largest = max(plan.fills, key=lambda fill: math.prod(fill.shape))
    return DTYPES.get(dtype_name(FLOAT_TYPES.get(tensors.stored[largest.name].dtype, torch.bfloat16)), torch.float32)


def _text_settings(source: Source, blueprint: Blueprint, trust_remote_code: bool) -> TextSettings:
    tokenizer, scope = source.tokenizer(trust_remote_code), blueprint.scope
    ends = end_tokens(tokenizer, scope.outer, scope.inner, source.generation_config)
    return TextSettings(tokenizer, ends, checkpoint_defaults(source.generation_config))
