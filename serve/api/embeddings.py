"""The parameters and the answer of /v1/embeddings. Nothing here imports torch."""

import base64
from collections.abc import Sequence
from typing import Any, Literal

from specloom.serve.api.errors import ApiError, encode
from specloom.serve.api.parameters import Count, Parameters
from specloom.serve.settings import MAX_EMBEDDED


class EmbeddingParameters(Parameters):
    prompt_name = "input"

    input: Any
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Count | None = None
    prompt: str | None = None  # goes before each text
    input_type: str | None = None  # names one of the checkpoint's own prompts, such as "query"

    def texts(self) -> list[Any]:
        """Each is text, or a list of token ids."""
        given = self.input
        if not isinstance(given, str | list) or not given:
            raise ApiError(400, "input must be text, token ids or a list of either, and not empty.", "input")
        texts = [given] if isinstance(given, str) or type(given[0]) is int else given
        if len(texts) > MAX_EMBEDDED:
            message = f"input has {len(texts):,} texts, but a request may have {MAX_EMBEDDED:,}. Send several."
            raise ApiError(400, message, "input")
        return texts

    def answer(self, model: str, vectors: Any, tokens: int, cut: Sequence[int]) -> str:
        """`vectors` is a float32 array, and `cut` says which texts were too long."""
        data = []
        for index, vector in enumerate(vectors):
            packed = self.encoding_format == "base64"
            values = base64.b64encode(vector.astype("<f4").tobytes()).decode() if packed else vector.tolist()
            data.append({"object": "embedding", "index": index, "embedding": values})
        for index in cut:
            data[index]["truncated"] = True
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return encode({"object": "list", "model": model, "data": data, "usage": usage})
