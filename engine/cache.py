"""The tensors behind pages and slots."""

import math
from dataclasses import dataclass

import torch

from specloom.blocks.decoder import Decoder
from specloom.blocks.parameters import Inventory
from specloom.engine.placement import Placement
from specloom.kernels.batch import PAGE_SIZE, Bounds

MAX_SEQUENCES = 64  # that run at once; more wait their turn


@dataclass(frozen=True)
class CacheCost:
    """In bytes."""

    page: int  # one page of every layer
    slot: int

    @staticmethod
    def of(inventory: Inventory, dtype: torch.dtype) -> "CacheCost":
        page = sum(math.prod(array.shape) for array, _ in inventory.pages) * dtype.itemsize
        return CacheCost(page, sum(math.prod(array.shape) for array in inventory.slots) * 4)


def allocate_cache(decoder: Decoder, placement: Placement, context: int, budget: int) -> Bounds:
    """Reserve up to `budget` bytes. The system commits host memory only as pages are first written."""
    inventory = decoder.inventory
    cost = CacheCost.of(inventory, placement.dtype)
    slots = max(1, min(MAX_SEQUENCES, budget // 2 // max(cost.slot, 1)))
    wanted = slots * math.ceil(context / PAGE_SIZE)
    pages = max(1, min(wanted, (budget - slots * cost.slot) // max(cost.page, 1), 2**31 - 1))
    for array, _ in inventory.pages:
        array.data = torch.empty(pages, *array.shape, dtype=placement.dtype, device=placement.device)
    for array in inventory.slots:
        array.data = torch.empty(slots, *array.shape, dtype=torch.float32, device=placement.device)
    return Bounds(decoder.vocabulary, context, {group: pages for _, group in inventory.pages}, slots)
