"""Dropping clients that stall, which uvicorn would wait on for ever.

An asyncio protocol around uvicorn's watches each socket, and ASGI middleware tells it when a request is being answered.
"""

import asyncio
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, cast

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

_CHECKS = 8  # per timeout, so a client is dropped at most a quarter late

Endpoints = tuple[tuple[Any, ...], tuple[Any, ...]]  # the host and port of the client, and of the server


class Connections:
    """The open connections of one server. Give uvicorn this as its app, and `protocol` as its `http` setting."""

    def __init__(self, app: ASGIApp, timeout: float) -> None:
        self._app = app
        self.timeout = timeout
        self.open: dict[Endpoints, _Connection] = {}
        # h11 bounds the size of the headers, which uvicorn's other parsers do not.
        plain = uvicorn.Config(app, http="h11", ws="none", log_config=None)
        plain.load()
        self._http_protocol = plain.http_protocol_class

    def protocol(self, **arguments: Any) -> asyncio.Protocol:
        return _Connection(self._http_protocol(**arguments), self)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # A lifespan event has no connection, and nor has a request whose client has left already.
        connection = self.open.get(_endpoints(scope.get("client"), scope.get("server")))
        with connection.answering() if connection else nullcontext():
            await self._app(scope, receive, send)

    def abort(self) -> None:
        for connection in list(self.open.values()):
            connection.transport.abort()


def _endpoints(client: Sequence[Any] | None, server: Sequence[Any] | None) -> Endpoints:
    return tuple(client or ())[:2], tuple(server or ())[:2]


class _Connection(asyncio.Protocol):
    """Passes every event on to uvicorn. Aborts after a whole timeout spent waiting for the client to send or read."""

    def __init__(self, http: asyncio.Protocol, owner: Connections) -> None:
        self._http = http
        self._owner = owner
        self._begun = 0  # requests
        self._finished = 0

    @contextmanager
    def answering(self) -> Iterator[None]:
        self._begun += 1
        try:
            yield
        finally:
            self._finished += 1

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._endpoints = _endpoints(transport.get_extra_info("peername"), transport.get_extra_info("sockname"))
        self._owner.open[self._endpoints] = self
        self._http.connection_made(transport)
        self._check(None, 0)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        if self._owner.open.get(self._endpoints) is self:  # after a reset, a new connection may have the same ports
            del self._owner.open[self._endpoints]
        self._http.connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._http.data_received(data)

    def eof_received(self) -> bool | None:
        return self._http.eof_received()

    def pause_writing(self) -> None:
        self._http.pause_writing()

    def resume_writing(self) -> None:
        self._http.resume_writing()

    def _check(self, last_progress: tuple[int, int, int] | None, stalled_since: float) -> None:
        unsent = self.transport.get_write_buffer_size()
        progress = (self._begun, self._finished, unsent)
        waiting_for_app = self._begun > self._finished and not unsent
        now = time.monotonic()
        if waiting_for_app or progress != last_progress:
            stalled_since = now
        if now - stalled_since >= self._owner.timeout:
            self.transport.abort()
            return
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(self._owner.timeout / _CHECKS, self._check, progress, stalled_since)
