"""The first rank. Its engine is the ordinary one, with a runner that tells the followers each step to run."""

import os
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

import torch

from specloom import errors
from specloom.blocks.stack.decoder import Tap
from specloom.engine.execute.kv_cache import KVCache
from specloom.engine.execute.placement import Placement, available_memory, dtype_name
from specloom.engine.execute.recording import Recording
from specloom.engine.execute.runner import Runner
from specloom.engine.load.loaded import Loaded
from specloom.engine.load.memory import MemoryPlan
from specloom.engine.load.options import LoadOptions
from specloom.engine.parallel.follower import broadcast_inputs
from specloom.engine.parallel.followers import Followers, followers_for
from specloom.engine.parallel.orders import Recipe, SpanPacker, pack_plan
from specloom.kernels.batch import PageGroup, Span
from specloom.kernels.collectives import Ranks
from specloom.kernels.cpu.threads import thread_count

_numbers = count()


class Leader:
    """One engine, across all the ranks. The followers drop their parts of it after this is collected."""

    def __init__(
        self, followers: Followers, recipe: Recipe, device: torch.device, first: "Leader | None" = None
    ) -> None:
        self._first = first  # whose weights it shares, until it is loaded
        self.followers = followers
        self.recipe = recipe
        self.number = next(_numbers)
        self._device = device
        self.copies: list[tuple[PageGroup, int, int]] = []  # of pages: they go with the next step
        self.packer = SpanPacker()
        # torchrun sets the threads of its own ranks.
        self._threads = max(1, thread_count() // followers.link.size) if followers.processes else None
        weakref.finalize(self, followers.released.append, self.number)

    @staticmethod
    def start(loaded: Loaded, backend: str) -> "Leader":
        blueprint = loaded.blueprint
        placement = loaded.placement
        ranks = blueprint.builder.collective
        recipe = Recipe(
            spec=blueprint.spec.to_yaml(),
            config=dict(blueprint.scope.outer),
            origin=blueprint.scope.origin,
            format=blueprint.format,
            dtype=dtype_name(placement.dtype),
            backend=backend,
            quantize=dict(loaded.precision.formats),
            folder=os.getcwd(),
            source=loaded.path,
            revision=loaded.revision,
            seed=loaded.seed,
            adapter=[loaded.adapter.name, loaded.adapter.revision] if loaded.adapter else None,
        )
        followers = followers_for(ranks.size, placement.device)
        assert isinstance(ranks, Ranks)
        ranks.wire = followers.link.group(placement.device)
        return Leader(followers, recipe, placement.device)

    @staticmethod
    def behind(runner: Runner) -> "Leader":
        assert isinstance(runner, _Runner)
        return runner.leader

    def twin(self) -> "Leader":
        """For a second engine over the same weights."""
        return Leader(self.followers, self.recipe, self._device, self)

    def with_least_room(self, placement: Placement) -> Placement:
        """The memory plan is made once, for the rank that has the least."""
        link = self.followers.link
        with self.followers.ordering(do="measure", device=str(self._device)):
            answers = link.answers(available_memory(self._device, link.neighbours))
        return replace(placement, room=min(_successes(answers)))

    def factories(self) -> tuple[Callable[..., Runner], Callable[..., KVCache]]:
        return partial(_Runner, self), partial(_Cache, self)

    def load(
        self, own_part: Callable[[], None], stacks: int, shared: int, asked: LoadOptions, plan: MemoryPlan
    ) -> None:
        """Each rank reads its shard of so many `stacks`, of which the first `shared` have their weights already."""
        options: dict[str, Any] = {"speculate": asked.speculate, "cuda_graphs": asked.cuda_graphs}
        options |= {"embedding_device": asked.embedding_device if str(asked.embedding_device) == "cpu" else None}
        order = {"number": self.number, "recipe": vars(self.recipe), "device": str(self._device), "stacks": stacks}
        order |= {
            "options": options,
            "plan": pack_plan(plan),
            "twin": self._first and self._first.number,
            "shared": shared,
        }
        with self.followers.ordering(do="load", threads=self._threads, **order), self.own_threads():
            own_part()
            answers = self.followers.link.answers()
        self._first = None
        _successes(answers)

    @contextmanager
    def own_threads(self) -> Iterator[None]:
        """Ranks on one machine share its cores."""
        before = torch.get_num_threads()
        if self._threads in (None, before):
            yield
            return
        torch.set_num_threads(self._threads or before)
        try:
            yield
        finally:
            torch.set_num_threads(before)


class _Cache(KVCache):
    def __init__(self, leader: Leader, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.leader = leader

    def copy(self, copies: Iterable[tuple[PageGroup, int, int]]) -> None:
        copies = list(copies)
        self.leader.copies += copies
        super().copy(copies)


class _Runner(Runner):
    def __init__(self, leader: Leader, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.leader = leader

    @property
    def failure(self) -> str | None:
        return self.leader.followers.failure

    def run(self, spans: Sequence[Span], taps: Container[Tap] = ()) -> Recording:
        leader = self.leader
        device = self.placement.device
        copies = leader.copies
        leader.copies = []
        order = {"number": leader.number, "stack": type(self.decoder).__name__, "watched": bool(taps)}
        with leader.followers.ordering(do="step", copies=copies, spans=leader.packer.pack(spans), **order):
            with leader.own_threads():
                broadcast_inputs(self.decoder, spans, leader.followers.link.group(device))
                recording = super().run(spans, taps)
            if device.type == "cuda":  # an aborted collective leaves garbage, and only a later check can tell
                torch.cuda.current_stream(device).synchronize()
        return recording

    def _before_launch(self) -> None:
        self.heartbeat.beat(may_abandon=False)  # the followers would be left in the middle of the step


def _successes(answers: list[Any]) -> list[Any]:
    for rank, answer in enumerate(answers):
        if isinstance(answer, dict):
            raise getattr(errors, answer["error"], errors.ResourceError)(f"on rank {rank}: {answer['message']}")
    return answers
