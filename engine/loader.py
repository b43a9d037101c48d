"""`load` and `from_config`, and the one pipeline behind them. All that can be refused is, before a weight is read."""

import logging
import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from specloom.arguments import public
from specloom.engine.core import Engine
from specloom.engine.execute.torch_modes import plain_torch
from specloom.engine.load.assembly import allocate
from specloom.engine.load.memory import MemoryPlan, require_memory, weight_bytes
from specloom.engine.load.options import LoadOptions
from specloom.engine.load.origins import Matched, Origin, RandomWeights, SharedWeights, StoredWeights
from specloom.engine.load.sharding import require_splittable, unsplit_notices
from specloom.engine.load.tables import keep_tables_in_memory, tables_notice
from specloom.engine.model import Model, engine_of, loaded_of
from specloom.limits import within_limits
from specloom.registry.spec import SpecLike

if TYPE_CHECKING:  # it imports torch.distributed, which a single process need not wait for
    from specloom.engine.parallel.leader import Leader

_log = logging.getLogger("specloom.loading")


class Prepared(NamedTuple):
    model: Model  # it can already refuse a request
    fill: Callable[[], None]  # reads the weights, after which the model can run one


@public
def load(
    source: Any,
    dtype: str | torch.dtype = "auto",
    device: str | torch.device = "auto",
    backend: str = "auto",
    spec: SpecLike | None = None,
    *,
    config: Any = None,
    adapter: str | os.PathLike[str] | None = None,
    tokenizer: Any = None,
    mmproj: str | os.PathLike[str] | None = None,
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
    `adapter`, the folder or hub id of a PEFT LoRA, is merged into the weights. Given as `source`, it names its base.
    `tokenizer`, a folder, a hub id, a file or a transformers tokenizer, takes the place of the model's own.
    `mmproj` is the file of a GGUF model's vision tower, if that is not the one beside it.
    `quantize` is "int8", "int4", "fp8", "nvfp4", or a plan by role such as "experts=int4,default=int8".
    `memory`, such as "10GiB", bounds the weights, workspace and caches together. `kv_dtype="int8"`
    about halves the pages. `speculate` is the number of tokens to guess ahead of each step.
    `expert_cache`, a size or a count of experts a layer, leaves the experts on disk and caches that many;
    a model that would not fit gets one unasked, unless it is "off".
    `tensor_parallel` splits the model over so many processes, and `memory` then bounds each. Under torchrun they are
    its own, and on all but the first this call does not return: it serves the first until that ends, and exits.
    """
    model, fill = prepare(
        source,
        dtype=dtype,
        device=device,
        backend=backend,
        spec=spec,
        config=config,
        adapter=adapter,
        tokenizer=tokenizer,
        mmproj=mmproj,
        revision=revision,
        trust_remote_code=trust_remote_code,
        config_overrides=config_overrides,
        quantize=quantize,
        max_context=max_context,
        max_batch_tokens=max_batch_tokens,
        memory=memory,
        kv_dtype=kv_dtype,
        prefix_cache=prefix_cache,
        speculate=speculate,
        cuda_graphs=cuda_graphs,
        embedding_device=embedding_device,
        expert_cache=expert_cache,
        expert_prefetch=expert_prefetch,
        tensor_parallel=tensor_parallel,
    )
    fill()
    return model


@public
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
    """Build a model from a config alone: a dict, a path or a hub id. Off the meta device its weights are random.

    The other options are those of `load`, such as `revision` and `max_context`.
    """
    named = {"dtype": dtype, "backend": backend, "spec": spec, "config_overrides": config_overrides}
    checked = LoadOptions.of({**options, **named, "device": device, "quantize": quantize})
    model, fill = _run_stages(RandomWeights(config, seed, checked))
    if not checked.on_meta:
        fill()
    return model


def prepare(source: Any, **options: Any) -> Prepared:
    """`load` without its last stage, for a command that checks its request before it reads the weights."""
    if isinstance(source, Model):
        return _run_stages(SharedWeights(loaded_of(source), options), first=source)
    return _run_stages(StoredWeights(source, LoadOptions.of(options)))


@plain_torch()
def _run_stages(origin: Origin, first: Model | None = None) -> Prepared:
    """`first` is the model whose weights and ranks a second engine shares."""
    _join_launched_ranks(origin.options)
    resolved = origin.resolve()
    matched = origin.match(resolved)
    for notice in matched.notices:
        _log.warning("%s", notice)
    leader = _start_ranks(matched, first)
    memory = _plan_memory(matched, leader)
    engine = _start_engine(matched, memory, leader)
    fill = matched.fill
    if leader:
        fill = partial(leader.load, fill, len(matched.loaded.stacks), len(matched.shared), matched.options, memory)
    return Prepared(Model(matched.loaded, engine), fill)


def _join_launched_ranks(options: LoadOptions) -> None:
    """Under torchrun, every rank but the first stays in here, and follows the first."""
    if options.tensor_parallel > 1 and not options.on_meta:
        from specloom.engine.parallel.followers import join

        join(options.tensor_parallel)


def _start_ranks(matched: Matched, first: Model | None) -> "Leader | None":
    """None for a model in one process. The other ranks have nothing loaded yet."""
    loaded = matched.loaded
    ranks = loaded.blueprint.ranks
    require_splittable(loaded.blueprint, loaded.stacks, ranks)
    if first is None:
        for notice in unsplit_notices(loaded.stacks, ranks):
            _log.warning("%s", notice)
    if ranks == 1 or matched.options.on_meta:
        return None
    from specloom.engine.parallel.leader import Leader

    if first is None:
        return Leader.start(loaded, matched.options.backend)
    return Leader.behind(engine_of(first).runner).twin()


def _plan_memory(matched: Matched, leader: "Leader | None") -> MemoryPlan:
    placement = matched.loaded.placement
    if leader:
        placement = leader.with_least_room(placement)
    present = weight_bytes(matched.shared, placement) if matched.shared else 0
    if matched.loaded.seed is not None:  # random weights are in no file
        keep_tables_in_memory(matched.loaded.stacks)
    plan = require_memory(matched.loaded.stacks, placement, matched.options, present)
    if plan.tables:
        _log.warning("%s", tables_notice(plan.tables))
    if plan.experts and matched.options.expert_cache == "auto":
        _log.warning(
            "The model does not fit in memory, so its experts stay on disk and pass through a cache of %s. "
            "Set its size with --expert-cache.",
            plan.experts.describe(),
        )
    return plan


def _start_engine(matched: Matched, memory: MemoryPlan, leader: "Leader | None") -> Engine:
    loaded = matched.loaded
    factories = leader.factories() if leader else ()
    stepper = allocate(loaded.stacks, loaded.placement, matched.options, memory, matched.shared, *factories)
    with within_limits("the engine's thread", "a smaller memory"):
        return Engine(stepper)
