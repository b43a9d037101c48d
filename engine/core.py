"""The engine: submit jobs, cancel them, and read its statistics, from any thread."""

import threading
import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from queue import SimpleQueue

import torch

from specloom.engine.jobs import Generation, Job, Piece
from specloom.engine.stats import EngineStats
from specloom.engine.step_thread import Listener, StepThread, Submission
from specloom.engine.stepper import Stepper

MAX_UNREAD = 8  # pieces by which a stream may run ahead of its reader


class Engine:
    """One background thread runs every step. It ends when the engine is collected."""

    def __init__(self, stepper: Stepper) -> None:
        self.stepper = stepper  # for diagnostics, while the engine is idle or `held`
        self.runner = stepper.runner
        self._thread = StepThread(stepper)
        weakref.finalize(self, self._thread.stop).atexit = False
        self._thread.start()

    def submit(self, jobs: Sequence[Job], listener: Listener | None = None) -> None:
        """After each step, the step thread calls `listener` with those of its jobs that took part."""
        submission = Submission(listener, threading.get_ident())
        pending = [job for job in jobs if not job.done]
        for job in pending:
            job.active = True
            self._thread.open[job] = submission
        self._thread.start()
        self._thread.send(partial(self._thread.add, pending, torch.get_num_threads()))

    def cancel(self, jobs: Sequence[Job]) -> None:
        """Returns at once. Their memory is freed when the step in progress ends."""
        # A stream that is left open ends here as Python exits, when this module's globals may be gone.
        thread = self._thread
        if open_jobs := [job for job in jobs if job.active]:
            thread.send(lambda: thread.drop(open_jobs))

    def resume(self, jobs: Sequence[Job]) -> None:
        """Call it after reading their pieces, since a job with too many unread ones is paused."""
        self._thread.start()
        self._thread.send(partial(self._thread.resume, list(jobs)))

    def stats(self) -> EngineStats:
        """It never waits for a step, so it answers even while one hangs."""
        return EngineStats.of(self.stepper)

    # The rest is built on those four, for callers that block.

    @contextmanager
    def running(self, jobs: Sequence[Job], listener: Listener | None = None) -> Iterator[None]:
        """However it is left, the jobs' memory is freed. This is the one place that handles Ctrl-C."""
        try:
            self.submit(jobs, listener)
            yield
        except KeyboardInterrupt:
            for job in jobs:
                job.interrupted = True
            raise
        finally:
            self.cancel(jobs)

    def run(self, jobs: Sequence[Job], listener: Listener | None = None) -> None:
        with self.running(jobs, listener):
            for job in jobs:
                self.wait(job)

    def wait(self, job: Job, ready: Callable[[], object] = bool) -> None:
        """Block until the job has ended or is `ready`. If it has failed, raise its error."""
        while job.active and not ready():
            self.resume([job])
            job.sleep()
        self._thread.halt_again()
        if job.error and not ready():
            raise job.error

    def stream(self, job: Generation) -> Generator[Piece, None, None]:
        """The job is submitted when the first piece is asked for."""
        job.max_unread = MAX_UNREAD
        with self.running([job]):
            while True:
                self.wait(job, lambda: job.pieces)
                piece = job.pieces.popleft()
                if piece.finish_reason:
                    break
                yield piece
            self.wait(job)
        yield piece

    @contextmanager
    def held(self) -> Iterator[Callable[[], None]]:
        """Within it, a step runs only when the function that it yields is called. The fuzzer and profiler use that."""
        try:
            self._call(self._thread.hold)
            yield partial(self._call, self._thread.step)
        finally:
            self._thread.send(self._thread.release)

    def _call(self, command: Callable[[], None]) -> None:
        """Returns once the step thread has carried it out, and every command before it."""
        finished: SimpleQueue[None] = SimpleQueue()
        self._thread.start()
        self._thread.send(command)
        self._thread.send(partial(finished.put, None))
        finished.get()
