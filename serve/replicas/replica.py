"""One engine in a process of Ray's. Each is a deployment to itself, so that the front can choose among them."""

import asyncio
import json
import logging
import re
import sys
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
from prometheus_client.core import Metric
from ray import serve
from starlette.types import ASGIApp, Message

from specloom.errors import SpecloomError
from specloom.serve.replicas.links import ResponsePart
from specloom.serve.replicas.reservations import MEMORY_SHARE, Reservation
from specloom.serve.settings import ServerSettings

_HEALTH_PERIOD = 2  # seconds. Serve replaces a replica that fails three checks in a row


class Refused(Exception):
    """Serve passes a failure to start on as the text of a traceback. `refusal` finds this one's message there."""


def refusal(report: str) -> str | None:
    found = re.search(r'\.Refused: (".*")', report)
    return json.loads(found[1]) if found else None


def replicas(
    source: str, loading: Mapping[str, Any], settings: ServerSettings, count: int, share: Reservation, drain: float
) -> list[serve.Application]:
    deployment = serve.deployment(
        Replica,
        ray_actor_options={"num_cpus": share.cpus, "num_gpus": share.gpus},
        # The queue's limit is kept by the front and the app, which answer 429. Serve's would make requests wait.
        max_ongoing_requests=min(2 * settings.max_queue + 64, 2**30),
        max_constructor_retry_count=1,  # of the first start: a replacement is tried until it works
        health_check_period_s=_HEALTH_PERIOD,
        graceful_shutdown_timeout_s=drain,
        logging_config={"log_level": "WARNING", "enable_access_log": False},
    )
    keyless = replace(settings, api_key=None)
    return [deployment.options(name=f"replica-{n}").bind(source, dict(loading), keyless, share) for n in range(count)]


class Replica:
    async def __init__(  # type: ignore[misc]
        self, source: str, loading: dict[str, Any], settings: ServerSettings, share: Reservation
    ) -> None:
        from specloom.serve.api.app import loaded_app

        _keep_to_loopback()
        self._held = AsyncExitStack()
        try:
            self._app = self._held.enter_context(loaded_app(source, _within(share, loading), settings))
        except SpecloomError as error:
            raise Refused(json.dumps(str(error))) from None
        self._service = self._app.state.service
        await self._held.enter_async_context(self._service.running())

    async def __del__(self) -> None:
        if hasattr(self, "_held"):
            await self._held.aclose()

    async def check_health(self) -> None:
        try:
            self._service.check()
        except SpecloomError as error:
            raise RuntimeError(str(error)) from None  # an ApiError cannot be unpickled

    async def card(self) -> dict[str, Any]:
        await self.check_health()
        return self._service.card

    async def figures(self) -> list[Metric]:
        return list(self._service.metrics.registry.collect())

    async def answer(self, route: str, body: bytes) -> AsyncIterator[ResponsePart | None]:
        """None comes first, to say that the request is taken."""
        await self.check_health()
        yield None
        sent: asyncio.Queue[Message | None] = asyncio.Queue()
        work = asyncio.create_task(_post(self._app, route, body, sent))
        try:
            start = await sent.get()
            more = True
            while start and more:
                # A part costs a call between processes, so it takes all that has been written meanwhile.
                waiting = [await sent.get(), *(sent.get_nowait() for _ in range(sent.qsize()))]
                messages = [message for message in waiting if message]
                more = messages[-1].get("more_body", False) if messages else True
                if more and waiting[-1] is None:
                    return
                yield ResponsePart(
                    start["status"], start["headers"], b"".join(message["body"] for message in messages), more
                )
        finally:
            work.cancel()


async def _post(app: ASGIApp, route: str, body: bytes, sent: asyncio.Queue[Message | None]) -> None:
    """Puts the messages of the response in `sent`, and then None."""
    received: asyncio.Queue[Message] = asyncio.Queue()
    received.put_nowait({"type": "http.request", "body": body})
    scope = {"type": "http", "method": "POST", "path": route, "headers": [], "query_string": b""}
    try:
        await app(scope, received.get, sent.put)
    except Exception:  # it has been answered with 500
        logging.getLogger("specloom.serve").exception("A request failed.")
    finally:
        sent.put_nowait(None)


def _keep_to_loopback() -> None:
    """Once a replica is built, Serve opens a gRPC port on every interface, even on a node that is loopback's alone."""
    host = ray.util.get_node_ip_address()
    internals = sys.modules.get("ray.serve._private.replica")
    if host in ("127.0.0.1", "::1") and (add_port := getattr(internals, "add_port_to_grpc_server", None)):
        local = f"[{host}]" if ":" in host else host
        vars(internals)["add_port_to_grpc_server"] = lambda server, at: add_port(server, at.replace("[::]", local))


def _within(share: Reservation, loading: dict[str, Any]) -> dict[str, Any]:
    """Keeps to as much of the machine's cores and memory as the replica has of its CPUs, or of a GPU that it shares."""
    import torch

    from specloom.kernels.cpu.threads import usable_cores

    here = ray.get_runtime_context().get_node_id()
    machine = next(node["Resources"] for node in ray.nodes() if node["NodeID"] == here)
    part = share.cpus / machine["CPU"]
    torch.set_num_threads(
        max(1, min(torch.get_num_threads(), round(part * usable_cores(Path("/sys")))))
    )  # no hyperthreads
    memory = None
    if 0 < share.gpus < 1:
        memory = int(MEMORY_SHARE * share.gpus * torch.cuda.mem_get_info()[1])
    elif not share.gpus and part < 1:
        memory = int(MEMORY_SHARE * part * machine["memory"] / (loading.get("tensor_parallel") or 1))
    device = "cuda" if share.gpus else "cpu"
    return loading | {"device": device, "memory": memory if loading.get("memory") is None else loading["memory"]}
