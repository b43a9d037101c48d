"""Matching a checkpoint's tensors to a model's parameters, from names and shapes alone. It fails closed."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches

from torch import Tensor

from specloom.blocks.core.integers import Integers
from specloom.blocks.core.parameters import Axis, Parameter, Place
from specloom.errors import CheckpointError, SpecError
from specloom.weights.mapping.names import Candidate, WeightMap, candidates, names_key
from specloom.weights.mapping.transforms import UNCHANGED, Change, change_of
from specloom.weights.tensors import FLOAT_TYPES, Tensors

Explain = Callable[[Sequence[Parameter]], str]  # the config values behind these parameters' shapes


@dataclass(frozen=True)
class Fill:
    """One stored tensor, and the parameters whose rows it holds."""

    name: str
    parts: tuple[Parameter, ...]
    index: int | None  # which matrix of their stack it is, where they are stored one by one
    groups: int  # its rows are this many runs, each with an equal share of every part
    transpose: bool
    trailing: int = 0  # parts at the end that lie whole after the runs, and have no share in them
    changes: tuple[Change, ...] = ()  # what the file did to each part, if to any
    declared_shape: tuple[int, ...] = ()  # that which the map gives, if any

    def change(self, part: Parameter) -> Change:
        return self.changes[self.parts.index(part)] if self.changes else UNCHANGED

    @property
    def count(self) -> int:
        stack = self.parts[0].stack
        return stack.size if stack and self.index is None else 1

    @property
    def rows(self) -> int:
        return sum(part.rows.size for part in self.parts)

    @property
    def shape(self) -> tuple[int, ...]:
        first = self.parts[0]
        matrix = (self.rows, first.columns.size) if first.columns else (self.rows,)
        stack = (self.count,) if first.stack and self.index is None else ()
        return stack + (matrix[::-1] if self.transpose else matrix)

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """The shape that the map gives it, or else its own."""
        known = math.prod(size for size in self.declared_shape if size != -1)
        shape = tuple(math.prod(self.shape) // max(known, 1) if size == -1 else size for size in self.declared_shape)
        return shape if shape and math.prod(shape) == math.prod(self.shape) else self.shape


@dataclass(frozen=True)
class LoadPlan:
    fills: list[Fill]
    copies: list[tuple[Fill, Fill]]  # a tied tensor that is stored twice: the two must be equal
    skipped: list[str]


class Planner:
    def __init__(self, parameters: Sequence[Parameter], weights: WeightMap) -> None:
        self.parameters = parameters
        self.weights = weights
        self._siblings: dict[tuple[Place, str], dict[str, Parameter]] = defaultdict(dict)
        for parameter in parameters:
            self._siblings[parameter.place, parameter.kind][parameter.role] = parameter

    def ways(self, parameter: Parameter) -> Iterator[Candidate]:
        return candidates(self.weights, parameter, self._siblings[parameter.place, "weight"].keys() | {parameter.role})

    def require_names(self, spec: str) -> None:
        for parameter in self.parameters:
            if parameter.tied_to is None and next(self.ways(parameter), None) is None:
                place = ".".join(filter(None, (names_key(self.weights.format), str(parameter.place))))
                raise SpecError(
                    f'{spec}: {place} gives no name for the tensor "{parameter.role}". Add one.{_declarer([parameter])}'
                )

    def fills(self, parameter: Parameter, way: Candidate) -> list[Fill]:
        """The tensors that hold `parameter` if it is stored in this way."""
        siblings = self._siblings[parameter.place, parameter.kind]
        parts = tuple(siblings[role] for role in way.roles if role in siblings)
        if len({(p.columns and p.columns.size, p.stack) for p in parts}) > 1:
            raise SpecError(f"{way.where}: {'+'.join(way.roles)} cannot share a tensor: their columns differ.")
        if way.roles[: len(way.alternating)] != way.alternating:
            raise SpecError(f"{way.where}: alternating must be the first roles of {'+'.join(way.roles)}.")
        shared = [part for part in parts if part.role in (way.alternating or way.roles)]
        groups = _groups(way, shared, self._siblings[parameter.place, "weight"].values())
        changes = tuple(change_of(part, way.changes, way.where) for part in parts) if way.changes else ()
        in_pieces = groups > 1 or way.further or "{head}" in way.name or "{shard}" in way.name
        if in_pieces and any(change.rows or change.columns for change in changes):
            raise SpecError(f"{way.where}: a tensor that is grouped or in pieces cannot be changed as well.")
        whole = Fill(way.name, parts, None, groups, way.transpose, len(parts) - len(shared), changes, way.shape)
        if parameter.stack and "{expert}" in way.name:
            names = [way.name.replace("{expert}", str(index)) for index in range(parameter.stack.size)]
            return [replace(whole, name=name, index=index) for index, name in enumerate(names)]
        return [whole]

    def match(self, tensors: Tensors, explain: Explain) -> LoadPlan:
        """Every parameter is filled, every tensor is used or skipped by a rule, and all shapes agree."""
        found: dict[Parameter, list[Fill]] = {}
        fills: list[Fill] = []
        for parameter in self.parameters:
            if parameter not in found and (way := self._stored_way(parameter, tensors)):
                own = [_as_stored(fill, tensors) for fill in self.fills(parameter, way)]
                found.update(dict.fromkeys(own[0].parts, own))
                fills += [piece for fill in own for piece in _pieces(fill, way, tensors)]
        used = {fill.name for fill in fills}
        rest = [name for name in tensors.stored if name not in used]
        # A part of size 0 is no part, though transformers saves its empty tensors.
        skipped = [name for name in rest if self.weights.skips(name) or 0 in tensors.stored[name].shape]
        extra = sorted(set(rest) - set(skipped))

        copies = [(found[p.tied_to][0], found[p][0]) for p in found if p.tied_to in found and p.tied_to]
        filled = found.keys() | {p.tied_to for p in found}
        missing = {fill.name: fill.parts[0] for fill in fills if fill.name not in tensors.stored}
        missing |= {self._likeliest(p, used): p for p in self.parameters if p not in filled and not p.tied_to}
        if missing:
            message = _missing_message(tensors, list(missing), extra, self._belongs)
            raise CheckpointError(message + _declarer(list(missing.values())[:1]))
        for fill in fills:
            _check(fill, tensors, explain)
        if extra:
            raise CheckpointError(
                f"{tensors.stored[extra[0]].file}: no part of the model uses {_some(extra)}. Check that "
                f"{self._belongs}; a tensor that is not needed goes under `skip` in the spec."
            )
        again = [copy for _, copy in copies]
        return LoadPlan([fill for fill in fills if fill not in again], copies, skipped)

    @property
    def _belongs(self) -> str:
        return "it is a whole model" if self.weights.format == "gguf" else "config.json belongs to these weights"

    def _stored_way(self, parameter: Parameter, tensors: Tensors) -> Candidate | None:
        # Either of the first two experts shows the layout, so that a missing first one is named as such.
        for way in self.ways(parameter):
            if any(_numbered(way.name, index) in tensors.stored for index in (0, 1)):
                return self._turned_to_fit(parameter, way, tensors) if parameter.stack else way
        return None

    def _turned_to_fit(self, parameter: Parameter, way: Candidate, tensors: Tensors) -> Candidate:
        """A map may give a stack one name twice, once transposed. The stored shape chooses, and else the first."""
        stored = tensors.stored.get(way.name)
        if stored is None or stored.shape == self.fills(parameter, way)[0].shape:
            return way
        twins = (other for other in self.ways(parameter) if other.name == way.name)
        return next((twin for twin in twins if self.fills(parameter, twin)[0].shape == stored.shape), way)

    def _likeliest(self, parameter: Parameter, used: set[str]) -> str:
        """The name of a missing tensor, under the prefix that the others have."""
        names = [_numbered(way.name, 0) for way in self.ways(parameter)]
        stems = {name.rsplit(".", 3)[0] for name in used}
        return next((name for name in names if name.rsplit(".", 3)[0] in stems), names[0])


def _as_stored(fill: Fill, tensors: Tensors) -> Fill:
    upright = fill.transpose and fill.name in tensors.stored and tensors.stored[fill.name].upright
    return replace(fill, transpose=False) if upright else fill


def _pieces(whole: Fill, way: Candidate, tensors: Tensors) -> list[Fill]:
    """The tensors through which one parameter's rows run: one for each head, or those of `a + b` or `{shard}`."""
    if "{shard}" in way.name:
        first, *further = _shards(way.name, tensors)
        way = replace(way, name=first, further=tuple(further))
        whole = replace(whole, name=first)
    if not way.further and "{head}" not in way.name:
        return [_by_head(whole)]
    parameter, *others = whole.parts
    rows = parameter.rows
    if others or parameter.stack or way.transpose or way.ungroup or (way.further and rows.unit > 1):
        raise SpecError(f"{way.where}: {'+'.join(way.roles)} cannot be stored in pieces.")

    def piece(name: str, start: int, units: int) -> Fill:
        def write(index: int, first: int, values: Tensor) -> None:
            parameter.write(index, start * rows.unit + first, values)

        part = replace(parameter, rows=replace(rows, count=units), write=write, held=None)  # `write` drops the rest
        return replace(whole, name=name, parts=(part,))

    if not way.further:
        return [piece(way.name.replace("{head}", str(head)), head, 1) for head in range(rows.count)]
    # No config gives the heights, so each piece has what it has, and the last must have the rest.
    fills = []
    start = 0
    for name in (way.name, *way.further[:-1]):
        shape = tensors.stored[name].shape if name in tensors.stored else ()
        height = math.prod(shape) // (parameter.columns.size if parameter.columns else 1) if shape else 0
        fills.append(piece(name, start, min(height if way.shape or not shape else shape[0], rows.count - start)))
        start += fills[-1].rows
    return [*fills, piece(way.further[-1], start, rows.count - start)]


