"""The routes, over one engine or over replicas. It knows nothing of the server that runs it."""

import time
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, Protocol

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Counter
from starlette.exceptions import HTTPException
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from specloom.messages import shown
from specloom.serve.api.catalog import PARAMETERS, error_shape
from specloom.serve.api.errors import ApiError, failure, json_response
from specloom.serve.api.gate import Gate
from specloom.serve.page import page_routes
from specloom.serve.settings import ServerSettings

_ROUTES = (*PARAMETERS, "/v1/models", "/health", "/metrics")


class Answerer(Protocol):
    """Where the answers come from."""

    settings: ServerSettings
    card: dict[str, Any]  # the model, as /v1/models gives it
    responses: Counter

    def running(self) -> AbstractAsyncContextManager[None]: ...

    def check(self) -> None:
        """Raises unless it is fit to answer."""

    async def figures(self) -> bytes: ...

    async def generate(self, route: str, scope: Scope, receive: Receive, send: Send) -> None: ...


def response_counter(registry: CollectorRegistry) -> Counter:
    meaning = "Responses, by route and status."
    return Counter("specloom_http_responses", meaning, ["route", "status"], registry=registry)


def model_card(name: str, context: int) -> dict[str, Any]:
    """OpenAI's fields and Anthropic's. Clients look for the context length under each of three names."""
    now = time.gmtime(created := int(time.time()))
    return {
        "id": name,
        "object": "model",
        "created": created,
        "owned_by": "specloom",
        "type": "model",
        "display_name": name,
        "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", now),
        **dict.fromkeys(("max_model_len", "context_length", "max_input_tokens"), context),
    }


def check_model(settings: ServerSettings, name: str | None) -> None:
    if name not in (None, settings.name):
        message = f"there is no model {shown(name)}. This server has {shown(settings.name)}."
        raise ApiError(404, message, "model", "model_not_found")


def routed(source: Answerer) -> FastAPI:
    """Its lifespan, which runs once, starts and stops the source."""

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with source.running():
            yield

    app = FastAPI(lifespan=lifespan, openapi_url=None, redirect_slashes=False)
    app.state.settings = source.settings
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, _refuse)
    app.router.routes += [Route(route, _Endpoint(source, route), methods=["POST"]) for route in PARAMETERS]
    app.router.routes += page_routes()

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [source.card], "has_more": False})

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        check_model(source.settings, name)
        return json_response(source.card)

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        source.check()
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(await source.figures(), media_type=CONTENT_TYPE_LATEST)

    def count(path: str, status: int) -> None:
        source.responses.labels(path if path in _ROUTES else "other", status).inc()

    # `add_middleware` would put it inside the handler of unforeseen errors, whose responses need CORS headers too.
    app.middleware_stack = Gate(app.build_middleware_stack(), source.settings, count)
    return app


class _Endpoint:
    """Plain ASGI: a chunk then costs one call."""

    def __init__(self, source: Answerer, route: str) -> None:
        self._source = source
        self._route = route

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._source.generate(self._route, scope, receive, send)


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"there is no {request.method} {shown(request.scope['path'])}. The routes are {', '.join(_ROUTES)}."
        error = ApiError(error.status_code, message, headers=error.headers)
    return error_shape(request.scope).response(failure(error))
