"""A block's view of the model under construction."""

from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial, wraps
from typing import Any, Concatenate, Literal, ParamSpec, TypeVar

import torch
from torch import Tensor

from specloom.blocks.core.blame import calling_plug_in
from specloom.blocks.core.cache_layout import CacheLayout, Pages
from specloom.blocks.core.named_values import NamedValues
from specloom.blocks.core.norm import Norm, NormOptions, NormOverride
from specloom.blocks.core.parameters import Axis, Band, Parameter, Place, ShardExtent, Split
from specloom.blocks.core.sharding import hold, shard_of
from specloom.blocks.core.shared_tensors import SharedTensors
from specloom.blocks.core.weight_set import WeightSet
from specloom.kernels.batch import PAGE_SIZE, PageGroup
from specloom.kernels.layouts import Array, Matrix
from specloom.kernels.protocols import Collective, SingleRank

P = ParamSpec("P")
HandleT = TypeVar("HandleT")


def _shareable(method: Callable[Concatenate["Builder", P], HandleT]) -> Callable[Concatenate["Builder", P], HandleT]:
    """For a method whose first argument is a role, or a map from roles. An equal call on the same tensors reuses it."""

    @wraps(method)
    def declare(builder: "Builder", /, *args: P.args, **kwargs: P.kwargs) -> HandleT:
        anew = partial(method, builder, *args, **kwargs)
        if builder.shared_tensors is None:
            return anew()
        first: Any = args[0] if args else kwargs.get("role") or kwargs["rows"]
        roles = [first] if isinstance(first, str) else list(first)
        form = repr((method.__name__, args, kwargs))
        return builder.shared_tensors.once(builder.place, roles, form, anew, builder.weights.parameters)

    return declare


