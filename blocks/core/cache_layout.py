"""The memory that one stack keeps for each sequence: pages of the KV cache, and slots of recurrent state."""

from dataclasses import dataclass, field

from torch import Tensor

from specloom.kernels.batch import PageGroup
from specloom.kernels.layouts import Array


@dataclass(eq=False)
class Pages(Array):
    scales: Tensor | None = field(default=None, repr=False)  # float32 [pages, heads, PAGE_SIZE], if they are int8


@dataclass
class CacheLayout:
    pages: list[tuple[Pages, PageGroup]] = field(default_factory=list)  # shapes are those of one page
    slots: list[Array] = field(default_factory=list)  # shapes are those of one slot
    thresholds: set[int] = field(default_factory=set)  # a sequence that grows past one of these lengths is recomputed
    budgets: set[int] = field(default_factory=set)  # past one of these lengths, an indexer leaves some keys unseen
    long_steps: bool = False  # whether a step's workspace grows with the context
    both_ways: bool = False  # whether rows see later ones, so that a sequence must be computed in one step

    @property
    def arrays(self) -> list[Array]:
        return [*self.slots, *(pages for pages, _ in self.pages)]
