"""A traced forward as nested parts, with the buffers that each needs and the last use of each."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from specloom.kernels import ops
from specloom.kernels.batch import Batch
from specloom.kernels.tracer import Tracer, Workspace
from specloom.training.autograd.frame import ACTIVATIONS

META = torch.device("meta")


@dataclass(eq=False)
class Named:
    """A mark of the trace."""

    name: Any
    value: Tensor


@dataclass(eq=False)
class Region:
    """The steps of a layer, a sublayer or a norm."""

    part: object
    x: Tensor
    out: Tensor
    steps: list["Step"] = field(default_factory=list)
    uses: dict[UntypedStorage, None] = field(default_factory=dict)  # in the order of first use


Step = ops.Op | Named | Region


@dataclass(eq=False)
class Program:
    batch: Batch
    root: Region
    rows: Mapping[UntypedStorage, int]
    writers: Mapping[UntypedStorage, ops.Op]
    ends: Mapping[Step, Sequence[UntypedStorage]]  # the buffers that nothing uses after a step
    inputs: Mapping[str, Tensor]  # the buffers for what spans give beside their tokens

    def steps(self) -> Iterator[Step]:
        return _flattened(self.root)


def record(batch: Batch, forward: Callable[[Tracer, Tensor], Tensor], x: Sequence[int] = (1,)) -> Program:
    """Traces `forward` on an input of the shape `x`, for a batch like this one."""
    tracer = _Recorder(Batch(batch.shape, batch.bounds, META))
    given = tracer.new(*x)
    tracer.enter(None, given)
    root = tracer.open[0]
    root.out = forward(tracer, given)
    ends: dict[Step, list[UntypedStorage]] = {}
    _note_ends(root, {root.out.untyped_storage()}, ends)
    return Program(tracer.batch, root, tracer.rows, tracer.writers, ends, tracer.inputs)


class _Recorder(Tracer):
    """No two buffers share memory, so a buffer's storage identifies it."""

    whole_sequences = True

    def __init__(self, batch: Batch) -> None:
        super().__init__(batch, Workspace(META), ACTIVATIONS)
        self.open: list[Region] = []
        self.rows: dict[UntypedStorage, int] = {}
        self.writers: dict[UntypedStorage, ops.Op] = {}

    def run(self, op: ops.Op) -> None:
        if isinstance(op, ops.WritePages | ops.WriteBlocks):
            self.writers[op.pages.untyped_storage()] = op
        self.open[-1].steps.append(op)

    def mark(self, name: Any, value: Tensor) -> Tensor:
        self.open[-1].steps.append(Named(name, value))
        return value

    def enter(self, part: object, x: Tensor) -> None:
        self.open.append(Region(part, x, x))

    def leave(self, out: Tensor) -> None:
        region = self.open.pop()
        region.out = out
        self.open[-1].steps.append(region)

    def _take(self, key: Any, shape: tuple[int, ...], dtype: torch.dtype | None) -> Tensor:
        buffer = torch.empty(shape, dtype=dtype or self.dtype, device=META)
        self.rows[buffer.untyped_storage()] = max(shape[0], 1)
        return buffer


def _flattened(region: Region) -> Iterator[Step]:
    for step in region.steps:
        yield step
        if isinstance(step, Region):
            yield from _flattened(step)


def _note_ends(region: Region, later: set[UntypedStorage], ends: dict[Step, list[UntypedStorage]]) -> None:
    """Goes backwards. `later` has the buffers that are used after the region, and gains its own."""
    for step in reversed(region.steps):
        views = (step.x, step.out) if isinstance(step, Region) else vars(step).values()
        used = dict.fromkeys(_storages(views))
        ends[step] = [storage for storage in used if storage not in later]
        later.update(used)
        if isinstance(step, Region):
            _note_ends(step, later, ends)
            used |= step.uses
        region.uses |= used


def _storages(fields: Any) -> Iterator[UntypedStorage]:
    for value in fields:
        if isinstance(value, Tensor):
            yield value.untyped_storage()
        elif isinstance(value, list | tuple):
            yield from _storages(value)
