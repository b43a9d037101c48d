"""Which of a checkpoint's quantised tensors stay packed in memory."""

from collections import defaultdict

import torch

from specloom.blocks.core.parameters import Band, Parameter
from specloom.kernels.schemes import Scheme
from specloom.weights.mapping.plan import Fill, LoadPlan
from specloom.weights.tensors import Tensors


def packed_as(fill: Fill, tensors: Tensors) -> Scheme | None:
    """The scheme in which the rows of its parameters can be read without decoding them."""
    recomputed = fill.transpose or any(change.form for change in fill.changes)
    return None if recomputed else tensors.stored[fill.name].scheme


def reorders(fill: Fill, part: Parameter, tensors: Tensors) -> bool:
    """Whether the packed rows of a part have their columns out of order."""
    return tensors.stored[fill.name].reordered or fill.change(part).columns is not None


def keep_packed(plan: LoadPlan, tensors: Tensors) -> list[str]:
    """Give each band the scheme that all of its tensors have. Returns the quantised ones that must be decoded."""
    sources: dict[Band | None, list[Fill]] = defaultdict(list)
    reordered: set[Band | None] = set()
    for fill in plan.fills:
        for part in fill.parts:
            sources[part.band].append(fill)
            reordered |= {part.band} if reorders(fill, part, tensors) else set()
    decoded: list[str] = []
    for band, fills in sources.items():
        scheme, *others = {packed_as(fill, tensors) for fill in fills}
        # A rank's share of reordered columns would lie in every group.
        cut = band in reordered and any(p.band is band and p.held and p.held.columns for p in fills[0].parts)
        if band and scheme and not others and not cut:
            band.storage = scheme
            band.reordered = band in reordered
        elif band and all(tensors.stored[fill.name].exact for fill in fills):
            band.storage = torch.float32
        else:
            decoded += [fill.name for fill in fills if tensors.stored[fill.name].quantized]
    return list(dict.fromkeys(decoded))
