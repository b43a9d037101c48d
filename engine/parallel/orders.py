"""What a follower must know, as plain data."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from specloom.blocks.stack.decoder import Decoder
from specloom.engine.execute.kv_cache import CacheCost
from specloom.engine.execute.placement import dtype_name
from specloom.engine.load.memory import MemoryPlan
from specloom.kernels.batch import Bounds, Span


@dataclass(frozen=True)
class Recipe:
    """How to make a shard of the leader's model. The spec and the config come resolved, so nothing is looked up."""

    spec: str  # YAML
    config: dict[str, Any]
    origin: str
    format: str
    dtype: str
    backend: str
    quantize: dict[str, str]
    folder: str  # the leader's working one
    source: str | None  # None for random weights
    revision: str | None
    seed: int | None


def pack_plan(plan: MemoryPlan) -> list[Any]:
    bounds = plan.bounds
    sizes = [bounds.vocabulary, bounds.positions, list(bounds.pages.items()), bounds.slots]
    return [dtype_name(plan.page_dtype), plan.max_batch_tokens, plan.tables, *sizes]


def unpack_plan(packed: list[Any], stacks: Sequence[Decoder]) -> MemoryPlan:
    """As much of it as an engine is made from."""
    name, tokens, tables, vocabulary, positions, pages, slots = packed
    dtype = getattr(torch, name)
    bounds = Bounds(vocabulary, positions, dict(pages), slots)
    return MemoryPlan(0, 0, 0, CacheCost.of(stacks, dtype), dtype, tokens, bounds, tables=tables)


def pack_span(span: Span) -> list[Any]:
    pages = [(group, list(table)) for group, table in span.pages.items()]
    rest = [span.source_slot, span.target_slot, list(span.saves), span.outputs]
    return [list(map(int, span.tokens)), span.position, span.horizon, pages, *rest]


def unpack_span(packed: list[Any]) -> Span:
    tokens, position, horizon, pages, *rest = packed
    return Span(tokens, position, horizon, dict(pages), *rest)
