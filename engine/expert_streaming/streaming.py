"""Expert streaming: sizing the cache, and putting it between a model's blocks and its files."""

import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch

from specloom.blocks.stack.decoder import Decoder
from specloom.engine.execute.placement import Placement, available_memory, in_units, out_of_memory
from specloom.engine.expert_streaming.cache import CachedExperts, ExpertCache
from specloom.engine.expert_streaming.files import StoredExperts
from specloom.engine.expert_streaming.pools import ExpertGroup, ExpertPool, groups_of
from specloom.engine.expert_streaming.read_ahead import ReadAhead
from specloom.engine.load.options import CacheSize, EngineOptions
from specloom.errors import RequestError
from specloom.forking import after_fork
from specloom.kernels.reference import ReferenceBackend
from specloom.weights.mapping.plan import Fill, LoadPlan
from specloom.weights.quantize.storage import packed_as
from specloom.weights.tensors import Tensors

BACKED_BY_HOST = ("cuda",)  # devices whose pools have others behind them, in host memory
HOST_SHARE = 0.5  # of the host's free memory, for the pools behind a GPU's
POOL_SLOTS = 1024  # about the most in one pool: sorting tokens by slot costs more with every slot

_HOST = torch.device("cpu")
_log = logging.getLogger("specloom.loading")


