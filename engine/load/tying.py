"""Heads that are not as the config says: one that is stored though it is tied, and one that is left out."""

from contextlib import suppress

from specloom.engine.load.source import Source
from specloom.errors import CheckpointError
from specloom.kernels.protocols import SingleRank
from specloom.registry.factory import Blueprint
from specloom.registry.untying import with_head
from specloom.weights.mapping.plan import LoadPlan
from specloom.weights.readers.sentence_files import MODULES
from specloom.weights.tensors import Tensors
from specloom.weights.transfer import differs

NOTICE = "The config ties the head to the embedding, but the stored head differs from it, so both are used."


def notice(source: Source) -> str:
    return "With the adapter, the head differs from the embedding, so both are held." if source.adapter else NOTICE


def matched(source: Source, blueprint: Blueprint) -> tuple[Blueprint, Tensors, LoadPlan]:
    """A decoder that was saved to give embeddings may have no head in its files, and then gets none."""
    try:
        return blueprint, *source.match(blueprint)
    except CheckpointError:
        if source.checkpoint and source.checkpoint.has(MODULES):
            headless = with_head(blueprint, tied=False, logits=False)
            with suppress(CheckpointError):
                return headless, *source.match(headless)
        raise


def head_differs(blueprint: Blueprint, tensors: Tensors, plan: LoadPlan) -> bool:
    """It reads the two tensors as far as their first difference, if both are stored."""
    if plan.copies and blueprint.ranks > 1:  # they may differ only in another rank's rows
        plan = blueprint.again(SingleRank()).plan(tensors)
    return any(differs(original, copy, tensors) for original, copy in plan.copies)
