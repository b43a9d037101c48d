"""The routes and the key, over one engine or over replicas. It knows nothing of the server that runs it."""

import hashlib
import hmac
from collections.abc import AsyncIterator, Awaitable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, Protocol

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Counter
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from specloom.registry.problems import shown
from specloom.serve.errors import ApiError, failure, json_response
from specloom.serve.settings import ServerSettings

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
_ROUTES = (CHAT, TEXT, "/v1/models", "/health", "/metrics")


class Source(Protocol):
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


def check_model(settings: ServerSettings, name: str | None) -> None:
    if name not in (None, settings.name):
        message = f"there is no model {shown(name)}. This server has {shown(settings.name)}."
        raise ApiError(404, message, "model", "model_not_found")


def routed(source: Source) -> FastAPI:
    """Its lifespan, which runs once, starts and stops the source."""

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with source.running():
            yield

    app = FastAPI(lifespan=lifespan, openapi_url=None, redirect_slashes=False)
    app.state.settings = source.settings
    app.add_middleware(_Gate, source=source)
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, _refuse)
    app.router.routes += [Route(route, _Endpoint(source, route), methods=["POST"]) for route in (CHAT, TEXT)]

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [source.card]})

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

    return app


class _Endpoint:
    """Plain ASGI: a chunk then costs one call."""

    def __init__(self, source: Source, route: str) -> None:
        self._source, self._route = source, route

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._source.generate(self._route, scope, receive, send)


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"there is no {request.method} {shown(request.scope['path'])}. The routes are {', '.join(_ROUTES)}."
        error = ApiError(error.status_code, message, headers=error.headers)
    return failure(error).response()


class _Gate:
    """Asks for the key before a path is looked up or a body is read, and counts the responses."""

    def __init__(self, app: ASGIApp, source: Source) -> None:
        self._app, self._responses = app, source.responses
        self._digest = None if (key := source.settings.api_key) is None else _digest(key)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        path = scope["path"].removeprefix(scope.get("root_path", ""))

        def counted(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                self._responses.labels(path if path in _ROUTES else "other", message["status"]).inc()
            return send(message)

        if path == "/health" or self._admits(scope):
            return await self._app(scope, receive, counted)
        message = 'the API key is missing or wrong. Send it as "Authorization: Bearer KEY".'
        refusal = ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
        return await refusal.response()(scope, receive, counted)

    def _admits(self, scope: Scope) -> bool:
        if self._digest is None:
            return True
        scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
        return hmac.compare_digest(_digest(key.strip()), self._digest) and scheme.lower() == "bearer"


def _digest(key: str) -> bytes:
    """Digests are compared, so that the time taken does not tell the key's length either."""
    return hashlib.sha256(key.encode()).digest()
