"""One engine that answers the front's requests. Local processes and Ray's deployments both run this."""

import asyncio
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any

from fastapi import FastAPI
from starlette.types import Message

from specloom.serve.replicas.links import ResponsePart
from specloom.serve.settings import ServerSettings

# Whoever runs a replica replaces it once it has failed three health checks in a row.
HEALTH_PERIOD = 2  # seconds between checks
HEALTH_TIMEOUT = 30  # seconds after which an unanswered check has failed

_MAX_UNSENT = 16  # messages by which the app may run ahead of the front. Its stream then pauses, as on a socket


def replica_settings(settings: ServerSettings) -> ServerSettings:
    """Only the front decides who gets in, so the key never leaves it."""
    return replace(settings, api_key=None, origins=frozenset(), hosts=frozenset())


@asynccontextmanager
async def loaded_replica(source: str, loading: Mapping[str, Any], settings: ServerSettings) -> AsyncIterator["Replica"]:
    from specloom.serve.api.app import loaded_app  # it imports torch, which Ray's front does without

    with loaded_app(source, loading, settings) as app:
        async with app.router.lifespan_context(app):
            yield Replica(app)


class Replica:
    """The app of a single server, called directly in place of through a socket."""

    def __init__(self, app: FastAPI) -> None:
        self._app = app

    def check_health(self) -> None:
        self._app.state.service.check()

    async def answer(self, route: str, body: bytes | None) -> AsyncGenerator[ResponsePart | None, None]:
        """As `ReplicaHandle.answer`, but it just stops if the app leaves its response unfinished."""
        self.check_health()
        yield None
        sent: asyncio.Queue[Message | None] = asyncio.Queue(_MAX_UNSENT)
        work = asyncio.create_task(self._call_app(route, body, sent))
        try:
            start = await sent.get()
            more = True
            while start and more:
                # Each part costs a message between processes, so it takes all that has been written meanwhile.
                messages = [await sent.get()]
                while not sent.empty():
                    messages.append(sent.get_nowait())
                chunks = [message for message in messages if message]
                more = not chunks or chunks[-1].get("more_body", False)
                if more and messages[-1] is None:
                    return
                yield ResponsePart(start["status"], start["headers"], b"".join(chunk["body"] for chunk in chunks), more)
        finally:
            work.cancel()

    async def _call_app(self, route: str, body: bytes | None, sent: asyncio.Queue[Message | None]) -> None:
        """Puts the ASGI messages of the response in `sent`, and then None."""
        received: asyncio.Queue[Message] = asyncio.Queue()
        received.put_nowait({"type": "http.request", "body": body or b""})
        method = "GET" if body is None else "POST"
        scope = {"type": "http", "method": method, "path": route, "headers": [], "query_string": b""}
        try:
            await self._app(scope, received.get, sent.put)
        except Exception:  # the app has already answered with 500
            logging.getLogger("specloom.serve").exception("A request failed.")
        await sent.put(None)
