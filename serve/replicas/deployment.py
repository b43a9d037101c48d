"""A replica on Ray Serve. Each is a deployment to itself, so that the front can choose among them."""

from collections.abc import AsyncGenerator, Mapping
from contextlib import AsyncExitStack, aclosing, suppress
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayActorError
from ray.util.queue import Queue

from specloom.errors import SpecloomError
from specloom.serve.replicas.links import ResponsePart
from specloom.serve.replicas.replica import HEALTH_PERIOD, HEALTH_TIMEOUT, loaded_replica, replica_settings
from specloom.serve.replicas.reservations import Reservation, keep_within
from specloom.serve.settings import ServerSettings


def machines() -> dict[str, dict[str, float]]:
    """The resources of each live machine of the cluster, by its id."""
    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}


def deployments(
    source: str,
    loading: Mapping[str, Any],
    settings: ServerSettings,
    count: int,
    share: Reservation,
    drain: float,
    load_errors: Queue | None = None,
) -> list[serve.Application]:
    """A replica that cannot load puts the message in `load_errors`, since Serve reports only a traceback's text."""
    deployment = serve.deployment(
        RayReplica,
        ray_actor_options={"num_cpus": share.cpus, "num_gpus": share.gpus},
        # The front and the app keep the queue's limit, and answer 429. Serve's own limit would make requests wait.
        max_ongoing_requests=min(2 * settings.max_queue + 64, 2**30),
        max_constructor_retry_count=1,  # for the first start only: a successor is tried until it loads
        health_check_period_s=HEALTH_PERIOD,
        health_check_timeout_s=HEALTH_TIMEOUT,
        graceful_shutdown_timeout_s=drain,
        logging_config={"log_level": "WARNING", "enable_access_log": False},
    )
    arguments = (source, dict(loading), replica_settings(settings), share, load_errors)
    return [deployment.options(name=f"replica-{index}").bind(*arguments) for index in range(count)]


class RayReplica:
    async def __init__(  # type: ignore[misc]
        self,
        source: str,
        loading: dict[str, Any],
        settings: ServerSettings,
        share: Reservation,
        load_errors: Queue | None,
    ) -> None:
        self._held = AsyncExitStack()
        machine = machines()[ray.get_runtime_context().get_node_id()]
        try:
            loading = keep_within(share, machine, loading)
            self._replica = await self._held.enter_async_context(loaded_replica(source, loading, settings))
        except SpecloomError as error:
            if load_errors is not None:
                with suppress(RayActorError):  # the queue lasts only until the first replicas have loaded
                    await load_errors.put_async(str(error))
            raise RuntimeError(str(error)) from None

    async def __del__(self) -> None:
        if hasattr(self, "_held"):
            await self._held.aclose()

    async def check_health(self) -> None:
        try:
            self._replica.check_health()
        except SpecloomError as error:
            raise RuntimeError(str(error)) from None  # Ray cannot unpickle an ApiError

    async def answer(self, route: str, body: bytes | None) -> AsyncGenerator[ResponsePart | None, None]:
        await self.check_health()
        async with aclosing(self._replica.answer(route, body)) as parts:
            async for part in parts:
                yield part
