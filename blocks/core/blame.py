"""Tracing a fault in a block of the user's to its class and line, while the model is still being built."""

import inspect
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from specloom.blocks.core.options import OptionError
from specloom.errors import SpecError, SpecloomError
from specloom.kernels import ops
from specloom.kernels.tracer import Tracer


def is_plug_in(kind: type) -> bool:
    return not kind.__module__.startswith("specloom.")


def calling_plug_in() -> str:
    """The class and line of the user's block that called into specloom, or nothing."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").startswith("specloom."):
        frame = frame.f_back
    if frame is None or not hasattr(block := frame.f_locals.get("self"), "options_type"):
        return ""
    return f"{type(block).__name__} ({frame.f_code.co_filename}:{frame.f_lineno})"


@contextmanager
def blaming(kind: type) -> Iterator[None]:
    """An exception from a user's block becomes a SpecError. One from our own is a bug, and passes unchanged."""
    try:
        yield
    except (SpecloomError, OptionError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        if not is_plug_in(kind):
            raise
        files = {method.__code__.co_filename for method in _methods(kind)}
        lines = [entry for entry in traceback.extract_tb(error.__traceback__) if entry.filename in files]
        where = f"{lines[-1].filename}:{lines[-1].lineno}" if lines else _start_of(kind)
        raise SpecError(f"{where}: {kind.__name__}: {type(error).__name__}: {error}") from error


def checked_forward(block: Any, tracer: Tracer, x: Tensor) -> Tensor:
    """`block.forward`. On the meta device, where every model is first traced, a user's functions are tried too."""
    kind = type(block)
    if not is_plug_in(kind):
        out: Tensor = block.forward(tracer, x)
        return out
    tracer.fix_shape()  # it may use the number of rows in any way
    first = len(tracer.ops)
    with blaming(kind):
        out = block.forward(tracer, x)
        if x.is_meta:
            for op in tracer.ops[first:]:
                _try_function(op, kind)
    _require_shape(out, x.shape, _start_of(kind), f"{kind.__name__}.forward")
    return out


def _try_function(op: ops.Op, kind: type) -> None:
    if not isinstance(op, ops.Formula | ops.Recur):
        return
    code = getattr(op.function, "__code__", None)
    where = f"{code.co_filename}:{code.co_firstlineno}" if code else _start_of(kind)
    what = f'{kind.__name__}: "{op.label}"'
    rows = slice(2) if isinstance(op, ops.Recur) else slice(None)  # a recurrence may loop over its rows
    inputs = [x[rows].float() if x.is_floating_point() else x[rows] for x in op.inputs]
    try:
        if isinstance(op, ops.Formula):
            out = op.function(*inputs)
        else:
            out, state = op.function(op.state[0], *inputs, *op.weights)
            _require_shape(state, op.state.shape[1:], where, f"{what}, as its state,")
    except (RuntimeError, NotImplementedError) as error:
        if "meta" in str(error).lower():  # it needs real values, so it cannot be tried yet
            return
        raise
    _require_shape(out, op.out[rows].shape, where, what)


def _require_shape(result: object, shape: Sequence[int], where: str, what: str) -> None:
    if not isinstance(result, Tensor):
        raise SpecError(f"{where}: {what} returns {type(result).__name__}, and not a tensor.")
    if result.shape != shape:
        raise SpecError(f"{where}: {what} returns the shape {list(result.shape)}, and not {list(shape)}.")


def _methods(kind: type) -> list[Any]:
    own = [base for base in kind.__mro__ if is_plug_in(base) and hasattr(base, "options_type")]
    return [value for base in own for value in vars(base).values() if inspect.isfunction(value)]


def _start_of(kind: type) -> str:
    code = kind.forward.__code__  # type: ignore[attr-defined]
    return f"{code.co_filename}:{code.co_firstlineno}"
