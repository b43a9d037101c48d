"""Copying planned tensors into a model, a slice at a time. All layout work happens here, once."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import cast

import torch
from torch import Tensor

from specloom.blocks.core.integers import Integers
from specloom.blocks.core.parameters import Band, Parameter
from specloom.errors import CheckpointError
from specloom.kernels.disk_rows import DiskRows
from specloom.weights.mapping.plan import Fill, LoadPlan
from specloom.weights.mapping.rows import fills_of
from specloom.weights.quantize.rounding import quantize
from specloom.weights.quantize.storage import packed_as, reorders
from specloom.weights.stored_rows import StoredRows
from specloom.weights.tensors import PackedTensors, Tensors
from specloom.weights.thread_pool import run_together

SLICE = 2**21  # elements read at once, which bounds the memory that loading needs beyond the weights
STRIDED = 512  # columns: a shard at least this wide is read row by row, and a narrower one is cut from whole rows


def transfer(plan: LoadPlan, tensors: Tensors, advance: Callable[[int], None], threads: int = 1) -> None:
    """`advance` is told of each batch of elements done. With more `threads`, matrices are done in any order."""

    def copy_matrix(fill: Fill, index: int) -> None:
        held = fill.parts[0].held
        if not held or (index if fill.index is None else fill.index) in held.stack:
            transfer_matrix(fill, index, tensors)
        advance(math.prod(fill.shape) // fill.count)

    for original, copy in plan.copies:
        if differs(original, copy, tensors):
            raise CheckpointError(
                f"{tensors.stored[copy.name].file}: {copy.name} differs from {original.name}, but the two are tied. "
                "To use both, pass --set tie_word_embeddings=false."
            )
    plan = _leave_tables(plan, tensors, advance)
    # Quantising is arithmetic, which torch spreads over every core by itself.
    quantizes = any(part.scheme not in (None, packed_as(fill, tensors)) for fill in plan.fills for part in fill.parts)
    calls = (partial(copy_matrix, fill, index) for fill in plan.fills for index in range(fill.count))
    run_together(calls, 1 if quantizes else threads)


def _leave_tables(plan: LoadPlan, tensors: Tensors, advance: Callable[[int], None]) -> LoadPlan:
    """Tells each table that stays on disk where its rows lie. Returns the plan of what is left to read now."""
    left = set[Band]()
    for band in {part.band for fill in plan.fills for part in fill.parts if part.band and part.band.matrix.segments}:
        if isinstance(layout := band.matrix.segments[0], DiskRows):
            layout.read = StoredRows(fills_of(band, plan), tensors, layout.dtype)
            advance(layout.rows * layout.columns)
            left.add(band)
    return replace(plan, fills=[fill for fill in plan.fills if fill.parts[0].band not in left])


def transfer_matrix(fill: Fill, index: int, tensors: Tensors) -> None:
    """One matrix of a stored stack, or all of a tensor that is no stack."""
    axis = fill.parts[0].columns
    stored = tensors.stored[fill.name]
    columns = axis.size if axis else 1
    start = index * fill.rows
    target = index if fill.index is None else fill.index
    flipped = None
    if fill.transpose:
        flipped = tensors.read(fill.name, start * columns, fill.rows * columns).view(columns, fill.rows).T

    def stays_packed(part: Parameter) -> bool:
        in_order = not reorders(fill, part, tensors) or bool(part.band and part.band.reordered)
        return part.scheme is not None and part.scheme == packed_as(fill, tensors) and in_order

    shard_columns = _strided(fill, tensors)

    def read(first: int, count: int, packed: bool) -> Tensor:
        if packed:
            return cast(PackedTensors, tensors).read_packed(fill.name, start + first, count)
        if flipped is not None:
            return flipped[first : first + count]
        if shard_columns:
            rows = range(start + first, start + first + count)
            starts = (row * columns + shard_columns.start for row in rows)
            return torch.stack([tensors.read(fill.name, at, len(shard_columns)) for at in starts])
        return tensors.read(fill.name, (start + first) * columns, count * columns).view(count, columns)

    def write(part: Parameter, first: int, rows: Tensor) -> None:
        if not packed[part]:
            rows = fill.change(part).restore(rows, f"{stored.file}: {fill.name}")
            rows = quantize(rows, part.scheme, f"{stored.file}: {fill.name}") if part.scheme else rows
        part.write(target, first, rows if axis else rows[:, 0])

    packed = {part: stays_packed(part) for part in fill.parts}
    for part in fill.parts:
        if part.band and packed[part] and reorders(fill, part, tensors):
            part.band.reorder(
                target - (part.held.stack.start if part.held else 0), _column_order(fill, part, tensors, columns)
            )
    # A grouped tensor interleaves its parts: each group has some rows of every part, such as q, k and v of one head.
    grouped = fill.parts[: len(fill.parts) - fill.trailing] if fill.groups > 1 else ()
    heights = [part.rows.size // fill.groups for part in grouped]  # each part's rows in one group
    group_rows = sum(heights)
    needed = [_units(run, height) for part, height in zip(grouped, heights, strict=True) for run in _runs(part)]
    first_group = min((units.start for units in needed), default=0)
    end_group = max((units.stop for units in needed), default=0)
    for first, count in _slices(range(first_group, end_group), group_rows, columns) if grouped else ():
        runs = {
            kind: read(first, count, kind).unflatten(0, (-1, group_rows)).split(heights, dim=1)
            for kind in {packed[part] for part in grouped}
        }
        for place, (part, height) in enumerate(zip(grouped, heights, strict=True)):
            write(part, first // group_rows * height, runs[packed[part]][place].flatten(0, 1))
    offset = group_rows * fill.groups
    for part in fill.parts[len(grouped) :]:
        order = fill.change(part).rows
        unit = part.rows.unit
        for run in _runs(part):
            if order and (order.after or unit % order.run):  # rows cross between units
                places = order.places(part.rows.size)[run.start : run.stop].sort()
                rows = torch.cat(
                    [read(offset + first, count, packed[part]) for first, count in _stretches(places.values)]
                )
                write(part, run.start, rows[places.indices.argsort()])
                continue
            for first, count in _slices(_units(run, unit), unit, columns):
                rows = read(offset + first, count, packed[part])
                write(part, first, rows[order.places(count)] if order else rows)
        offset += part.rows.size


def _runs(part: Parameter) -> Sequence[range]:
    """The rows that this rank needs."""
    return part.held.rows if part.held else [range(part.rows.size)]


def _units(rows: range, unit: int) -> range:
    return range(rows.start // unit, -(-rows.stop // unit))


def _stretches(rows: Tensor) -> list[tuple[int, int]]:
    """(first, count) of each run of consecutive rows."""
    return [(int(run[0]), len(run)) for run in rows.tensor_split((rows.diff() != 1).nonzero()[:, 0] + 1)]


def _strided(fill: Fill, tensors: Tensors) -> range | None:
    """This rank's columns, if only they are to be read. Packed or quantised weights need whole rows."""
    part, *others = fill.parts
    if others or not part.held or part.scheme or fill.change(part).columns or tensors.stored[fill.name].quantized:
        return None
    return part.held.columns if len(part.held.columns or ()) >= STRIDED else None