@dataclass(frozen=True)
class Builder:
    """Blocks declare tensors and memory here, by role, and get handles that are filled later."""

    hidden: Axis
    context: int  # the longest sequence, in tokens
    default_norm: NormOptions
    place: Place = field(default_factory=Place)
    collective: Collective = field(default_factory=SingleRank)
    weights: WeightSet = field(default_factory=WeightSet)
    cache_layout: CacheLayout = field(default_factory=CacheLayout)
    values: NamedValues = field(default_factory=NamedValues)  # what a block leaves for later blocks to find
    shared: dict[Hashable, Any] = field(default_factory=dict)  # the same with no types, which plug-ins may use
    streams: Axis = field(default_factory=lambda: Axis("streams", 1))  # each residual stream is a unit
    shared_tensors: SharedTensors | None = None  # within layers
    wide_input: Axis | None = None

    @property
    def input(self) -> Axis:
        """The columns of a block's input: `hidden`, unless its sublayer reads several values side by side."""
        return self.wide_input or self.hidden

    def for_new_stack(self) -> "Builder":
        return replace(self, weights=WeightSet(), cache_layout=CacheLayout(), values=NamedValues(), shared={})

    def within(self, name: str) -> "Builder":
        """The builder for a part whose tensors a weight map groups under `name`."""
        return replace(self, place=replace(self.place, path=(*self.place.path, name)))

    def split(self, axis: Axis, how: Split = "even") -> Axis:
        """This rank's shard of `axis`. A tensor that is declared on it holds only that, whatever a checkpoint has."""
        return shard_of(replace(axis, split=how), self.collective.rank, self.collective.size)

    def alone(self) -> "Builder":
        """For a block that every rank holds whole: nothing is split here."""
        return _Unsplit(**vars(self))

    @_shareable
    def matrix(
        self,
        rows: Mapping[str, Axis],
        columns: Axis,
        bias: bool | Collection[str] = False,
        stack: Axis | None = None,
        summed: bool = False,
    ) -> Matrix:
        """One matmul for several roles, fused in the order given. `bias` may name those that have one.

        Where ranks sum the results, as they do if its columns are split, only the first adds the bias.
        """
        biased = (rows if bias else ()) if isinstance(bias, bool) else bias
        matrix = Matrix(sum(axis.size for axis in rows.values()), columns.size, stack.size if stack else 1)
        self.weights.matrices[matrix] = bool(biased)
        self.weights.bands[matrix] = []
        first = 0
        for role, axis in rows.items():
            self.weights.bands[matrix].append(band := Band(matrix, first, axis.size))
            self.declare(role, "weight", axis, columns, stack, band.write, matrix).band = band
            if role in biased:
                parameter = self.declare(role, "bias", axis, None, stack, partial(_write_bias, matrix, first), matrix)
                if (summed or columns.shard) and self.collective.rank:
                    hold(parameter, ShardExtent(range(0), (), None))
            first += axis.size
        return matrix

    @_shareable
    def per_head(self, role: str, rows: Axis, columns: Axis, transposed: bool = False) -> Matrix:
        """A weight kept as a stack, with a matrix for each unit of its rows. `transposed` maps them to `columns`."""
        height, width = (columns.size, rows.unit) if transposed else (rows.unit, columns.size)
        matrix = Matrix(height, width, rows.count)
        self.weights.matrices[matrix] = False
        self.weights.bands[matrix] = [Band(matrix, 0, height)]

        def write(index: int, first: int, values: Tensor) -> None:
            for head, block in enumerate(values.split(rows.unit), first // rows.unit):
                matrix.layout.write(head, 0, block.T if transposed else block)

        self.declare(role, "weight", rows, columns, None, write, matrix)
        return matrix

    @_shareable
    def vector(
        self,
        role: str,
        rows: Axis,
        columns: Axis | None = None,
        kind: Literal["weight", "bias"] = "weight",
        plus: float = 0.0,
        trained: bool = True,
        times: float = 1.0,
    ) -> Array:
        """A small float32 weight, loaded as (stored + plus) * times. With columns it is kept as [columns, rows]."""
        array = Array((rows.size,) if columns is None else (columns.size, rows.size))
        self.weights.vectors.append(array)

        def write(index: int, first: int, values: Tensor) -> None:
            array.data[..., first : first + len(values)] = (values.float().t() + plus) * times

        parameter = self.declare(role, kind, rows, columns, None, write, array)
        parameter.plus = plus
        parameter.trained = trained
        return array

    @_shareable
    def table(self, role: str, rows: Axis, columns: Axis, stack: Axis | None = None, transposed: bool = False) -> Array:
        """A small float32 weight, or a stack of them. Each is kept as [rows, columns], unless `transposed`."""
        shape = (columns.size, rows.size) if transposed else (rows.size, columns.size)
        array = Array((stack.size, *shape) if stack else shape)
        self.weights.vectors.append(array)

        def write(index: int, first: int, values: Tensor) -> None:
            own = array.data[index] if stack else array.data
            (own.T if transposed else own)[first : first + len(values)] = values

        self.declare(role, "weight", rows, columns, stack, write, array)
        return array

    def declare(
        self,
        role: str,
        kind: Literal["weight", "bias"],
        rows: Axis,
        columns: Axis | None,
        stack: Axis | None,
        write: Callable[[int, int, Tensor], None],
        handle: Matrix | Array | None = None,
    ) -> Parameter:
        axes = rows.unsplit, columns and columns.unsplit, stack and stack.unsplit
        parameter = Parameter(self.place, role, kind, *axes, write, handle=handle, declared_by=calling_plug_in())
        if axes != (rows, columns, stack):
            cut = columns.runs[0] if columns and columns.shard else None
            hold(parameter, ShardExtent(stack.runs[0] if stack else range(1), rows.runs, cut))
        self.weights.parameters.append(parameter)
        return parameter

    def norm(self, role: str, axis: Axis, override: NormOverride | None = None, shared: bool = False) -> Norm:
        """The spec's norm over each unit of `axis`; if `shared`, one unit's weights serve them all."""
        options = self.default_norm.with_override(override)
        stored = replace(axis, count=1, split=None, shard=None) if shared else axis
        # An L2 norm is an RMS norm whose gain is smaller by the root of its width.
        times = axis.unit**-0.5 if options.block == "l2_norm" else 1.0
        weight = self.vector(role, stored, plus=float(options.zero_centered), times=times) if options.weight else None
        if weight is None and times != 1:
            weight = self.constant(("l2_norm", axis.unit), lambda: torch.full((axis.unit,), times))
        bias = self.vector(role, stored, kind="bias") if options.has_bias else None
        return Norm(options, axis.unit, weight, bias, self.place.name_of(role))

    def constant(self, key: Hashable, make: Callable[[], Tensor]) -> Array:
        """A tensor that follows from options. Equal keys share one."""
        if key not in self.weights.constants:
            values = make()
            self.weights.constants[key] = Array(tuple(values.shape)), values
        return self.weights.constants[key][0]

    def pages(self, heads: int, width: int, window: PageGroup = None) -> Pages:
        """Memory that grows with the context: [heads, width] a token, needed for `window` tokens or all."""
        array = Pages((heads, PAGE_SIZE, width))
        self.cache_layout.pages.append((array, window))
        return array

    def slot(self, *shape: int) -> Array:
        """Fixed memory for each sequence."""
        # It is float32 whatever the model's type: rounding compounds over the whole context.
        array = Array(shape)
        self.cache_layout.slots.append(array)
        return array


class _Unsplit(Builder):
    def split(self, axis: Axis, how: Split = "even") -> Axis:
        return axis


def whole(axis: Axis) -> Axis:
    """`axis` as a single unit, for a norm that spans it."""
    if axis.shard:
        raise ValueError(f"{axis.name} is split among ranks, so nothing can span it")
    return replace(axis, count=1, unit=axis.size)


def _write_bias(matrix: Matrix, offset: int, index: int, first: int, values: Tensor) -> None:
    assert matrix.bias is not None
    matrix.bias[index, offset + first : offset + first + len(values)] = values
