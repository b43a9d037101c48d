"""Between the event loop and the engine, whose step thread wakes the loop at most once after each step."""

import asyncio
import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from specloom.engine.core import Engine
from specloom.engine.jobs import ForwardJob, Generation, Job, Piece
from specloom.serve.api.errors import ApiError, busy, failure
from specloom.serve.settings import ServerSettings

# Among all streams. Past it a chunk carries several steps' tokens, so that writing takes little from the kernels.
CHUNKS_A_SECOND = 500
MAX_UNSENT = 256  # pieces by which a streamed choice may run ahead of its client

_DIED = "the engine has died. Restart the server; its log says why."

_log = logging.getLogger("specloom.serve")


class Ticket:
    """One request's jobs. The step thread writes to it, and the event loop reads."""

    def __init__(self, jobs: Sequence[Job], streamed: bool) -> None:
        self.jobs = jobs
        self.choices = [job for job in jobs if isinstance(job, Generation)]
        self.open = {job for job in jobs if not job.done}
        self.streamed = streamed
        self.first_token: float | None = None  # when, by the monotonic clock
        self.error: ApiError | None = None
        self.ended = False  # set after the last piece and the error
        self.changed = asyncio.Event()
        if streamed:
            for job in self.choices:
                job.max_unread = MAX_UNSENT

    def end(self, error: ApiError | None = None) -> None:
        """For the event loop's thread."""
        self.error = error
        self.ended = True
        self.changed.set()


class Bridge:
    """Its public methods are for the event loop's thread."""

    def __init__(self, engine: Engine, settings: ServerSettings) -> None:
        self.engine = engine
        self.capacity = settings.max_queue
        self.reserved = 0  # sequences of the requests that are being prepared, computed or sent
        self._step_timeout = settings.step_timeout
        self._closed: str | None = None  # why every request is refused from now on
        self._tickets: dict[Job, Ticket] = {}
        # These two belong to the step thread.
        self._probing = False
        self._next_chunks = 0.0

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()

    def close(self, reason: str = "the server is shutting down.") -> None:
        """Fail every request, now and later."""
        self._closed = self._closed or reason
        for ticket in set(self._tickets.values()):
            if not ticket.ended:
                ticket.end(_unavailable(self._closed))
        self.engine.cancel(list(self._tickets))

    @property
    def outage(self) -> str | None:
        """Why no request can be served, if that is so."""
        stats = self.engine.stats()
        if reason := stats.failure or self._closed:
            return reason
        if stats.silent_seconds > self._step_timeout:
            return (
                f"a step has made no progress for {stats.silent_seconds:,.0f} seconds. "
                "Restart the server, or raise --step-timeout if this model is that slow."
            )
        return None

    def check(self, sequences: int = 0) -> None:
        """Raises unless it could take so many more."""
        if reason := self.outage:
            raise _unavailable(reason)
        if self.reserved + sequences > self.capacity:
            raise busy(f"the queue is full: it holds {self.reserved:,} sequences of {self.capacity:,}.")

    @contextmanager
    def reserving(self, sequences: int) -> Iterator[None]:
        self.check(sequences)
        self.reserved += sequences
        try:
            yield
        finally:
            self.reserved -= sequences

    @contextmanager
    def running(self, ticket: Ticket) -> Iterator[None]:
        """However it is left, the jobs' memory is freed when the step in progress ends."""
        self.check()
        if not ticket.open:  # it asks for no tokens
            ticket.end()
        self._tickets.update(dict.fromkeys(ticket.jobs, ticket))
        try:
            self.engine.submit(ticket.jobs, self._after_step)
            yield
        finally:
            for job in ticket.jobs:
                del self._tickets[job]
            self.engine.cancel(ticket.jobs)

    def take(self, ticket: Ticket) -> dict[int, list[Piece]]:
        """What has come since the last call, by choice. A choice that was paused goes on."""
        taken = {}
        for choice, job in enumerate(ticket.choices):
            if count := len(job.pieces):
                taken[choice] = [job.pieces.popleft() for _ in range(count)]
        if not ticket.ended:
            self.engine.resume(ticket.jobs)
        return taken

    # These run on the step thread.

    def _after_step(self, jobs: list[Job]) -> None:
        now = time.monotonic()
        due = now >= self._next_chunks
        woken = set()
        for job in jobs:
            ticket = self._tickets.get(job)
            if ticket is None or ticket.ended:
                continue
            urgent = ticket.first_token is None or job.backlogged
            has_pieces = isinstance(job, Generation) and bool(job.pieces)
            if ticket.first_token is None and has_pieces:
                ticket.first_token = now
            self._update(ticket, job)
            if ticket.ended or (ticket.streamed and has_pieces and (due or urgent)):
                woken.add(ticket)
        if woken:
            if due:
                self._next_chunks = now + len(woken) / CHUNKS_A_SECOND
            self._loop.call_soon_threadsafe(_wake, woken)

    def _update(self, ticket: Ticket, job: Job) -> None:
        if job.done:
            ticket.open.discard(job)
        if job.error:
            _log.error("A request failed.", exc_info=job.error)
            ticket.error = failure(job.error)
            self.engine.cancel(ticket.jobs)
            self._probe()
        if ticket.error or not ticket.open:
            ticket.ended = True

    def _probe(self) -> None:
        """A lost device fails every job and raises nothing. If a job of one token fails too, no request is at fault."""
        if not self._probing:
            self._probing = True
            self.engine.submit([ForwardJob([0])], self._after_probe)

    def _after_probe(self, jobs: list[Job]) -> None:
        self._probing = False
        if error := jobs[0].error:
            _log.error("The engine has died.", exc_info=error)
            self._loop.call_soon_threadsafe(self.close, _DIED)


def _unavailable(reason: str) -> ApiError:
    return ApiError(503, reason, code="unavailable")


def _wake(tickets: set[Ticket]) -> None:
    for ticket in tickets:
        ticket.changed.set()
