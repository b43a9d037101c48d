"""How many experts the cache holds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from specloom.blocks.stack.decoder import Decoder
from specloom.engine.execute.placement import in_units
from specloom.engine.expert_streaming.pools import ExpertGroup, groups_of
from specloom.errors import RequestError


class CacheSize(NamedTuple):
    amount: int  # bytes, or experts a layer
    per_layer: bool = False


@dataclass(frozen=True)
class ExpertPlan:
    groups: Sequence[ExpertGroup]
    slots: Sequence[int]  # for each group

    @staticmethod
    def of(groups: Sequence[ExpertGroup], size: CacheSize) -> "ExpertPlan":
        """Every layer has the same share, and every group at least one slot, even where `size` is too small."""
        if size.per_layer:
            slots = [size.amount * len(group.mixtures) for group in groups]
        else:
            spare = max(0, size.amount - sum(group.expert_bytes for group in groups))
            one_each = sum(len(group.mixtures) * group.expert_bytes for group in groups)
            slots = [1 + spare * len(group.mixtures) // one_each for group in groups]
        if not size.per_layer and size.amount >= sum(group.experts * group.expert_bytes for group in groups):
            slots = [group.experts for group in groups]
        return ExpertPlan(groups, [min(count, group.experts) for group, count in zip(groups, slots, strict=True)])

    @property
    def nbytes(self) -> int:
        return sum(count * group.expert_bytes for group, count in zip(self.groups, self.slots, strict=True))

    @property
    def on_disk(self) -> int:
        """The bytes that all the experts would take in memory."""
        return sum(group.experts * group.expert_bytes for group in self.groups)

    @property
    def per_layer(self) -> float:
        return sum(self.slots) / sum(len(group.mixtures) for group in self.groups)

    def describe(self) -> str:
        total = sum(group.experts for group in self.groups)
        return f"{sum(self.slots):,} of {total:,} experts ({in_units(self.nbytes)} of {in_units(self.on_disk)})"

    def summary(self) -> dict[str, Any]:
        sizes = {"bytes": self.nbytes, "bytes_on_disk": self.on_disk}
        return {"experts": sum(self.slots), "per_layer": self.per_layer, **sizes, "text": self.describe()}


def least_cache(stacks: Sequence[Decoder], dtype: torch.dtype) -> ExpertPlan | None:
    """None for a model with no experts."""
    groups = groups_of([stack.weights for stack in stacks], dtype)
    return ExpertPlan(groups, [1] * len(groups)) if groups else None


def chosen_cache(least: ExpertPlan | None, size: CacheSize) -> ExpertPlan:
    """The cache that a caller asked for."""
    if least is None:
        raise RequestError("expert_cache is for a mixture of experts, and this model has none. Leave it out.")
    if not size.per_layer and size.amount < least.nbytes:
        what = "one expert of each shape" if len(least.groups) > 1 else "one expert"
        raise RequestError(
            f"expert_cache is {in_units(size.amount)}, but {what} takes {in_units(least.nbytes)}. "
            "Give a larger size, or a count of experts a layer."
        )
    return ExpertPlan.of(least.groups, size)
