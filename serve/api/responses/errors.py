"""Errors as the Responses API gives them. Only those in a stream differ from those of completions."""

import json

from specloom.serve.api.errors import ApiError, ErrorShape, named_event

_DATA = b"\ndata: "


class ResponsesErrors(ErrorShape):
    def last_events(self, error: ApiError, first: bytes, latest: bytes) -> str:
        """OpenAI's library raises at the first of the two events, and Codex at the second."""
        response = json.loads(first.partition(_DATA)[2].partition(b"\n")[0])["response"]
        number = json.loads(latest.rpartition(_DATA)[2])["sequence_number"]
        described = self.body(error)["error"]
        code = "context_length_exceeded" if error.code == "context_length_exceeded" else "server_error"
        cause = {"code": code, "message": described["message"]}
        return named_event(
            "error", **cause, param=error.param, error=described | cause, sequence_number=number + 1
        ) + named_event(
            "response.failed", response=response | {"status": "failed", "error": cause}, sequence_number=number + 2
        )
