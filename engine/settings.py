"""The options of `load` that shape an engine and not its weights."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from specloom.blocks.decoder import Decoder
from specloom.engine.placement import Placement, choose_graphs, choose_host_embedding
from specloom.errors import RequestError, did_you_mean

MAX_SPECULATE = 32
KV_DTYPES = ("auto", "int8")

_SIZE = re.compile(r"\s*(\d{1,18}(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


@dataclass(frozen=True)
class Settings:
    max_context: int | None = None
    max_batch_tokens: int | None = None
    memory: int | None = None  # bytes
    kv_dtype: str = "auto"
    prefix_cache: bool = True
    speculate: int = 0
    cuda_graphs: bool = True
    embedding_device: Any = None

    @staticmethod
    def of(options: Mapping[str, Any]) -> "Settings":
        """Checks a caller's options. None takes the default."""
        known = [field.name for field in fields(Settings)]
        for name in options.keys() - known:
            raise RequestError(f'there is no option "{name}".{did_you_mean(name, known)}')
        given = {name: value for name, value in options.items() if value is not None}
        if "memory" in given:
            given["memory"] = parse_size(given["memory"], "memory")
        return Settings(**given)

    def __post_init__(self) -> None:
        for name in ("max_context", "max_batch_tokens"):
            if (value := getattr(self, name)) is not None and (type(value) is not int or not 1 <= value < 2**31):
                raise RequestError(f"{name} must be a whole number from 1, not {value!r:.40}.")
        if type(self.speculate) is not int or not 0 <= self.speculate <= MAX_SPECULATE:
            raise RequestError(
                f"speculate must be a whole number from 0 to {MAX_SPECULATE}, not {self.speculate!r:.40}."
            )
        if self.kv_dtype not in KV_DTYPES:
            raise RequestError(f"kv_dtype must be {' or '.join(KV_DTYPES)}, not {self.kv_dtype!r:.40}.")
        if type(self.prefix_cache) is not bool:
            raise RequestError(f"prefix_cache must be True or False, not {self.prefix_cache!r:.40}.")

    def placed(self, placement: Placement, decoder: Decoder) -> Placement:
        on_host = placement.host_embedding or choose_host_embedding(self.embedding_device, placement.device, decoder)
        return replace(placement, cuda_graphs=choose_graphs(self.cuda_graphs), host_embedding=on_host)

    def context(self, allowed: int) -> int:
        if self.max_context is not None and self.max_context > allowed:
            raise RequestError(
                f"max_context is {self.max_context:,}, but the model's config allows {allowed:,}. "
                f"To go further, pass --set max_position_embeddings={self.max_context}."
            )
        return self.max_context or allowed


def parse_size(value: Any, name: str) -> int:
    """Bytes, from a count of them or from text such as 10GiB (powers of 1,024) or 10GB (of 1,000)."""
    match = _SIZE.fullmatch(str(value)) if type(value) in (int, str) else None
    if match:
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        if size := int(float(number) * (1024 if binary else 1000) ** power):
            return size
    raise RequestError(f'{name} must be a size such as "10GiB" or "500MB", not {value!r:.40}.')
