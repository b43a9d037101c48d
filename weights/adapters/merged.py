"""A checkpoint's tensors with an adapter merged in, a slice at a time. The rest of loading sees only a checkpoint."""

import math
from collections import Counter
from collections.abc import Hashable
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from specloom.blocks.core.parameters import Parameter
from specloom.errors import CheckpointError
from specloom.weights.adapters.edits import Edit, Edits, ends_of
from specloom.weights.mapping.plan import Fill, LoadPlan, Planner
from specloom.weights.mapping.rows import apart
from specloom.weights.rearrange import identity
from specloom.weights.tensors import FLOAT_TYPES, Stored, Tensors


class _Run(NamedTuple):
    """The rows that one parameter has in a stored matrix."""

    part: Parameter
    edit: Edit
    rows: Tensor  # for each stored row, which of the parameter's it is, or -1


class Merged:
    """What the adapter changes is decoded, and no longer packed. All else is read as the base has it."""

    def __init__(self, base: Tensors, edits: Edits, planner: Planner, label: str) -> None:
        """`planner` has the base's names. `label` is the float type to report for a tensor that was quantised."""
        self.base = base
        self.origin = base.origin
        self.stored = dict(base.stored)
        self.decoded: list[str] = []
        self._edits = edits
        self._label = label
        self._sources: dict[str, str] = {}  # where a tensor that the base lacks starts from
        self._fills: dict[str, Fill] = {}
        self._firsts: dict[tuple[str, int], int] = {}  # of a piece, among the rows of its parameter
        self._whole = lru_cache(2)(self._matrix)
        self._runs = lru_cache(16)(self._find_runs)
        self._reshape_ends(planner)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.base, name)

    def follow(self, plan: LoadPlan) -> None:
        """Takes the plan that its names and shapes have led to."""
        edited = {key for key, _ in self._edits.by_matrix}
        heights = Counter[Hashable]()
        for fill in (*plan.fills, *(copy for _, copy in plan.copies)):
            for place, part in enumerate(fill.parts):
                self._firsts[fill.name, place] = heights[identity(part), fill.index]
                heights[identity(part), fill.index] += part.rows.size
            if edited.isdisjoint(map(identity, fill.parts)) and fill.name not in self._sources:
                continue
            if fill.transpose and len(fill.declared_shape) == 3:
                raise CheckpointError(f"{self.origin}: an adapter cannot be merged into {fill.name}.")
            self._fills[fill.name] = fill
            own = self.stored[fill.name]
            dtype = own.dtype if own.dtype in FLOAT_TYPES else self._label
            self.stored[fill.name] = Stored(own.shape, dtype, own.file, exact=own.exact, upright=own.upright)
            if own.quantized:
                self.decoded.append(fill.name)

    def read(self, name: str, first: int, count: int) -> Tensor:
        fill = self._fills.get(name)
        if fill is None:
            return self.base.read(name, first, count)
        size = math.prod(fill.shape) // fill.count
        width = size // fill.rows
        pieces = []
        for index in range(first // size, (first + count - 1) // size + 1):
            start = max(first - index * size, 0)
            stop = min(first + count - index * size, size)
            if fill.transpose or any(run.edit.column_lengths is not None for run in self._runs(name, index)):
                pieces.append(self._whole(name, index)[start:stop])
            else:
                rows = self._rows(name, index, range(start // width, -(-stop // width)))
                pieces.append(rows.flatten()[start % width :][: stop - start])
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)

    def _reshape_ends(self, planner: Planner) -> None:
        """A table that is replaced may have more rows. A tied head is stored apart, since it may now differ."""
        found: dict[Parameter, str] = {}
        ends = [own for own in planner.parameters if own.place.layer is None and own.role in ("embedding", "head")]
        for parameter in ends:
            names = [way.name for way in planner.ways(parameter) if len(way.roles) == 1]
            if name := next((name for name in names if name in self.stored), None):
                found[parameter] = name
        weights = ends_of(planner)
        edited = any(self._edits.of(own, 0) for own in weights)
        if edited and len(lacking := [own for own in weights if own not in found]) == 1:
            (twin,) = (own for own in weights if own in found)
            if self._edits.tied and (way := next(planner.ways(lacking[0]), None)):
                found[lacking[0]] = way.name
                self._sources[way.name] = found[twin]
                self.stored[way.name] = self.stored[found[twin]]
            elif lacking[0].tied_to:
                raise CheckpointError("the adapter parts the head from the table, but the spec names no head.")
        for parameter, name in found.items():
            if (edit := self._edits.of(parameter, 0)) and edit.values is not None:
                own = self.stored[name]
                self.stored[name] = replace(own, shape=(len(edit.values), *own.shape[1:]))

    def _matrix(self, name: str, index: int) -> Tensor:
        fill = self._fills[name]
        rows = self._rows(name, index, range(fill.rows))
        return (rows.T if fill.transpose else rows).flatten()

    def _rows(self, name: str, index: int, wanted: range) -> Tensor:
        """As the base's format orders and scales them. A transposed matrix is read whole, and returned upright."""
        fill = self._fills[name]
        runs = self._runs(name, index)
        width = math.prod(fill.shape) // fill.count // fill.rows
        if len(runs) == len(fill.parts) and all(run.edit.values is not None for run in runs):
            out = torch.zeros(len(wanted), width, dtype=torch.float32)
        else:
            first = (index * fill.rows + wanted.start) * width
            flat = self.base.read(self._sources.get(name, name), first, len(wanted) * width)
            out = (flat.view(width, -1).T if fill.transpose else flat.view(-1, width)).to(torch.float32, copy=True)
        for part, edit, rows in runs:
            rows = rows[wanted.start : wanted.stop]
            own = rows >= 0
            change = fill.change(part)
            base = change.restore(out[own], name) if edit.values is None else None
            out[own] = change.apply(edit.applied(base, rows[own]))
        return out

    def _find_runs(self, name: str, index: int) -> list[_Run]:
        fill = self._fills[name]
        runs = []
        for place, (part, stored) in enumerate(zip(fill.parts, apart(fill, torch.arange(fill.rows), 0), strict=True)):
            if edit := self._edits.of(part, fill.index or index):
                order = fill.change(part).rows
                rows = torch.full((fill.rows,), -1)
                rows[stored[order.places(len(stored))] if order else stored] = (
                    torch.arange(len(stored)) + self._firsts[name, place]
                )
                runs.append(_Run(part, edit, rows))
        return runs
