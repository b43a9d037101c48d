"""What a follower must know, as plain data."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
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
    adapter: list[Any] | None = None  # its name and revision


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


class SpanPacker:
    """Packs each step's spans for a `SpanUnpacker`, which must get every one of them, in order.

    A page table is sent as the number of a table of the step before, and the pages that have been added to it.
    """

    def __init__(self) -> None:
        self._sent: dict[int, tuple[int, list[int]]] = {}  # by the table's identity: its number, and a copy

    def pack(self, spans: Sequence[Span]) -> list[Any]:
        before = self._sent
        self._sent = {}
        numbers = count()
        packed = []
        for span in spans:
            tables = []
            for group, table in span.pages.items():
                pages = list(table)
                number, earlier = before.get(id(table), (None, []))
                extends = pages[: len(earlier)] == earlier
                tables.append([group, number, pages[len(earlier) :]] if extends else [group, None, pages])
                self._sent[id(table)] = next(numbers), pages
            rest = [span.source_slot, span.target_slot, list(span.saves), span.outputs]
            packed.append([list(map(int, span.tokens)), span.position, span.horizon, tables, *rest])
        return packed


class SpanUnpacker:
    def __init__(self) -> None:
        self._tables: list[list[int]] = []

    def unpack(self, packed: list[Any]) -> list[Span]:
        before = self._tables
        self._tables = []
        spans = []
        for tokens, position, horizon, tables, *rest in packed:
            pages = {group: added if number is None else before[number] + added for group, number, added in tables}
            self._tables += pages.values()
            spans.append(Span(tokens, position, horizon, pages, *rest))
        return spans
