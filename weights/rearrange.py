"""From a checkpoint's tensors to those of another format, through the model's parameters, a matrix at a time."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from specloom.blocks.core.parameters import Parameter, ShardExtent
from specloom.errors import SpecError
from specloom.weights.mapping.plan import Fill, LoadPlan, Planner, transposed_by_head
from specloom.weights.tensors import Tensors
from specloom.weights.transfer import SLICE, transfer_matrix


class ParameterReader:
    """Reads parameters out of a checkpoint. It takes over their `write`, so they must belong to no model in use."""

    def __init__(self, parameters: list[Parameter], plan: LoadPlan, tensors: Tensors) -> None:
        self._tensors = tensors
        self._parameters = {identity(parameter): parameter for parameter in parameters}
        self._fills: dict[Hashable, list[Fill]] = defaultdict(list)
        for parameter in parameters:
            parameter.write = _drop
        for fill in plan.fills:
            for part in fill.parts:
                self._fills[identity(part.tied_to or part)].append(fill)

    def read(self, like: Parameter, index: int = 0, rows: range | None = None) -> Tensor:
        """[rows, columns] of one matrix of the parameter that has the place and role of `like`."""
        parameter = self._parameters[identity(like)]
        parameter = parameter.tied_to or parameter
        rows = rows or range(parameter.rows.size)
        if rows.stop > (height := parameter.rows.size):  # a table that the other format pads
            held = [self.read(like, index, range(rows.start, height))] if rows.start < height else []
            added = self.read(like, index, range(1)).expand(rows.stop - max(rows.start, height), -1)
            return torch.cat([*held, added])
        written: list[tuple[int, Tensor]] = []

        def write(_: int, first: int, values: Tensor) -> None:
            kept = values[max(rows.start - first, 0) : max(rows.stop - first, 0)]
            if len(kept):
                written.append((first, kept.view(len(kept), 1) if kept.dim() == 1 else kept))

        def wanted(part: Parameter) -> Parameter:
            if part is not parameter and part.tied_to is not parameter:
                own = identity(part) == identity(parameter)  # a piece, which writes through the parameter
                return part if own else replace(part, held=ShardExtent(range(0), (), None))
            return replace(part, write=write, held=ShardExtent(range(index, index + 1), (rows,), None))

        parameter.write = write
        for fill in self._fills[identity(parameter)]:
            if fill.index in (None, index):
                matrices = [index] if parameter.stack and fill.index is None else range(fill.count)
                for matrix in matrices:
                    transfer_matrix(replace(fill, parts=tuple(map(wanted, fill.parts))), matrix, self._tensors)
        parameter.write = _drop
        return torch.cat([values for _, values in sorted(written, key=lambda piece: piece[0])])

    def rows(self, fill: Fill, piece: int = 0, pieces: int = 1) -> Iterator[Tensor]:
        """The values of a tensor that another format's map describes, in the order in which they are stored."""
        first = fill.parts[0]
        if len(fill.parts) == pieces == 1 and not (first.stack or fill.transpose or fill.change(first).rows):
            stride = max(1, 8 * SLICE // (first.columns.size if first.columns else 1))
            for start in range(0, fill.rows, stride):
                yield fill.change(first).apply(self.read(first, 0, range(start, min(start + stride, fill.rows))))
            return
        for index in range(fill.count) if fill.index is None else [fill.index]:
            matrix = self._fused(fill, index).chunk(pieces)[piece]
            if transposed_by_head(fill):
                matrix = matrix.unflatten(0, (first.rows.count, -1))
            yield matrix.transpose(-1, -2) if fill.transpose else matrix

    def _fused(self, fill: Fill, index: int) -> Tensor:
        parts = []
        for part in fill.parts:
            change = fill.change(part)
            values = change.apply(self.read(part, index))
            parts.append(values[change.rows.places(len(values)).argsort()] if change.rows else values)
        grouped = len(parts) - fill.trailing
        runs = torch.cat([values.unflatten(0, (fill.groups, -1)) for values in parts[:grouped]], dim=1)
        return torch.cat([runs.flatten(0, 1), *parts[grouped:]])


def preferred_layout(planner: Planner) -> Iterator[tuple[Fill, int, int]]:
    """The tensors that hold each parameter in its best way. Each is a fill, which piece of it, and of how many."""
    done: set[Parameter] = set()
    for parameter in planner.parameters:
        if parameter in done or parameter.tied_to:
            continue
        for way in planner.ways(parameter):
            fills = planner.fills(parameter, way)
            if not done.intersection(fills[0].parts):
                break
        names = (way.name, *way.further)
        if done.intersection(fills[0].parts) or "{" in fills[0].name or fills[0].rows % len(names):
            raise SpecError(f"{way.where}: {parameter.role} cannot be written as {' + '.join(names)}.")
        done.update(fills[0].parts)
        if way.further:
            yield from ((replace(fills[0], name=name), piece, len(names)) for piece, name in enumerate(names))
        else:
            yield from ((fill, 0, 1) for fill in fills)


def identity(parameter: Parameter) -> Hashable:
    return parameter.place, parameter.role, parameter.kind


def _drop(index: int, first: int, values: Tensor) -> None:
    pass
