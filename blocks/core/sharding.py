"""Dividing axes among ranks. A block sees its shard. A `Parameter` stays whole, and drops the rest when written."""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from specloom.blocks.core.parameters import Axis, Parameter, Shard, ShardExtent

GRAINS = (256, 128, 64, 32, 16)  # the sizes of quantisation groups, at which a cut is best made
UNEVEN = 1.125  # the most that the largest shard may be of the mean, for the sake of such a cut


def divides(axis: Axis, ranks: int) -> bool:
    if axis.split == "any":
        return axis.count >= ranks
    return axis.count % ranks == 0 or (axis.split == "repeated" and ranks % axis.count == 0)


def run_of(axis: Axis, rank: int, ranks: int) -> range:
    """The entries that a rank holds. None holds more than the first, so the first's memory plan serves them all."""
    if axis.count <= ranks:
        first = rank * axis.count // ranks
        return range(first * axis.unit, (first + 1) * axis.unit)
    fitting = (
        g for g in GRAINS if axis.count % g == 0 and -(-axis.count // (g * ranks)) * g * ranks <= UNEVEN * axis.count
    )
    grain = next((g for g in fitting if axis.count >= g * ranks), 1) if axis.split == "any" else 1
    each, extra = divmod(axis.count // grain, ranks)
    start, stop = ((each * r + min(r, extra)) * grain * axis.unit for r in (rank, rank + 1))
    return range(start, stop)


def shard_of(axis: Axis, rank: int, ranks: int) -> Axis:
    run = run_of(axis, rank, ranks)
    return axis if len(run) == axis.size else replace(axis, count=len(run) // axis.unit, shard=Shard(axis, (run,)))


def end_to_end(name: str, parts: list[Axis], options: tuple[str, ...]) -> Axis:
    """The entries of several axes as one, of which a rank holds its shard of each."""
    runs = []
    start = 0
    for part in parts:
        runs += [range(start + run.start, start + run.stop) for run in part.runs]
        start += part.unsplit.size
    whole = Axis(name, start, options=options)
    own = sum(part.size for part in parts)
    return whole if own == start else replace(whole, count=own, shard=Shard(whole, tuple(runs)))


def hold(parameter: Parameter, held: ShardExtent) -> None:
    """Have `parameter.write`, which fills a shard, take rows of the whole. Plain ones may be cut to width already."""
    parameter.held = held
    parameter.write = _picking(parameter, held, parameter.write)


def _picking(
    parameter: Parameter, held: ShardExtent, inner: Callable[[int, int, Tensor], None]
) -> Callable[[int, int, Tensor], None]:
    def narrowed(values: Tensor) -> Tensor:
        if held.columns is None or parameter.columns is None:
            return values
        first = held.columns.start
        count = len(held.columns)
        if parameter.scheme:
            return parameter.scheme.slice_columns(values, parameter.columns.size, first, count)
        return values if values.shape[1] == count else values[:, first : first + count]

    def write(index: int, first: int, values: Tensor) -> None:
        before = 0
        for run in held.rows if index in held.stack else ():
            low = max(first, run.start)
            high = min(first + len(values), run.stop)
            if low < high:
                inner(index - held.stack.start, before + low - run.start, narrowed(values[low - first : high - first]))
            before += len(run)

    return write
