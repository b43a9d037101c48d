"""What dtype="auto" means: the type that the config declares, or else the one that the weights are stored in."""

import math

import torch

from specloom.engine.execute.placement import DTYPES, dtype_name
from specloom.registry.factory import Blueprint
from specloom.weights.mapping.plan import LoadPlan
from specloom.weights.tensors import FLOAT_TYPES, Tensors


def declared_dtype(blueprint: Blueprint) -> torch.dtype | None:
    configs = (blueprint.scope.outer, blueprint.scope.inner)
    names = (dtype_name(config.get(key)) for config in configs for key in ("dtype", "torch_dtype"))
    return next((DTYPES[name] for name in names if name in DTYPES), None)


def stored_dtype(tensors: Tensors, plan: LoadPlan) -> torch.dtype:
    """That of the largest tensor. A quantised one counts as bfloat16."""
    largest = max(plan.fills, key=lambda fill: math.prod(fill.shape))
    stored = FLOAT_TYPES.get(tensors.stored[largest.name].dtype, torch.bfloat16)
    return DTYPES.get(dtype_name(stored), torch.float32)