def _column_order(fill: Fill, part: Parameter, tensors: Tensors, columns: int) -> Tensor:
    """Which of the model's columns each packed one is."""
    permutation = fill.change(part).columns
    reordered = tensors.stored[fill.name].reordered
    order = cast(PackedTensors, tensors).column_order(fill.name) if reordered else torch.arange(columns)
    return permutation.places(columns).argsort()[order] if permutation else order


def _slices(units: range, unit: int, columns: int) -> list[tuple[int, int]]:
    """(first row, rows) of slices that hold whole units."""
    stride = max(1, SLICE // (unit * columns))
    return [(first * unit, min(stride, units.stop - first) * unit) for first in units[::stride]]


def differs(original: Fill, copy: Fill, tensors: Tensors) -> bool:
    """Whether the two copies of a tied tensor differ, in the rows that this rank holds."""
    width = math.prod(copy.shape) // copy.rows
    for run in _runs(copy.parts[0]):
        for first, count in _slices(range(run.start * width, run.stop * width), 1, 1):
            a, b = (tensors.read(fill.name, first, count) for fill in (original, copy))
            wider = torch.promote_types(a.dtype, b.dtype)
            if not torch.equal(a.to(wider), b.to(a.device, wider)):
                return True
    return False


def randomize(parameters: Sequence[Parameter], seed: int) -> None:
    """Random values that keep activations near unit size."""
    generator = torch.Generator().manual_seed(seed)
    for parameter in parameters:
        if parameter.tied_to or isinstance(parameter, Integers):
            continue
        columns = parameter.columns.size if parameter.columns else 1
        for index in range(parameter.stack.size if parameter.stack else 1):
            for first, count in _slices(range(parameter.rows.count), parameter.rows.unit, columns):
                values = torch.rand(count, columns, generator=generator, dtype=torch.float32).sub_(0.5)
                if parameter.columns:
                    values.mul_(math.sqrt(12 / columns))
                    parameter.write(index, first, quantize(values, parameter.scheme) if parameter.scheme else values)
                else:
                    parameter.write(index, first, values[:, 0] + (parameter.kind == "weight"))