def transposed_by_head(fill: Fill) -> bool:
    """Whether a matrix is stored as a stack, in which each head's rows are transposed apart."""
    return fill.transpose and len(fill.declared_shape) == 3 and len(fill.parts) == 1 and not fill.parts[0].stack


def _by_head(whole: Fill) -> Fill:
    if not transposed_by_head(whole):
        return whole
    (parameter,) = whole.parts
    rows = parameter.rows

    def write(index: int, first: int, values: Tensor) -> None:
        parameter.write(0, index * rows.unit + first, values)

    heads = Axis(rows.name, rows.count)
    return replace(whole, parts=(replace(parameter, rows=replace(rows, count=1), stack=heads, write=write, held=None),))


def _shards(name: str, tensors: Tensors) -> list[str]:
    """As many as are stored, numbered from 0, so that a gap shows as a missing tensor."""
    pattern = re.compile("[0-9]+".join(map(re.escape, name.split("{shard}"))))
    return [_numbered(name, index) for index in range(sum(bool(pattern.fullmatch(own)) for own in tensors.stored))]


def _numbered(name: str, index: int) -> str:
    return name.replace("{expert}", str(index)).replace("{head}", str(index)).replace("{shard}", str(index))


def _groups(way: Candidate, parts: Sequence[Parameter], siblings: Iterable[Parameter]) -> int:
    axes = {sibling.rows.name: sibling.rows.count for sibling in siblings if sibling.columns}
    if isinstance(way.ungroup, str) and way.ungroup not in axes:
        raise SpecError(f'{way.where}: ungroup: there is no axis "{way.ungroup}" here, only {", ".join(axes)}.')
    groups = axes[way.ungroup] if isinstance(way.ungroup, str) else way.ungroup or 1
    for part in parts:
        if part.rows.count % groups:
            raise SpecError(f"{way.where}: {part.rows.count} {part.rows.name} do not fall into {groups} groups.")
    return groups


