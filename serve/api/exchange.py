"""Running one request's jobs, and sending its answer whole or as a stream."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from specloom.serve.api.answer import Answer
from specloom.serve.api.bridge import Bridge, Ticket
from specloom.serve.api.catalog import error_shape
from specloom.serve.api.errors import failure

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]

_log = logging.getLogger("specloom.serve")

Aside = Callable[..., Awaitable[Any]]  # runs a function off the event loop


class Exchange:
    """The HTTP side of one request."""

    def __init__(self, bridge: Bridge, aside: Aside, scope: Scope, receive: Receive, send: Send) -> None:
        self._bridge = bridge
        self._aside = aside
        self._scope = scope
        self._receive = receive
        self._send = send
        # The first and the latest events that a stream has sent.
        self._first = b""
        self._latest = b""

    async def send_json(self, text: str) -> None:
        await Response(text, media_type="application/json")(self._scope, self._receive, self._send)

    async def send_whole(self, ticket: Ticket, answer: Answer) -> None:
        await ticket.changed.wait()
        if ticket.error:
            await error_shape(self._scope).response(ticket.error)(self._scope, self._receive, self._send)
        else:
            await self.send_json(await self._aside(answer.whole, self._bridge.take(ticket)))

    async def send_stream(self, ticket: Ticket, answer: Answer, keep_alive: float) -> None:
        """It is never silent for more than `keep_alive` seconds."""
        await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await self._write(answer.opening())
        ticking = asyncio.create_task(_tick(ticket.changed, keep_alive / 4))
        try:
            await self._relay(ticket, answer, keep_alive * 3 / 4)
        except Exception as error:  # it is too late for a status
            _log.exception("A request failed.")
            ticket.error = failure(error)
        finally:
            ticking.cancel()
        if ticket.error:
            last = error_shape(self._scope).last_events(ticket.error, self._first, self._latest)
        else:
            last = answer.closing()
        await self._write(last, more=False)

    async def _relay(self, ticket: Ticket, answer: Answer, silence: float) -> None:
        written = time.monotonic()
        ended = False
        while not ended:
            await ticket.changed.wait()
            ticket.changed.clear()
            ended = ticket.ended
            pieces = self._bridge.take(ticket)
            if any(new[0].prompt_logprobs for new in pieces.values()):
                events = await self._aside(answer.events, pieces)
            else:
                events = answer.events(pieces)
            if events or (not ended and time.monotonic() - written >= silence):
                await self._write(events or answer.keep_alive())
                written = time.monotonic()

    async def _write(self, events: str, more: bool = True) -> None:
        self._latest = events.encode()
        self._first = self._first or self._latest
        await self._send({"type": "http.response.body", "body": self._latest, "more_body": more})


async def _tick(event: asyncio.Event, seconds: float) -> None:
    while True:
        await asyncio.sleep(seconds)
        event.set()
