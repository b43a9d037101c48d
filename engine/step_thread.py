"""The thread that runs an engine's steps. Other threads send it commands, which it carries out between steps."""

import atexit
import logging
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import NamedTuple
from weakref import WeakSet

import torch

from specloom.engine.execute.torch_modes import plain_torch
from specloom.engine.jobs import Job
from specloom.engine.stepper import Stepper
from specloom.errors import RequestError

PATIENCE = 10  # seconds for which closing, exiting or forking waits for the step in progress

Command = Callable[[], object]
Listener = Callable[[list[Job]], None]

_FORKED = "the process forked during a step of this request, so it cannot go on. Send it again."

_log = logging.getLogger("specloom.engine")
_all: "WeakSet[StepThread]" = WeakSet()


class Submission(NamedTuple):
    listener: Listener | None
    thread: int  # that submitted the job


class StepThread:
    """It holds no reference to its engine, so that the engine can be collected while it waits."""

    def __init__(self, stepper: Stepper) -> None:
        self.stepper = stepper
        self.open: dict[Job, Submission] = {}  # the jobs that are submitted and have not yet ended
        self.held = False  # if so, it runs a step only when a command says so
        # Putting into a SimpleQueue is safe even from a finalizer, and Ctrl-C cannot leave one locked.
        self._commands: SimpleQueue[Command] = SimpleQueue()
        self._busy = False  # whether the stepper's state may be half written
        self._stopped = False
        self._exiting = False
        self._thread: threading.Thread | None = None
        self._starting = threading.Lock()
        self._forks: dict[int, SimpleQueue[None]] = {}  # by forking thread: what this one waits on meanwhile
        _all.add(self)

    def send(self, command: Command) -> None:
        self._commands.put(command)

    def start(self) -> None:
        """Unless it is running. A forked child starts its own when it first needs one."""
        if not threading.current_thread().daemon:  # an exit handler may generate, but no thread that the exit cuts off
            self.stepper.halted = False
        with self._starting:
            if self._thread is None:
                thread = threading.Thread(target=self._loop, name="specloom-engine", daemon=True)
                thread.start()
                self._thread = thread

    def stop(self) -> None:
        """Waits for the thread, so that it is the caller who drops the last reference to the weights."""
        self.stepper.halted = True
        self._stopped = True
        self.send(_nothing)
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join(PATIENCE)

    # These run on the thread itself.

    def add(self, jobs: Iterable[Job], torch_threads: int) -> None:
        if torch.get_num_threads() != torch_threads:  # OpenMP keeps the count for each thread
            torch.set_num_threads(torch_threads)
        for job in jobs:
            self.stepper.add(job)

    def drop(self, jobs: list[Job]) -> None:
        for job in jobs:
            self.stepper.drop(job)
            if not job.done:
                job.fail(RequestError("the request was cancelled."))
        self._announce(jobs)

    def resume(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            self.stepper.resume(job)

    def hold(self) -> None:
        self.held = True

    def release(self) -> None:
        self.held = False

    def step(self) -> None:
        if self.stepper.scheduler.has_work:
            self._announce(self.stepper.step())

    def _loop(self) -> None:
        with plain_torch():
            while not self._stopped:
                self._carry_out(self._next_command())

    def _next_command(self) -> Command:
        """Commands come before steps. With neither to run, it sleeps."""
        may_step = self.stepper.scheduler.has_work and not (self.held or self.stepper.halted)
        return self.step if may_step and self._commands.empty() else self._commands.get()

    def _carry_out(self, command: Command) -> None:
        self._busy = True
        try:
            command()
        except BaseException as error:  # the scheduler's state can no longer be trusted
            for job in self.stepper.jobs.values():
                job.fail(error)
            self.stepper.reset()
            self._announce(list(self.open))
        self._busy = False

    def _announce(self, jobs: list[Job]) -> None:
        """Tell whoever waits for these jobs that they have changed. Each listener is called once."""
        changed: dict[Listener, list[Job]] = defaultdict(list)
        for job in jobs:
            if job not in self.open:
                continue
            listener = self.open[job].listener
            if job.done:
                del self.open[job]
                job.active = False
            job.wake()
            if listener:
                changed[listener].append(job)
        for listener, own in changed.items():
            try:
                listener(own)
            except Exception:
                _log.exception("A listener of the engine failed.")

    # These run on a thread that exits or forks.

    def halt(self) -> None:
        """End the step in progress, and run no other until `start` is called again."""
        self._exiting = True
        self.stepper.halted = True
        self._reach_pause(_nothing)

    def halt_again(self) -> None:
        """After an exit handler has used the engine, which lifts the halt."""
        if self._exiting and not threading.current_thread().daemon:
            self.halt()

    def before_fork(self) -> None:
        """The forking thread's own streams go on in the child, so they must not be in the middle of a step."""
        if any(submission.thread == threading.get_ident() for submission in list(self.open.values())):
            forked: SimpleQueue[None] = SimpleQueue()
            self._forks[threading.get_ident()] = forked
            self._reach_pause(forked.get)

    def after_fork_in_parent(self) -> None:
        if forked := self._forks.pop(threading.get_ident(), None):
            forked.put(None)

    def after_fork_in_child(self) -> None:
        """The child has only the thread that forked. The jobs of other threads go on in the parent alone."""
        self._commands = SimpleQueue()
        self._starting = threading.Lock()
        self._thread = None
        self._forks = {}
        lost = [job for job, submission in self.open.items() if submission.thread != threading.get_ident()]
        if self._busy:  # that step will never end
            lost = list(self.open)
            self.stepper.reset()
            self._busy = False
        for job in lost:
            self.stepper.drop(job)
            if not job.done:
                job.fail(RequestError(_FORKED))
            job.active = False
            del self.open[job]

    def _reach_pause(self, during: Command) -> None:
        """Wait until the thread is between steps, where it then runs `during`."""
        reached: SimpleQueue[None] = SimpleQueue()

        def pause() -> None:
            self._busy = False
            reached.put(None)
            during()

        if self._thread and self._thread is not threading.current_thread() and not self._stopped:
            self.send(pause)
            with suppress(Empty):
                reached.get(timeout=PATIENCE)


def _nothing() -> None:
    pass


def _for_all(action: Callable[[StepThread], None]) -> Callable[[], None]:
    def run() -> None:
        for thread in list(_all):
            action(thread)

    return run


# A daemon thread that is inside torch when the interpreter shuts down would abort the process.
atexit.register(_for_all(StepThread.halt))
os.register_at_fork(
    before=_for_all(StepThread.before_fork),
    after_in_parent=_for_all(StepThread.after_fork_in_parent),
    after_in_child=_for_all(StepThread.after_fork_in_child),
)
