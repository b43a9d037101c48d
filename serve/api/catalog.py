"""The routes that take a body: each one's parameters, and the shape of its errors. Nothing here imports torch."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from starlette.datastructures import Headers
from starlette.types import Scope

from specloom.serve.api.completions.parameters import ChatParameters, TextParameters
from specloom.serve.api.completions.tokenizing import TokenizeParameters
from specloom.serve.api.embeddings import EmbeddingParameters
from specloom.serve.api.errors import ApiError, ErrorShape
from specloom.serve.api.messages.errors import MessagesErrors
from specloom.serve.api.messages.parameters import CountParameters, MessagesParameters
from specloom.serve.api.parameters import Parameters
from specloom.serve.api.responses.errors import ResponsesErrors
from specloom.serve.api.responses.parameters import ResponsesParameters

PARAMETERS: dict[str, type[Parameters]] = {
    "/v1/chat/completions": ChatParameters,
    "/v1/completions": TextParameters,
    "/v1/embeddings": EmbeddingParameters,
    "/v1/messages": MessagesParameters,
    "/v1/messages/count_tokens": CountParameters,
    "/v1/responses": ResponsesParameters,
    "/tokenize": TokenizeParameters,
}


def path_of(scope: Scope) -> str:
    return scope["path"].removeprefix(scope.get("root_path", ""))


def error_shape(scope: Scope) -> ErrorShape:
    """By the path. Where that is no one API's, as with /v1/models, Anthropic's clients are known by a header."""
    path = path_of(scope)
    if path.startswith("/v1/messages") or (path not in PARAMETERS and "anthropic-version" in Headers(scope=scope)):
        return MessagesErrors()
    return ResponsesErrors() if path == "/v1/responses" else ErrorShape()


def as_completion(route: str, data: Mapping[str, Any]) -> Mapping[str, Any]:
    """The prompt of a request to any route, in the form of a request for a completion. A bad one stays as it is."""
    if PARAMETERS[route] not in (TextParameters, TokenizeParameters, EmbeddingParameters):
        with suppress(ApiError):
            query = PARAMETERS[route].of(data).query()
            return {"messages": query.prompts[0], "tools": query.options["tools"]}
    return data
