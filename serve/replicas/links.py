"""The front's line to one replica, which tells at any moment whether it is there."""

import asyncio
import logging
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

from prometheus_client.core import Metric

PULSE = 0.5  # seconds between asking
SILENCE = 5  # seconds without an answer, after which a replica gets no more requests

_log = logging.getLogger("specloom.serve")


class ResponsePart(NamedTuple):
    """Of a response. That of a stream is whole events."""

    status: int
    headers: list[tuple[bytes, bytes]]
    body: bytes
    more: bool


class NotTaken(Exception):
    """The replica did no work on a request, so another may have it."""


class ReplicaLost(Exception):
    """It took a request, and did not finish."""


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
    """Serve holds a call to a dead replica until its successor has loaded, so silence is the sign of death."""

    def __init__(self, index: int, handle: Any) -> None:
        self.index = index
        self._handle = handle
        self._streaming = handle.options(stream=True)
        self.up = False
        self.card: dict[str, Any] = {}
        self.load = 0  # requests
        self._unanswered = Interruptible()

    async def watch(self) -> None:
        while True:
            alarm = asyncio.get_running_loop().call_later(SILENCE, self._lose, "it is silent")
            try:
                card = await self._handle.card.remote()
            except Exception as error:
                self._lose(type(error).__name__)
            else:
                if self.card and not self.up:
                    _log.warning("Replica %d is back.", self.index)
                self.card = card
                self.up = True
            finally:
                alarm.cancel()
            await asyncio.sleep(PULSE)

    async def figures(self) -> list[Metric]:
        if not self.up:
            return []
        call = self._handle.figures.remote()
        try:
            async with self._unanswered.scope():
                return await call
        except Exception:
            call.cancel()
            return []

    async def answer(self, route: str, body: bytes) -> AsyncGenerator[ResponsePart, None]:
        """However it is left, the replica frees the request's memory."""
        call = self._streaming.answer.remote(route, body)
        taken = False
        more = True
        self.load += 1
        try:
            async with self._unanswered.scope():
                await anext(call)
            taken = True
            while more:
                part = await anext(call)
                more = part.more
                yield part
        except Exception as error:
            self._lose(type(error).__name__)
            raise (ReplicaLost if taken else NotTaken) from error
        finally:
            self.load -= 1
            if more:
                call.cancel()

    def _lose(self, sign: str) -> None:
        if self.up:
            _log.warning("Replica %d is out of service (%s).", self.index, sign)
        self.up = False
        self._unanswered.interrupt()
