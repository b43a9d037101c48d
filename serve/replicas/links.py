"""The front's link to one replica. It knows whether the replica is up, and how many requests it has."""

import asyncio
import json
import logging
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Any, NamedTuple, Protocol

HEARTBEAT = 0.5  # seconds between the front's calls to see that a replica is up
SILENCE = 5  # seconds without an answer, after which a replica gets no more requests

_log = logging.getLogger("specloom.serve")


class ResponsePart(NamedTuple):
    """A piece of an HTTP response. In a stream, its body is a whole number of events."""

    status: int
    headers: list[tuple[bytes, bytes]]
    body: bytes
    more: bool


class ReplicaHandle(Protocol):
    def answer(self, route: str, body: bytes | None) -> AsyncGenerator[ResponsePart | None, None]:
        """Yields None once the replica has taken the request, and then the response. With no body it is a GET.

        It raises if the replica cannot answer. Closing it cancels the request.
        """


class ServeHandle:
    """Ray Serve's handle to a deployment, as a `ReplicaHandle`."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle.options(stream=True)

    async def answer(self, route: str, body: bytes | None) -> AsyncGenerator[ResponsePart | None, None]:
        call = self._handle.answer.remote(route, body)
        more = True
        try:
            while more:
                part = await anext(call)
                more = part is None or part.more
                yield part
        finally:
            if more:
                call.cancel()


async def get(handle: ReplicaHandle, route: str) -> bytes:
    async with aclosing(handle.answer(route, None)) as answer:
        parts = [part async for part in answer if part]
    if not parts or parts[0].status != 200:
        raise ReplicaUnavailable
    return b"".join(part.body for part in parts)


class ReplicaUnavailable(Exception):
    """The replica's engine has failed, or its process is not running."""


class NotTaken(Exception):
    """The replica did no work on a request, so another may have it."""


class ReplicaLost(Exception):
    """The replica took a request, and did not finish it."""


class Interruptible:
    """Scopes that another task can end, each with TimeoutError."""

    def __init__(self) -> None:
        self._open: set[asyncio.Timeout] = set()

    @asynccontextmanager
    async def scope(self) -> AsyncIterator[None]:
        async with asyncio.timeout(None) as limit:
            self._open.add(limit)
            try:
                yield
            finally:
                self._open.discard(limit)

    def interrupt(self) -> None:
        while self._open:
            self._open.pop().reschedule(0)


class ReplicaLink:
    """Silence counts as death, since Ray Serve holds a call to a dead replica until its successor has loaded."""

    def __init__(self, index: int, handle: ReplicaHandle) -> None:
        self.index = index
        self.up = False
        self.card: dict[str, Any] = {}  # the model, as /v1/models gives it
        self.load = 0  # requests
        self._handle = handle
        self._unanswered = Interruptible()

    async def watch(self) -> None:
        while True:
            alarm = asyncio.get_running_loop().call_later(SILENCE, self._mark_down, "it is silent")
            try:
                models = json.loads(await get(self._handle, "/v1/models"))
            except Exception as error:
                self._mark_down(type(error).__name__)
            else:
                if self.card and not self.up:
                    _log.warning("Replica %d is back.", self.index)
                self.card = models["data"][0]
                self.up = True
            finally:
                alarm.cancel()
            await asyncio.sleep(HEARTBEAT)

    async def metrics(self) -> str:
        """The text of its /metrics, or nothing if it is down."""
        if not self.up:
            return ""
        try:
            async with self._unanswered.scope():
                return (await get(self._handle, "/metrics")).decode()
        except Exception:
            return ""

    async def answer(self, route: str, body: bytes) -> AsyncGenerator[ResponsePart, None]:
        """However it is left, the replica frees the request's memory."""
        taken = False
        self.load += 1
        try:
            async with aclosing(self._handle.answer(route, body)) as parts:
                async with self._unanswered.scope():
                    await anext(parts)
                taken = True
                async for part in parts:
                    assert part
                    yield part
        except Exception as error:
            self._mark_down(type(error).__name__)
            if taken:
                raise ReplicaLost from error
            raise NotTaken from error
        finally:
            self.load -= 1

    def _mark_down(self, sign: str) -> None:
        if self.up:
            _log.warning("Replica %d is out of service (%s).", self.index, sign)
        self.up = False
        self._unanswered.interrupt()
