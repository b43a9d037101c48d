"""The tensors behind pages and slots."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from specloom.blocks.stack.decoder import Decoder
from specloom.kernels.batch import Bounds, PageGroup
from specloom.kernels.cpu.arena import keep_on_small_pages


@dataclass(frozen=True)
class CacheCost:
    """In bytes."""

    pages: dict[PageGroup, int]  # one page of every layer in the group
    slot: int

    @staticmethod
    def of(stacks: Sequence[Decoder], dtype: torch.dtype) -> "CacheCost":
        """`dtype` is that of the pages."""
        pages: dict[PageGroup, int] = defaultdict(int)
        for array, group in (entry for stack in stacks for entry in stack.cache_layout.pages):
            *vectors, width = array.shape
            pages[group] += math.prod(vectors) * (width * dtype.itemsize + 4 * (dtype == torch.int8))
        slot = sum(4 * math.prod(array.shape) for stack in stacks for array in stack.cache_layout.slots)
        return CacheCost(dict(pages), slot)

    def total(self, bounds: Bounds) -> int:
        return bounds.slots * self.slot + sum(count * self.pages[group] for group, count in bounds.pages.items())


class KVCache:
    """Reserves all that `bounds` allows. The system commits host memory only as it is first written."""

    def __init__(self, stacks: Sequence[Decoder], bounds: Bounds, dtype: torch.dtype, device: torch.device) -> None:
        self.paged: dict[PageGroup, list[Tensor]] = defaultdict(list)
        for layout in (stack.cache_layout for stack in stacks):
            for pages, group in layout.pages:
                pages.data = _empty_pages(bounds.pages[group], pages.shape, dtype, device)
                pages.scales = None
                if dtype == torch.int8:
                    pages.scales = torch.empty(pages.data.shape[:3], dtype=torch.float32, device=device)
                self.paged[group] += [tensor for tensor in (pages.data, pages.scales) if tensor is not None]
            for state in layout.slots:
                state.data = torch.empty(bounds.slots, *state.shape, dtype=torch.float32, device=device)

    def copy(self, copies: Iterable[tuple[PageGroup, int, int]]) -> None:
        for group, source, target in copies:
            for tensor in self.paged[group]:
                tensor[target] = tensor[source]


def _empty_pages(count: int, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """[count, heads, ...]. A CPU's thread reads one head, and does so half as fast again if its pages lie together."""
    if device.type != "cpu":
        return torch.empty(count, *shape, dtype=dtype, device=device)
    by_head = torch.empty(shape[0], count, *shape[1:], dtype=dtype, device=device)
    keep_on_small_pages(by_head)  # or the first token would take a huge page for each head
    return by_head.transpose(0, 1)
