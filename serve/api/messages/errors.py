"""Errors in Anthropic's shape."""

from specloom.serve.api.errors import ApiError, ContextOverflow, ErrorShape, Json, named_event

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "api_error",
}


class MessagesErrors(ErrorShape):
    def body(self, error: ApiError) -> Json:
        return {"type": "error", "error": _described(error)}

    def last_events(self, error: ApiError, first: bytes, latest: bytes) -> str:
        return named_event("error", error=_described(error))


def _described(error: ApiError) -> Json:
    message = str(error)
    if isinstance(error, ContextOverflow):  # Claude Code reads the two numbers. The answer needs a token too
        message = f"prompt is too long: {error.tokens} tokens > {error.context - 1} maximum. That is, {message}"
    return {"type": _TYPES.get(error.status, "invalid_request_error"), "message": message}
