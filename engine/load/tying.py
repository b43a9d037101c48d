"""A stored head that differs from the embedding is used, as transformers uses it, even if the config ties the two."""

from specloom.engine.load.source import Source
from specloom.kernels.protocols import SingleRank
from specloom.registry.factory import Blueprint
from specloom.weights.mapping.plan import LoadPlan
from specloom.weights.tensors import Tensors
from specloom.weights.transfer import differs

NOTICE = "The config ties the head to the embedding, but the stored head differs from it, so both are used."


def notice(source: Source) -> str:
    return "With the adapter, the head differs from the embedding, so both are held." if source.adapter else NOTICE


def head_differs(blueprint: Blueprint, tensors: Tensors, plan: LoadPlan) -> bool:
    """It reads the two tensors as far as their first difference, if both are stored."""
    if plan.copies and blueprint.ranks > 1:  # they may differ only in another rank's rows
        plan = blueprint.again(SingleRank()).plan(tensors)
    return any(differs(original, copy, tensors) for original, copy in plan.copies)
