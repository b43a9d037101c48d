"""Where the rows of a matrix are stored."""

from torch import Tensor

from specloom.blocks.core.parameters import Band
from specloom.weights.mapping.plan import Fill, LoadPlan
from specloom.weights.tensors import Tensors


def fills_of(band: Band, plan: LoadPlan) -> list[Fill]:
    """In the order of its rows."""
    return [fill for fill in plan.fills if any(part.band is band for part in fill.parts)]


def readable_by_row(fill: Fill, tensors: Tensors) -> bool:
    stored = tensors.stored[fill.name]
    plain = len(fill.parts) == 1 and not (fill.transpose or fill.changes or stored.reordered)
    return plain and bool(stored.extents)


def matrices(fill: Fill, tensor: Tensor) -> Tensor:
    """A stored tensor as [matrices, rows, columns]."""
    if fill.transpose:
        return tensor.reshape(fill.count, -1, fill.rows).mT
    return tensor.reshape(fill.count, fill.rows, -1)


def apart(fill: Fill, x: Tensor, axis: int) -> list[Tensor]:
    """Each part's entries along an axis that runs over the fill's rows."""
    heights = [part.rows.size for part in fill.parts]
    if len(heights) == 1:
        return [x]
    if fill.groups == 1:
        return list(x.split(heights, axis))
    grouped = heights[: len(heights) - fill.trailing]
    runs, *trailing = x.split([sum(grouped), *heights[len(grouped) :]], axis) if fill.trailing else [x]
    parts = runs.unflatten(axis, (fill.groups, -1)).split([height // fill.groups for height in grouped], axis + 1)
    return [*(part.flatten(axis, axis + 1) for part in parts), *trailing]
