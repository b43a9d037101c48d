"""The application for Serve's own config files. The front is then a deployment too, behind Serve's proxy."""

import os
from collections.abc import Mapping
from contextlib import AsyncExitStack
from dataclasses import fields, replace
from typing import Annotated, Any

import ray
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from ray import serve
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from specloom.engine.sizes import parse_size
from specloom.errors import RequestError, did_you_mean
from specloom.messages import dotted, first_of, sentence
from specloom.registry.language.schema import listed
from specloom.serve.api.origins import named_origins
from specloom.serve.replicas.deployment import deployments, machines
from specloom.serve.replicas.front import front_app
from specloom.serve.replicas.links import ServeHandle
from specloom.serve.replicas.reservations import share_of
from specloom.serve.settings import KEY_VARIABLE, MAX_REPLICAS, ServerSettings


class Arguments(BaseModel):
    """The flags of `specloom serve`, except those that Serve's own options replace."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    model: str
    replicas: Annotated[int, Field(ge=1, le=MAX_REPLICAS)] = 1
    replica_cpus: Annotated[int, Field(ge=1)] | None = None
    load: dict[str, Any] = {}
    api_key_env: str | None = None
    allow_origin: Annotated[list[str], BeforeValidator(listed)] = []
    served_name: str | None = None
    tool_format: str | None = None
    max_queue: int = ServerSettings.max_queue
    max_body: int | str = ServerSettings.max_body
    client_timeout: float = ServerSettings.client_timeout
    step_timeout: float = ServerSettings.step_timeout
    drain: Annotated[float, Field(ge=0)] = 60


def checked(args: Mapping[str, Any]) -> tuple[Arguments, ServerSettings]:
    from specloom.engine.load.options import LoadOptions
    from specloom.engine.sampling.sampler import SamplingOptions

    if "api_key" in args:
        raise RequestError("args cannot hold the key, since Serve logs them. Name its variable in api_key_env.")
    try:
        given = Arguments.model_validate(args)
    except ValidationError as invalid:
        path, message = sentence(first_of(invalid.errors()), Arguments, "args", "key")
        raise RequestError(f"{dotted(path)}: {message}" if path else message) from None
    known = [field.name for field in fields(LoadOptions)]
    for name in given.load.keys() - known:
        raise RequestError(f'load has no option "{name}".{did_you_mean(name, known)}')
    LoadOptions.of(given.load)
    SamplingOptions().updated({"tool_format": given.tool_format})
    settings = ServerSettings(
        name=given.model if given.served_name is None else given.served_name,
        tool_format=given.tool_format,
        max_queue=given.max_queue,
        max_body=parse_size(given.max_body, "max_body"),
        client_timeout=given.client_timeout,
        step_timeout=given.step_timeout,
        origins=named_origins(given.allow_origin),
    )
    return given, settings


def application(args: Mapping[str, Any]) -> serve.Application:
    given, settings = checked(args)
    if not ray.is_initialized():
        raise RequestError(
            "build_app sizes the replicas by the cluster. Name it in a config file, or call ray.init first."
        )
    # Reserved resources count as free, since they may be held by the replicas that these will replace.
    share = share_of(list(machines().values()), ray.cluster_resources(), given.replicas, given.load, given.replica_cpus)
    front = serve.deployment(
        Ingress,
        name="front",
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=2**30,  # the front refuses a request past its limits. Serve would make it wait
        graceful_shutdown_timeout_s=given.drain,
    )
    replicas = deployments(given.model, given.load, settings, given.replicas, share, given.drain)
    return front.bind(settings, given.api_key_env, *replicas)


def with_key(settings: ServerSettings, variable: str | None) -> ServerSettings:
    """A variable that is named but not set is an error. Otherwise the server would run with no key."""
    if variable is not None and variable not in os.environ:
        raise RequestError(
            "the variable that api_key_env names is not set here. Set it on each machine before ray start."
        )
    return replace(settings, api_key=os.environ.get(variable or KEY_VARIABLE))


class Ingress:
    async def __init__(self, settings: ServerSettings, key_variable: str | None, *handles: Any) -> None:  # type: ignore[misc]
        self._held = AsyncExitStack()
        self._app = front_app([ServeHandle(handle) for handle in handles], with_key(settings, key_variable))
        await self._held.enter_async_context(self._app.router.lifespan_context(self._app))

    async def __call__(self, _: Request) -> Response:
        return _Delegated(self._app)


class _Delegated(Response):
    """Serve runs a response as an ASGI app, on a request whose body is still unread."""

    def __init__(self, app: ASGIApp) -> None:
        super().__init__()
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)
