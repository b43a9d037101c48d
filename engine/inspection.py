"""What can be said of a model without reading its weights."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch

from specloom.engine.cache import CacheCost
from specloom.engine.loading import declared_dtype, start_engine
from specloom.engine.placement import Placement, choose_backend, choose_device, choose_dtype, dtype_name
from specloom.engine.sources import Source
from specloom.kernels.batch import PAGE_SIZE, Shape
from specloom.registry.factory import Blueprint


@dataclass(frozen=True)
class Inspection:
    model_type: str
    spec: str
    parameters: int
    dtype: str
    context: int
    blocks: dict[str, int]
    weight_bytes: int
    bytes_per_token: int
    bytes_per_sequence: int
    tensors: dict[str, int] | None  # None where there are no weights on this machine to check
    operations: dict[str, list[str]]  # by backend, with the reason where one was declined


def inspect(source: Source, blueprint: Blueprint, dtype: Any, device: Any, backend: str) -> Inspection:
    tensors = None
    if source.checkpoint and source.checkpoint.has_weights():
        _, plan = source.match(blueprint)
        tensors = {"used": len(plan.fills) + len(plan.copies), "skipped": len(plan.skipped)}
    kernels = choose_backend(backend, choose_device(device, backend))
    chosen = choose_dtype(dtype) or declared_dtype(blueprint) or torch.float32
    decoder = blueprint.decoder
    engine = start_engine(blueprint, Placement(chosen, torch.device("meta"), kernels), decoder.context, 1)
    step, _, _ = engine.runner.trace(Shape(tokens=1, sequences=1, outputs=1, table_width=1))
    operations: dict[str, set[str]] = {}
    for op in step.ops:
        reason = kernels.declines(op)
        runner, name = ("reference", f"{op.name} ({reason})") if reason else (kernels.name, op.name)
        operations.setdefault(runner, set()).add(name)
    cost = CacheCost.of(decoder.inventory, chosen)
    return Inspection(
        model_type=blueprint.model_type,
        spec=str(blueprint.spec.path),
        parameters=decoder.inventory.num_parameters,
        dtype=dtype_name(chosen),
        context=decoder.context,
        blocks=dict(Counter(node["block"] for layer in blueprint.layers for node in layer.values() if node)),
        weight_bytes=decoder.inventory.weight_bytes(chosen),
        bytes_per_token=cost.page // PAGE_SIZE,
        bytes_per_sequence=cost.slot,
        tensors=tensors,
        operations={runner: sorted(names) for runner, names in operations.items()},
    )
