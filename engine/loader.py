"""From a source to a running model. Whatever can be refused is refused before a weight is read."""

import logging
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import torch
from rich.console import Console
from rich.progress import Progress

from specloom.arguments import public
from specloom.blocks.stack.decoder import Decoder
from specloom.engine.execute.placement import (
    DTYPES,
    Placement,
    available_memory,
    choose_backend,
    choose_device,
    choose_dtype,
    dtype_name,
)
from specloom.engine.execute.torch_modes import plain_torch
from specloom.engine.expert_streaming.streaming import announce, leave_on_disk, streamable
from specloom.engine.load import tying
from specloom.engine.load.assembly import assemble_engine
from specloom.engine.load.memory import require_memory, weight_bytes
from specloom.engine.load.options import EngineOptions
from specloom.engine.load.sources import Source, config_source, open_source
from specloom.engine.model import Loaded, Model, TextSettings
from specloom.engine.parallel.splitting import among, first_shard, require_splittable, unsplit_notices
from specloom.engine.sampling.sampler import checkpoint_defaults
from specloom.engine.text.prompts import end_tokens
from specloom.errors import RequestError
from specloom.registry.factory import Blueprint
from specloom.registry.mtp import build_mtp
from specloom.registry.spec import SpecLike
from specloom.weights.mapping.plan import LoadPlan
from specloom.weights.quantize.precision import Precision, choose_storage
from specloom.weights.readers.quantized.expected import expect_storage
from specloom.weights.tensors import FLOAT_TYPES, Tensors
from specloom.weights.transfer import randomize, transfer

READERS = 4  # threads; each holds a slice of a tensor, and more would only wait for memory

_log = logging.getLogger("specloom.loading")

Prepared = tuple[Model, Callable[[], None]]


@public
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
    tensor_parallel: int | None = None,
) -> Model:
    """Load a folder, a hub id, a transformers model, or a state dict with its `config`.

    Given a loaded Model, it starts a second engine over the same weights.

    `spec`, a model type or a file, takes the place of the one that the config's `model_type` finds.
    `quantize` is "int8", "int4", "fp8", "nvfp4", or a plan by role such as "experts=int4,default=int8".
    `memory`, such as "10GiB", bounds the weights, workspace and caches together. `kv_dtype="int8"`
    about halves the pages. `speculate` is the number of tokens to guess ahead of each step.
    `expert_cache`, a size or a count of experts a layer, leaves the experts on disk and caches that many;
    a model that would not fit gets one unasked, unless it is "off".
    `tensor_parallel` splits the model over so many processes, and `memory` then bounds each. Under torchrun they are
    its own, and on all but the first this call does not return: it serves the first until that ends, and exits.
    """
    model, read_weights = prepare(**locals())
    read_weights()
    return model


@dataclass(frozen=True)
class _Asked:
    """The options of `load` that shape the weights. The others are `EngineOptions`."""

    dtype: str | torch.dtype = "auto"
    device: str | torch.device = "auto"
    backend: str = "auto"
    spec: SpecLike | None = None
    config: Any = None
    revision: str | None = None
    trust_remote_code: bool = False
    config_overrides: Mapping[str, Any] | None = None
    quantize: str | Mapping[str, str] | None = None


