"""Streaming a checkpoint into a converted one: the ordinary transfer, with a file in place of memory."""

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

from specloom.blocks.core.parameters import Parameter
from specloom.blocks.stack.decoder import Decoder
from specloom.engine.execute.placement import DTYPES, in_units
from specloom.engine.execute.torch_modes import plain_torch
from specloom.engine.load import tying
from specloom.engine.load.dtypes import declared_dtype, stored_dtype
from specloom.engine.load.opening import open_source
from specloom.engine.load.source import Source
from specloom.errors import CheckpointError, RequestError, ResourceError, SpecloomError
from specloom.registry.factory import Blueprint
from specloom.registry.mtp import build_mtp
from specloom.registry.untying import untied
from specloom.tools.convert.fingerprint import Fingerprint, checksum
from specloom.tools.convert.hub_shards import HubShards
from specloom.tools.convert.journal import Journal
from specloom.tools.convert.receipts import Receipts
from specloom.tools.convert.side_files import as_json, side_files
from specloom.tools.convert.verification import layout_digest, require_checksums, side_file_difference
from specloom.tools.convert.writing import Writer, WrongContents
from specloom.weights.mapping.plan import LoadPlan
from specloom.weights.quantize.precision import Precision, choose_storage
from specloom.weights.readers.converted import name_of
from specloom.weights.readers.converted_folder import RECORD, WEIGHTS, how_to_resume
from specloom.weights.tensors import FLOAT_TYPES, Tensors
from specloom.weights.text_files import user_path
from specloom.weights.transfer import transfer

SAVE_SECONDS = 2.0  # of work that a kill may undo, besides the tensor in hand

_OTHER_SETTINGS = "with another config, tokenizer, spec or version of specloom"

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
    plan: LoadPlan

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
    tokenizer: Any = None,
    adapter: str | None = None,
) -> Converted:
    """`arguments` are the source and flags of the command that would resume it."""
    precision = Precision.of(quantize)
    journal = Journal(user_path(target))
    try:
        if not target:
            raise RequestError("the target is empty. Name a folder.")
        journal.require_ours()
        opened = open_source(source, None, revision, trust_remote_code, adapter)
        blueprint = opened.blueprint(spec, overrides)
        with journal.claimed():
            return _Conversion(opened, blueprint, precision, journal, trust_remote_code, tokenizer).run(arguments)
    except OSError as error:
        resume = f" Nothing is lost. {how_to_resume(journal.folder)}" if os.path.isdir(journal.work) else ""
        raise ResourceError(f"{target} cannot be written: {error.strerror}.{resume}") from None


