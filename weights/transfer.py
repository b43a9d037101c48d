"""Copying planned tensors into a model, a slice at a time. All layout work happens here, once."""

import math
from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import Tensor

from specloom.blocks.parameters import Parameter
from specloom.errors import CheckpointError
from specloom.weights.plan import Fill, Plan
from specloom.weights.rounding import quantize
from specloom.weights.storage import packed_as
from specloom.weights.tensors import PackedTensors, Stored, Tensors

SLICE = 2**21  # elements read at once, which bounds the memory that loading needs beyond the weights


def transfer(plan: Plan, tensors: Tensors, advance: Callable[[int], None]) -> None:
    """`advance` is told of each batch of elements done."""
    for original, copy in plan.copies:
        _require_equal(original, copy, tensors)
    for fill in plan.fills:
        for index in range(fill.count):
            transfer_matrix(fill, index, tensors)
            advance(math.prod(fill.shape) // fill.count)


def transfer_matrix(fill: Fill, index: int, tensors: Tensors) -> None:
    """One matrix of a stored stack, or all of a tensor that is no stack."""
    axis, stored = fill.parts[0].columns, tensors.stored[fill.name]
    columns = axis.size if axis else 1
    start, target = index * fill.rows, index if fill.index is None else fill.index
    flipped = None
    if fill.transpose:
        flipped = tensors.read(fill.name, start * columns, fill.rows * columns).view(columns, fill.rows).T

    def stays_packed(part: Parameter) -> bool:
        return part.scheme is not None and part.scheme == packed_as(fill, tensors) and _same_order(part, stored)

    def read(first: int, count: int, packed: bool) -> Tensor:
        if packed:
            return cast(PackedTensors, tensors).read_packed(fill.name, start + first, count)
        if flipped is not None:
            return flipped[first : first + count]
        return tensors.read(fill.name, (start + first) * columns, count * columns).view(count, columns)

    def write(part: Parameter, first: int, rows: Tensor) -> None:
        if part.scheme and not stays_packed(part):
            rows = quantize(rows, part.scheme)
        part.write(target, first, rows if axis else rows[:, 0])

    for part in fill.parts:
        if part.band and part.band.reordered and stored.reordered and stays_packed(part):
            part.band.reorder(target, cast(PackedTensors, tensors).column_order(fill.name))
    if fill.groups == 1:
        offset = 0
        for part in fill.parts:
            for first, count in _slices(part.rows.count, part.rows.unit, columns):
                write(part, first, read(offset + first, count, stays_packed(part)))
            offset += part.rows.size
        return
    shares = [part.rows.size // fill.groups for part in fill.parts]
    for first, count in _slices(fill.groups, sum(shares), columns):
        runs = {
            packed: read(first, count, packed).unflatten(0, (-1, sum(shares))).split(shares, dim=1)
            for packed in {stays_packed(part) for part in fill.parts}
        }
        for place, (part, share) in enumerate(zip(fill.parts, shares, strict=True)):
            write(part, first // sum(shares) * share, runs[stays_packed(part)][place].flatten(0, 1))


def _same_order(part: Parameter, stored: Stored) -> bool:
    return not stored.reordered or bool(part.band and part.band.reordered)


def _slices(units: int, unit: int, columns: int) -> list[tuple[int, int]]:
    """(first row, rows) of slices that hold whole units."""
    stride = max(1, SLICE // (unit * columns))
    return [(first * unit, min(stride, units - first) * unit) for first in range(0, units, stride)]


def _require_equal(original: Fill, copy: Fill, tensors: Tensors) -> None:
    for first, count in _slices(math.prod(copy.shape), 1, 1):
        a, b = (tensors.read(fill.name, first, count) for fill in (original, copy))
        if not torch.equal(a, b.to(a.dtype)):
            raise CheckpointError(
                f"{tensors.stored[copy.name].file}: {copy.name} differs from {original.name}, but config.json "
                "ties the two. To use both, pass --set tie_word_embeddings=false."
            )


def randomize(parameters: Sequence[Parameter], seed: int) -> None:
    """Random values that keep activations near unit size."""
    generator = torch.Generator().manual_seed(seed)
    for parameter in parameters:
        if parameter.tied_to:
            continue
        columns = parameter.columns.size if parameter.columns else 1
        for index in range(parameter.stack.size if parameter.stack else 1):
            for first, count in _slices(parameter.rows.count, parameter.rows.unit, columns):
                values = torch.rand(count, columns, generator=generator, dtype=torch.float32).sub_(0.5)
                if parameter.columns:
                    values.mul_(math.sqrt(12 / columns))
                    parameter.write(index, first, quantize(values, parameter.scheme) if parameter.scheme else values)
                else:
                    parameter.write(index, first, values[:, 0] + (parameter.kind == "weight"))