@plain_torch()
def prepare(source: Any, **options: Any) -> Prepared:
    """`load` in two halves: a model that can already refuse a request, and the call that lets it run one."""
    asked = _Asked(**{field.name: options.pop(field.name) for field in fields(_Asked) if field.name in options})
    if isinstance(source, Model):
        ranks = _require_same_weights(source, asked, options.get("tensor_parallel"))
        return _second_engine(source._loaded, EngineOptions.of(options | {"tensor_parallel": ranks}))
    settings = EngineOptions.of(options)
    precision = Precision.of(asked.quantize)
    ranks = settings.tensor_parallel
    if ranks > 1 and not isinstance(source, str | os.PathLike):
        raise RequestError(
            f"with tensor_parallel each rank reads its share from files, so a {type(source).__name__} cannot be "
            "loaded. Save it with save_pretrained, and give the folder."
        )
    _join(ranks)
    wanted = choose_dtype(asked.dtype)
    where = choose_device(asked.device, asked.backend)
    if where.type == "meta":
        raise RequestError("weights cannot be loaded onto the meta device. Use from_config.")
    kernels = choose_backend(asked.backend, where)
    opened = open_source(source, asked.config, asked.revision, asked.trust_remote_code)
    blueprint = first_shard(opened.blueprint(asked.spec, asked.config_overrides), ranks)
    wanted = wanted or declared_dtype(blueprint)
    placement = settings.placed(among(Placement(wanted or torch.bfloat16, where, kernels), ranks), blueprint.decoder)
    vast = not opened.quantized and weight_bytes([blueprint.decoder], placement) > available_memory(where)
    if vast or (opened.checkpoint and not opened.has_weights()):
        _check_before_download(opened, blueprint, precision, placement, settings, dtype_known=bool(wanted))

    tensors, plan = opened.match(blueprint)
    if tying.head_differs(blueprint, tensors, plan):
        _warn([tying.NOTICE])
        blueprint = tying.untied(blueprint)
        plan = blueprint.plan(tensors)
    plan = replace(plan, copies=[])  # they need not be compared again
    stacks = [blueprint.decoder]
    plans = [plan]
    if (draft := build_mtp(blueprint) if settings.speculate else None) and (found := draft.plan(tensors)):
        stacks = [*stacks, draft.decoder]
        plans = [plan, found]
    _warn(choose_storage(precision, stacks, plans, tensors))
    settings = streamable(settings, plans, tensors)
    placement = replace(placement, dtype=wanted or stored_dtype(tensors, plan))
    text = _text_settings(opened, blueprint, asked.trust_remote_code)
    revision = opened.checkpoint.revision if opened.checkpoint else None
    loaded = _with_followers(
        Loaded(blueprint, stacks, placement, precision, text, opened.reopener(blueprint)),
        asked.backend,
        source,
        revision,
    )
    if blueprint.scope.inner is not blueprint.scope.outer:
        _log.warning("%s is multimodal: only its text model is loaded.", opened.name)
    model, fill = _start(loaded, settings, lambda: _read_weights(resident, tensors))
    resident = leave_on_disk(stacks, plans, tensors)
    return model, fill


@public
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
    settings = EngineOptions.of(options)
    wanted = choose_dtype(dtype)
    where = choose_device(device, backend)
    ranks = settings.tensor_parallel
    if where.type != "meta":
        settings = settings.resident("random weights are in no file. Load a checkpoint")
        _join(ranks)
    opened = config_source(config)
    blueprint = first_shard(opened.blueprint(spec, config_overrides), ranks)
    placement = Placement(wanted or declared_dtype(blueprint) or torch.float32, where, choose_backend(backend, where))
    placement = settings.placed(placement, blueprint.decoder)
    draft = build_mtp(blueprint) if settings.speculate else None
    stacks = [blueprint.decoder, *([draft.decoder] if draft else [])]
    _warn(choose_storage(Precision.of(quantize), stacks))
    loaded = Loaded(
        blueprint, stacks, placement, Precision.of(quantize), _text_settings(opened, blueprint, False), seed=seed
    )
    loaded = _with_followers(loaded, backend)
    model, fill = _start(loaded, settings, partial(_randomize, stacks, seed))
    if where.type != "meta":
        fill()
    return model


def declared_dtype(blueprint: Blueprint) -> torch.dtype | None:
    configs = (blueprint.scope.outer, blueprint.scope.inner)
    names = (dtype_name(config.get(key)) for config in configs for key in ("dtype", "torch_dtype"))
    return next((DTYPES[name] for name in names if name in DTYPES), None)


def _check_before_download(
    source: Source,
    blueprint: Blueprint,
    precision: Precision,
    placement: Placement,
    settings: EngineOptions,
    dtype_known: bool,
) -> None:
    """From what the config, or a header, says of the weights. Where that is unclear, they are taken to be small."""
    stacks = [blueprint.decoder]
    if source.quantized and (found := source.preview(blueprint)):
        choose_storage(precision, stacks, [found[1]], found[0])
    elif source.quantized and not blueprint.quantization:
        return
    else:
        expect_storage(blueprint.quantization, blueprint.planner)
        choose_storage(precision, stacks)
    require_splittable(blueprint, stacks, settings.tensor_parallel)
    if dtype_known or weight_bytes(stacks, placement) > available_memory(placement.device):
        require_memory(stacks, placement, settings)


def _join(ranks: int) -> None:
    if ranks > 1:
        from specloom.engine.parallel.followers import join

        join(ranks)


def _with_followers(loaded: Loaded, backend: str, source: Any = None, revision: str | None = None) -> Loaded:
    """The other ranks, if there are any, are started here. They have nothing loaded yet."""
    ranks = loaded.blueprint.ranks
    require_splittable(loaded.blueprint, loaded.stacks, ranks)
    _warn(unsplit_notices(loaded.stacks, ranks))
    if ranks == 1 or loaded.placement.device.type == "meta":
        return loaded
    from specloom.engine.parallel.leader import Leader

    return replace(loaded, lead=Leader.of(loaded, source and os.fspath(source), revision, backend))


