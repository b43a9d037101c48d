"""From a spec's weight map to the names under which a checkpoint may store a parameter."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

from specloom.blocks.core.parameters import Parameter
from specloom.weights.mapping.transforms import CHANGE_KEYS

ENTRY_KEYS = ("name", "bias", "transpose", "ungroup", "alternating", "shape", "bare")
_SUFFIXES = (".weight", ".bias", ".scale")  # a name that has one is whole


@dataclass(frozen=True)
class WeightMap:
    """A spec's map for one file format, bound to a config."""

    model: Mapping[str, Any]  # `prefix`, `draft_layers`, and the roles outside the layers
    layers: Sequence[Any]  # the `layer` node, as each layer binds it
    skip: Sequence[str]
    format: str = "safetensors"
    first_layer: int = 0  # the number under which the first of `layers` is stored

    def skips(self, name: str) -> bool:
        """Whether a stored tensor matches `skip`, or lies in one of the `draft_layers` that follow the last layer."""
        if any(fnmatchcase(name, pattern) for pattern in self.skip):
            return True
        count = self.model.get("draft_layers")
        if type(count) is not int:
            return False
        first = len(self.layers)
        matches = (prefix.match(name) for prefix in self._layer_prefixes)
        return any(first <= int(match[1]) < first + count for match in matches if match)

    @cached_property
    def _layer_prefixes(self) -> list[re.Pattern[str]]:
        groups = _groups({**self.model, "layer": self.layers[-1]}, ["layer"], "")
        halves = [f"{prefix}.".split("{layer}", 1) for _, prefix in groups if "{layer}" in prefix]
        return [re.compile(rf"{re.escape(head)}([0-9]{{1,9}}){re.escape(tail)}") for head, tail in halves]


@dataclass(frozen=True)
class Candidate:
    """One way in which a parameter may be stored."""

    name: str  # holds {expert}, {head} or {shard} where those are stored one by one
    roles: tuple[str, ...]  # all that share the tensor, in order of rows
    transpose: bool = False
    ungroup: str | int | None = None
    where: object = field(default="", compare=False)  # the line of the spec
    further: tuple[str, ...] = ()  # tensors that hold the rest of its rows, where a map names `a + b`
    alternating: tuple[str, ...] = ()  # the leading roles to which `ungroup` applies, if not to all
    changes: Mapping[str, Any] = field(default_factory=dict, compare=False)  # of the group in which it is named
    shape: tuple[int, ...] = ()  # as stored, where that has other axes than the model's; -1 stands for the rest


class _BlockName(str):
    """An element of a path that a map may leave out."""


def candidates(weights: WeightMap, parameter: Parameter, siblings: Collection[str]) -> Iterator[Candidate]:
    """The ways in which a parameter may be stored, best first. `siblings` are the roles declared at its place."""
    place = parameter.place
    root = weights.model
    path = place.path
    if place.layer is not None:
        root = {**root, "layer": weights.layers[place.layer]}
        path = ("layer", *path)
    number = str(weights.first_layer + (place.layer or 0))
    if place.block:
        path = (*path[:2], _BlockName(place.block), *path[2:])
    for group, prefix in _groups(root, path, ""):
        changes = {key: group[key] for key in CHANGE_KEYS if key in group}
        for key in reversed(list(group)):
            roles = _roles(key)
            if parameter.role not in roles or not all(role in siblings for role in roles):
                continue
            where = getattr(group, "where", {}).get(key, "")
            for node in alternatives(group[key]):
                entry = node if isinstance(node, Mapping) else {"name": node}
                for pieces in _spellings(entry, parameter.kind):
                    name, *further = (_join(prefix, piece).replace("{layer}", number) for piece in pieces)
                    yield Candidate(
                        name,
                        roles,
                        transpose=bool(entry.get("transpose")),
                        ungroup=entry.get("ungroup"),
                        where=where,
                        further=tuple(further),
                        alternating=_roles(entry["alternating"]) if entry.get("alternating") else (),
                        changes=changes,
                        shape=tuple(alternatives(entry.get("shape"))) if parameter.kind == "weight" else (),
                    )
            # A later entry overrides an earlier one, so a relative need only add what it fuses.
            # In GGUF both stand, since the converter's flags decide what a file fuses.
            if weights.format != "gguf":
                break


def names_key(format: str) -> str:
    """Where a spec has the map of names for a format."""
    return "weights.gguf.names" if format == "gguf" else f"weights.{format}"


def alternatives(node: Any) -> list[Any]:
    """A node of a weight map as a list of its alternatives."""
    if node is None:
        return []
    return node if isinstance(node, list) else [node]


def _roles(key: str) -> tuple[str, ...]:
    return tuple(role.strip() for role in key.split("+"))


def _groups(node: Any, path: Sequence[str], outer: str) -> Iterator[tuple[Any, str]]:
    """The groups at `path`, each with its whole prefix."""
    for group in alternatives(node):
        if not isinstance(group, Mapping):
            continue
        # Within a sublayer, a group named for its block takes the place of the sublayer's own names.
        block_left_out = path and isinstance(path[0], _BlockName) and path[0] not in group
        rest = path[1:] if block_left_out else path
        for own in alternatives(group.get("prefix")) or [""]:
            if rest:
                yield from _groups(group.get(rest[0]), rest[1:], _join(outer, own))
            else:
                yield group, _join(outer, own)


def _spellings(entry: Mapping[str, Any], kind: str) -> list[list[str]]:
    """The ways to spell an entry's name. Each is a list, since a name `a + b` is stored in two pieces."""
    name = entry.get("name")
    if not isinstance(name, str):
        return []
    pieces = [piece.strip() for piece in name.split("+")]
    if kind == "bias" and entry.get("bias"):
        return [[entry["bias"]]]
    spellings = [[f"{piece}.{kind}" for piece in pieces]]
    if kind != "weight":
        return spellings
    return [pieces, *spellings] if entry.get("bare") or name.endswith(_SUFFIXES) else [*spellings, pieces]


def _join(prefix: str, name: str) -> str:
    return name[1:] if name.startswith("/") else ".".join(filter(None, (prefix, name)))
