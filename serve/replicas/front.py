"""One app before several replicas: it holds the key, picks a replica, and relays its answer."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from contextlib import ExitStack, aclosing, asynccontextmanager, contextmanager
from typing import Any

from fastapi import FastAPI
from prometheus_client import CollectorRegistry, Gauge, generate_latest
from prometheus_client.core import Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector
from starlette.types import Receive, Scope, Send

from specloom.serve.api.bodies import Bodies, parse
from specloom.serve.api.catalog import as_completion, error_shape
from specloom.serve.api.errors import ApiError, ErrorShape, busy
from specloom.serve.api.routes import response_counter, routed
from specloom.serve.replicas.affinity import Affinity, PromptKey
from specloom.serve.replicas.links import Interruptible, NotTaken, ReplicaHandle, ReplicaLink, ReplicaLost
from specloom.serve.settings import ServerSettings

Supervisor = Callable[[], Coroutine[Any, Any, None]]


def front_app(
    handles: Sequence[ReplicaHandle], settings: ServerSettings, supervisors: Sequence[Supervisor] = ()
) -> FastAPI:
    """The app starts once any replica answers. `supervisors` run as tasks for as long as it does."""
    front = Front(handles, settings, supervisors)
    app = routed(front)
    app.state.bridge = front
    return app


class Front:
    def __init__(
        self, handles: Sequence[ReplicaHandle], settings: ServerSettings, supervisors: Sequence[Supervisor]
    ) -> None:
        self.settings = settings
        self.card: dict[str, Any] = {}
        self._links = [ReplicaLink(index, handle) for index, handle in enumerate(handles)]
        self._supervisors = supervisors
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
        tasks = [asyncio.create_task(supervise()) for supervise in self._supervisors]
        tasks += [asyncio.create_task(link.watch()) for link in self._links]
        try:
            while not any(link.card for link in self._links):
                await asyncio.sleep(0.05)
            self.card = next(link.card for link in self._links if link.card)
            yield
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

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
        reports = await asyncio.gather(*(link.metrics() for link in self._links))
        for link in self._links:
            self._up.labels(link.index).set(link.up)
        return generate_latest(_Merged(self._registry, reports))

    async def generate(self, route: str, scope: Scope, receive: Receive, send: Send) -> None:
        self._loads_with_room(self._links)  # refuse before the body is read
        errors = error_shape(scope)
        await self._bodies.attend(
            scope, receive, lambda body, held: self._serve(route, bytes(body), held, errors, send)
        )

    def _loads_with_room(self, links: Sequence[ReplicaLink]) -> dict[int, int]:
        """The load of each replica that could take a request. It raises if none could."""
        self.check()
        loads = {link.index: link.load for link in links if link.up and link.load < self.settings.max_queue}
        if not loads:
            raise busy(f"the queue of every replica is full: each holds {self.settings.max_queue:,} sequences.")
        return loads

    async def _serve(self, route: str, body: bytes, holding: ExitStack, errors: ErrorShape, send: Send) -> None:
        prompt = await asyncio.to_thread(lambda: PromptKey(as_completion(route, parse(body))))
        untried = list(self._links)
        while True:
            link = self._links[self._affinity.choose(prompt, self._loads_with_room(untried))]
            untried.remove(link)
            try:
                return await self._relay(link, route, body, holding, errors, send)
            except NotTaken:
                continue

    async def _relay(
        self, link: ReplicaLink, route: str, body: bytes, holding: ExitStack, errors: ErrorShape, send: Send
    ) -> None:
        begun = False
        first = latest = b""  # of the events that have been sent
        try:
            with _as_api_errors():
                async with self._requests.scope(), aclosing(link.answer(route, body)) as parts:
                    async for part in parts:
                        if not begun:
                            if part.status == 429:  # the replica counts sequences, and the front only requests
                                raise NotTaken
                            holding.close()
                            await send({"type": "http.response.start", "status": part.status, "headers": part.headers})
                            begun = True
                        latest = part.body or latest
                        first = first or latest
                        await send({"type": "http.response.body", "body": part.body, "more_body": part.more})
        except ApiError as error:
            if not begun:
                raise
            await send({"type": "http.response.body", "body": errors.last_events(error, first, latest).encode()})


@contextmanager
def _as_api_errors() -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        raise _unavailable("the server is shutting down.") from None
    except ReplicaLost:
        # The request goes to no other replica, since it may be what killed this one.
        raise _unavailable("the replica that had this request has died. Send it again.") from None


def _unavailable(reason: str) -> ApiError:
    return ApiError(503, reason, code="unavailable")


class _Merged(Collector):
    """The front's own metrics, and each replica's under its label. Only the front's count of responses is kept."""

    def __init__(self, own: Collector, reports: Sequence[str]) -> None:
        self._own = own
        self._reports = reports

    def collect(self) -> Iterator[Metric]:
        own = {family.name: family for family in self._own.collect()}
        merged: dict[str, Metric] = {}
        for index, report in enumerate(self._reports):
            for family in text_string_to_metric_families(report):
                # In the text, the time at which a counter was created is a family of its own.
                if family.name.removesuffix("_created") in own:
                    continue
                whole = merged.setdefault(family.name, Metric(family.name, family.documentation, family.type))
                for sample in family.samples:
                    whole.add_sample(sample.name, sample.labels | {"replica": str(index)}, sample.value)
        yield from merged.values()
        yield from own.values()
