"""What a residual rule is: how many streams there are, and how a branch reads them and is written back."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Annotated, ClassVar, Literal, TypeVar

from pydantic import Field
from torch import Tensor

from specloom.blocks.core.block import Block
from specloom.blocks.core.builder import Builder
from specloom.blocks.core.options import Count, Draw, Options
from specloom.kernels import ops
from specloom.kernels.tracer import Tracer

RESIDUAL = "residual"  # the rule's key in a spec, the group of its tensors in a weight map, and its taps

Branch = Callable[[Tensor], Tensor]  # [tokens, hidden] to a new [tokens, hidden]


class ResidualOptions(Options):
    streams: Annotated[Count, Field(le=ops.MAX_STREAMS), Draw(2, 3, 4, 1)] = 1
    """How many residual streams there are, each of the hidden size."""


class Connection(ABC):
    """A rule at one place, with the tensors that it has there."""

    @abstractmethod
    def forward(self, tracer: Tracer, streams: Tensor, branch: Branch) -> None:
        """Calls `branch` once, and updates [tokens, streams, hidden] in place. No row may depend on another."""


OptionsT = TypeVar("OptionsT", bound=ResidualOptions)


class Residual(Block[OptionsT]):
    """A block that a spec names under `residual`, and that takes the place of the plain sum.

    Its constructor declares the tensors with which it opens and merges the streams. Every rank holds a rule whole.
    """

    options_type: ClassVar[type[Options]] = ResidualOptions
    # What a connection's branch is. A sublayer gives its output alone. A layer runs its sublayers with plain sums,
    # so its result includes its input.
    wraps: ClassVar[Literal["sublayer", "layer"]] = "sublayer"

    def __init__(self, options: OptionsT, builder: Builder) -> None:
        self.options = options

    @abstractmethod
    def connect(self, builder: Builder) -> Connection:
        """Declare the tensors of one connection."""

    def forward(self, tracer: Tracer, x: Tensor) -> Tensor:
        """Opens the streams: [tokens, hidden] to a new [tokens, streams, hidden]. By default each is a copy."""
        streams = tracer.new(len(x), self.options.streams, x.shape[1])
        for stream in streams.unbind(1):
            tracer.run(ops.Add(x, None, stream))
        return streams

    def merge(self, tracer: Tracer, streams: Tensor) -> Tensor:
        """[tokens, streams, hidden] to a new [tokens, hidden]. By default it is their mean."""
        return summed(tracer, streams, scale=1 / self.options.streams)


def summed(tracer: Tracer, streams: Tensor, weights: Tensor | None = None, scale: float = 1.0) -> Tensor:
    out = tracer.new(len(streams), streams.shape[2])
    tracer.run(ops.SumStreams(streams, weights, out, scale))
    return out
