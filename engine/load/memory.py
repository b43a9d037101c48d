"""Dividing one budget among weights, workspace, pages and slots, from the blocks' declarations alone."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch

from specloom.blocks.core.blame import is_plug_in
from specloom.blocks.stack.decoder import Decoder
from specloom.blocks.stack.mtp import MtpDecoder
from specloom.engine.execute.kv_cache import CacheCost, KVCache
from specloom.engine.execute.placement import (
    Placement,
    available_memory,
    binding_limit,
    dtype_name,
    in_units,
    table_bytes,
)
from specloom.engine.execute.runner import Runner
from specloom.engine.expert_streaming.sizing import CacheSize, ExpertPlan, chosen_cache, least_cache
from specloom.engine.expert_streaming.streaming import cache_of, install, set_prefetch
from specloom.engine.load.options import LoadOptions
from specloom.engine.load.tables import on_disk, streamable_bytes
from specloom.engine.schedule.cache_manager import pages_at_once
from specloom.engine.schedule.prefix_cache import MAX_SNAPSHOTS, pages_for
from specloom.engine.schedule.scheduler import MAX_OUTPUTS, MAX_SEQUENCES
from specloom.engine.speculate.proposers import HIDDEN
from specloom.errors import ResourceError
from specloom.kernels.batch import Bounds, PageGroup, Shape

BATCH_TOKENS = (1024, 512, 256, 128, 64)
STREAMING_TOKENS = (4096, 2048)  # a long step reads nearly every expert, so steps should be few
STREAMING_CONTEXT = 8192  # tokens that get room before experts do, unless max_context says otherwise
# The default budget: the weights, and this share of the memory that they leave. A host has other tenants.
SHARE = {"cpu": 0.6, "cuda": 0.85}
GPU_HEADROOM = 2**30  # bytes, for graphs and the matrix library
PROCESS_BYTES = 2**30  # the interpreter, its libraries, the tokenizer, scratch and reading: a cache would take it all
LARGE_TABLES = 2**28  # bytes: larger ones stay on disk even where they would fit, and the system caches their rows

_META = torch.device("meta")


@dataclass(frozen=True)
class MemoryPlan:
    """Sizes are in bytes."""

    budget: int
    weights: int
    workspace: int
    cost: CacheCost
    page_dtype: torch.dtype
    max_batch_tokens: int
    bounds: Bounds
    experts: ExpertPlan | None = None  # where they are streamed, and so not among the weights
    reserve: int = 0  # for the rest of the process
    tables: int = 0  # those that stay on disk, and so are not among the weights

    @property
    def resident(self) -> int:
        """The weights that are in memory at one time."""
        return self.weights + (self.experts.nbytes if self.experts else 0)

    @property
    def total(self) -> int:
        return self.resident + self.reserve + self.workspace + self.cost.total(self.bounds)


def weight_bytes(stacks: Sequence[Decoder], placement: Placement) -> int:
    """Those on the model's own device. Of experts that are streamed already, that is their cache."""
    total = sum(stack.weights.resident().nbytes(placement.dtype) for stack in stacks)
    total += sum(cache.nbytes for cache in set(map(cache_of, stacks)) if cache)
    if placement.host_embedding:
        total -= table_bytes(stacks[0], placement.dtype)
    return total


def plan_memory(stacks: Sequence[Decoder], placement: Placement, options: LoadOptions, loaded: int = 0) -> MemoryPlan:
    """Where the budget is too small, the least plan that would run. `loaded` bytes of weights are there already."""
    tables = streamable_bytes(stacks, placement.dtype)
    if tables <= LARGE_TABLES:
        plan = _plan_experts(stacks, placement, options, loaded)
        # A table is the cheapest thing to leave on disk, so it gives way to experts and to the KV cache.
        roomy = not plan.experts and plan.total <= plan.budget and plan.weights + 3 * tables <= plan.budget
        if not tables or roomy or placement.device.type == "meta":
            return plan
    with on_disk(stacks):
        return replace(_plan_experts(stacks, placement, options, loaded), tables=tables)


def _plan_experts(stacks: Sequence[Decoder], placement: Placement, options: LoadOptions, loaded: int) -> MemoryPlan:
    least = None if options.expert_cache == "off" else least_cache(stacks, placement.dtype)
    if isinstance(options.expert_cache, CacheSize):
        return _plan(stacks, placement, options, loaded, chosen_cache(least, options.expert_cache))
    if least is None or placement.device.type == "meta":
        return _plan(stacks, placement, options, loaded, None)
    free = _free(placement) + loaded
    if weight_bytes(stacks, placement) < min(free, options.memory or free):
        plan = _plan(stacks, placement, options, loaded, None)
        if plan.total <= plan.budget:
            return plan
    return _plan(stacks, placement, options, loaded, least)


