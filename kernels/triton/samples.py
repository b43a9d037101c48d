"""Small random cases with the widths, types and options of a model's own operations."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from specloom.kernels import ops
from specloom.kernels.batch import NONE, PAGE_SIZE, Batch, Bounds, Shape, Span
from specloom.kernels.triton.aliasing import row_extent
from specloom.kernels.triton.experts import SHORT_TILE
from specloom.kernels.triton.fusion import KERNELS
from specloom.kernels.triton.linear import MANY_ROWS, by_torch
from specloom.kernels.triton.stand_ins import SLOTS, stack_like

Runs = Sequence[tuple[int, int]]  # (position, length) of each sequence

# Decoding, verifying and a prompt: they take different kernels.
STEPS: tuple[Runs, ...] = ([(150, 1)], [(70, 3), (0, 1), (17, 3)], [(0, 70), (45, 1), (20, 9)])

# The fields that have a row for each token. Other tensors are weights, or the memory that follows.
PER_TOKEN = {"x", "y", "out", "gate", "angles", "q", "k", "v", "decay", "beta", "b", "c", "step", "logits", "weights"}
PER_TOKEN |= {"distance_bias", "row_sinks"}
INDICES = {"ids", "rows", "shifts", "spans"}
PER_PAIR = {"inner", "outer"}
MEMORY = {"pages", "scales", "keys", "values", "key_scales", "value_scales", "state"}
PER_TOKEN |= {name for kernel in KERNELS.values() for name in kernel.per_token}
MEMORY |= {name for kernel in KERNELS.values() for name in kernel.memory}


def steps_for(op: ops.Op) -> Sequence[Runs]:
    if isinstance(op, ops.Experts):  # tall tiles take many tokens for each expert
        return (*STEPS, [(0, SHORT_TILE * len(op.slots) // op.ids.shape[1] + 1)])
    if isinstance(op, ops.Linear) and not by_torch(op):
        return (*STEPS, [(0, MANY_ROWS + 1)])
    return STEPS


class Sample:
    """Two made from the same operations hold the same values. Weights but experts' are the model's own."""

    def __init__(self, listed: Sequence[ops.Op], runs: Runs, device: torch.device) -> None:
        self._device = device
        self.generator = torch.Generator().manual_seed(0)
        self.batch = _batch(runs, device)
        self._rows = self.batch.shape.tokens
        self._buffers: dict[int, Tensor] = {}
        self._pitches: dict[int, int] = {}
        for op in listed:
            for name in PER_TOKEN & vars(op).keys():
                if isinstance(x := getattr(op, name), Tensor):
                    key = id(x.untyped_storage())
                    end = _column(x) + row_extent(x)
                    self._pitches[key] = max(self._pitches.get(key, 0), end + -end % 16)
        self.results: list[Tensor] = []  # everything that the operations could write
        self.ops = [self._small(op) for op in listed]

    def _small(self, op: Any) -> ops.Op:
        changes: dict[str, Any] = {}
        for name, value in vars(op).items():
            if isinstance(value, Batch):
                changes[name] = self.batch
            elif not isinstance(value, Tensor):
                continue
            elif name == "table":
                changes[name] = self.batch.page_tables[None]
            elif name in PER_TOKEN:
                changes[name] = self._per_token(value)
            elif name in INDICES:
                changes[name] = self._indices(op, value)
            elif name in PER_PAIR:
                changes[name] = value.new_zeros(self._rows * op.ids.shape[1], value.shape[1])
            elif name in MEMORY:
                count = self.batch.bounds.slots if name == "state" else self.batch.bounds.pages[None]
                changes[name] = self.random(value.dtype, count, *value.shape[1:])
                if name.endswith("scales"):
                    changes[name].abs_().div_(127)
                self.results.append(changes[name])
        if isinstance(op, ops.Route):  # 16-bit logits would tie, and a tie may fall either way
            changes["logits"] = self.random(torch.float32, self._rows, op.logits.shape[1])
        if isinstance(op, ops.Experts):
            changes |= self._experts(op)
        if type(op) in KERNELS:
            changes |= KERNELS[type(op)].sample(op, self)
        return replace(op, **changes)

    def _experts(self, op: ops.Experts) -> dict[str, Any]:
        """Every fourth expert has no slot."""
        slots = torch.arange(len(op.slots)) % (SLOTS + 1)
        changes: dict[str, Any] = {"slots": slots.where(slots < SLOTS, NONE).to(op.slots)}
        for name, stack, bias in (("up", op.up, op.up_bias), ("down", op.down, op.down_bias)):
            changes[name] = stack_like(stack, self.generator, self._device)
            changes[f"{name}_bias"] = None if bias is None else self.random(bias.dtype, SLOTS, stack.rows)
        return changes

    def random(self, dtype: torch.dtype, *shape: int) -> Tensor:
        values = torch.rand(shape, generator=self.generator, dtype=torch.float32) * 2 - 1
        return (values if dtype.is_floating_point else values * 127).to(self._device, dtype)

    def _per_token(self, x: Tensor) -> Tensor:
        """Views of one buffer stay views of one, so that the operations fuse and overwrite as the model's do."""
        key = id(x.untyped_storage())
        if key not in self._buffers:
            self._buffers[key] = self.random(x.dtype, self._rows, self._pitches[key])
            self.results.append(self._buffers[key])
        return self._buffers[key].as_strided(
            (self._rows, *x.shape[1:]), (self._pitches[key], *x.stride()[1:]), _column(x)
        )

    def _indices(self, op: ops.Op, like: Tensor) -> Tensor:
        match op:
            case ops.Embed():
                high = op.table.rows - op.offset
            case ops.Experts():
                high = len(op.slots)
            case ops.Attend():  # spans of 8 positions
                first = self.batch.positions // 8 * 8
                return torch.stack([first, (first + 8).minimum(self.batch.horizons) - 1], dim=1)
            case _:
                high = self._rows
        return torch.randint(high, (self._rows, *like.shape[1:]), generator=self.generator).to(like)


def _column(x: Tensor) -> int:
    offset = int(x.storage_offset())
    return offset % x.stride(0) if len(x) > 1 and x.stride(0) else offset


def _batch(runs: Runs, device: torch.device) -> Batch:
    """Pages are in reverse order. Each sequence saves a state, and continues one in place unless it is new."""
    width = max(position + length for position, length in runs) // PAGE_SIZE + 1
    spans = []
    for index, (position, length) in enumerate(runs):
        pages = range((index + 1) * width - 1, index * width - 1, -1)
        slot = 2 * index
        saves = [(length // 2, slot + 1)]
        source = slot if position else NONE
        spans.append(Span([0] * length, position, position + length, {None: pages}, source, slot, saves))
    batch = Batch(Shape.of(spans), Bounds(1, width * PAGE_SIZE, {None: len(runs) * width}, 2 * len(runs)), device)
    batch.fill(spans)
    return batch
