"""Giving a candidate's unnamed parameters the tensors that nothing else uses, by shape and then by name."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from difflib import SequenceMatcher
from fnmatch import fnmatchcase
from functools import lru_cache
from itertools import combinations
from typing import Any

from specloom.blocks.core.parameters import Parameter
from specloom.errors import SpecError
from specloom.parity.synthesize import wording
from specloom.parity.synthesize.library import SpecLibrary
from specloom.parity.synthesize.name_patterns import NamePattern, name_patterns, split
from specloom.registry.factory import Blueprint
from specloom.registry.language.editing import at, edited
from specloom.registry.language.tree import KeyPath, Map
from specloom.weights.mapping.names import alternatives

NAMES = ("weights", "safetensors")

RoleKey = tuple[KeyPath, str | None, str]  # a role's group in the weight map, its block, and the role


@dataclass(frozen=True)
class Fit:
    """What is left over when a checkpoint's tensors are matched to a candidate's parameters."""

    unfilled: list[Parameter]
    unplaced: list[str]

    def problems(self, prefix: str) -> int:
        """A tensor with no place weighs more, since a parameter with no tensor is easily dropped."""
        unfilled = {(role_key(p), p.kind) for p in self.unfilled}
        return len(unfilled) + 2 * len({split(name, prefix)[0] for name in self.unplaced})

    def words(self, prefix: str) -> frozenset[str]:
        """The words in the names of what is left over, with `layer` or `ends` for where each lies."""
        names = [f"{'ends' if p.place.layer is None else 'layer'}.{p.role}.{p.kind}" for p in self.unfilled]
        names += [f"{'layer' if name.startswith(prefix) else 'ends'}.{name}" for name in self.unplaced]
        return frozenset(word for name in set(names) for word in re.split("[._]", name)) - {"weight"}


def role_key(parameter: Parameter) -> RoleKey:
    place = parameter.place
    return (place.path if place.layer is None else ("layer", *place.path)), place.block, parameter.role


def with_prefixes(tree: Map, prefix: str) -> Map:
    """The tree with the checkpoint's own prefixes. `prefix` is what precedes a layer's number in its names."""
    root, _, layers = prefix.removesuffix(".").rpartition(".")
    if root not in alternatives(at(tree, (*NAMES, "prefix"), "")):
        tree = edited(tree, (*NAMES, "prefix"), root)
    if not isinstance(at(tree, (*NAMES, "layer")), Map):
        tree = edited(tree, (*NAMES, "layer"), {})
    if at(tree, (*NAMES, "layer", "prefix")) != f"{layers}.{{layer}}":
        tree = edited(tree, (*NAMES, "layer", "prefix"), f"{layers}.{{layer}}")
    return tree


def measure_fit(blueprint: Blueprint, shapes: Mapping[str, tuple[int, ...]]) -> Fit:
    """As in loading, a parameter takes the first of its names that is stored, whatever the shape."""
    planner = blueprint.planner
    used = set[str]()
    filled = set[Parameter]()
    misnamed = set[Parameter]()
    for parameter in planner.parameters:
        if parameter in filled:
            continue
        for way in planner.ways(parameter):
            with suppress(SpecError):
                fills = planner.fills(parameter, way)
                wanted = {fill.name: fill.shape for fill in fills}
                if "{head}" in way.name:
                    rows = parameter.rows
                    wanted = {way.name.replace("{head}", str(head)): (rows.unit,) for head in range(rows.count)}
                if way.further:
                    wanted = _in_pieces([way.name, *way.further], fills[0].shape, shapes)
                if not wanted.keys() <= shapes.keys():
                    continue
                fits = all(_fits(shapes[name], shape, bool(parameter.columns)) for name, shape in wanted.items())
                if fits and misnamed.isdisjoint(fills[0].parts):
                    used.update(wanted)
                    filled.update(fills[0].parts)
                else:
                    misnamed.add(parameter)
                break
    unfilled = [p for p in planner.parameters if p not in filled and not p.tied_to]
    left = (name for name in shapes if name not in used)
    return Fit(unfilled, [name for name in left if not any(fnmatchcase(name, rule) for rule in planner.weights.skip)])


def _in_pieces(
    names: Sequence[str], shape: tuple[int, ...], shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, tuple[int, ...]]:
    """The shape that each piece of a tensor must have. The last has the rows that the others leave."""
    rows = [shapes.get(name, (0,))[0] for name in names[:-1]]
    return {name: (count, *shape[1:]) for name, count in zip(names, [*rows, shape[0] - sum(rows)], strict=True)}


def place(
    tree: Map, blueprint: Blueprint, fit: Fit, shapes: Mapping[str, tuple[int, ...]], prefix: str, library: SpecLibrary
) -> Map:
    """Adds an entry for each unfilled role that some unplaced tensor fits."""
    if not (fit.unfilled and fit.unplaced):
        return tree
    unfilled_roles: dict[RoleKey, list[Parameter]] = defaultdict(list)
    for parameter in fit.unfilled:
        if parameter.kind == "weight":
            unfilled_roles[role_key(parameter)].append(parameter)
    free = name_patterns({name: shapes[name] for name in fit.unplaced if not name.endswith(".bias")}, prefix)
    offers = []
    inner = _within_blocks(shapes, prefix)
    if any(p.place.layer == 0 and not p.place.block for own in unfilled_roles.values() for p in own):
        outer = {name: shape for name, shape in shapes.items() if _stem(name, prefix) not in inner}
        tree = _norms_in_order(tree, blueprint, outer, prefix, unfilled_roles, free)
    for rank, (where, roles) in enumerate(_role_sets(unfilled_roles, library)):
        for order, pattern in enumerate(free.values()):
            transposed = _orientation([unfilled_roles[(*where, role)] for role in roles], pattern)
            if transposed is not None and (where[1] or pattern.name not in inner):
                likeness = _likeness(pattern.name, where[0], "+".join(roles), library)
                offers.append(((-likeness, transposed, rank, order), where, roles, pattern, transposed))
    for _, where, roles, pattern, transposed in sorted(offers, key=lambda offer: offer[0]):
        if pattern.name in free and all((*where, role) in unfilled_roles for role in roles):
            tree = _with_entry(tree, *where, "+".join(roles), pattern.name, transposed, prefix)
            del free[pattern.name]
            for role in roles:
                del unfilled_roles[(*where, role)]
    for key, parameters in unfilled_roles.items():
        if key[1] and (pieces := _pieces(parameters, list(free.values()))):
            tree = _with_entry(tree, *key, " + ".join(pieces), False, prefix)
            for name in pieces:
                del free[name]
    return tree


def _pieces(parameters: Sequence[Parameter], free: Sequence[NamePattern]) -> list[str]:
    """Tensors of one module that hold a role's rows end to end, such as a convolution for each of q, k and v."""
    first = parameters[0]
    layer = first.place.layer
    if not first.columns or first.stack:
        return []
    alike = [each for each in free if each.shapes.keys() == {parameter.place.layer for parameter in parameters}]
    alike = [each for each in alike if math.prod(each.shapes[layer][1:]) == first.columns.size]
    for start, end in combinations(range(len(alike) + 1), 2):
        run = alike[start:end]
        if len(run) > 1 and sum(each.shapes[layer][0] for each in run) == first.rows.size:
            return [each.name for each in run]
    return []


