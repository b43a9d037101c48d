"""Which of a checkpoint's quantised tensors stay packed in memory."""

from collections import defaultdict

from specloom.blocks.parameters import Band
from specloom.kernels.schemes import Scheme
from specloom.weights.plan import Fill, Plan
from specloom.weights.tensors import Tensors


def packed_as(fill: Fill, tensors: Tensors) -> Scheme | None:
    """The scheme in which the rows of its parameters can be read without decoding them."""
    return None if fill.transpose else tensors.stored[fill.name].scheme


def keep_packed(plan: Plan, tensors: Tensors) -> list[str]:
    """Give each band the scheme that all of its tensors have. Returns the quantised ones that must be decoded."""
    sources: dict[Band | None, list[Fill]] = defaultdict(list)
    for fill in plan.fills:
        for part in fill.parts:
            sources[part.band].append(fill)
    decoded: list[str] = []
    for band, fills in sources.items():
        scheme, *others = {packed_as(fill, tensors) for fill in fills}
        if band and scheme and not others:
            band.storage, band.reordered = scheme, any(tensors.stored[fill.name].reordered for fill in fills)
        else:
            decoded += [fill.name for fill in fills if tensors.stored[fill.name].quantized]
    return list(dict.fromkeys(decoded))
