"""A rank other than the first. It decides nothing: it loads its shard, and replays the leader's steps."""

import os
import select
import shutil
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, NoReturn

import torch

from specloom.blocks.stack.decoder import Decoder
from specloom.blocks.stack.mtp import MtpDecoder
from specloom.engine.execute.kv_cache import KVCache
from specloom.engine.execute.placement import DTYPES, Placement, available_memory, choose_backend, choose_device
from specloom.engine.execute.runner import Runner
from specloom.engine.execute.torch_modes import plain_torch
from specloom.engine.load.assembly import allocate
from specloom.engine.load.opening import open_source
from specloom.engine.load.options import LoadOptions
from specloom.engine.parallel.link import Link, Lost, ProcessGroup
from specloom.engine.parallel.orders import Recipe, SpanUnpacker, unpack_plan
from specloom.engine.parallel.processes import READY, local_link
from specloom.engine.speculate.proposers import HIDDEN, MtpProposer
from specloom.errors import SpecloomError
from specloom.kernels.batch import Span
from specloom.kernels.collectives import Ranks
from specloom.registry.factory import build
from specloom.registry.mtp import build_mtp
from specloom.registry.spec import Spec, load_spec
from specloom.weights.adapters.files import Adapter
from specloom.weights.quantize.precision import Precision, choose_storage
from specloom.weights.readers.checkpoint import Checkpoint
from specloom.weights.transfer import randomize, transfer

# The leader keeps the taps. Here they matter only in that, with any, the last layer computes every row.
_WATCHED = frozenset([HIDDEN])


@dataclass(frozen=True)
class _Part:
    """This rank's part of an engine."""

    stacks: Sequence[Decoder]
    runners: dict[str, Runner]  # by the class of their stack
    cache: KVCache
    unpacker: SpanUnpacker = field(default_factory=SpanUnpacker)


class Follower:
    def __init__(self, link: Link, local_rank: int) -> None:
        self._link = link
        self._local_rank = local_rank
        self._parts: dict[int, _Part] = {}

    @plain_torch()
    def follow(self) -> None:
        """Until it is dismissed. A step that fails is raised, since the ranks are then out of step."""
        tasks: dict[str, Callable[..., Any]] = {"load": self._load, "measure": self._measure}
        while (order := self._link.listen())["do"] != "leave":
            for number in order.pop("released"):
                self._parts.pop(number, None)
            if (task := order.pop("do")) == "step":
                self._step(**order)
                continue
            try:
                answer = tasks[task](**order)
            except Exception as error:
                if not isinstance(error, SpecloomError):
                    traceback.print_exc()
                answer = {"error": type(error).__name__, "message": str(error).encode()[:650].decode(errors="ignore")}
            self._link.answers(answer)

    def _device(self, leaders: str) -> torch.device:
        device = torch.device(leaders)
        if device.type == "cuda":
            device = choose_device(f"cuda:{device.index + self._local_rank}", "auto")
            torch.cuda.set_device(device)
        return device

    def _measure(self, device: str) -> int:
        return available_memory(self._device(device), self._link.neighbours)

    def _load(
        self,
        number: int,
        recipe: dict[str, Any],
        device: str,
        stacks: int,
        options: dict[str, Any],
        plan: list[Any],
        twin: int | None,
        shared: int,
        threads: int | None,
    ) -> None:
        how = Recipe(**recipe)
        where = self._device(device)
        settings = LoadOptions.of(options)
        if threads:
            torch.set_num_threads(threads)
        with suppress(OSError):  # another machine may not have it
            os.chdir(how.folder)
        ranks = Ranks(self._link.rank, self._link.size)
        ranks.wire = self._link.group(where)
        blueprint = build(_spec(how.spec), how.config, how.origin, how.format, ranks)
        draft = build_mtp(blueprint) if stacks > 1 else None
        own = [blueprint.decoder, *([draft.decoder] if draft else [])]
        twins = [] if twin is None else self._parts[twin].stacks[:shared]
        for stack, loaded in zip(own, twins, strict=False):
            stack.weights.store_like(loaded.weights)

        tensors = None
        plans = []
        if own[shared:] and how.source is not None:
            adapter = Adapter(Checkpoint(*how.adapter)) if how.adapter else None
            source = open_source(how.source, revision=how.revision, adapter=adapter)
            tensors, main = source.match(blueprint)
            plans = [found for found in (main, draft and draft.plan(tensors)) if found][shared:]
        if own[shared:]:
            choose_storage(Precision(how.quantize), own[shared:], plans, tensors)
        placement = settings.placed(Placement(DTYPES[how.dtype], where, choose_backend(how.backend, where)), own[0])
        stepper = allocate(own, placement, settings, unpack_plan(plan, own), twins)
        for index in range(shared, len(own)):
            if tensors:
                transfer(plans[index - shared], tensors, lambda _: None)
            else:
                randomize(own[index].weights.parameters, (how.seed or 0) + index)
        runners = [stepper.runner, *([stepper.proposer.runner] if isinstance(stepper.proposer, MtpProposer) else [])]
        self._parts[number] = _Part(own, {type(runner.decoder).__name__: runner for runner in runners}, stepper.cache)

    def _step(self, number: int, stack: str, watched: bool, copies: list[Any], spans: list[Any]) -> None:
        part = self._parts[number]
        batch = part.unpacker.unpack(spans)
        runner = part.runners[stack]
        part.cache.copy(copies)
        broadcast_inputs(runner.decoder, batch, self._link.group(runner.placement.device))
        runner.run(batch, _WATCHED if watched else ())
        if runner.placement.device.type == "cuda":  # so that a fault ends this rank now
            torch.cuda.synchronize(runner.placement.device)


def broadcast_inputs(stack: Decoder, spans: Sequence[Span], group: ProcessGroup) -> None:
    """A draft takes rows that the leader has picked, besides its tokens."""
    if isinstance(stack, MtpDecoder):
        group.broadcast(stack.join.hidden.data[: sum(len(span.tokens) for span in spans)])


@lru_cache(4)
def _spec(text: str) -> Spec:
    with tempfile.TemporaryDirectory(prefix="specloom-") as folder:
        (path := Path(folder) / "spec.yaml").write_text(text, encoding="utf-8")
        return load_spec(path)


def _main(folder: str, rank: int, size: int, leader: int) -> NoReturn:
    def leave(status: int) -> NoReturn:
        shutil.rmtree(folder, ignore_errors=True)
        sys.stderr.flush()
        os._exit(status)

    def outlive_no_leader() -> None:
        # Its pipe closes with it, unless a fork of it holds the pipe too.
        while not select.select([0], [], [], 2)[0] and os.getppid() == leader:
            pass
        leave(0)

    threading.Thread(target=outlive_no_leader, daemon=True).start()
    pipe = os.dup(1)  # it stays open for as long as this process lives
    os.dup2(2, 1)
    try:
        os.write(pipe, READY)
        Follower(local_link(folder, rank, size), rank).follow()
    except (Lost, BrokenPipeError):
        # The leader ends this process, once it has seen which rank went first.
        threading.Event().wait(2)
    except BaseException:
        traceback.print_exc()
    leave(1)


if __name__ == "__main__":
    _main(sys.argv[1], *map(int, sys.argv[2:]))
