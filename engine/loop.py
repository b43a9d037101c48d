"""The loop that joins scheduler, runner and jobs. Whichever caller is waiting turns it."""

import threading
from collections import deque
from collections.abc import Callable, Container, Iterator
from collections.abc import Sequence as Listed
from contextlib import contextmanager
from dataclasses import dataclass

from specloom.blocks.decoder import Tap
from specloom.engine.jobs import Job
from specloom.engine.modes import plain_torch
from specloom.engine.runner import Runner
from specloom.engine.scheduler import Scheduler, Sequence


@dataclass(frozen=True)
class _AnyOf:
    wanted: frozenset[Container[Tap]]

    def __contains__(self, tap: object) -> bool:
        return any(tap in taps for taps in self.wanted)


class Engine:
    def __init__(self, runner: Runner, max_batch_tokens: int) -> None:
        self.runner = runner
        self.scheduler = Scheduler(runner.bounds, max_batch_tokens)
        self._jobs: dict[Sequence, Job] = {}
        self._lock = threading.Lock()
        # Jobs join and leave through queues: the collector may close a stream in the middle of a step.
        self._arrived: deque[Job] = deque()
        self._left: deque[Job] = deque()

    @contextmanager
    def running(self, jobs: Listed[Job]) -> Iterator[None]:
        """However it is left, the jobs' memory is freed."""
        self._arrived.extend(job for job in jobs if not job.done)
        try:
            yield
        finally:
            self._left.extend(jobs)
            if self._lock.acquire(blocking=False):
                try:
                    self._settle()
                finally:
                    self._lock.release()

    def run(self, jobs: Listed[Job]) -> None:
        with self.running(jobs):
            for job in jobs:
                self.wait(job)

    def wait(self, job: Job, ready: Callable[[], object] = bool) -> None:
        """Run steps until `job` is done, or `ready` says that its caller has enough."""
        while not (job.done or ready()):
            with self._lock, plain_torch():
                if not (job.done or ready()):
                    self._settle()
                    self._step()
        if job.error:
            raise job.error

    def _settle(self) -> None:
        leaving = len(self._left)  # counted first, so that none is seen to leave before it has arrived
        while self._arrived:
            job = self._arrived.popleft()
            self._jobs[job.sequence] = job
            self.scheduler.add(job.sequence)
        for _ in range(leaving):
            self._drop(self._left.popleft())

    def _drop(self, job: Job) -> None:
        if self._jobs.pop(job.sequence, None):
            self.scheduler.remove(job.sequence)

    def _step(self) -> None:
        batch = self.scheduler.plan()
        jobs = [self._jobs[sequence] for sequence, _ in batch]
        try:
            result = self.runner.run([span for _, span in batch], _AnyOf(frozenset(job.taps for job in jobs)))
            row = output = 0
            for job, (sequence, span) in zip(jobs, batch, strict=True):
                self.scheduler.advance(sequence, span)
                taps = {tap: x[row : row + len(span.tokens)] for tap, x in result.taps.items()}
                logits = result.logits[output : output + span.outputs] if result.logits is not None else None
                row, output = row + len(span.tokens), output + span.outputs
                try:
                    job.consume(span.position, logits if span.outputs else None, taps)
                except Exception as error:
                    job.error, job.done = error, True
                if job.done:
                    self._drop(job)
                elif any(span.horizon <= n < len(sequence.tokens) for n in self.runner.decoder.inventory.thresholds):
                    self.scheduler.restart(sequence)  # it has entered another rotary regime
        except BaseException:
            # Recurrent state may be half updated, so the batch's other callers start afresh.
            for job in reversed(jobs):
                if not job.done:
                    self.scheduler.restart(job.sequence)
            raise
