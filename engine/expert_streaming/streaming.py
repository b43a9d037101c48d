"""Putting the cache of experts between a model's blocks and its files."""

import logging
import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

import torch

from specloom.blocks.stack.decoder import Decoder
from specloom.engine.execute.placement import Placement, available_memory, in_units, out_of_memory
from specloom.engine.expert_streaming.cache import CachedExperts, ExpertCache
from specloom.engine.expert_streaming.files import StoredExperts
from specloom.engine.expert_streaming.pools import ExpertGroup, ExpertPool
from specloom.engine.expert_streaming.read_ahead import ReadAhead
from specloom.engine.expert_streaming.sizing import CacheSize, ExpertPlan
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
