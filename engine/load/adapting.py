"""Loading with an adapter: what it changes in the config, and in the tensors."""

import logging
from collections.abc import Mapping
from typing import Any

import torch

from specloom.engine.load.dtypes import declared_dtype
from specloom.registry.factory import Blueprint, build
from specloom.weights.adapters.edits import Edits, ends_of, vocabulary_of
from specloom.weights.adapters.files import Adapter
from specloom.weights.adapters.merged import Merged
from specloom.weights.mapping.plan import LoadPlan, Planner
from specloom.weights.readers.converted import planner_for
from specloom.weights.tensors import Tensors

_log = logging.getLogger("specloom.loading")


def config_changes(adapter: Adapter, blueprint: Blueprint) -> Mapping[str, Any]:
    """An adapter that holds a table of another size has resized the vocabulary."""
    rows = vocabulary_of(adapter, _by_usual_names(blueprint))
    return {} if rows in (None, blueprint.decoder.vocabulary) else {"vocab_size": rows}


def check(adapter: Adapter, blueprint: Blueprint) -> None:
    """Refuses one that does not fit, before the base is downloaded."""
    if unused := Edits(adapter, _by_usual_names(blueprint)).unused:
        _log.warning(
            "%d tensors of %s, such as %s, are for parts of the model that are not loaded.",
            *(len(unused), adapter.name, unused[0]),
        )


def merged(adapter: Adapter, base: Tensors, blueprint: Blueprint) -> tuple[Tensors, LoadPlan]:
    label = "F32" if declared_dtype(blueprint) == torch.float32 else "BF16"
    planner = planner_for(base, blueprint.decoder, blueprint.planner)
    # Another rank, or a second engine, has the spec in which the first match has untied the head.
    has_head = any(way.name in base.stored for way in planner.ways(ends_of(planner)[1]))
    parted = blueprint.spec.schema.head.get("tied") is False and not has_head
    tensors = Merged(base, Edits(adapter, _by_usual_names(blueprint), parted), planner, label)
    plan = blueprint.plan(tensors)
    tensors.follow(plan)
    if tensors.decoded and not blueprint.builder.collective.rank:
        _log.warning(
            "The adapter changes %d quantised tensors, so they are decoded, and take more memory. "
            "To round them again, pass --quantize.",
            len(tensors.decoded),
        )
    return tensors, plan


def _by_usual_names(blueprint: Blueprint) -> Planner:
    if blueprint.format == "safetensors":
        return blueprint.planner
    scope = blueprint.scope
    return build(scope.spec, scope.outer, scope.origin).planner
