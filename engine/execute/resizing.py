"""One trace that serves any number of tokens and sequences.

An encoded step is a list of sizes, strides and addresses. Each is linear in the step's counts, so long as the buffers
stay where they are and the blocks choose alike. A second trace, with one count changed by one, gives the slopes.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from specloom.blocks.stack.decoder import Tap
from specloom.engine.execute.recording import Recording
from specloom.kernels.backend import Backend, Encoded
from specloom.kernels.batch import Batch, Shape
from specloom.kernels.tracer import Tracer

Counts = tuple[str, ...]  # fields of a Shape that change together


@dataclass(frozen=True)
class Trace:
    tracer: Tracer
    logits: Tensor | None
    taps: dict[Tap, Tensor]

    def fits(self, shape: Shape) -> bool:
        """Whether a trace at `shape` would have the same operations."""
        if _kind(shape) != _kind(self.tracer.batch.shape):
            return False
        return all(choose(shape) == chosen for choose, chosen in self.tracer.choices)


def _kind(shape: Shape) -> Hashable:
    """Steps of different kinds never share a trace. An axis of one entry may have any stride, so 1 is a kind apart."""
    counts = (min(count, 2) for count in (shape.tokens, shape.sequences, shape.outputs))
    return *counts, shape.outputs == shape.tokens, shape.table_width, shape.inputs


class Resizable:
    def __init__(self, trace: Trace, encoded: Encoded, backend: Backend) -> None:
        self.trace = trace
        self._encoded = encoded
        self._backend = backend
        self._shape = trace.tracer.batch.shape
        self._numbers = _numbers(trace, encoded)
        self._slopes: dict[Counts, np.ndarray | None] = {}

    def recording(self, shape: Shape, retrace: Callable[[Shape], Trace | None]) -> Recording | None:
        """None if `shape` needs a trace of its own. `retrace` must use the buffers of the first, or give None."""
        numbers = self._numbers.copy()
        for counts in _independent_counts(shape):
            if change := getattr(shape, counts[0]) - getattr(self._shape, counts[0]):
                if counts not in self._slopes:
                    self._slopes[counts] = self._slope(counts, retrace)
                if (slope := self._slopes[counts]) is None:
                    return None
                numbers += change * slope
        words, work, spare = np.split(numbers, np.cumsum([len(self._encoded.words), len(self._encoded.work)]))
        first = self.trace.tracer.batch
        if (spare < 0).any() or Batch.size(shape, first.bounds) > len(first.storage):
            return None
        launches = self._backend.lower_encoded(replace(self._encoded, words=words, work=work))
        logits = None if self.trace.logits is None else _with_rows(self.trace.logits, shape.outputs)
        taps = {tap: _with_rows(x, shape.tokens) for tap, x in self.trace.taps.items()}
        batch = Batch(shape, first.bounds, first.storage.device, first.storage)
        inputs = {name: _with_rows(x, shape.tokens) for name, x in self.trace.tracer.inputs.items()}
        return Recording(batch, launches, logits, taps, self.trace.tracer.ops, inputs)

    def _slope(self, counts: Counts, retrace: Callable[[Shape], Trace | None]) -> np.ndarray | None:
        for step in (-1, 1):  # a smaller step is sure to fit the buffers
            neighbour = replace(self._shape, **{name: getattr(self._shape, name) + step for name in counts})
            if self.trace.fits(neighbour) and (trace := retrace(neighbour)):
                encoded = self._backend.encode(trace.tracer.ops)
                assert encoded and encoded.starts == self._encoded.starts, "a block chose without `tracer.choose`"
                return step * (_numbers(trace, encoded) - self._numbers)
        return None


def _independent_counts(shape: Shape) -> tuple[Counts, ...]:
    if shape.outputs == shape.tokens:
        return ("tokens", "outputs"), ("sequences",)
    return ("tokens",), ("sequences",), ("outputs",)


def _numbers(trace: Trace, encoded: Encoded) -> np.ndarray:
    return np.concatenate([encoded.words, encoded.work, trace.tracer.spare_bytes])


def _with_rows(x: Tensor, rows: int) -> Tensor:
    return x.as_strided((rows, *x.shape[1:]), x.stride())