class _Conversion:
    def __init__(
        self,
        source: Source,
        blueprint: Blueprint,
        precision: Precision,
        journal: Journal,
        trust_remote_code: bool,
        tokenizer: Any,
    ) -> None:
        assert source.checkpoint
        self.name = source.name
        self.precision = precision
        self.journal = journal
        self.fingerprint = Fingerprint(source.checkpoint, source.adapter)
        self.receipts = Receipts(journal.receipts)
        self.shards = HubShards.of(source.checkpoint, journal.work / str(source.checkpoint.revision))
        if shards := self.shards:
            source = replace(source, layouts=lambda: iter([shards]))
        self.tensors, plan = source.match(blueprint)
        self.own_head = self._has_own_head(blueprint, plan)
        if self.own_head:
            blueprint = untied(blueprint)
            plan = blueprint.plan(self.tensors)
        self.blueprint = blueprint
        stacks = [blueprint.decoder]
        plans = [plan]
        try:
            if (draft := build_mtp(blueprint)) and (found := draft.plan(self.tensors)):
                stacks = [*stacks, draft.decoder]
                plans = [plan, found]
        except SpecloomError as error:
            _log.warning("The draft head is left out: %s", error)
        self.notices = choose_storage(precision, stacks, plans, self.tensors)
        if self.own_head:
            self.notices.append(tying.notice(source))
        dtype = declared_dtype(blueprint) or stored_dtype(self.tensors, plan)
        self.files = side_files(source, blueprint, dtype, trust_remote_code, tokenizer)
        self.writer = Writer(stacks, _exact_types(stacks, plans, self.tensors, dtype).__getitem__)
        self.tasks = _tasks(plans, self.tensors)
        self.order = self.writer.header + repr([task.names for task in self.tasks]).encode()

    def run(self, arguments: Sequence[str]) -> Converted:
        journal = self.journal
        console = Console(stderr=True)
        earlier = journal.state()
        plan = str(self.precision)
        if journal.finished and not earlier:
            raise journal.damaged(f"{RECORD} is missing or empty")
        if earlier and earlier.get("plan") != plan:
            raise self._differs(f"by the plan {earlier.get('plan')!r:.200}, not {plan!r}")
        if not journal.finished:
            self._require_room(earlier)
        for notice in self.notices:
            _log.warning("%s", notice)
        with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
            reading = partial(progress.advance, progress.add_task("Checking the source", total=self.fingerprint.size))
            record: dict[str, Any] = {"plan": plan, "source": self.fingerprint.take(reading)}
            record |= {"layout": layout_digest(self.order, self.files), "own_head": self.own_head}
            if earlier and (theirs := earlier.get("source")) != record["source"]:
                commit = theirs.get("commit") if isinstance(theirs, dict) else None
                hint = f" (it was --revision {commit!s:.40})" if commit else ""
                raise self._differs(f"of other weights: {self.name} has changed, or is another source{hint}")
            writes = not journal.finished
            if not writes:
                self._verify(earlier, progress)
            elif earlier and earlier.get("layout") != record["layout"]:
                raise self._differs(_OTHER_SETTINGS)
            else:
                self._write(record, arguments, self._resume(earlier, progress), progress)
                self._seal(record, progress)
        journal.finish()
        return Converted(plan, self.writer.size, writes)

    def _has_own_head(self, blueprint: Blueprint, plan: LoadPlan) -> bool:
        """An earlier run's answer spares fetching two shards again. `run` refuses a source that has changed since."""
        if self.shards and (earlier := self.journal.state()):
            return earlier.get("own_head") is True
        return tying.head_differs(blueprint, self.tensors, plan)

    def _resume(self, earlier: Mapping[str, Any], progress: Progress) -> int:
        """How many tasks need not be done again."""
        done = self._done(earlier)
        count = earlier.get("receipts")
        if done and type(count) is int and count > 0 and self._reads_back(count, progress):
            self.receipts.count = count
            return done
        if earlier.get("done"):
            _log.warning("What an earlier run wrote to %s does not verify, so it is written anew.", self.journal.folder)
        return 0

    def _reads_back(self, receipts: int, progress: Progress) -> bool:
        bar = progress.add_task("Verifying", total=self.writer.size)
        return self.receipts.match(self.journal.weights, receipts, partial(progress.advance, bar))

    def _write(self, record: dict[str, Any], arguments: Sequence[str], done: int, progress: Progress) -> None:
        journal = self.journal
        tasks = self.tasks

        def save() -> float:
            self.fingerprint.require_unchanged()
            journal.save(record | {"arguments": list(arguments), "done": done, "receipts": self.receipts.count})
            return time.monotonic()

        saved = save()
        for name, data in self.files.items():
            journal.put(journal.folder / name, data)
        bar = progress.add_task("Converting", total=sum(task.size for task in tasks))
        progress.advance(bar, sum(task.size for task in tasks[:done]))
        with self.writer.into(journal.weights, self.receipts):
            for task in tasks[done:]:
                transfer(task.plan, self.tensors, partial(progress.advance, bar))
                done += 1
                if self._moves_on(done) or time.monotonic() - saved >= SAVE_SECONDS:
                    self.writer.flush()
                    self.receipts.save()
                    saved = save()
                self._drop_spent_shards(done)

    def _seal(self, record: dict[str, Any], progress: Progress) -> None:
        """Writes the record, with the checksums by which a later run verifies the target."""
        journal = self.journal
        if not self._reads_back(self.receipts.count, progress):
            raise ResourceError(
                f"{journal.weights} does not read back as it was written. Check the disk. "
                f"{how_to_resume(journal.folder)}"
            )
        advance = partial(progress.advance, progress.add_task("Taking checksums", total=self.writer.size))
        paths = {name: journal.folder / name for name in self.files} | {WEIGHTS: journal.weights}
        checksums = {name: checksum(path, advance) for name, path in paths.items()}
        journal.put(journal.folder / RECORD, as_json(record | {"checksums": checksums}))

    def _verify(self, record: Mapping[str, Any], progress: Progress) -> None:
        journal = self.journal
        if "checksums" in record:
            bar = progress.add_task("Verifying", total=self.writer.size)
            require_checksums(journal, record["checksums"], partial(progress.advance, bar))
        if fault := side_file_difference(journal.folder, record, self.order, self.files, self.blueprint):
            cause = _OTHER_SETTINGS if "checksums" in record else f"that is damaged, or was made {_OTHER_SETTINGS}"
            raise self._differs(f"{cause}: {fault}")
        if "checksums" not in record:
            self._compare_weights(progress)

    def _compare_weights(self, progress: Progress) -> None:
        """Where there are no checksums, the weights are converted again, and compared with those in the target."""
        journal = self.journal
        bar = progress.add_task("Verifying", total=sum(task.size for task in self.tasks))
        try:
            with self.writer.against(journal.folder / WEIGHTS):
                for done, task in enumerate(self.tasks, 1):
                    transfer(task.plan, self.tensors, partial(progress.advance, bar))
                    self._drop_spent_shards(done)
        except WrongContents:
            raise journal.damaged(f"{WEIGHTS} does not hold the weights that {self.name} converts to") from None

    def _moves_on(self, done: int) -> bool:
        """Whether the task after the first `done` reads other files than the last of them."""
        return done == len(self.tasks) or self.tasks[done].files != self.tasks[done - 1].files

    def _drop_spent_shards(self, done: int) -> None:
        if self.shards and self._moves_on(done):
            self.shards.keep_only({name for later in self.tasks[done:] for name in later.files})

    def _done(self, earlier: Mapping[str, Any]) -> int:
        """How many tasks are safely in the file."""
        done = earlier.get("done")
        weights = self.journal.weights
        whole = weights.exists() and weights.stat().st_size == self.writer.size
        return done if whole and type(done) is int and 0 <= done <= len(self.tasks) else 0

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
        kind, resume = (
            ("a finished", "") if journal.finished else ("an unfinished", f"\n{how_to_resume(journal.folder)}")
        )
        return CheckpointError(
            f"{journal.folder} holds {kind} conversion {how}. To start anew, delete it or give another target.{resume}"
        )


def _tasks(plans: Sequence[LoadPlan], tensors: Tensors) -> list[_Task]:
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
    stacks: Sequence[Decoder], plans: Sequence[LoadPlan], tensors: Tensors, decoded: torch.dtype
) -> dict[Parameter, torch.dtype]:
    """The type that holds each parameter as the source has it. A matrix that must be decoded gets `decoded`."""
    types: dict[Parameter, torch.dtype] = {}
    for stack, plan in zip(stacks, plans, strict=True):
        owners = {name_of(p, stack): p.tied_to or p for p in stack.weights.parameters}  # a part may be a piece of one
        for fill in plan.fills:
            stored = FLOAT_TYPES.get(tensors.stored[fill.name].dtype, decoded)
            for owner in (owners[name_of(part, stack)] for part in fill.parts):
                same = types.get(owner, stored) == stored and stored in DTYPES.values()
                types[owner] = stored if same else torch.float32
    return types
