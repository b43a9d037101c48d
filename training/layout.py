"""The tensors that a module holds: their names and shapes, and the rows of which parameters lie in each."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from specloom.blocks.core.integers import Integers
from specloom.blocks.core.parameters import Parameter
from specloom.registry.factory import Blueprint
from specloom.weights.mapping.plan import Fill
from specloom.weights.mapping.rows import apart, matrices
from specloom.weights.rearrange import identity, preferred_layout
from specloom.weights.tensors import Stored

Shapes = Mapping[str, Stored]
Read = Callable[[Parameter, int, range], Tensor]  # [rows, columns] of one matrix of a parameter


class _Described:
    """Tensors of which only the names, shapes and types are known."""

    origin = "the module"

    def __init__(self, stored: Shapes) -> None:
        self.stored = stored

    def read(self, name: str, first: int, count: int) -> Tensor:
        raise ValueError(f"{name} has no values")


class Share(NamedTuple):
    """Where some rows of a parameter are held."""

    fill: Fill
    place: int  # among the fill's parts
    first: int  # row of the parameter


class TensorLayout:
    """Raises CheckpointError if the spec's map of names does not account for `stored`."""

    def __init__(self, blueprint: Blueprint, stored: Shapes) -> None:
        plan = blueprint.plan(_Described(stored))
        self.tied = {copy.name: original.name for original, copy in plan.copies}
        self.fills = {fill.name: fill for fill in (*plan.fills, *(copy for _, copy in plan.copies))}
        # torch lists a shared parameter under the first of its names.
        self.stored = {name: stored[name] for name in sorted(stored, key=self.tied.__contains__) if name in self.fills}
        self._parameters = {identity(parameter): parameter for parameter in blueprint.planner.parameters}
        self.shares: dict[Parameter, list[Share]] = defaultdict(list)  # in the order of its matrices and rows
        self._firsts: dict[tuple[str, int], int] = {}
        heights: dict[Hashable, int] = defaultdict(int)
        for fill in self.fills.values():
            for place, part in enumerate(fill.parts):
                key = (identity(part), fill.index)
                self.shares[self.parameter(part)].append(Share(fill, place, heights[key]))
                self._firsts[fill.name, place] = heights[key]
                heights[key] += part.rows.size
        for parameter in blueprint.planner.parameters:
            if parameter.tied_to:  # either name may be the only one
                self.shares[parameter] = self.shares[parameter] or self.shares[parameter.tied_to]
                self.shares[parameter.tied_to] = self.shares[parameter.tied_to] or self.shares[parameter]

    def parameter(self, part: Parameter) -> Parameter:
        """The parameter of which a fill's part is all, or a piece."""
        return self._parameters[identity(part)]

    def bias_of(self, weight: Parameter) -> Parameter | None:
        return self._parameters.get((weight.place, weight.role, "bias"))

    def dtype_of(self, name: str, dtype: torch.dtype) -> torch.dtype:
        """In a module of that type. A buffer stays float32, since rounding a router's bias changes its choices."""
        first = self.fills[name].parts[0]
        return torch.int64 if isinstance(first, Integers) else dtype if first.trained else torch.float32

    def names(self, parameter: Parameter) -> list[str]:
        return [share.fill.name for share in self.shares[parameter]]

    def values(self, parameter: Parameter, tensor: Callable[[str], Tensor]) -> Tensor:
        """[matrices, rows, columns], as a function of the held tensors that autograd can follow."""
        columns = parameter.columns.size if parameter.columns else 1
        pieces = []
        for fill, place, _ in self.shares[parameter]:
            part = fill.parts[place]
            rows = apart(fill, matrices(fill, tensor(fill.name)), 1)[place]
            change = fill.change(part)
            if change.rows:
                rows = rows[:, change.rows.places(part.rows.size)]
            pieces.append(change.restore(rows.reshape(-1, columns), fill.name))
        joined = pieces[0] if len(pieces) == 1 else torch.cat(pieces)
        return joined.reshape(-1, parameter.rows.size, columns)

    def gather(self, name: str, read: Read, dtype: torch.dtype) -> Tensor:
        """The tensor of that name, from the values of the parameters. It is the inverse of `values`."""
        fill = self.fills[name]
        out = torch.empty(self.stored[name].shape, dtype=dtype, device="cpu")
        for index, matrix in enumerate(matrices(fill, out)):
            parts = []
            for place, part in enumerate(fill.parts):
                parameter = self.parameter(part)
                by_head = part.stack and not parameter.stack
                first = index * part.rows.size if by_head else self._firsts[name, place]
                which = 0 if by_head else index if fill.index is None else fill.index
                change = fill.change(part)
                rows = change.apply(read(parameter, which, range(first, first + part.rows.size)))
                parts.append(rows[change.rows.places(len(rows)).argsort()] if change.rows else rows)
            grouped = len(parts) - fill.trailing
            runs = torch.cat([rows.unflatten(0, (fill.groups, -1)) for rows in parts[:grouped]], dim=1)
            matrix.copy_(torch.cat([runs.flatten(0, 1), *parts[grouped:]]))
        return out


def preferred_shapes(blueprint: Blueprint) -> Shapes:
    """The first name that the spec gives each tensor."""
    stored = {}
    for fill, _, pieces in preferred_layout(blueprint.planner):
        shape = fill.stored_shape
        stored[fill.name] = described((shape[0] // pieces, *shape[1:]), isinstance(fill.parts[0], Integers))
    return with_tied_names(blueprint, stored)


def with_tied_names(blueprint: Blueprint, stored: Shapes) -> Shapes:
    """A tied head is a leaf of its own, as in transformers, though files leave it out."""
    planner = blueprint.planner
    for parameter in planner.parameters:
        ways = list(planner.ways(parameter)) if parameter.tied_to else []
        if ways and not any(way.name in stored for way in ways) and len(ways[0].roles) == 1:
            stored = {**stored, ways[0].name: described(planner.fills(parameter, ways[0])[0].shape)}
    return stored


def described(shape: tuple[int, ...], integers: bool = False) -> Stored:
    return Stored(shape, "I64" if integers else "F32", "the module")
