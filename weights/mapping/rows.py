"""Where the rows of a matrix are stored."""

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
