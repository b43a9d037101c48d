"""Errors, the shape in which OpenAI's API gives them, and the JSON that everything is sent as."""

import json
from collections.abc import Mapping
from typing import Any

from starlette.responses import Response

from specloom.errors import SpecloomError
from specloom.serve.settings import MAX_MESSAGE

Json = dict[str, Any]

_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}

# All ASCII: some clients would take U+2028 for the end of an event.
encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def json_response(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(encode(value), status, headers, "application/json")


def named_event(kind: str, **fields: Any) -> str:
    """A server-sent event that gives its type both as its name and in its data."""
    return f"event: {kind}\ndata: {encode({'type': kind, **fields})}\n\n"


class ApiError(SpecloomError):
    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        if len(message) > MAX_MESSAGE:  # it quotes the request, and ends with the remedy
            message = f"{message[: MAX_MESSAGE // 2 - 3]}...{message[-MAX_MESSAGE // 2 :]}"
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code
        self.headers = headers

    def event(self) -> str:
        """For a stream that has begun."""
        return f"data: {encode(ErrorShape().body(self))}\n\n"


class ContextOverflow(ApiError):
    """An agent shortens its conversation when it gets this, but only if it recognises the words."""

    def __init__(self, message: str, param: str, tokens: int, context: int) -> None:
        super().__init__(400, message, param, "context_length_exceeded")
        self.tokens = tokens  # of the prompt, at least
        self.context = context


class ErrorShape:
    """How an API writes an error. This is the shape of OpenAI's completions."""

    def body(self, error: ApiError) -> Json:
        message = str(error)
        if isinstance(error, ContextOverflow):
            message = f"This model's maximum context length is {error.context} tokens: {message}"
        kind = _TYPES.get(error.status, "invalid_request_error")
        return {"error": {"message": message, "type": kind, "param": error.param, "code": error.code}}

    def response(self, error: ApiError) -> Response:
        return json_response(self.body(error), error.status, error.headers)

    def last_events(self, error: ApiError, first: bytes, latest: bytes) -> str:
        """Ends a stream that has begun. `first` and `latest` are the first and the latest events that it has sent."""
        return f"data: {encode(self.body(error))}\n\ndata: [DONE]\n\n"


def unsupported(name: str, what: str, remedy: str = "Leave it out.") -> ApiError:
    """For a parameter that would change the answer."""
    return ApiError(400, f"{name}: {what} is not implemented. {remedy}", name, "unsupported_parameter")


def busy(reason: str) -> ApiError:
    return ApiError(429, f"{reason} Try again shortly.", code="queue_full", headers={"Retry-After": "1"})


def failure(error: BaseException) -> ApiError:
    """The words of an unforeseen error go to the log alone: they may tell of the machine, or of another request."""
    if isinstance(error, ApiError):
        return error
    return ApiError(500, str(error) if isinstance(error, SpecloomError) else "the server failed. Its log says why.")
