"""One app before several replicas: it holds the key, picks a replica, and relays its answer. It imports no torch."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import ExitStack, aclosing, asynccontextmanager, contextmanager
from typing import Any

from fastapi import FastAPI
from prometheus_client import CollectorRegistry, Gauge, generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector
from starlette.types import Receive, Scope, Send

from specloom.serve.api.bodies import Bodies, parse
from specloom.serve.api.errors import ApiError, busy
from specloom.serve.api.routes import response_counter, routed
from specloom.serve.replicas.affinity import Affinity, Trail
from specloom.serve.replicas.links import Interruptible, NotTaken, ReplicaLink, ReplicaLost
from specloom.serve.settings import ServerSettings


def front_app(handles: Sequence[Any], settings: ServerSettings) -> FastAPI:
    """`handles` are Serve's, one for each replica. Its lifespan begins once any of them answers."""
    app = routed(front := Front(handles, settings))
    app.state.bridge = front
    return app


class Front:
    def __init__(self, handles: Sequence[Any], settings: ServerSettings) -> None:
        self.settings = settings
        self.card: dict[str, Any] = {}
        self._links = [ReplicaLink(index, handle) for index, handle in enumerate(handles)]
        self._affinity = Affinity()
        self._bodies = Bodies(settings)
        self._requests = Interruptible()
        self._closed = False
        self._registry = CollectorRegistry()
        self.responses = response_counter(self._registry)
        self._up = Gauge("specloom_replica_up", "1 while a replica answers.", ["replica"], registry=self._registry)

    @property
    def reserved(self) -> int:
        return sum(link.load for link in self._links)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        watches = [asyncio.create_task(link.watch()) for link in self._links]
        try:
            while not any(link.card for link in self._links):
                await asyncio.sleep(0.05)
            self.card = next(link.card for link in self._links if link.card)
            yield
        finally:
            for watch in watches:
                watch.cancel()

    def close(self) -> None:
        """Fail every request, now and later."""
        self._closed = True
        self._requests.interrupt()

    def check(self) -> None:
        if self._closed:
            raise _unavailable("the server is shutting down.")
        if not any(link.up for link in self._links):
            raise _unavailable("no replica is running. They are being replaced: try again shortly.")

    async def figures(self) -> bytes:
        reports = await asyncio.gather(*(link.figures() for link in self._links))
        for link in self._links:
            self._up.labels(link.index).set(link.up)
        return generate_latest(_Merged(self._registry, reports))

    async def generate(self, route: str, scope: Scope, receive: Receive, send: Send) -> None:
        self._with_room(self._links)
        await self._bodies.attend(scope, receive, lambda body, held: self._serve(route, bytes(body), held, send))

    def _with_room(self, links: Sequence[ReplicaLink]) -> dict[int, int]:
        self.check()
        loads = {link.index: link.load for link in links if link.up and link.load < self.settings.max_queue}
        if not loads:
            raise busy(f"the queue of every replica is full: each holds {self.settings.max_queue:,} sequences.")
        return loads

    async def _serve(self, route: str, body: bytes, holding: ExitStack, send: Send) -> None:
        trail = await asyncio.to_thread(lambda: Trail(parse(body)))
        untried = list(self._links)
        while True:
            link = self._links[self._affinity.choose(trail, self._with_room(untried))]
            untried.remove(link)
            try:
                return await self._relay(link, route, body, holding, send)
            except NotTaken:
                continue

    async def _relay(self, link: ReplicaLink, route: str, body: bytes, holding: ExitStack, send: Send) -> None:
        begun = False
        try:
            with _as_api_errors():
                async with self._requests.scope(), aclosing(link.answer(route, body)) as parts:
                    async for part in parts:
                        if not begun:
                            if part.status == 429:  # it counts sequences, where the front counts requests
                                raise NotTaken
                            holding.close()
                            await send({"type": "http.response.start", "status": part.status, "headers": part.headers})
                            begun = True
                        await send({"type": "http.response.body", "body": part.body, "more_body": part.more})
        except ApiError as error:
            if not begun:
                raise
            await send({"type": "http.response.body", "body": f"{error.event()}data: [DONE]\n\n".encode()})


@contextmanager
def _as_api_errors() -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        raise _unavailable("the server is shutting down.") from None
    except ReplicaLost:
        # No other replica is given it, since it may be what ended this one.
        raise _unavailable("the replica that had this request has died. Send it again.") from None


def _unavailable(reason: str) -> ApiError:
    return ApiError(503, reason, code="unavailable")


class _Merged(Collector):
    """The front's own figures, and each replica's under its label. Responses are counted by the front alone."""

    def __init__(self, own: Collector, reports: Sequence[Sequence[Metric]]) -> None:
        self._own = own
        self._reports = reports

    def collect(self) -> Iterator[Metric]:
        own = {family.name: family for family in self._own.collect()}
        merged: dict[str, Metric] = {}
        for index, report in enumerate(self._reports):
            for family in report:
                whole = merged.setdefault(family.name, Metric(family.name, family.documentation, family.type))
                whole.samples += [s._replace(labels=s.labels | {"replica": str(index)}) for s in family.samples]
        yield from (merged | own).values()
