"""One step: plan it, run it, hand out its results, and mend what a failure leaves. For one thread at a time."""

from collections.abc import Container
from dataclasses import dataclass

from torch import Tensor

from specloom.blocks.stack.decoder import Tap
from specloom.engine.execute.kv_cache import KVCache
from specloom.engine.execute.runner import Runner
from specloom.engine.interrupts import Shield
from specloom.engine.jobs import Job, Results
from specloom.engine.schedule.scheduler import BatchPlan, Policy, Scheduler
from specloom.engine.schedule.sequence import Sequence
from specloom.engine.speculate.proposers import Progress, Proposer
from specloom.errors import RequestError


@dataclass(frozen=True)
class _AnyOf:
    wanted: frozenset[Container[Tap]]

    def __contains__(self, tap: object) -> bool:
        return any(tap in taps for taps in self.wanted)


@dataclass
class Counts:
    """Since the engine started."""

    steps: int = 0
    guessed: int = 0
    accepted: int = 0


class Stepper:
    def __init__(self, runner: Runner, cache: KVCache, policy: Policy, proposer: Proposer | None) -> None:
        self.runner = runner
        self.cache = cache
        self.proposer = proposer
        self.scheduler = Scheduler(runner.bounds, policy)
        self.counts = Counts()
        self._jobs: dict[Sequence, Job] = {}

    def add(self, job: Job) -> None:
        self._jobs[job.sequence] = job
        self.scheduler.add(job.sequence)

    def drop(self, job: Job) -> None:
        if self._jobs.pop(job.sequence, None):
            self.scheduler.remove(job.sequence, intact=job.error is None)
            if not job.done:  # another thread may still be waiting for it
                job.error = RequestError("the request was cancelled.")
                job.done = True

    def step(self, shield: Shield) -> None:
        """An error goes to the job at fault. Only an interrupt is raised."""
        try:
            self._step(shield)
        except Exception as error:  # from the scheduler itself, whose books can no longer be trusted
            for job in self._jobs.values():
                job.error = error
                job.done = True
            self.reset()

    def reset(self) -> None:
        """Forget every job, and all that is cached."""
        self._jobs = {}
        self.scheduler = Scheduler(self.runner.bounds, self.scheduler.policy)

    def _step(self, shield: Shield) -> None:
        if not self._jobs:
            return
        plan = self.scheduler.plan()
        assert plan.runs, "no sequence can run"
        try:
            batch = self._run(plan, shield)
        except BaseException as error:
            self._recover(plan, error)
            if isinstance(error, Exception):
                return
            raise
        self.counts.steps += 1
        for progress in batch:
            job = self._jobs[progress.sequence]
            if not job.error:
                self.scheduler.advance(job.sequence, progress.span, progress.end)
            if job.done:
                self.drop(job)
            elif self.scheduler.outgrew_regime(job.sequence):
                self.scheduler.restart(job.sequence)

    def _run(self, plan: BatchPlan, shield: Shield) -> list[Progress]:
        jobs = [self._jobs[sequence] for sequence, _ in plan.runs]
        wanted = frozenset(taps for asker in (*jobs, self.proposer) if asker and (taps := asker.taps))
        with shield.lifted():
            self.cache.copy(plan.copies)
            result = self.runner.run([span for _, span in plan.runs], _AnyOf(wanted) if wanted else ())
            best = _best(result.logits, plan.outputs)
        batch = []
        row = 0
        output = 0
        for job, (sequence, span) in zip(jobs, plan.runs, strict=True):
            end = span.position + len(span.tokens)
            length = len(sequence.tokens)
            if span.outputs and result.logits is not None:
                taps = {tap: x[row : row + len(span.tokens)] for tap, x in result.taps.items()}
                outputs = slice(output, output + span.outputs)
                try:
                    job.consume(Results(end - span.outputs, result.logits[outputs], best and best[outputs], taps))
                except Exception as error:
                    job.error = error
                    job.done = True
            if sequence.draft:
                end = len(sequence.tokens) - 1
                self.counts.guessed += len(sequence.draft)
                self.counts.accepted += max(0, end - length)
                sequence.draft = []
            batch.append(Progress(sequence, span, row, end, len(sequence.tokens) > length and not job.done))
            row = row + len(span.tokens)
            output = output + span.outputs
        if self.proposer:
            with shield.lifted():
                self.proposer.propose(self.scheduler, batch, result.taps)
        return batch

    def _recover(self, plan: BatchPlan, error: BaseException) -> None:
        """Recurrent state may be half updated, so the batch starts afresh: after an error, one at a time."""
        for sequence, span in reversed(plan.runs):
            job = self._jobs[sequence]
            if isinstance(error, Exception) and not job.done:
                sequence.alone_until = min(span.position + len(span.tokens), len(sequence.tokens))
                if len(plan.runs) == 1:
                    job.error = error
                    job.done = True
            self.scheduler.restart(sequence, intact=False)
            if job.done:
                self.drop(job)


def _best(logits: Tensor | None, rows: int) -> list[int] | None:
    """One transfer from an accelerator then serves every greedy request. None if some row is not finite."""
    if logits is None or logits.is_cpu:
        return None
    values, tokens = logits[:rows].max(1)
    best = tokens.masked_fill(~values.isfinite(), -1).tolist()
    return None if -1 in best else best
