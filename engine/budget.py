"""Dividing one budget among weights, workspace, pages and slots, from the blocks' declarations alone."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from specloom.blocks.decoder import Decoder
from specloom.blocks.draft import DraftDecoder
from specloom.engine.cache import Cache, CacheCost
from specloom.engine.drafting import HIDDEN
from specloom.engine.placement import Placement, available_memory, dtype_name, in_units, table_bytes
from specloom.engine.prefixes import MAX_SNAPSHOTS, pages_for
from specloom.engine.runner import Runner
from specloom.engine.scheduler import MAX_OUTPUTS, MAX_SEQUENCES, pages_at_once
from specloom.engine.settings import Settings
from specloom.errors import ResourceError
from specloom.kernels.batch import Bounds, PageGroup, Shape

BATCH_TOKENS = (1024, 512, 256, 128, 64)
# The default budget: the weights, and this share of the memory that they leave. A host has other tenants.
SHARE = {"cpu": 0.6, "cuda": 0.85}
GPU_HEADROOM = 2**30  # bytes, for graphs and the matrix library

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

    @property
    def total(self) -> int:
        return self.weights + self.workspace + self.cost.total(self.bounds)


def weight_bytes(stacks: Sequence[Decoder], placement: Placement) -> int:
    """Those on the model's own device."""
    total = sum(stack.inventory.weight_bytes(placement.dtype) for stack in stacks)
    return total - placement.host_embedding * table_bytes(stacks[0], placement.dtype)


def plan_memory(stacks: Sequence[Decoder], placement: Placement, settings: Settings, loaded: int = 0) -> MemoryPlan:
    """Where the budget is too small, the least plan that would run. `loaded` bytes of weights are there already.

    It leaves the stacks' handles on the meta device.
    """
    dtype = torch.int8 if settings.kv_dtype == "int8" else placement.dtype
    weights, cost = weight_bytes(stacks, placement), CacheCost.of(stacks, dtype)
    context = settings.context(stacks[0].context)
    least = Bounds(stacks[0].vocabulary, context, dict.fromkeys(cost.pages, 1), 1)
    if placement.device.type == "meta":
        return MemoryPlan(0, weights, 0, cost, dtype, settings.max_batch_tokens or BATCH_TOKENS[0], least)

    budget = settings.memory
    if budget is None:
        room = available_memory(placement.device) + loaded
        spare = room - weights
        headroom = min(GPU_HEADROOM, spare // 2) if placement.device.type == "cuda" else 0
        budget = min(room, weights + min(spare - headroom, int(spare * SHARE[placement.device.type])))
    for stack in stacks:
        stack.inventory.allocate(placement.backend, placement.dtype, _META)
    Cache(stacks, least, dtype, _META)
    one = replace(least, pages={group: pages_at_once(group, context) for group in cost.pages})
    reserved = max(cost.total(least), min(cost.total(one), (budget - weights) // 2))
    for tokens in [settings.max_batch_tokens] if settings.max_batch_tokens else BATCH_TOKENS:
        workspace = _workspace(stacks, replace(placement, device=_META), least, tokens)
        if weights + workspace + reserved <= budget:
            break
    spare = budget - weights - workspace
    slots = _slots(cost, spare, settings)
    pages = _pages(cost, spare - slots * cost.slot, context, tokens)
    return MemoryPlan(budget, weights, workspace, cost, dtype, tokens, replace(least, pages=pages, slots=slots))


def shortfall(plan: MemoryPlan, placement: Placement, settings: Settings, loaded: int = 0) -> str | None:
    """Why the plan cannot be carried out."""
    if placement.device.type == "meta":
        return None
    needs = (
        f"its weights take {in_units(plan.weights)} in {dtype_name(placement.dtype)}, the workspace for "
        f"{plan.max_batch_tokens:,} tokens {in_units(plan.workspace)} and one sequence "
        f"{in_units(sum(plan.cost.pages.values()) + plan.cost.slot)} or more"
    )
    remedy = "--dtype bfloat16, which halves the weights, " * (placement.dtype == torch.float32)
    remedy += "a lower --max-batch-tokens, " * (plan.weights < plan.budget)
    remedy += "--embedding-device cpu for an untied head, " * (placement.device.type == "cuda")
    free = available_memory(placement.device) + loaded
    if settings.memory is not None and plan.total > plan.budget:
        return f"memory is {in_units(plan.budget)}, but {needs}. Use {remedy}a smaller model or a larger --memory."
    if plan.total > plan.budget or plan.weights > free:
        return (
            f"the model is too large for this machine's memory: {needs}, but {placement.device} has "
            f"{in_units(free)} free. Use {remedy}a smaller model or a larger machine."
        )
    if settings.memory is not None and plan.total > free:
        return f"memory is {in_units(plan.budget)}, but {placement.device} has {in_units(free)} free. Lower --memory."
    return None


def require_memory(stacks: Sequence[Decoder], placement: Placement, settings: Settings, loaded: int = 0) -> MemoryPlan:
    plan = plan_memory(stacks, placement, settings, loaded)
    if problem := shortfall(plan, placement, settings, loaded):
        raise ResourceError(problem)
    return plan


def _workspace(stacks: Sequence[Decoder], meta: Placement, bounds: Bounds, tokens: int) -> int:
    """That of the largest step, found by recording it."""
    shape = Shape(tokens, min(tokens, MAX_SEQUENCES), min(tokens, MAX_OUTPUTS), table_width=1)
    total = 0
    for stack in stacks:
        if isinstance(stack, DraftDecoder):
            total += stack.join.allocate(tokens, meta.activation_dtype, _META).nbytes
        runner = Runner(stack, meta, bounds)
        runner.trace(shape, [HIDDEN] if len(stacks) > 1 else ())
        total += runner.workspace.nbytes
    return total


def _slots(cost: CacheCost, spare: int, settings: Settings) -> int:
    if not cost.slot:
        return MAX_SEQUENCES
    wanted = MAX_SEQUENCES * (1 + settings.speculate) + MAX_SNAPSHOTS * settings.prefix_cache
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