def _check(fill: Fill, tensors: Tensors, explain: Explain) -> None:
    stored = tensors.stored[fill.name]
    if stored.fault:
        raise CheckpointError(f"{stored.file}: {stored.fault}")
    if isinstance(fill.parts[0], Integers):
        if stored.dtype not in ("I64", "I32", "torch.int64"):
            raise CheckpointError(f"{stored.file}: {fill.name} is of type {stored.dtype}, but must be I64 or I32.")
    elif stored.dtype not in FLOAT_TYPES and not stored.quantized:
        raise CheckpointError(
            f"{stored.file}: {fill.name} is of type {stored.dtype}, but the config names no quantisation that "
            "says how to read it. Check that config.json belongs to these weights."
        )
    actual, needed = ([size for size in shape if size != 1] for shape in (stored.shape, fill.shape))
    rows = fill.parts[0].rows
    by_unit = needed == [rows.size] and actual == [rows.count, rows.unit]  # a vector, with a row for each head
    end_to_end = len(needed) == 3 and actual == [needed[0] * needed[1], needed[2]]  # a stack, as one tall matrix
    declared = actual == [size for size in fill.stored_shape if size != 1]
    if actual != needed and not (by_unit or end_to_end or declared):
        raise CheckpointError(
            f"{stored.file}: {fill.name} is {list(stored.shape)}, but {explain(fill.parts)} needs {list(fill.shape)}."
            f"{_declarer(fill.parts)}"
        )


def _declarer(parameters: Sequence[Parameter]) -> str:
    """A sentence for an error, if a block of the user's declared one of these."""
    return next((f" It is declared by {p.declared_by}." for p in parameters if p.declared_by), "")


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _missing_message(tensors: Tensors, missing: list[str], extra: list[str], belongs: str) -> str:
    message = f"{tensors.origin} lacks {_some(missing)}."
    if near := get_close_matches(missing[0], extra[:5000], 1):
        return f"{message} It has {near[0]}, which the spec does not name."
    return f"{message} Check that {belongs}, and that no shard is missing."
