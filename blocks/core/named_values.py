"""What one block leaves for later ones, under a name and with a type."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from specloom.blocks.core.options import OptionError
from specloom.kernels import ops
from specloom.kernels.tracer import Tracer

T = TypeVar("T")


@dataclass(frozen=True)
class Value:
    """A tensor with a row for each token of a step, which lasts until the step ends or it is written again.

    A block that reads one must not be `row_wise`: such a block may be given only some of the rows.
    """

    name: Hashable
    shape: tuple[int, ...]  # of one row
    dtype: torch.dtype | None = None  # None is that of the activations

    def buffer(self, tracer: Tracer) -> Tensor:
        """For an operation to write, or to read once an earlier one has written it."""
        return tracer.named(self, (tracer.batch.shape.tokens, *self.shape), self.dtype)

    def write(self, tracer: Tracer, x: Tensor) -> None:
        """Copies activations into it."""
        tracer.run(ops.Add(x.flatten(1), None, self.buffer(tracer).flatten(1)))


class NamedValues:
    """Those of one stack, while it is built: a `Value`, pages, or any other handle. A name means its latest."""

    def __init__(self) -> None:
        self._latest: dict[tuple[type, Hashable], object] = {}

    def put(self, name: Hashable, value: T) -> T:
        self._latest[type(value), name] = value
        return value

    def find(self, name: Hashable, kind: type[T]) -> T | None:
        found = self._latest.get((kind, name))
        return found if isinstance(found, kind) else None

    def get(self, name: Hashable, kind: type[T], *options: str) -> T:
        """`options` are those of the block that asked for it, which an error points to."""
        found = self.find(name, kind)
        if found is None:
            raise OptionError(f'no earlier block provides "{name}"', *options)
        return found

    def declare(self, name: Hashable, *shape: int, dtype: torch.dtype | None = None) -> Value:
        return self.put(name, Value(name, shape, dtype))