def _plan(
    stacks: Sequence[Decoder], placement: Placement, options: LoadOptions, loaded: int, experts: ExpertPlan | None
) -> MemoryPlan:
    """Unless the options give the size of the `experts`' cache, it grows to take what the rest leaves."""
    dtype = torch.int8 if options.kv_dtype == "int8" else placement.dtype
    weights = weight_bytes(stacks, placement) - (experts.on_disk if experts else 0)
    cost = CacheCost.of(stacks, dtype)
    context = options.context(stacks[0].context)
    least = Bounds(stacks[0].vocabulary, context, dict.fromkeys(cost.pages, 1), 1)
    plan = MemoryPlan(0, weights, 0, cost, dtype, options.max_batch_tokens or BATCH_TOKENS[0], least, experts)
    if placement.device.type == "meta":
        _check_plug_ins(stacks, placement, plan, options.expert_prefetch)
        return plan

    budget = options.memory or _default_budget(plan.resident, placement, loaded)
    spare = budget - plan.resident
    reserve = 0
    if experts and options.memory and placement.device.type == "cpu":
        reserve = max(0, min(PROCESS_BYTES, (spare - cost.total(least)) // 3))
        spare -= reserve
    meta = replace(placement, device=_META)
    reserved = max(cost.total(least), min(_one_sequence(plan, context), spare // 2))
    with _allocated_on_meta(stacks, meta, plan, options.expert_prefetch):
        sizes = _batch_sizes(options, context, streams=bool(experts or cache_of(stacks[0])))
        for tokens in sizes if reserved < spare else sizes[-1:]:
            workspace = _workspace(stacks, meta, least, tokens)
            if workspace + reserved <= spare and (tokens <= BATCH_TOKENS[0] or workspace <= spare // 4):
                break
    lacking = min(reserve, max(0, workspace + cost.total(least) - spare))  # the reserve is never why a plan fails
    spare = spare - workspace + lacking
    reserve = reserve - lacking
    if experts and options.expert_cache == "auto":
        grown = ExpertPlan.of(experts.groups, CacheSize(experts.nbytes + spare - _for_sequences(plan, options, spare)))
        spare = spare - (grown.nbytes - experts.nbytes)
        experts = grown
    slots = _slots(cost, spare, options)
    bounds = replace(least, pages=_pages(cost, spare - slots * cost.slot, context, tokens), slots=slots)
    return MemoryPlan(budget, weights, workspace, cost, dtype, tokens, bounds, experts, reserve)


def _check_plug_ins(stacks: Sequence[Decoder], meta: Placement, plan: MemoryPlan, prefetch: bool) -> None:
    """Tracing a step on the meta device reports the faults of a user's block."""
    groups = (group for stack in stacks for layer in stack.layers for group in layer.groups)
    if any(is_plug_in(type(sublayer.block)) for group in groups for sublayer in group):
        with _allocated_on_meta(stacks, meta, plan, prefetch):
            _workspace(stacks, meta, plan.bounds, tokens=2)


@contextmanager
def _allocated_on_meta(stacks: Sequence[Decoder], meta: Placement, plan: MemoryPlan, prefetch: bool) -> Iterator[None]:
    """Within it, the stacks can be traced as they would run under `plan`. Afterwards their handles are as before."""
    before = [(handle, dict(vars(handle))) for stack in stacks for handle in stack.handles()]
    try:
        for stack in stacks:
            stack.weights.allocate(meta.backend, meta.dtype, _META)
        KVCache(stacks, plan.bounds, plan.page_dtype, _META)
        if plan.experts:
            install(stacks, plan.experts, meta)
        set_prefetch(stacks, prefetch)
        yield
    finally:
        for handle, fields in before:
            handle.__dict__ = fields


def _free(placement: Placement) -> int:
    return available_memory(placement.device) if placement.room is None else placement.room


def _default_budget(weights: int, placement: Placement, loaded: int) -> int:
    room = _free(placement) + loaded
    device = placement.device
    spare = room - weights
    headroom = min(GPU_HEADROOM, spare // 2) if device.type == "cuda" else 0
    return min(room, weights + min(spare - headroom, int(spare * SHARE[device.type])))


def _batch_sizes(options: LoadOptions, context: int, streams: bool) -> Sequence[int]:
    if options.max_batch_tokens:
        return [options.max_batch_tokens]
    return [*(tokens for tokens in STREAMING_TOKENS if streams and tokens < 2 * context), *BATCH_TOKENS]


def _one_sequence(plan: MemoryPlan, length: int) -> int:
    return plan.cost.slot + sum(size * pages_at_once(group, length) for group, size in plan.cost.pages.items())


def _for_sequences(plan: MemoryPlan, options: LoadOptions, spare: int) -> int:
    """The bytes that pages and slots keep when the rest goes to experts."""
    one = _one_sequence(plan, options.max_context or min(plan.bounds.positions, STREAMING_CONTEXT))
    wanted = 2 * one if plan.cost.slot else one  # slots take up to half
    return max(plan.cost.total(plan.bounds), spare // 5, min(wanted, spare if options.max_context else spare // 2))


def shortfall(plan: MemoryPlan, placement: Placement, options: LoadOptions, loaded: int = 0) -> str | None:
    """Why the plan cannot be carried out."""
    if placement.device.type == "meta":
        return None
    weights = f"its weights take {in_units(plan.weights)} in {dtype_name(placement.dtype)}"
    if plan.experts:
        weights += f" without its experts, a cache of those {in_units(plan.experts.nbytes)}"
    needs = (
        f"{weights}, the workspace for "
        f"{plan.max_batch_tokens:,} tokens {in_units(plan.workspace)} and one sequence "
        f"{in_units(sum(plan.cost.pages.values()) + plan.cost.slot)} or more"
    )
    if options.tensor_parallel > 1:
        needs = f"on each of {options.tensor_parallel} ranks {needs}"
    remedy = "".join(f"{each}, " for each in _remedies(plan, placement, options))
    free = _free(placement) + loaded
    if options.memory is not None and plan.total > plan.budget:
        return f"memory is {in_units(plan.budget)}, but {needs}. Use {remedy}a smaller model or a larger --memory."
    if plan.total > min(plan.budget, free) and (limit := binding_limit(placement.device)):
        if options.memory is not None and plan.resident < free:
            return f"memory is {in_units(plan.budget)}, but {limit} leaves {in_units(free)}. Lower --memory."
        return (
            f"the model does not fit under {limit}, which leaves it {in_units(free)}: {needs}. "
            f"Use {remedy}a smaller model or a higher limit."
        )
    if plan.total > plan.budget or plan.resident > free:
        return (
            f"the model is too large for this machine's memory: {needs}, but {placement.device} has "
            f"{in_units(free)} free. Use {remedy}a smaller model or a larger machine."
        )
    if options.memory is not None and plan.total > free:
        return f"memory is {in_units(plan.budget)}, but {placement.device} has {in_units(free)} free. Lower --memory."
    return None


def _remedies(plan: MemoryPlan, placement: Placement, options: LoadOptions) -> Iterator[str]:
    if placement.dtype == torch.float32:
        yield "--dtype bfloat16, which halves the weights"
    if isinstance(options.expert_cache, CacheSize) and plan.weights < plan.budget:
        yield "a smaller --expert-cache"
    if plan.resident < plan.budget:
        yield "a lower --max-batch-tokens"
    if placement.device.type == "cuda":
        yield "--embedding-device cpu for an untied head"
        yield "more GPUs with --tensor-parallel"


def require_memory(
    stacks: Sequence[Decoder], placement: Placement, options: LoadOptions, loaded: int = 0
) -> MemoryPlan:
    plan = plan_memory(stacks, placement, options, loaded)
    if problem := shortfall(plan, placement, options, loaded):
        raise ResourceError(problem)
    return plan


def _workspace(stacks: Sequence[Decoder], meta: Placement, bounds: Bounds, tokens: int) -> int:
    """That of the largest step, found by recording it."""
    total = 0
    for stack in stacks:
        if isinstance(stack, MtpDecoder):
            total += stack.join.allocate(tokens, meta.activation_dtype, _META).nbytes
        runner = Runner(stack, meta, bounds)
        reserve_workspace(runner, stacks, tokens)
        total += runner.workspace.nbytes
    return total


def reserve_workspace(runner: Runner, stacks: Sequence[Decoder], tokens: int) -> None:
    largest = Shape(tokens, min(tokens, MAX_SEQUENCES), min(tokens, MAX_OUTPUTS), table_width=1)
    runner.reserve(largest, [HIDDEN] if len(stacks) > 1 else ())


def _slots(cost: CacheCost, spare: int, options: LoadOptions) -> int:
    if not cost.slot:
        return MAX_SEQUENCES
    wanted = MAX_SEQUENCES * (1 + options.speculate)
    if options.prefix_cache:
        wanted += MAX_SNAPSHOTS
    share = min(spare // 2, spare - sum(cost.pages.values())) if cost.pages else spare
    return max(1, min(wanted, share // cost.slot))


def _pages(cost: CacheCost, spare: int, context: int, batch_tokens: int) -> dict[PageGroup, int]:
    """Every group gets as many, unless windows can give some up so that one sequence reaches the context."""
    whole = pages_for(context)
    even = max(1, min(MAX_SEQUENCES * whole, spare // max(1, sum(cost.pages.values())), 2**31 - 1))
    windows = {group: size for group, size in cost.pages.items() if group is not None}
    if even >= whole or None not in cost.pages or not windows:
        return dict.fromkeys(cost.pages, even)
    counts = {group: min(even, pages_at_once(group + batch_tokens, context)) for group in windows}
    spare -= sum(counts[group] * size for group, size in windows.items())
    full = max(1, min(whole, spare // cost.pages[None]))
    extra = max(0, spare - full * cost.pages[None]) // sum(windows.values())
    return {group: full if group is None else counts[group] + extra for group in cost.pages}
