"""Running an operation's reference under autograd. Any operation trains this way, unless it has a faster form."""

import copy
from typing import Any, TypeVar

import torch
from torch import Tensor

from specloom.kernels import ops
from specloom.kernels.batch import Batch
from specloom.kernels.reference import FUNCTIONS
from specloom.training.autograd.frame import ACTIVATIONS, Frame

OpT = TypeVar("OpT", bound=ops.Op)

_RESULTS = {ops.Route: ("ids", "weights"), ops.HashNgrams: ("rows",)}  # the others write `out`


def run_reference(op: ops.Op, frame: Frame) -> None:
    results = _RESULTS.get(type(op), ("out",))
    given = bound(op, frame, **{name: _zeros(getattr(op, name), frame) for name in results})
    with exact(frame):
        FUNCTIONS[type(op)](given)
    for name in results:
        frame.write(getattr(op, name), getattr(given, name))


def bound(op: OpT, frame: Frame, **given: Tensor) -> OpT:
    """A copy of `op` that has values in place of its views."""
    result = copy.copy(op)
    if "state" in vars(op):  # every sequence starts from zeros, and none keeps its state
        given["state"] = _zeros(vars(op)["state"][:0], frame)
    for name, field in vars(op).items():
        setattr(result, name, given[name] if name in given else _value(field, frame))
    return result


def exact(frame: Frame) -> torch.autocast:
    """Autocast would round the matmuls within a recurrence, a router or a formula."""
    return torch.autocast(frame.sequences.batch.tokens.device.type, enabled=False)


def _value(field: Any, frame: Frame) -> Any:
    if isinstance(field, Batch):
        return frame.sequences.batch
    if isinstance(field, list | tuple):
        return [_value(item, frame) for item in field]
    if not isinstance(field, Tensor):
        return field
    writer = frame.writers.get(field.untyped_storage())
    return _pages(writer, field, frame) if writer else frame.read(field)


def _pages(writer: ops.Op, view: Tensor, frame: Frame) -> Tensor:
    """Real pages, as the reference of the operation that stored their rows fills them."""
    rows = frame.stored(view)
    count = max(frame.sequences.batch.bounds.pages.values())
    pages = rows.new_zeros(count, *view.shape[1:-1], rows.shape[-1])
    FUNCTIONS[type(writer)](bound(writer, frame, x=rows, pages=pages))
    return pages[..., : view.shape[-1]]


def _zeros(view: Tensor, frame: Frame) -> Tensor:
    dtype = torch.float32 if view.dtype == ACTIVATIONS else view.dtype
    return torch.zeros(view.shape, dtype=dtype, device=frame.sequences.batch.tokens.device)
