"""Where a step's time goes, by operation."""

import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from specloom.engine.execute.placement import dtype_name
from specloom.engine.model import Model, engine_of, inputs_of
from specloom.engine.sampling.sampler import SamplingOptions
from specloom.kernels import ops
from specloom.kernels.backend import HostOp, Program
from specloom.kernels.cpu import CpuBackend
from specloom.kernels.cpu.ceilings import Ceilings
from specloom.kernels.cpu.threads import Census
from specloom.kernels.layouts import Joined, Layout
from specloom.kernels.reference import ReferenceBackend


@dataclass(frozen=True)
class Row:
    """All of a step's operations of one kind."""

    operation: str
    count: int
    milliseconds: float
    share: float  # of the step
    bytes_per_second: float  # of the weights, pages or state that it must read; else of its operands
    flops: float  # 0 unless it is mostly products
    of_bandwidth: float | None  # these two are None where the ceilings are unknown
    of_arithmetic: float | None  # against float32, which 8-bit and bfloat16 products may pass


def profile(model: Model, prompts: list[list[int]], decode: bool, repeats: int, ceilings: Ceilings | None) -> list[Row]:
    """The first step of these prompts, or with `decode`, the one after them. Slowest first.

    The step is run again and again, which spoils the cache: the model is of no use afterwards.
    """
    engine = engine_of(model)
    options = SamplingOptions(max_new_tokens=3, ignore_eos=True)
    jobs = [inputs_of(model).generation(prompt, options) for prompt in prompts]
    with engine.held() as step, engine.running(jobs):
        step()
        while decode and not all(len(job.pieces) > 1 or job.done for job in jobs):
            step()
        for job in jobs:
            if job.error:
                raise job.error
        listed = engine.runner.latest_ops()
        costs = _costs(model, listed)
        runs = [_seconds(model, listed) for _ in range(repeats)]
    totals: dict[str, list[float]] = defaultdict(lambda: [0.0] * 4)
    for op, cost, *times in zip(listed, costs, *runs, strict=True):
        label = _label(_inner(op))
        amounts = (1, statistics.median(times), *cost)
        totals[label] = [a + b for a, b in zip(totals[label], amounts, strict=True)]
    whole = sum(total[1] for total in totals.values())
    rows = []
    for label, (count, seconds, size, work) in totals.items():
        rate = size / max(seconds, 1e-9)
        flops = work / max(seconds, 1e-9)
        shares = (rate / ceilings.bytes_read, flops / ceilings.float32_operations) if ceilings else (None, None)
        rows.append(Row(label, int(count), 1000 * seconds, seconds / whole, rate, flops, *shares))
    return sorted(rows, key=lambda row: -row.milliseconds)


def latest_census(model: Model, threads: int) -> Census | None:
    """Of the latest step, if the native kernels ran all of it. It too spoils the cache."""
    runner = engine_of(model).runner
    listed = runner.latest_ops()
    if isinstance(runner.backend, CpuBackend) and runner.backend.encode(listed):
        return runner.backend.census(listed, threads)
    return None


def latest_cost(model: Model) -> tuple[int, int]:
    """The bytes that the products of the latest step had to read, and their arithmetic. It too spoils the cache."""
    costs = _costs(model, engine_of(model).runner.latest_ops())
    return sum(size for size, work in costs if work), sum(work for _, work in costs)


def _costs(model: Model, listed: list[ops.Op]) -> list[tuple[int, int]]:
    """The step is run as far as each mixture, whose choices lie in a buffer that later operations reuse."""
    costs = []
    pending = []
    for op in listed:
        pending.append(op)
        if isinstance(inner := _inner(op), ops.Experts):
            Program(pending, engine_of(model).runner.backend, ReferenceBackend()).run()
            pending = []
        costs.append(_cost(inner))
    return costs


def _inner(op: ops.Op) -> ops.Op:
    return op.inner if isinstance(op, HostOp) else op


def _seconds(model: Model, listed: list[ops.Op]) -> list[float]:
    backend = engine_of(model).runner.backend
    if isinstance(backend, CpuBackend) and not any(backend.declines(op) for op in listed):
        return backend.seconds(listed)
    return [_alone(Program([op], backend, ReferenceBackend()), model.device) for op in listed]


def _alone(program: Program, device: torch.device) -> float:
    start = time.perf_counter()
    program.run()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter() - start


def _segments(*layouts: Layout) -> Sequence[Layout]:
    return [part for layout in layouts for part in (layout.segments if isinstance(layout, Joined) else [layout])]


def _weights(op: ops.Op) -> Sequence[Layout]:
    if isinstance(op, ops.Experts):
        return _segments(op.up, op.down)
    return _segments(op.weight) if isinstance(op, ops.Linear) else []


def _label(op: ops.Op) -> str:
    kinds = {str(layout.scheme or dtype_name(layout.dtype)) for layout in _weights(op)}
    return " ".join([op.name, *sorted(kinds)])


def _cost(op: ops.Op) -> tuple[int, int]:
    """The bytes that it must read, and its multiplications and additions."""
    weights = _weights(op)
    size = sum(w.rows * (w.scheme.row_bytes(w.columns) if w.scheme else w.columns * w.dtype.itemsize) for w in weights)
    values = sum(layout.rows * layout.columns for layout in weights)
    if isinstance(op, ops.Linear):
        return op.weight.count * size, 2 * len(op.x) * op.weight.count * values
    if isinstance(op, ops.Experts):
        return len(op.ids.unique()) * size, 2 * op.ids.numel() * values
    if isinstance(op, ops.Attend):
        seen = (op.batch.positions + 1).clamp(max=op.window or op.chunk or 2**31 - 1)
        if op.chosen is not None:
            seen = seen.clamp(max=op.chosen.shape[2] * op.block)
        width = op.keys.shape[3] + op.values.shape[3]
        last_rows = op.batch.starts[1:].long() - 1
        pages = int(seen[last_rows].sum()) * op.keys.shape[1] * width * op.keys.itemsize
        return pages, 2 * int(seen.sum()) * op.q.shape[1] * width
    if isinstance(op, ops.DeltaRule | ops.ChannelDeltaRule | ops.Scan | ops.ChannelScan):
        state = op.state[0].numel()
        each = 5 if isinstance(op, ops.Scan | ops.ChannelScan) else 7  # operations on an element of the state
        return 4 * op.batch.shape.sequences * state, each * len(op.out) * state
    operands = (getattr(op, name, None) for name in ("x", "y", "gate"))
    return sum(operand.nbytes for operand in operands if isinstance(operand, torch.Tensor)), 0