def _stem(name: str, prefix: str) -> str:
    return split(name, prefix)[0].removesuffix(".weight")


def _within_blocks(shapes: Mapping[str, tuple[int, ...]], prefix: str) -> set[str]:
    """Tensors that are used between two matrices of their own module, and so cannot be the norms of a sublayer."""
    modules = {name: name.rsplit(".", 2)[0] for name in shapes if name.startswith(f"{prefix}0.") and "weight" in name}
    matrices = [module if len(shapes[name]) > 1 else None for name, module in modules.items()]
    return {
        _stem(name, prefix)
        for i, (name, module) in enumerate(modules.items())
        if module != f"{prefix}0" and module in matrices[:i] and module in matrices[i + 1 :]
    }


def _norms_in_order(
    tree: Map,
    blueprint: Blueprint,
    shapes: Mapping[str, tuple[int, ...]],
    prefix: str,
    unfilled_roles: dict[RoleKey, list[Parameter]],
    free: dict[str, NamePattern],
) -> Map:
    """Name a layer's norms by the order in which they run, since one name means different norms in different families.

    The roles and tensors that it pairs are removed from `unfilled_roles` and `free`.
    """
    own = [p for p in blueprint.planner.parameters if p.place.layer == 0 and not p.place.block and p.kind == "weight"]
    weights = name_patterns({name: shape for name, shape in shapes.items() if name.endswith(".weight")}, prefix)
    named = {_stem(way.name, prefix) for p in own for way in blueprint.planner.ways(p)}
    theirs = [name for name, t in weights.items() if t.shapes.get(0) == (own[0].rows.size,) and name in {*named, *free}]
    if len(own) != len(theirs):
        return tree
    for parameter, name in zip(own, theirs, strict=True):
        tree = _with_entry(tree, *role_key(parameter), name, False, prefix)
        unfilled_roles.pop(role_key(parameter), None)
        free.pop(name, None)
    return tree


def _role_sets(
    unfilled_roles: Mapping[RoleKey, Any], library: SpecLibrary
) -> Iterator[tuple[tuple[KeyPath, str | None], Sequence[str]]]:
    """The lists of roles that one tensor might hold, each with its group and block."""
    fused = {tuple(key[1:].split("+")) for key in library.names if "+" in key} | {("q", "k", "v"), ("gate", "up")}
    for path, block, role in unfilled_roles:
        yield (path, block), (role,)
        for roles in sorted(fused):
            if roles[0] == role and all((path, block, other) in unfilled_roles for other in roles):
                yield (path, block), roles
    for where in dict.fromkeys(key[:2] for key in unfilled_roles if key[1]):  # any run of a block's roles may be fused
        own = [key[2] for key in unfilled_roles if key[:2] == where]
        yield from ((where, own[start : start + size]) for size in range(2, 7) for start in range(len(own) - size + 1))


