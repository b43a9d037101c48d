"""Experts that stay in their files, and pass through pools of slots as steps need them."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from specloom.blocks.core.weight_set import Mixture
from specloom.engine.expert_streaming.files import Staging, StoredExperts
from specloom.engine.expert_streaming.pools import ExpertPool
from specloom.engine.expert_streaming.read_ahead import ReadAhead
from specloom.engine.expert_streaming.slots import Places
from specloom.engine.expert_streaming.stats import ExpertStats
from specloom.kernels.batch import NONE


class ExpertCache:
    """What all the streamed blocks of a model have in common. Engines over the same weights take turns with it."""

    def __init__(self, nbytes: int, device: torch.device) -> None:
        self.nbytes = nbytes
        self.device = device
        self.counts = Counter(vars(ExpertStats()))
        self.read_ahead = ReadAhead()
        self.staging = list[Staging]()
        self.lock = threading.Lock()
        self._done = torch.cuda.Event() if device.type == "cuda" else None

    @property
    def stats(self) -> ExpertStats:
        return ExpertStats(**self.counts)

    @contextmanager
    def after_earlier_work(self) -> Iterator[None]:
        """On a GPU, another engine's stream may still be reading the slots."""
        if self._done is not None:
            self._done.synchronize()
        try:
            yield
        finally:
            if self._done is not None:
                self._done.record(torch.cuda.current_stream(self.device))


class CachedExperts:
    """The `ExpertSource` of one block. A GPU's `pool` has another `behind` it, in host memory."""

    stored: StoredExperts  # given once the checkpoint is open

    def __init__(
        self, cache: ExpertCache, mixture: Mixture, layer: int, pool: ExpertPool, behind: ExpertPool | None
    ) -> None:
        """`layer` tells it from the others in its pool."""
        self.cache = cache
        self._layer = layer
        self._pool = pool
        self._behind = behind
        self.up = pool.up
        self.down = pool.down
        self.following: CachedExperts | None = None
        self._table = torch.full((mixture.up.count,), NONE, dtype=torch.int32)
        self.slots = self._table.to(cache.device)
        self._guessed: Sequence[int] = ()
        # The block's own handles are those through which its parameters write.
        self._landing = landing = behind or pool
        for handle, stack in ((mixture.up, landing.up), (mixture.down, landing.down)):
            handle.segments = stack.segments
            handle.bias = stack.bias

    def serve(self, ids: Tensor, guesses: Tensor | None, one_pass: Callable[[], None]) -> None:
        recent = _latest_first(ids)
        table = self._table.numpy()
        with self.cache.lock, self.cache.after_earlier_work():
            if guesses is not None:
                self._prefetch(recent, _latest_first(guesses))
            counts = self.cache.counts
            fill = partial(self._fill, recent)
            misses = counts["misses"]
            for places in self._pool.slots.passes(self._layer, recent, recent, fill):
                table.fill(NONE)
                table[list(places)] = list(places.values())
                if self.slots is not self._table:
                    self.slots.copy_(self._table)
                one_pass()
            counts["hits"] += len(recent) - (counts["misses"] - misses)
            self._guessed = ()

    def _prefetch(self, needed: Sequence[int], guessed: Sequence[int]) -> None:
        """Its own misses go first, so that the disk has them all to work on at once."""
        if following := self.following:
            following._guessed = guessed
        if self.cache.read_ahead.skip_turn():
            return
        wanted = [self.stored.extents[expert] for expert in self._on_disk(needed)]
        if following:
            wanted += [following.stored.extents[expert] for expert in following._on_disk(guessed)]
        self.cache.read_ahead.want(wanted)

    def _on_disk(self, experts: Sequence[int]) -> list[int]:
        pools = {self._pool, self._landing}
        return [e for e in sorted(experts) if all(pool.slots.find(self._layer, e) is None for pool in pools)]

    def _fill(self, recent: Sequence[int], missing: Places) -> None:
        counts = self.cache.counts
        if self._behind is None:
            self._read(missing)
        else:
            counts["host_hits"] += sum(self._behind.slots.find(self._layer, e) is not None for e in missing)
            for places in self._behind.slots.passes(self._layer, missing, recent, self._read):
                for expert, slot in places.items():
                    self._pool.copy(missing[expert], self._behind, slot)
        counts["misses"] += len(missing)
        counts["foreseen"] += len(missing.keys() & self._guessed)

    def _read(self, missing: Places) -> None:
        self.cache.counts["bytes_read"] += self.stored.read(missing, self.cache.staging)


def _latest_first(ids: Tensor) -> list[int]:
    return list(dict.fromkeys(reversed(ids.flatten().tolist())))
