"""The options of `load` and `from_config`, checked."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

import torch

from specloom.blocks.stack.decoder import Decoder
from specloom.engine.execute.placement import Placement, choose_graphs, choose_host_embedding
from specloom.engine.expert_streaming.sizing import CacheSize
from specloom.engine.sizes import SIZE, parse_size
from specloom.errors import RequestError, did_you_mean
from specloom.registry.spec import SpecLike
from specloom.weights.mapping.plan import LoadPlan
from specloom.weights.quantize.precision import Precision
from specloom.weights.tensors import Tensors

MAX_SPECULATE = 32
MAX_CACHED = 2**16  # experts a layer: none has more
MAX_RANKS = 128
KV_DTYPES = ("auto", "int8")


@dataclass(frozen=True)
class LoadOptions:
    # What the weights are. A second engine cannot change these.
    dtype: str | torch.dtype = "auto"
    device: str | torch.device = "auto"
    backend: str = "auto"
    spec: SpecLike | None = None
    config: Any = None
    adapter: Any = None
    tokenizer: Any = None
    mmproj: Any = None
    revision: str | None = None
    trust_remote_code: bool = False
    config_overrides: Mapping[str, Any] | None = None
    quantize: str | Mapping[str, str] | None = None
    tensor_parallel: int = 1
    # How the engine runs them.
    max_context: int | None = None
    max_batch_tokens: int | None = None
    memory: int | None = None  # bytes
    kv_dtype: str = "auto"
    prefix_cache: bool = True
    speculate: int = 0
    cuda_graphs: bool = True
    embedding_device: Any = None
    expert_cache: CacheSize | Literal["auto", "off"] = "auto"
    expert_prefetch: bool = True

    @staticmethod
    def of(options: Mapping[str, Any]) -> "LoadOptions":
        """Checks a caller's options. None takes the default."""
        known = [field.name for field in fields(LoadOptions)]
        for name in options.keys() - known:
            raise RequestError(f'there is no option "{name}".{did_you_mean(name, known)}')
        given = {name: value for name, value in options.items() if value is not None}
        if "memory" in given:
            given["memory"] = parse_size(given["memory"], "memory")
        if "expert_cache" in given:
            given["expert_cache"] = _cache_size(given["expert_cache"])
        checked = LoadOptions(**given)
        if checked.tensor_parallel > 1:
            return checked.resident("with tensor_parallel each rank keeps its experts in memory. Use one or the other")
        return checked

    def __post_init__(self) -> None:
        Precision.of(self.quantize)  # refuses a bad plan
        for name in ("max_context", "max_batch_tokens"):
            if (value := getattr(self, name)) is not None and (type(value) is not int or not 1 <= value < 2**31):
                raise RequestError(f"{name} must be a whole number from 1, not {value!r:.40}.")
        if type(self.speculate) is not int or not 0 <= self.speculate <= MAX_SPECULATE:
            raise RequestError(
                f"speculate must be a whole number from 0 to {MAX_SPECULATE}, not {self.speculate!r:.40}."
            )
        if type(ranks := self.tensor_parallel) is not int or not 1 <= ranks <= MAX_RANKS:
            raise RequestError(f"tensor_parallel must be a whole number from 1 to {MAX_RANKS}, not {ranks!r:.40}.")
        if self.kv_dtype not in KV_DTYPES:
            raise RequestError(f"kv_dtype must be {' or '.join(KV_DTYPES)}, not {self.kv_dtype!r:.40}.")
        for name in ("prefix_cache", "expert_prefetch"):
            if type(value := getattr(self, name)) is not bool:
                raise RequestError(f"{name} must be True or False, not {value!r:.40}.")

    @property
    def precision(self) -> Precision:
        return Precision.of(self.quantize)

    @property
    def on_meta(self) -> bool:
        return str(self.device).startswith("meta")

    def for_tensors(self, plans: Sequence[LoadPlan], tensors: Tensors) -> "LoadOptions":
        """With streaming ruled out, unless the experts are in files that can be read in pieces."""
        if all(tensors.stored[fill.name].extents for plan in plans for fill in plan.fills if fill.parts[0].stack):
            return self
        return self.resident(
            f"experts are streamed from safetensors or GGUF files, which {tensors.origin} is not. "
            "Save it as safetensors, or run specloom convert"
        )

    def resident(self, reason: str) -> "LoadOptions":
        """With streaming ruled out, for a `reason` that a caller who asked for it is told."""
        if isinstance(self.expert_cache, CacheSize):
            raise RequestError(f"expert_cache cannot be used: {reason}.")
        return replace(self, expert_cache="off")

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


def _cache_size(value: Any) -> CacheSize | str:
    """A bare number is a count, also as text."""
    text = str(value).strip() if type(value) in (int, str) else ""
    if text in ("auto", "off"):
        return text
    if text[-1:].isalpha() and SIZE.fullmatch(text):
        return CacheSize(parse_size(text, "expert_cache"))
    if re.fullmatch(r"[0-9]{1,9}", text) and 1 <= int(text) <= MAX_CACHED:
        return CacheSize(int(text), per_layer=True)
    raise RequestError(
        f'expert_cache must be a size such as "4GiB", a count of experts a layer from 1 to {MAX_CACHED:,}, '
        f'"auto" or "off", not {value!r:.40}.'
    )
