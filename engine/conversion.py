"""Streaming a checkpoint into a converted one: the ordinary transfer, with a file in place of memory."""

import hashlib
import logging
import math
import os
import shutil
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from rich.console import Console
from rich.progress import Progress

from specloom.blocks.decoder import Decoder
from specloom.blocks.parameters import Parameter
from specloom.engine.companions import as_json, companions
from specloom.engine.loading import declared_dtype, stored_dtype
from specloom.engine.modes import plain_torch
from specloom.engine.placement import DTYPES, in_units
from specloom.engine.sources import Source, open_source
from specloom.errors import CheckpointError, RequestError, ResourceError, SpecloomError
from specloom.registry.draft import build_draft
from specloom.registry.factory import Blueprint
from specloom.weights.converted import name_of
from specloom.weights.fingerprint import Fingerprint
from specloom.weights.hub_shards import HubShards
from specloom.weights.journal import RECORD, Journal
from specloom.weights.plan import Plan
from specloom.weights.precision import Precision, choose_storage
from specloom.weights.tensors import FLOAT_TYPES, Tensors
from specloom.weights.text_files import user_path
from specloom.weights.transfer import transfer
from specloom.weights.writing import Writer

SAVE_SECONDS = 2.0  # of work that a kill may undo, besides the tensor in hand

_log = logging.getLogger("specloom.conversion")


@dataclass(frozen=True)
class Converted:
    plan: str
    file_bytes: int
    written: bool  # false where the target was complete already


@dataclass(frozen=True)
class _Task:
    """One stored tensor to copy, or two tied ones to compare."""

    files: tuple[str, ...]
    names: tuple[str, ...]
    plan: Plan

    @property
    def size(self) -> int:
        return sum(math.prod(fill.shape) for fill in self.plan.fills)


@plain_torch()
def convert(
    source: str | os.PathLike[str],
    target: str | os.PathLike[str],
    quantize: Any = None,
    spec: str | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    overrides: Mapping[str, Any] | None = None,
    arguments: Sequence[str] = (),
) -> Converted:
    """`arguments` are the source and flags of the command that would resume it."""
    precision, journal = Precision.of(quantize), Journal(user_path(target))
    try:
        if not target:
            raise RequestError("the target is empty. Name a folder.")
        journal.require_ours()
        opened = open_source(source, None, revision, trust_remote_code)
        blueprint = opened.blueprint(spec, overrides)
        with journal.claimed():
            return _Conversion(opened, blueprint, precision, journal, trust_remote_code).run(arguments)
    except OSError as error:
        resume = f" Nothing is lost. {journal.how_to_resume()}" if os.path.isdir(journal.work) else ""
        raise ResourceError(f"{target} cannot be written: {error.strerror}.{resume}") from None


