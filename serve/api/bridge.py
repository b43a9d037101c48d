"""Between the event loop and the engine: one thread runs the steps, and wakes the loop at most once after each."""

import asyncio
import logging
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from specloom.engine.core import Engine
from specloom.engine.jobs import ForwardJob, Generation, Piece
from specloom.serve.api.errors import ApiError, busy, failure

# Among all streams. Past it a chunk carries several steps' tokens, so that writing takes little from the kernels.
CHUNKS_A_SECOND = 500

_log = logging.getLogger("specloom.serve")


class Ticket:
    """One request's jobs. The step thread writes to it, and the event loop reads."""

    def __init__(self, jobs: Sequence[Generation], streamed: bool) -> None:
        self.open = dict(enumerate(jobs))  # by the index of its choice
        self.streamed = streamed
        self.pieces: deque[tuple[int, Piece]] = deque()
        self.first_token: float | None = None  # when, by the monotonic clock
        self.error: ApiError | None = None
        self.ended = False  # set after the last piece and the error
        self.changed = asyncio.Event()

    def take(self) -> dict[int, list[Piece]]:
        """What has come since the last call, by choice."""
        taken: dict[int, list[Piece]] = {}
        for _ in range(len(self.pieces)):
            index, piece = self.pieces.popleft()
            taken.setdefault(index, []).append(piece)
        return taken


class Bridge:
    """Its public methods are for the event loop's thread."""

    def __init__(self, engine: Engine, capacity: int) -> None:
        self.engine = engine
        self.capacity = capacity
        self.reserved = 0  # sequences of the requests that are being prepared, computed or sent
        self.generated = 0  # tokens
        self.closed: ApiError | None = None  # what every request gets from now on
        self._served: set[Ticket] = set()
        # The rest belongs to the step thread, which hears from the loop through these two queues.
        self._arrived: deque[Ticket] = deque()
        self._left: deque[Ticket] = deque()
        self._called = threading.Event()
        self._active: dict[Ticket, None] = {}
        self._probe: ForwardJob | None = None
        self._next_chunks = 0.0

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread = threading.Thread(target=self._work, name="specloom-server", daemon=True)
        self._thread.start()

    async def stop(self) -> None:
        self.close()
        await asyncio.to_thread(self._thread.join)

    def close(self, reason: str = "the server is shutting down.") -> None:
        """Fail every request, now and later."""
        self.closed = self.closed or ApiError(503, reason, code="unavailable")
        self._called.set()
        for ticket in self._served:
            if not ticket.ended:
                ticket.error = self.closed
                ticket.ended = True
                ticket.changed.set()

    def check(self, sequences: int = 0) -> None:
        """Raises unless it could take so many more."""
        if lost := self.engine.runner.failure:
            raise ApiError(503, lost, code="unavailable")
        if self.closed:
            raise ApiError(503, str(self.closed), code="unavailable")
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
        self._served.add(ticket)
        self._arrived.append(ticket)
        self._called.set()
        try:
            yield
        finally:
            self._served.remove(ticket)
            if not ticket.ended:
                self._left.append(ticket)

    def _work(self) -> None:
        try:
            while not self.closed:
                self._called.clear()
                self._settle()
                if self._active or self._probe:
                    self.engine.step()
                    self._hand_over()
                elif not self.closed:
                    self._called.wait()
            for ticket in list(self._active):
                self._retire(ticket)
        except BaseException:
            _log.exception("The engine has died.")
            self._loop.call_soon_threadsafe(self.close, "the engine has died. Restart the server; its log says why.")

    def _settle(self) -> None:
        leaving = len(self._left)  # counted first, so that none is seen to leave before it has arrived
        while self._arrived:
            ticket = self._arrived.popleft()
            self._active[ticket] = None
            self.engine.submit(list(ticket.open.values()))
        for _ in range(leaving):
            self._retire(self._left.popleft())

    def _retire(self, ticket: Ticket) -> None:
        self._active.pop(ticket, None)
        if ticket.open:
            self.engine.cancel(list(ticket.open.values()))
            ticket.open = {}

    def _hand_over(self) -> None:
        if self._probe and self._probe.done:
            if self._probe.error:
                raise self._probe.error
            self._probe = None
        now = time.monotonic()
        woken = []
        due = now >= self._next_chunks
        for ticket in list(self._active):
            silent = ticket.first_token is None
            self._collect(ticket, now)
            if ticket.ended or (ticket.streamed and ticket.pieces and (due or silent)):
                woken.append(ticket)
        if woken:
            self._next_chunks = now + len(woken) / CHUNKS_A_SECOND if due else self._next_chunks
            self._loop.call_soon_threadsafe(_wake, woken)

    def _collect(self, ticket: Ticket, now: float) -> None:
        for index, job in list(ticket.open.items()):
            while job.pieces:
                piece = job.pieces.popleft()
                self.generated += len(piece.token_ids)
                ticket.first_token = ticket.first_token or now
                ticket.pieces.append((index, piece))
            if job.error and not ticket.error:
                ticket.error = failure(job.error)
                self._suspect(job.error)
            if job.done:
                del ticket.open[index]
        if ticket.error or not ticket.open:
            self._retire(ticket)
            ticket.ended = True

    def _suspect(self, error: BaseException) -> None:
        """A lost device fails every job and raises nothing. If a job of one token fails too, no request is at fault."""
        _log.error("A request failed.", exc_info=error)
        if self._probe is None:
            self._probe = ForwardJob([0])
            self.engine.submit([self._probe])


def _wake(tickets: list[Ticket]) -> None:
    for ticket in tickets:
        ticket.changed.set()
