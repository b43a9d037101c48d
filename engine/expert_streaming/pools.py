"""Room for experts. Blocks whose experts have the same shape and storage share a pool."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

import torch

from specloom.blocks.core.weight_set import Mixture, WeightSet
from specloom.engine.expert_streaming.slots import Slots
from specloom.kernels.backend import Backend
from specloom.kernels.layouts import Dense, Layout, Matrix, Packed, Reordered


@dataclass(eq=False)
class ExpertGroup:
    """Mixtures whose experts fit the same slots."""

    one: WeightSet  # declares the two matrices of a single expert
    expert_bytes: int
    mixtures: list[Mixture] = field(default_factory=list)

    @property
    def experts(self) -> int:
        return sum(mixture.up.count for mixture in self.mixtures)


def groups_of(weight_sets: Sequence[WeightSet], dtype: torch.dtype) -> list[ExpertGroup]:
    groups: dict[Hashable, ExpertGroup] = {}
    for weights in weight_sets:
        for mixture in weights.mixtures:
            one = _stacks(weights, [mixture.up, mixture.down], 1)
            key = tuple(
                (matrix.columns, bias, *((b.rows, b.storage or dtype, b.reordered) for b in one.bands[matrix]))
                for matrix, bias in one.matrices.items()
            )
            groups.setdefault(key, ExpertGroup(one, one.nbytes(dtype))).mixtures.append(mixture)
    return list(groups.values())


def _stacks(weights: WeightSet, matrices: Sequence[Matrix], count: int) -> WeightSet:
    """Declares stacks of `count`, each stored as one of `matrices` is."""
    result = WeightSet()
    for matrix in matrices:
        stack = Matrix(matrix.rows, matrix.columns, count)
        result.matrices[stack] = weights.matrices[matrix]
        result.bands[stack] = [replace(band, matrix=stack) for band in weights.bands[matrix]]
    return result


class ExpertPool:
    def __init__(
        self, group: ExpertGroup, count: int, backend: Backend, dtype: torch.dtype, device: torch.device
    ) -> None:
        weights = _stacks(group.one, list(group.one.matrices), count)
        weights.allocate(backend, dtype, device)
        self.up, self.down = weights.matrices
        self.slots = Slots(count, len(group.mixtures))

    def copy(self, slot: int, source: "ExpertPool", source_slot: int) -> None:
        """`source` has the plain layouts, whose rows are what any other takes."""
        for target, matrix in ((self.up, source.up), (self.down, source.down)):
            for to, segment in zip(target.segments, matrix.segments, strict=True):
                _copy(to, slot, segment, source_slot)
            if target.bias is not None and matrix.bias is not None:
                target.bias[slot].copy_(matrix.bias[source_slot])


def _copy(target: Layout, slot: int, source: Layout, source_slot: int) -> None:
    if isinstance(source, Reordered) and isinstance(target, Reordered):
        target.order[slot].copy_(source.order[source_slot])
        source = source.inner
    assert isinstance(source, Dense | Packed)
    target.write(slot, 0, source.data[source_slot])
