"""The operations by which the ranks of a tensor-parallel model combine their results."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from specloom.kernels.backend import HostOp, Launch, Queued
from specloom.kernels.ops import Op
from specloom.kernels.tracer import Tracer


class Wire(Protocol):
    """Every rank makes the same calls in the same order, on contiguous tensors."""

    def all_reduce(self, x: Tensor) -> None:
        """In place."""

    def gather(self, own: Tensor, every: Tensor) -> None:
        """On the first rank, `every[r]` becomes rank r's `own`."""


@dataclass(eq=False)
class Exchange(HostOp):
    """A collective. It is a host operation with no `inner`."""

    label: str
    launch: Launch

    @property
    def name(self) -> str:
        return self.label

    def lower(self, lower: Callable[[Op], Launch]) -> Launch:
        return Queued(self.launch)


class Ranks:
    """One rank's view of the group. Steps can be recorded, and so memory planned, before `wire` is set."""

    wire: Wire

    def __init__(self, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size

    def all_reduce(self, tracer: Tracer, x: Tensor) -> Tensor:
        assert x.is_contiguous()
        tracer.run(Exchange("AllReduce", lambda: self.wire.all_reduce(x)))
        return x

    def gather(self, tracer: Tracer, x: Tensor, widths: list[int]) -> Tensor:
        out = tracer.new(len(x), sum(widths))
        with tracer.scope():
            own = tracer.new(len(x), max(widths))
            every = tracer.new(self.size, len(x), max(widths))

        def launch() -> None:
            own[:, : x.shape[1]] = x
            self.wire.gather(own, every)
            if self.rank:
                out.zero_()
                return
            for columns, shard in zip(out.split(widths, dim=1), every, strict=True):
                columns.copy_(shard[:, : columns.shape[1]])

        tracer.run(Exchange("Gather", launch))
        return out