def _start(
    loaded: Loaded, settings: EngineOptions, fill: Callable[[], None], shared: Sequence[Decoder] = ()
) -> Prepared:
    """Plans the memory and takes it. `fill` writes this rank's weights, but for those of the `shared` stacks."""
    stacks = loaded.stacks
    lead = loaded.lead
    placement = lead.with_room(loaded.placement) if lead else loaded.placement
    memory = require_memory(stacks, placement, settings, weight_bytes(shared, placement) if shared else 0)
    engine = assemble_engine(stacks, placement, settings, memory, shared, *(lead.makers() if lead else ()))
    announce(memory.experts, settings)
    return Model(loaded, engine), partial(lead.load, fill, len(stacks), len(shared), settings, memory) if lead else fill


def _require_same_weights(model: Model, asked: _Asked, tensor_parallel: Any) -> int:
    """Returns the count of ranks."""
    loaded = model._loaded
    own = model.device
    ranks = loaded.blueprint.ranks
    device = own if asked.device == "auto" else choose_device(asked.device, asked.backend)
    changes = {
        "spec": asked.spec is not None,
        "config": asked.config is not None,
        "revision": asked.revision is not None,
        "config_overrides": bool(asked.config_overrides),
        "quantize": asked.quantize is not None and Precision.of(asked.quantize) != loaded.precision,
        "dtype": choose_dtype(asked.dtype) not in (None, model.dtype),
        "device": (device.type, device.index or 0) != (own.type, own.index or 0),
        "backend": asked.backend not in ("auto", model.backend),
        "tensor_parallel": tensor_parallel not in (None, ranks),
    }
    for option in filter(changes.get, changes):
        raise _cannot_change(option)
    return ranks


def _cannot_change(option: str) -> RequestError:
    return RequestError(
        f"a second engine shares the model's weights, so it cannot have another {option}. Load the checkpoint again."
    )


def _second_engine(first: Loaded, settings: EngineOptions) -> Prepared:
    """Blocks hold the handles of their pages, so it has blocks of its own. It reads a draft that `first` skipped."""
    settings = settings.resident("a second engine shares the model's weights and their cache. Load it again")
    placement = settings.placed(first.placement, first.stacks[0])
    if placement.host_embedding != first.placement.host_embedding:
        raise _cannot_change("embedding_device")
    blueprint = first.blueprint.again()
    stacks = [blueprint.decoder]
    fill: Callable[[], None] = lambda: None  # noqa: E731
    draft = build_mtp(blueprint) if settings.speculate else None
    precision = first.precision
    choose_storage(precision, [*stacks, draft.decoder] if draft else stacks)
    if draft:
        if len(first.stacks) > 1:
            stacks.append(draft.decoder)
        elif first.seed is not None and placement.device.type != "meta":
            stacks = [*stacks, draft.decoder]
            fill = partial(_randomize, [draft.decoder], first.seed + 1)
        elif first.reopen and (plan := draft.plan(tensors := first.reopen())):
            choose_storage(precision, [draft.decoder], [plan], tensors)
            stacks = [*stacks, draft.decoder]
            fill = partial(_read_weights, [plan], tensors)
    shared = first.stacks[: len(stacks)]
    for stack, twin in zip(stacks, shared, strict=False):
        stack.weights.store_like(twin.weights)
    require_splittable(blueprint, stacks, settings.tensor_parallel)
    loaded = replace(
        first, blueprint=blueprint, stacks=stacks, placement=placement, lead=first.lead and first.lead.twin()
    )
    return _start(loaded, settings, fill, shared)


def _warn(notices: Sequence[str]) -> None:
    for notice in notices:
        _log.warning("%s", notice)


@plain_torch()
def _randomize(stacks: Sequence[Decoder], seed: int) -> None:
    for index, stack in enumerate(stacks):
        randomize(stack.weights.parameters, seed + index)


def _read_weights(plans: Sequence[LoadPlan], tensors: Tensors) -> None:
    console = Console(stderr=True)
    progress = Progress(console=console, transient=True, disable=not console.is_terminal)
    with plain_torch(), progress:
        task = progress.add_task("Loading", total=sum(math.prod(fill.shape) for plan in plans for fill in plan.fills))
        for plan in plans:
            transfer(plan, tensors, lambda count: progress.advance(task, count), READERS)


def stored_dtype(tensors: Tensors, plan: LoadPlan) -> torch.dtype:
    largest = max(plan.fills, key=lambda fill: math.prod(fill.shape))
    return DTYPES.get(dtype_name(FLOAT_TYPES.get(tensors.stored[largest.name].dtype, torch.bfloat16)), torch.float32)


def _text_settings(source: Source, blueprint: Blueprint, trust_remote_code: bool) -> TextSettings:
    tokenizer = source.tokenizer(trust_remote_code)
    scope = blueprint.scope
    ends = end_tokens(tokenizer, scope.outer, scope.inner, source.generation_config)
    return TextSettings(tokenizer, ends, checkpoint_defaults(source.generation_config))