def _orientation(parts: Sequence[Sequence[Parameter]], pattern: NamePattern) -> bool | None:
    """Whether the pattern's tensors hold these parts transposed. None if they cannot hold them at all."""
    needed = {}  # by layer: the shape of the stack of experts, and of one matrix
    for fused in zip(*parts, strict=False):
        first = fused[0]
        widths = {part.columns and part.columns.size for part in fused}
        if len(widths) > 1 or (len(fused) > 1 and not first.columns):
            return None
        rows = sum(part.rows.size for part in fused)
        matrix = (rows, first.columns.size) if first.columns else (rows,)
        stack = (first.stack.size,) if first.stack else ()
        needed[first.place.layer] = stack, matrix
    if needed.keys() != pattern.shapes.keys():
        return None

    # A norm's vector and a matrix of one row are easily taken for each other.
    stored = next(iter(pattern.shapes.values()))
    is_matrix = bool(parts[0][0].columns)
    if is_matrix and len(stored) == 1:
        return None
    stored_as_one_row = stored[:-1] == (1,) and "{head}" not in pattern.name
    if not is_matrix and parts[0][0].role.endswith("norm") and stored_as_one_row:
        return None

    for transposed in (False, True):
        wanted = {layer: stack + (matrix[::-1] if transposed else matrix) for layer, (stack, matrix) in needed.items()}
        if all(_fits(shape, wanted[layer], is_matrix) for layer, shape in pattern.shapes.items()):
            return transposed
    return None


def _likeness(name: str, path: KeyPath, role: str, library: SpecLibrary) -> float:
    """From 0 to about 1: how like other specs' names for `role` this is. A faint likeness is 0, so order decides."""
    sublayer = path[1] if role.endswith("norm") and len(path) > 1 else ""
    known = library.names.get(f"{sublayer}.{role}", Counter[str]())
    last = name.rpartition(".")[2]
    in_its_group = bool(path) and (str(path[-1]) in name or wording.likeness(str(path[-1]), name) > 0)
    if last in known:
        return 0.9 + 0.1 * known[last] / max(known.values()) + 0.05 * in_its_group
    usual = [other for other, count in known.items() if count > 1]  # a spelling near one family's odd name is chance
    best = max(_ratio(last, other) for other in (*usual, role))
    by_words = max(wording.likeness(last, other) for other in (*known, role))
    score = max(0.8 * best if best >= 0.75 else 0.0, 0.7 * by_words if by_words >= 0.6 else 0.0)
    return score + 0.05 * in_its_group


@lru_cache(50_000)
def _ratio(first: str, second: str) -> float:
    return SequenceMatcher(None, first, second).ratio()


def _with_entry(tree: Map, path: KeyPath, block: str | None, key: str, name: str, transposed: bool, prefix: str) -> Map:
    """The tree with `name` as the tensor of the roles in `key`, in place of any entry that had one of those roles."""
    if block and at(tree, (*NAMES, *path[:2], block)) is not None:
        path = (*path[:2], block, *path[2:])
    root = prefix.removesuffix(".").rpartition(".")[0]
    outer = f"{root}." if root else ""
    if path[:1] == ("layer",):
        outer = f"{prefix}{{layer}}."
    for depth in range(2, len(path) + 1):  # a list of alternatives, or a prefix, that did not fit gives way
        node = at(tree, (*NAMES, *path[:depth]))
        inner = at(node, ("prefix",))
        fits = isinstance(inner, str) and name.startswith(f"{outer}{inner}.")
        if node is not None and (not isinstance(node, Map) or "match" in node or (inner and not fits and depth > 2)):
            tree = edited(tree, (*NAMES, *path[:depth]))
        elif inner:
            outer = f"{outer}{inner}."
    pieces = [piece.removeprefix(outer) if piece.startswith(outer) else f"/{piece}" for piece in name.split(" + ")]
    entry: Any = {"name": " + ".join(pieces), "transpose": transposed}
    entry["ungroup"] = at(tree, (*NAMES, *path, key, "ungroup"))  # the order of rows is likelier to stay than the name
    entry = {option: value for option, value in entry.items() if value}
    if len(entry) == 1:
        entry = entry["name"]
    for old in at(tree, (*NAMES, *path), ()):
        if old != key and set(old.split("+")) & set(key.split("+")):
            tree = edited(tree, (*NAMES, *path, old))
    return edited(tree, (*NAMES, *path, key), entry)


def _fits(stored: Sequence[int], wanted: Sequence[int], is_matrix: bool) -> bool:
    """A vector may be stored with a row for each head."""
    if not is_matrix:
        return math.prod(stored) == math.prod(wanted)
    return [size for size in stored if size != 1] == [size for size in wanted if size != 1]
