"""Running the app on uvicorn: the socket, and what a signal does."""

import asyncio
import errno
import ipaddress
import logging
import resource
import signal
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType
from typing import Any

import uvicorn
from starlette.applications import Starlette

from specloom.errors import ResourceError
from specloom.serve.connections import Connections

_SEND_BUFFER = 2**16  # bytes. The default is so large that a stalled reader would go unseen for thousands of tokens
_OPEN_FILES = 10_240  # the most that macOS allows
_ERROR_GRACE = 5  # seconds in which to send errors to the requests that a drain cuts short

_log = logging.getLogger("specloom.serve")


def bind(host: str, port: int) -> socket.socket:
    """A busy port fails here, before the model loads. The socket refuses connections until a server runs."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise ResourceError(f"--host {host!r:.60} is not an address: {error}.") from None
    family, kind, protocol, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    listener = None
    try:
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # the last server's connections may linger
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


def raise_open_file_limit() -> None:
    """The usual limit allows fewer connections than the queue holds."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


@contextmanager
def cleaning_up() -> Iterator[ExitStack]:
    """A stack whose callbacks run at SIGTERM too, and which no further signal cuts short."""
    with ExitStack() as handlers, ExitStack() as callbacks:
        for number in (signal.SIGINT, signal.SIGTERM):
            handlers.callback(signal.signal, number, signal.getsignal(number))
        exit_at_sigterm()
        try:
            yield callbacks
        finally:
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, signal.SIG_IGN)


def exit_at_sigterm() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))


class Server(uvicorn.Server):
    """At a signal it stops listening. Open requests then get `drain` seconds to finish, or until a second signal."""

    def __init__(self, app: Starlette, listener: socket.socket, drain: float = 60, log_requests: bool = False) -> None:
        self.app = app
        self._listener = listener
        self._drain = drain
        self._connections = Connections(app, app.state.settings.client_timeout)
        protocol: Any = self._connections.protocol
        super().__init__(
            uvicorn.Config(
                self._connections,
                http=protocol,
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
        raise_open_file_limit()
        self._listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER)
        try:
            self._listener.listen()
        except OSError as error:  # another server bound the port while this one was loading
            host, port = self._listener.getsockname()[:2]
            raise _cannot_listen(host, port, error) from None
        super().run([self._listener])

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        settings = self.app.state.settings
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
        if self.app.state.bridge.reserved:
            _log.warning("Finishing the requests in hand, for up to %g seconds. Another signal ends them.", self._drain)
        deadline = asyncio.create_task(self._end_drain())
        await super().shutdown(sockets)
        deadline.cancel()

    async def _end_drain(self) -> None:
        start = time.monotonic()
        while time.monotonic() - start < self._drain:
            await asyncio.sleep(0.05)
        self.app.state.bridge.close()
        await asyncio.sleep(_ERROR_GRACE)
        self._connections.abort()
