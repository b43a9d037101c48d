"""A reference for a quantised checkpoint, which transformers may need a GPU or another package to read."""

import math
from typing import Any

import torch

from specloom.engine.sources import Source
from specloom.parity.reference import Reference, ReferenceUnavailable
from specloom.registry.factory import Blueprint
from specloom.weights.quantized.config import unquantized
from specloom.weights.tensors import FLOAT_TYPES


def with_decoded_weights(reference: Reference, source: Source, blueprint: Blueprint) -> Any:
    """The decoding is ours, so agreement proves the spec and the packed products, and not the reading of the files."""
    tensors, _ = source.match(blueprint)
    planner, state = blueprint.planner, {}
    ways = ((parameter, way) for parameter in planner.parameters for way in planner.ways(parameter) if way.transpose)
    transposed = {fill.name for parameter, way in ways for fill in planner.fills(parameter, way)}
    for name, stored in tensors.stored.items():
        if not stored.fault and (stored.quantized or stored.dtype in FLOAT_TYPES):
            values = tensors.read(name, 0, math.prod(stored.shape)).view(stored.shape)
            state[name] = values.mT.contiguous() if stored.upright and name in transposed else values
    module, report = reference.model_class.from_pretrained(
        None,
        config=reference.config(unquantized(source.config)),
        state_dict=state,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    if missing := sorted(report["missing_keys"]):
        raise ReferenceUnavailable(f"{reference.name} finds no {missing[0]} in {source.name}, and would make one up.")
    return module.eval()
