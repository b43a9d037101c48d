"""Who gets in: the key, the origin of a web page, and the CORS answers that let a named page read responses."""

import hashlib
import hmac
from collections.abc import Awaitable, Callable

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from specloom.messages import shown
from specloom.serve.api.catalog import error_shape, path_of
from specloom.serve.api.errors import ApiError
from specloom.serve.api.origins import ANY, LOOPBACK, origin_of
from specloom.serve.page import PATHS
from specloom.serve.settings import ServerSettings

_PREFLIGHT_SECONDS = 600  # for which a browser may keep the answer


class Gate:
    """It decides before a path is looked up or a body is read. `count` is told each response's path and status."""

    def __init__(self, app: ASGIApp, settings: ServerSettings, count: Callable[[str, int], None]) -> None:
        self._app = app
        self._settings = settings
        self._count = count
        self._digest = None if settings.api_key is None else _digest(settings.api_key)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        path = path_of(scope)
        headers = Headers(scope=scope)
        origin = headers.get("origin")
        named = origin is not None and not self._settings.origins.isdisjoint((origin, ANY))

        def stamped(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                self._count(path, message["status"])
                if named:
                    message = {**message, "headers": [*message["headers"], *_cors_headers(headers["origin"])]}
            return send(message)

        answer: ASGIApp = self._app
        if named and scope["method"] == "OPTIONS" and "access-control-request-method" in headers:
            answer = _preflight(headers)  # a browser sends no key with it
        elif path in PATHS:
            pass  # the page's files hold nothing of the server, and the key is typed into it
        elif self._digest is not None:
            if path != "/health" and not _has_key(headers, self._digest):
                answer = error_shape(scope).response(_no_key())
        elif origin is not None and not named and not self._is_own(origin, scope):
            answer = error_shape(scope).response(_foreign(origin))
        return await answer(scope, receive, stamped)

    def _is_own(self, origin: str, scope: Scope) -> bool:
        """By the socket that took the request. `Host` is no evidence: it is whatever name the page was loaded from."""
        if not scope.get("server"):
            return False
        address, port = scope["server"]
        hosts = (*LOOPBACK, address, *self._settings.hosts)
        return any(origin == origin_of(scope.get("scheme", "http"), host, port) for host in hosts)


def _cors_headers(origin: str) -> list[tuple[bytes, bytes]]:
    return [
        (b"access-control-allow-origin", origin.encode("latin-1")),
        (b"access-control-expose-headers", b"Retry-After"),
        (b"vary", b"Origin"),
    ]


def _preflight(asked: Headers) -> Response:
    allowed = {"Access-Control-Allow-Methods": "GET, HEAD, POST", "Access-Control-Max-Age": str(_PREFLIGHT_SECONDS)}
    if names := asked.get("access-control-request-headers"):  # a wildcard would not cover Authorization
        allowed["Access-Control-Allow-Headers"] = names
    if "access-control-request-private-network" in asked:
        allowed["Access-Control-Allow-Private-Network"] = "true"
    return Response(headers=allowed)


def _foreign(origin: str) -> ApiError:
    message = (
        f"a web page at {shown(origin)} may not use this server, which has no key. "
        "To let it, start the server with that origin in --allow-origin, or with --api-key."
    )
    return ApiError(403, message, code="origin_not_allowed")


def _no_key() -> ApiError:
    message = 'the API key is missing or wrong. Send it as "Authorization: Bearer KEY" or "x-api-key: KEY".'
    return ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})


def _has_key(headers: Headers, digest: bytes) -> bool:
    """Either header will do, since Claude Code may send a different credential in each."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    keys = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    return any(hmac.compare_digest(_digest(key.strip()), digest) for key in keys)


def _digest(key: str) -> bytes:
    """Digests are compared, so that the time taken does not tell the key's length either."""
    return hashlib.sha256(key.encode()).digest()