@dataclass(frozen=True)
class ExpertPlan:
    groups: Sequence[ExpertGroup]
    slots: Sequence[int]  # for each group

    @staticmethod
    def of(groups: Sequence[ExpertGroup], size: CacheSize) -> "ExpertPlan":
        """Every layer has the same share, and every group at least one slot, even where `size` is too small."""
        if size.per_layer:
            slots = [size.amount * len(group.mixtures) for group in groups]
        else:
            spare = max(0, size.amount - sum(group.expert_bytes for group in groups))
            one_each = sum(len(group.mixtures) * group.expert_bytes for group in groups)
            slots = [1 + spare * len(group.mixtures) // one_each for group in groups]
        if not size.per_layer and size.amount >= sum(group.experts * group.expert_bytes for group in groups):
            slots = [group.experts for group in groups]
        return ExpertPlan(groups, [min(count, group.experts) for group, count in zip(groups, slots, strict=True)])

    @property
    def nbytes(self) -> int:
        return sum(count * group.expert_bytes for group, count in zip(self.groups, self.slots, strict=True))

    @property
    def on_disk(self) -> int:
        """The bytes that all the experts would take in memory."""
        return sum(group.experts * group.expert_bytes for group in self.groups)

    @property
    def per_layer(self) -> float:
        return sum(self.slots) / sum(len(group.mixtures) for group in self.groups)

    def describe(self) -> str:
        total = sum(group.experts for group in self.groups)
        return f"{sum(self.slots):,} of {total:,} experts ({in_units(self.nbytes)} of {in_units(self.on_disk)})"

    def summary(self) -> dict[str, Any]:
        sizes = {"bytes": self.nbytes, "bytes_on_disk": self.on_disk}
        return {"experts": sum(self.slots), "per_layer": self.per_layer, **sizes, "text": self.describe()}


def least_cache(stacks: Sequence[Decoder], dtype: torch.dtype) -> ExpertPlan | None:
    """None for a model with no experts."""
    groups = groups_of([stack.weights for stack in stacks], dtype)
    return ExpertPlan(groups, [1] * len(groups)) if groups else None


def streamable(settings: EngineOptions, plans: Sequence[LoadPlan], tensors: Tensors) -> EngineOptions:
    """The settings, with streaming ruled out unless the weights are in files that can be read in pieces."""
    if all(tensors.stored[fill.name].extents for plan in plans for fill in plan.fills if fill.parts[0].stack):
        return settings
    return settings.resident(
        f"experts are streamed from safetensors or GGUF files, which {tensors.origin} is not. "
        "Save it as safetensors, or run specloom convert"
    )


def install(stacks: Sequence[Decoder], plan: ExpertPlan, placement: Placement) -> None:
    """Give each mixture a source."""
    cache = ExpertCache(plan.nbytes, placement.device)
    host = plan
    behind = placement.device.type in BACKED_BY_HOST
    after_fork(cache, _forget_other_threads)
    if behind:
        host = ExpertPlan.of(plan.groups, CacheSize(int(available_memory(_HOST) * HOST_SHARE)))
    with out_of_memory(placement.device, f"{in_units(plan.nbytes)} of experts", "a smaller expert_cache"):
        for whole, slots, host_slots in zip(plan.groups, plan.slots, host.slots, strict=True):
            for group, count in _pools(whole, slots):
                pool = ExpertPool(group, count, placement.backend, placement.dtype, placement.device)
                backing = None
                if behind:
                    share = max(1, host_slots * group.experts // whole.experts)
                    backing = ExpertPool(group, share, ReferenceBackend(), placement.dtype, _HOST)
                for layer, mixture in enumerate(group.mixtures):
                    mixture.source = CachedExperts(cache, mixture, layer, pool, backing)
    for stack in stacks:
        for source, following in pairwise(_sources(stack)):
            source.following = following


def _forget_other_threads(cache: ExpertCache) -> None:
    """The slots need no repair: one that is being written names no expert."""
    cache.lock = threading.Lock()
    cache.read_ahead = ReadAhead()


def set_prefetch(stacks: Sequence[Decoder], wanted: bool) -> None:
    for mixture in (mixture for stack in stacks for mixture in stack.weights.mixtures):
        mixture.prefetch = wanted and mixture.source is not None


@contextmanager
def rehearsal(stacks: Sequence[Decoder], plan: ExpertPlan | None, meta: Placement, prefetch: bool) -> Iterator[None]:
    """Within it, the stacks record the steps that they would under `plan`."""
    before = [(m, m.source, m.prefetch) for stack in stacks for m in stack.weights.mixtures]
    try:
        if plan:
            install(stacks, plan, meta)
        set_prefetch(stacks, prefetch)
        yield
    finally:
        for mixture, source, guessing in before:
            mixture.source = source
            mixture.prefetch = guessing


def leave_on_disk(stacks: Sequence[Decoder], plans: Sequence[LoadPlan], tensors: Tensors) -> list[LoadPlan]:
    """Hand the fills of streamed experts to their sources. Returns the plans of what is left to read now."""
    rest = []
    rounded = False
    for stack, plan in zip(stacks, plans, strict=True):
        fills: dict[object, list[Fill]] = {m.place: [] for m in stack.weights.mixtures if m.source}
        rest.append(replace(plan, fills=[]))
        for fill in plan.fills:
            fills.get(fill.parts[0].place, rest[-1].fills).append(fill)
        for mixture in stack.weights.mixtures:
            if isinstance(mixture.source, CachedExperts):
                mixture.source.stored = StoredExperts(own := fills[mixture.place], mixture.up.count, tensors)
                rounded |= any(part.scheme not in (None, packed_as(f, tensors)) for f in own for part in f.parts)
    if rounded:
        _log.warning("Each expert is quantised anew whenever it is read, which is slow. Run specloom convert first.")
    return rest


def announce(plan: ExpertPlan | None, settings: EngineOptions) -> None:
    if plan and settings.expert_cache == "auto":
        _log.warning(
            "The model does not fit in memory, so its experts stay on disk and pass through a cache of %s. "
            "Set its size with --expert-cache.",
            plan.describe(),
        )


def cache_of(stack: Decoder) -> ExpertCache | None:
    return next((source.cache for source in _sources(stack)), None)


def _sources(stack: Decoder) -> Iterator[CachedExperts]:
    return (mixture.source for mixture in stack.weights.mixtures if isinstance(mixture.source, CachedExperts))


def _pools(group: ExpertGroup, slots: int) -> Iterator[tuple[ExpertGroup, int]]:
    """Runs of the group's layers, each with its share of the slots."""
    layers = len(group.mixtures)
    count = min(layers, -(-slots // POOL_SLOTS))
    for first, end in pairwise(layers * index // count for index in range(count + 1)):
        yield replace(group, mixtures=group.mixtures[first:end]), slots * end // layers - slots * first // layers


def chosen_cache(least: ExpertPlan | None, size: CacheSize) -> ExpertPlan:
    """The cache that a caller asked for."""
    if least is None:
        raise RequestError("expert_cache is for a mixture of experts, and this model has none. Leave it out.")
    if not size.per_layer and size.amount < least.nbytes:
        what = "one expert" + " of each shape" * (len(least.groups) > 1)
        raise RequestError(
            f"expert_cache is {in_units(size.amount)}, but {what} takes {in_units(least.nbytes)}. "
            "Give a larger size, or a count of experts a layer."
        )
    return ExpertPlan.of(least.groups, size)
