"""What a model computes, as plain data, to tell whether two specs build the same one."""

from dataclasses import fields
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from specloom.engine.execute.placement import Placement
from specloom.kernels.batch import Batch, Shape
from specloom.kernels.layouts import Layout
from specloom.kernels.reference import ReferenceBackend
from specloom.parity.locate.single_step import standalone_runner
from specloom.registry.factory import Blueprint


def program_of(blueprint: Blueprint) -> Any:
    """The stored tensor behind each parameter, the constants, and every operation with its operands."""
    decoder = blueprint.decoder
    planner = blueprint.planner
    seen = dict[int, int]()
    runner, span = standalone_runner(
        decoder, Placement(torch.float32, torch.device("meta"), ReferenceBackend()), [0, 1, 2]
    )
    step, _, _ = runner.trace(Shape.of([span]))

    def described(value: Any) -> Any:
        if isinstance(value, Tensor):
            storage = seen.setdefault(value.untyped_storage()._cdata, len(seen))
            return storage, value.storage_offset(), value.shape, value.stride()
        if isinstance(value, Layout | Batch):
            return seen.setdefault(id(value), len(seen))
        if isinstance(value, MethodType):  # a formula, with the options that it reads
            return value.__func__, value.__self__
        return [described(item) for item in value] if isinstance(value, tuple | list) else value

    operations = [(op.name, [described(getattr(op, f.name)) for f in fields(op)]) for op in step.ops]  # type: ignore[arg-type]
    tensors = [(p.place, p.role, p.kind, p.plus, list(planner.ways(p))) for p in decoder.weights.parameters]
    return operations, tensors, [values.tolist() for _, values in decoder.weights.constants.values()]
