"""What a backend provides, and how a list of operations becomes something to run."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Self

import numpy as np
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


@dataclass(frozen=True)
class Queued:
    """A host operation's launch that, on a GPU, only queues work there. A graph can replay it."""

    launch: Launch

    def __call__(self) -> None:
        self.launch()


@dataclass(frozen=True)
class Encoded:
    """Operations as numbers alone, which a backend runs with no help from Python."""

    words: np.ndarray  # int64
    starts: list[int]  # where each operation's words begin
    work: np.ndarray  # each operation's multiply-adds


class Backend(ABC):
    name: str
    encodes = False  # whether it has `encode`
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

    def encode(self, ops: Sequence[Op]) -> Encoded | None:
        """None unless it can run them all."""
        return None

    def lower_encoded(self, encoded: Encoded) -> list[Launch]:
        """The launches hold bare addresses, so the caller must keep the buffers alive."""
        raise NotImplementedError

    @abstractmethod
    def declines(self, op: Op) -> str | None:
        """Why this backend cannot run `op`, or None. Reads no data, so it answers for meta tensors."""

    @abstractmethod
    def lower(self, ops: Sequence[Op]) -> Launch:
        """One launch for a run of operations. It reads their buffers afresh each time it is called."""


class Program:
    """A recorded step. Each run of operations that one backend accepts is a single launch, unless it is long.

    So is each host operation.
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
                listed = list(run)
                parts = cut(map(multiply_adds, listed), runner.longest_launch)
                self.launches += [runner.lower(listed[part]) for part in parts]

    def run(self) -> None:
        for launch in self.launches:
            launch()


def multiply_adds(op: Op) -> int:
    """Those of its matmuls."""
    if isinstance(op, Linear):
        return op.x.numel() * op.weight.rows
    if isinstance(op, Experts):
        return op.inner.numel() * op.up.columns
    return 0


def cut(work: Iterable[int], longest: float) -> Iterator[slice]:
    """Runs of operations, each of which ends once its work passes `longest`."""
    first = 0
    end = 0
    total = 0
    for end, amount in enumerate(work, 1):
        total += amount
        if total > longest:
            yield slice(first, end)
            first = end
            total = 0
    if first < end:
        yield slice(first, end)
