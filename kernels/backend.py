"""What a backend provides, and how a list of operations becomes something to run."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Self

import torch

from specloom.kernels.layouts import Dense, Layout, Packed
from specloom.kernels.ops import Experts, Linear, Op
from specloom.kernels.schemes import Scheme
from specloom.kernels.tracer import Workspace

Launch = Callable[[], None]

LONGEST_CPU_LAUNCH = 2**33  # multiply-adds: about a tenth of a second on two cores


class HostOp(Op, ABC):
    """An operation that reads values on the host, and from there launches another as often as it must."""

    inner: Op  # a collective has none

    @abstractmethod
    def lower(self, lower: Callable[[Op], Launch]) -> Launch:
        """Its own launch, given the means to make that of `inner`."""


class Backend(ABC):
    name: str
    longest_launch: float = math.inf  # multiply-adds. A step can be abandoned only between launches

    def allocate(self, count: int, rows: int, columns: int, dtype: torch.dtype, device: torch.device) -> Layout:
        """Room for a stack of matrices, in the layout that this backend multiplies fastest."""
        return Dense(torch.empty(count, rows, columns, dtype=dtype, device=device))

    def allocate_packed(
        self, count: int, rows: int, columns: int, scheme: Scheme, dtype: torch.dtype, device: torch.device
    ) -> Layout:
        """The same for quantised matrices, in a model of type `dtype`."""
        data = torch.empty(count, rows, scheme.row_bytes(columns), dtype=torch.uint8, device=device)
        return Packed(data, columns, scheme, dtype)

    def activation_dtype(self, dtype: torch.dtype, device: torch.device) -> torch.dtype:
        """A CPU's time goes to reading weights, so wide activations cost it nothing."""
        return dtype if device.type == "cuda" else torch.float32

    def using(self, workspace: Workspace) -> Self:
        """This backend, taking any scratch memory that its launches need from `workspace`."""
        return self

    def can_capture(self, launch: Launch) -> bool:
        """Whether one of its launches only queues work on the device, so that a graph can replay it."""
        return False

    @abstractmethod
    def declines(self, op: Op) -> str | None:
        """Why this backend cannot run `op`, or None. Reads no data, so it answers for meta tensors."""

    @abstractmethod
    def lower(self, ops: Sequence[Op]) -> Launch:
        """One launch for a run of operations. It reads their buffers afresh each time it is called."""


class Program:
    """A recorded step. Each run of operations that one backend accepts is a single launch, unless it is long.

    So is each host operation, which no backend can capture.
    """

    def __init__(self, ops: Sequence[Op], backend: Backend, fallback: Backend) -> None:
        self.ops = ops  # they keep the buffers alive

        def runner_of(op: Op) -> Backend:
            return fallback if backend.declines(op) else backend

        def launcher_of(op: Op) -> HostOp | Backend:
            return op if isinstance(op, HostOp) else runner_of(op)

        self.launches: list[Launch] = []
        for runner, run in groupby(ops, launcher_of):
            if isinstance(runner, HostOp):
                self.launches.append(runner.lower(lambda op: runner_of(op).lower([op])))
            else:
                self.launches += map(runner.lower, _cut(list(run), runner.longest_launch))

    def run(self, before_launch: Callable[[], None] = lambda: None) -> None:
        for launch in self.launches:
            before_launch()
            launch()


def _cut(ops: Sequence[Op], longest: float) -> Iterator[list[Op]]:
    """Runs of operations, each of which ends once its matmuls pass `longest` multiply-adds."""
    run = []
    work = 0
    for op in ops:
        run.append(op)
        if isinstance(op, Linear):
            work += op.x.numel() * op.weight.rows
        elif isinstance(op, Experts):
            work += op.inner.numel() * op.up.columns
        if work > longest:
            yield run
            run = []
            work = 0
    if run:
        yield run
