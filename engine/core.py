"""Who runs the steps. A lone caller runs them itself; callers in several threads share one worker."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from collections.abc import Sequence as Listed
from contextlib import contextmanager, suppress
from weakref import WeakKeyDictionary

from specloom.engine.execute.torch_modes import plain_torch
from specloom.engine.interrupts import Shield
from specloom.engine.jobs import Job
from specloom.engine.schedule.scheduler import Scheduler
from specloom.engine.stepper import Stepper
from specloom.errors import RequestError
from specloom.forking import after_fork

LINGER = 0.1  # seconds for which the worker outlives its callers, since a stream leaves after each piece


class Engine:
    def __init__(self, stepper: Stepper) -> None:
        self.stepper = stepper
        self.runner = stepper.runner
        self._changed = threading.Condition()
        self._turn: int | None = None  # the thread that may use the stepper
        # Each thread that runs kernels gets its own team of threads, so steps should not hop between callers.
        self._worker: threading.Thread | None = None
        self._waiters: list[Callable[[], object]] = []
        # Jobs join and leave through queues: the collector may close a stream in the middle of a step.
        self._arrived: deque[Job] = deque()
        self._left: deque[Job] = deque()
        self._submitters: WeakKeyDictionary[Job, int] = WeakKeyDictionary()
        after_fork(self, Engine._forget_other_threads)

    @property
    def scheduler(self) -> Scheduler:
        return self.stepper.scheduler

    def submit(self, jobs: Listed[Job]) -> None:
        self._submitters.update(dict.fromkeys(jobs, threading.get_ident()))
        self._arrived.extend([job for job in jobs if not job.done])

    def cancel(self, jobs: Listed[Job]) -> None:
        """Free the jobs' memory: now, or when the step in progress ends."""
        with Shield(), self._changed:
            self._left.extend(jobs)
            if self._turn is None:
                self._turn = threading.get_ident()
                self._end_turn()

    @contextmanager
    def running(self, jobs: Listed[Job]) -> Iterator[None]:
        """However it is left, the jobs' memory is freed."""
        try:
            self.submit(jobs)
            yield
        finally:
            self.cancel(jobs)

    def run(self, jobs: Listed[Job]) -> None:
        with self.running(jobs):
            for job in jobs:
                self.wait(job)

    def step(self) -> None:
        """Run one step, for a caller that drives the engine from a single thread."""
        with self._changed:
            self._changed.wait_for(lambda: self._turn is None)
            self._turn = threading.get_ident()
        self._take_turn()

    def wait(self, job: Job, ready: Callable[[], object] = bool) -> None:
        """Have steps run until `job` is done, or `ready` says that its caller has enough."""

        def satisfied() -> object:
            return job.done or ready()

        try:
            self._waiters.append(satisfied)
            while self._await_turn(satisfied):
                self._take_turn()
        finally:
            with self._changed, suppress(ValueError):
                if self._turn == threading.get_ident():  # interrupted as its turn began
                    self._end_turn()
                self._waiters.remove(satisfied)
        if job.error:
            raise job.error

    def _await_turn(self, satisfied: Callable[[], object]) -> bool:
        with self._changed:
            if self._worker and not satisfied():
                self._changed.notify_all()
            while not satisfied():
                if self._worker is None and self._turn is None:
                    self._turn = threading.get_ident()
                    return True
                if self._worker is None and threading.main_thread().is_alive():
                    with Shield():
                        worker = threading.Thread(target=self._work, name="specloom-engine")
                        worker.start()
                        self._worker = worker
                self._changed.wait()
        return False

    def _work(self) -> None:
        def wanted() -> bool:
            return self._turn is None and not all(satisfied() for satisfied in list(self._waiters))

        try:
            while threading.main_thread().is_alive():
                with self._changed:
                    if not self._changed.wait_for(wanted, LINGER):
                        if self._turn is None:
                            return
                        continue
                    self._turn = threading.get_ident()
                self._take_turn()
        finally:
            with self._changed:
                self._worker = None
                self._changed.notify_all()

    def _take_turn(self) -> None:
        with Shield() as shield:
            try:
                self._settle()
                with plain_torch():
                    self.stepper.step(shield)
            finally:
                with self._changed:
                    self._end_turn()

    def _end_turn(self) -> None:
        try:
            self._settle()
        finally:
            self._turn = None
            self._changed.notify_all()

    def _settle(self) -> None:
        while self._arrived or self._left:
            leaving = len(self._left)  # counted first, so that none is seen to leave before it has arrived
            while self._arrived:
                self.stepper.add(self._arrived.popleft())
            for _ in range(leaving):
                self.stepper.drop(self._left.popleft())

    def _forget_other_threads(self) -> None:
        """In a forked child, which has none of them. Their requests go on in the parent alone."""
        own = threading.get_ident()
        self._changed = threading.Condition()
        self._worker = None
        self._waiters = []
        if self._turn in (None, own):
            self._left.extend(job for job, thread in self._submitters.items() if thread != own)
            return
        # The step that was in progress will never end, so its books cannot be trusted.
        error = RequestError("the process forked during a step of this request, so it cannot go on. Send it again.")
        for job in (job for job in self._submitters if not job.done):
            job.error = error
            job.done = True
        self._arrived.clear()
        self.stepper.reset()
        self._turn = None