class _Conversion:
    def __init__(
        self, source: Source, blueprint: Blueprint, precision: Precision, journal: Journal, trust_remote_code: bool
    ) -> None:
        assert source.checkpoint
        self.name, self.precision, self.journal = source.name, precision, journal
        self.fingerprint = Fingerprint(source.checkpoint)
        self.shards = HubShards.of(source.checkpoint, journal.work / str(source.checkpoint.revision))
        if shards := self.shards:
            source = replace(source, layouts=lambda: iter([shards]))
        self.tensors, plan = source.match(blueprint)
        stacks, plans = [blueprint.decoder], [plan]
        try:
            if (draft := build_draft(blueprint)) and (found := draft.plan(self.tensors)):
                stacks, plans = [*stacks, draft.decoder], [plan, found]
        except SpecloomError as error:
            _log.warning("The draft head is left out: %s", error)
        self.notices = choose_storage(precision, stacks, plans, self.tensors)
        dtype = declared_dtype(blueprint) or stored_dtype(self.tensors, plan)
        self.files = companions(source, blueprint, dtype, trust_remote_code)
        self.writer = Writer(stacks, _exact_types(stacks, plans, self.tensors, dtype).__getitem__)
        self.tasks = _tasks(plans, self.tensors)

    def run(self, arguments: Sequence[str]) -> Converted:
        journal, console = self.journal, Console(stderr=True)
        earlier, plan = journal.state(), str(self.precision)
        if earlier and earlier.get("plan") != plan:
            raise self._differs(f"by the plan {earlier.get('plan')!r:.200}, not {plan!r}")
        if not journal.finished:
            self._require_room(earlier)
        for notice in self.notices:
            _log.warning("%s", notice)
        with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
            reading = partial(progress.advance, progress.add_task("Checking the source", total=self.fingerprint.size))
            record = {"plan": plan, "source": self.fingerprint.take(reading), "layout": self._layout()}
            if earlier and (theirs := earlier.get("source")) != record["source"]:
                commit = theirs.get("commit") if isinstance(theirs, dict) else None
                hint = f" (it was --revision {commit!s:.40})" if commit else ""
                raise self._differs(f"of other weights: {self.name} has changed, or is another source{hint}")
            if earlier and earlier.get("layout") != record["layout"]:
                raise self._differs("with another config, tokenizer, spec or version of specloom")
            if writes := not journal.finished:
                self._write(record, arguments, self._done(earlier), progress)
        journal.finish()
        return Converted(plan, self.writer.size, writes)

    def _write(self, record: dict[str, Any], arguments: Sequence[str], done: int, progress: Progress) -> None:
        journal, tasks = self.journal, self.tasks

        def save() -> float:
            self.fingerprint.require_unchanged()
            journal.save(record | {"arguments": list(arguments), "done": done})
            return time.monotonic()

        saved = save()
        for name, data in (self.files | {RECORD: as_json(record)}).items():
            journal.put(journal.folder / name, data)
        bar = progress.add_task("Converting", total=sum(task.size for task in tasks))
        progress.advance(bar, sum(task.size for task in tasks[:done]))
        with self.writer.into(journal.weights):
            for task in tasks[done:]:
                transfer(task.plan, self.tensors, partial(progress.advance, bar))
                done += 1
                moves_on = done == len(tasks) or tasks[done].files != task.files
                if moves_on or time.monotonic() - saved >= SAVE_SECONDS:
                    self.writer.flush()
                    saved = save()
                if moves_on and self.shards:
                    self.shards.keep_only({name for later in tasks[done:] for name in later.files})

    def _done(self, earlier: Mapping[str, Any]) -> int:
        """How many tasks are safely in the file."""
        done, weights = earlier.get("done"), self.journal.weights
        whole = weights.exists() and weights.stat().st_size == self.writer.size
        return done if whole and type(done) is int and 0 <= done <= len(self.tasks) else 0

    def _layout(self) -> str:
        """A digest of all but the source's weights that decides what is written, and in what order."""
        digest = hashlib.sha256(self.writer.header + repr([task.names for task in self.tasks]).encode())
        for name, data in self.files.items():
            digest.update(os.fsencode(name) + data)
        return digest.hexdigest()

    def _require_room(self, earlier: Mapping[str, Any]) -> None:
        journal = self.journal
        shards = _most_at_once(self.tasks[self._done(earlier) :], self.shards.sizes) if self.shards else 0
        taken = sum(512 * path.stat().st_blocks for path in journal.work.rglob("*") if path.is_file())
        needed = max(0, self.writer.size + shards - taken) + sum(map(len, self.files.values()))
        if needed > (free := shutil.disk_usage(journal.folder).free):
            fetched = f", with {in_units(shards)} of shards at a time" if shards else ""
            raise ResourceError(
                f"{journal.folder} needs {in_units(needed)} of disk space{fetched}, but {in_units(free)} is free. "
                "Make room, or give a target on another disk."
            )

    def _differs(self, how: str) -> CheckpointError:
        journal = self.journal
        kind, resume = ("a finished", "") if journal.finished else ("an unfinished", f"\n{journal.how_to_resume()}")
        return CheckpointError(
            f"{journal.folder} holds {kind} conversion {how}. To start anew, delete it or give another target.{resume}"
        )


def _tasks(plans: Sequence[Plan], tensors: Tensors) -> list[_Task]:
    """In the order of the files that they read, so that each file is needed for one stretch."""
    tasks = []
    for plan in plans:
        pieces = [replace(plan, fills=[], copies=[pair]) for pair in plan.copies]
        for piece in pieces + [replace(plan, fills=[fill], copies=[]) for fill in plan.fills]:
            names = tuple(fill.name for fill in piece.fills or piece.copies[0])
            files = {extent.path.name for name in names for extent in tensors.stored[name].extents}
            tasks.append(_Task(tuple(sorted(files)), names, piece))
    return sorted(tasks, key=lambda task: task.files)


def _most_at_once(tasks: Sequence[_Task], sizes: Mapping[str, int]) -> int:
    """The most bytes of fetched shards, if each is kept from its first use to its last."""
    uses = list(dict.fromkeys(task.files for task in tasks))
    held = (set().union(*uses[: now + 1]) & set().union(*uses[now:]) for now in range(len(uses)))
    return max((sum(sizes.get(name, 0) for name in names) for names in held), default=0)


def _exact_types(
    stacks: Sequence[Decoder], plans: Sequence[Plan], tensors: Tensors, decoded: torch.dtype
) -> dict[Parameter, torch.dtype]:
    """The type that holds each parameter as the source has it. A matrix that must be decoded gets `decoded`."""
    types: dict[Parameter, torch.dtype] = {}
    for stack, plan in zip(stacks, plans, strict=True):
        owners = {name_of(p, stack): p.tied_to or p for p in stack.inventory.parameters}  # a part may be a piece of one
        for fill in plan.fills:
            stored = FLOAT_TYPES.get(tensors.stored[fill.name].dtype, decoded)
            for owner in (owners[name_of(part, stack)] for part in fill.parts):
                same = types.get(owner, stored) == stored and stored in DTYPES.values()
                types[owner] = stored if same else torch.float32
    return types
