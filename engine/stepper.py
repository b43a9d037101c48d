"""One step: plan a batch, run it, and give each job its results. Only the step thread calls this."""

from collections.abc import Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor

from specloom.blocks.stack.decoder import Tap
from specloom.engine.execute.heartbeat import StepAbandoned
from specloom.engine.execute.kv_cache import KVCache
from specloom.engine.execute.recording import Recording
from specloom.engine.execute.runner import Runner
from specloom.engine.expert_streaming.stats import ExpertStats
from specloom.engine.expert_streaming.streaming import cache_of
from specloom.engine.jobs import Generation, Job, Results
from specloom.engine.sampling.draws import Draw, Drawer
from specloom.engine.schedule.scheduler import BatchPlan, Policy, Scheduler
from specloom.engine.schedule.sequence import Sequence
from specloom.engine.speculate.proposers import Progress, Proposer
from specloom.kernels.batch import Span

_NO_LOGITS = torch.empty(0, 0, device="cpu")


@dataclass
class Counts:
    """Since the engine started."""

    steps: int = 0
    generated: int = 0  # tokens
    guessed: int = 0  # draft tokens
    accepted: int = 0
    experts_after_prefill: ExpertStats | None = None  # when the latest step with a prompt in it ended


class Stepper:
    def __init__(self, runner: Runner, cache: KVCache, policy: Policy, proposer: Proposer | None) -> None:
        self.runner = runner
        self.cache = cache
        self.proposer = proposer
        self.scheduler = Scheduler(runner.bounds, policy)
        self.expert_cache = cache_of(runner.decoder)
        self.drawer = Drawer(runner.placement.backend, runner.placement.device)
        # A GPU runs a step by itself, so the text of the step before is written meanwhile. A CPU has no core to spare.
        self.writes_later = runner.placement.device.type == "cuda" and proposer is None
        self.counts = Counts()
        self.jobs: dict[Sequence, Job] = {}
        self.paused: set[Job] = set()
        self.halted = False  # set from another thread, it ends the step in progress
        self._batch: list[Job] = []

    def add(self, job: Job) -> None:
        if self.runner.decoder.cache_layout.both_ways:
            job.sequence.uncut = [range(len(job.sequence.tokens))]
        self.jobs[job.sequence] = job
        self.scheduler.add(job.sequence)

    def drop(self, job: Job) -> None:
        """Free its memory."""
        if self.jobs.pop(job.sequence, None):
            self.paused.discard(job)
            self.scheduler.remove(job.sequence, intact=job.error is None)

    def resume(self, job: Job) -> None:
        if job in self.paused:
            self.paused.remove(job)
            self.scheduler.resume(job.sequence)

    def reset(self) -> None:
        """Forget every job, and all that is cached."""
        self.jobs = {}
        self.paused = set()
        self._batch = []
        self.scheduler = Scheduler(self.runner.bounds, self.scheduler.policy)
        self.runner.heartbeat.clear()

    def step(self) -> list[Job]:
        """Returns the jobs that were in it. An error goes to the job at fault.

        What is raised is a fault of the scheduler itself, after which the caller must `reset`.
        """
        with self.runner.heartbeat.watching(self._unwanted):
            plan = self.scheduler.plan()
            assert plan.runs, "no sequence can run"
            self._batch = [self.jobs[sequence] for sequence, _ in plan.runs]
            try:
                progress = self._run(plan)
            except BaseException as error:
                self._recover(plan, error)
            else:
                self._advance(progress)
        jobs = self._batch
        self._batch = []
        return jobs

    def _unwanted(self) -> bool:
        return self.halted or all(job.interrupted for job in self._batch)

    def _run(self, plan: BatchPlan) -> list[Progress]:
        self.cache.copy(plan.copies)
        spans = [_with_inputs(span, job) for job, (_, span) in zip(self._batch, plan.runs, strict=True)]
        result = self.runner.run(spans, self._taps())
        progress = self._hand_out(plan, result)
        if self.proposer:
            self.proposer.propose(self.scheduler, progress, result.taps)
        return progress

    def _taps(self) -> Container[Tap]:
        """The intermediates that some job or the proposer wants."""
        wanted = frozenset(asker.taps for asker in (*self._batch, self.proposer) if asker and asker.taps)
        return _AnyOf(wanted) if wanted else ()

    def _hand_out(self, plan: BatchPlan, result: Recording) -> list[Progress]:
        """Each job consumes its own rows of the result, and the generations then draw their next tokens."""
        generations = [job for job in self._batch if isinstance(job, Generation)]
        for generation in generations:
            with _failing(generation):
                generation.write()
        lengths = [len(sequence.tokens) for sequence, _ in plan.runs]
        rows = list(accumulate((len(span.tokens) for _, span in plan.runs), initial=0))
        output = 0
        for job, (_, span), row in zip(self._batch, plan.runs, rows, strict=False):
            if (span.outputs or not job.sequence.needs_logits) and not job.done:
                taps = {tap: x[row : row + len(span.tokens)] for tap, x in result.taps.items()}
                logits = _NO_LOGITS if result.logits is None else result.logits[output : output + span.outputs]
                with _failing(job):
                    job.consume(Results(span.position + len(span.tokens) - span.outputs, logits, output, taps))
            output += span.outputs
        # There is one more round for each draft token that some job accepts.
        while result.logits is not None and (generations := [each for each in generations if each.wants_token]):
            self._draw(generations, result.logits)
        runs = zip(self._batch, plan.runs, rows, lengths, strict=False)
        return [self._progress(job, span, row, length) for job, (_, span), row, length in runs]

    def _draw(self, jobs: list[Generation], logits: Tensor) -> None:
        draws: dict[Generation, Draw] = {}
        for job in jobs:
            with _failing(job):
                draws[job] = job.next_draw()
        tokens = self.drawer.tokens(logits, list(draws.values())) if draws else []
        for job, token in zip(draws, tokens, strict=True):
            with _failing(job):
                job.add(token, self.writes_later)

    def _progress(self, job: Job, span: Span, row: int, length: int) -> Progress:
        """`length` is the one that its sequence had before this step."""
        sequence = job.sequence
        end = span.position + len(span.tokens)
        self.counts.generated += len(sequence.tokens) - length
        if sequence.draft:
            end = len(sequence.tokens) - 1
            self.counts.guessed += len(sequence.draft)
            self.counts.accepted += max(0, end - length)
            sequence.draft = []
        return Progress(sequence, span, row, end, decoding=len(sequence.tokens) > length and not job.done)

    def _advance(self, batch: list[Progress]) -> None:
        self.counts.steps += 1
        if self.expert_cache and any(progress.span.position < progress.sequence.prompt_length for progress in batch):
            self.counts.experts_after_prefill = self.expert_cache.stats
        for job, progress in zip(self._batch, batch, strict=True):
            if not job.error:
                self.scheduler.advance(job.sequence, progress.span, progress.end)
            if job.done:
                self.drop(job)
                continue
            if self.scheduler.outgrew_regime(job.sequence):
                self.scheduler.preempt(job.sequence)
            if job.backlogged:
                self.paused.add(job)
                self.scheduler.pause(job.sequence)

    def _recover(self, plan: BatchPlan, error: BaseException) -> None:
        """Recurrent state may be half updated, so the whole batch is recomputed: after a fault, one job at a time."""
        for sequence, span in reversed(plan.runs):
            job = self.jobs[sequence]
            if not isinstance(error, StepAbandoned) and not job.done:
                sequence.alone_until = min(span.position + len(span.tokens), len(sequence.tokens))
                if len(plan.runs) == 1:
                    job.fail(error)
            self.scheduler.preempt(sequence, intact=False)
            if job.done:
                self.drop(job)


def _with_inputs(span: Span, job: Job) -> Span:
    if job.given is None:
        return span
    return replace(span, inputs=job.given.inputs(span.position, span.position + len(span.tokens)))


@dataclass(frozen=True)
class _AnyOf:
    wanted: frozenset[Container[Tap]]

    def __contains__(self, tap: object) -> bool:
        return any(tap in taps for taps in self.wanted)


@contextmanager
def _failing(job: Job) -> Iterator[None]:
    """An error within goes to this job alone."""
    try:
        yield
    except Exception as error:
        job.fail(error)
