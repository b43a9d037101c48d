"""The ASGI app: its routes and its key. It knows nothing of the server that runs it."""

import hashlib
import hmac
import time
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from specloom.engine.model import Model
from specloom.engine.scheduler import longest_sequence
from specloom.registry.problems import shown
from specloom.serve.errors import ApiError, failure, json_response
from specloom.serve.schemas import ChatParameters, TextParameters
from specloom.serve.service import Endpoint, Service
from specloom.serve.settings import ServerSettings

_ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/models", "/health", "/metrics")


def create_app(model: Model, settings: ServerSettings) -> FastAPI:
    """Its lifespan, which runs once, starts and stops the thread that runs the steps."""
    service = Service(model, settings)
    card = {"id": settings.name, "object": "model", "created": int(time.time()), "owned_by": "specloom"}
    card["max_model_len"] = longest_sequence(model._engine.runner.bounds)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        service.bridge.start()
        try:
            yield
        finally:
            await service.bridge.stop()
            service.workers.shutdown(wait=False, cancel_futures=True)

    app = FastAPI(lifespan=lifespan, openapi_url=None, redirect_slashes=False)
    app.state.settings, app.state.bridge = settings, service.bridge
    app.add_middleware(_Gate, service=service)
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, _refuse)
    app.router.routes += [
        Route("/v1/chat/completions", Endpoint(service, ChatParameters), methods=["POST"]),
        Route("/v1/completions", Endpoint(service, TextParameters), methods=["POST"]),
    ]

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [card]})

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        service.check_model(name)
        return json_response(card)

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        service.bridge.check()
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"there is no {request.method} {shown(request.scope['path'])}. The routes are {', '.join(_ROUTES)}."
        error = ApiError(error.status_code, message, headers=error.headers)
    return failure(error).response()


class _Gate:
    """Asks for the key before a path is looked up or a body is read, and counts the responses."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app, self._responses = app, service.metrics.responses
        self._digest = None if (key := service.settings.api_key) is None else _digest(key)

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
