"""Running the app on uvicorn: the socket, clients that stall, and signals."""

import asyncio
import errno
import ipaddress
import logging
import resource
import socket
import sys
import time
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import Any

import uvicorn
from starlette.applications import Starlette
from uvicorn.protocols.http.h11_impl import H11Protocol

from specloom.errors import ResourceError

_SEND_BUFFER = 2**16  # bytes. The system's own would hide a reader that has stalled for thousands of tokens
_OPEN_FILES = 10_240  # the most that macOS allows
_LAST_WORDS = 5  # seconds in which the requests that a drain cuts short are told so

_log = logging.getLogger("specloom.serve")


def bind(host: str, port: int) -> socket.socket:
    """Finds a busy port out, but refuses connections until a server runs on it."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise ResourceError(f"--host {host!r:.60} is not an address: {error}.") from None
    family, kind, protocol, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    listener = None
    try:
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # past the last server's closed connections
        listener.bind(address)
    except OSError as error:
        if listener:
            listener.close()
        raise _cannot_listen(host, port, error) from None
    return listener


def _cannot_listen(host: str, port: int, error: OSError) -> ResourceError:
    remedy = "--port, or 0 for any" if error.errno in (errno.EADDRINUSE, errno.EACCES) else "--host"
    return ResourceError(f"cannot listen on {host} port {port}: {error.strerror}. Give another {remedy}.")


def _url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class _Connection(H11Protocol):
    """Drops a client that neither completes its headers nor reads its answer. uvicorn would wait for ever."""

    def __init__(self, *arguments: Any, patience: float, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._patience = patience

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._watch(None, 0)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def _watch(self, before: object, since: float) -> None:
        answering = self.cycle and not self.cycle.response_complete
        unsent = self.transport.get_write_buffer_size()
        state = (self.cycle, answering, unsent)
        now = time.monotonic()
        if state != before or (answering and not unsent):
            since = now
        if now - since >= self._patience:
            self.transport.abort()
        else:
            self._timer = self.loop.call_later(self._patience / 8, self._watch, state, since)


class Server(uvicorn.Server):
    """At a signal it stops listening, and lets the requests in hand finish: for `drain` seconds, or until another."""

    def __init__(self, app: Starlette, listener: socket.socket, drain: float = 60, log_requests: bool = False) -> None:
        self._state = app.state
        self._listener = listener
        self._drain = drain
        # h11 bounds the size of the headers, which uvicorn's other parser does not.
        connection: Any = partial(_Connection, patience=app.state.settings.client_timeout)
        super().__init__(
            uvicorn.Config(
                app,
                http=connection,
                ws="none",
                lifespan="on",
                proxy_headers=False,
                server_header=False,
                access_log=log_requests,
                log_level="info" if log_requests else "warning",
                timeout_keep_alive=app.state.settings.client_timeout,
            )
        )

    def run(self, sockets: list[socket.socket] | None = None) -> None:
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError, OSError):  # the usual limit is below the queue's
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard % 2**63, _OPEN_FILES)), hard))
        self._listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER)
        try:
            self._listener.listen()
        except OSError as error:  # a server that was loading at the same time has it
            host, port = self._listener.getsockname()[:2]
            raise _cannot_listen(host, port, error) from None
        super().run([self._listener])

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        settings = self._state.settings
        url = _url_of(self._listener)
        if settings.api_key is None and not ipaddress.ip_address(self._listener.getsockname()[0]).is_loopback:
            _log.warning("Whoever can reach this machine can use the model. To stop that, give --api-key.")
        await super().startup(sockets)
        print(f"Serving {settings.name} at {url}/v1", file=sys.stderr, flush=True)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self.should_exit:
            self._drain = 0
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self._state.bridge.reserved:
            _log.warning("Finishing the requests in hand, for up to %g seconds. Another signal ends them.", self._drain)
        deadline = asyncio.create_task(self._end_drain())
        await super().shutdown(sockets)
        deadline.cancel()

    async def _end_drain(self) -> None:
        start = time.monotonic()
        while time.monotonic() - start < self._drain:
            await asyncio.sleep(0.05)
        self._state.bridge.close()
        await asyncio.sleep(_LAST_WORDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
