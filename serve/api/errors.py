"""Errors in OpenAI's shape, and the JSON that everything is sent as."""

import json
from collections.abc import Mapping

from starlette.responses import Response

from specloom.errors import SpecloomError
from specloom.serve.settings import MAX_MESSAGE

_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}

# All ASCII: some clients would take U+2028 for the end of an event.
encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def json_response(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(encode(value), status, headers, "application/json")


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
        self.headers = headers
        kind = _TYPES.get(status, "invalid_request_error")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    def event(self) -> str:
        """For a stream that has begun."""
        return f"data: {encode(self.body)}\n\n"

    def response(self) -> Response:
        return json_response(self.body, self.status, self.headers)


def busy(reason: str) -> ApiError:
    return ApiError(429, f"{reason} Try again shortly.", code="queue_full", headers={"Retry-After": "1"})


def failure(error: BaseException) -> ApiError:
    """The words of an unforeseen error go to the log alone: they may tell of the machine, or of another request."""
    if isinstance(error, ApiError):
        return error
    return ApiError(500, str(error) if isinstance(error, SpecloomError) else "the server failed. Its log says why.")
