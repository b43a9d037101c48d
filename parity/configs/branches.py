"""The branches of a spec: the places where configs part ways, each of which an example must reach.

They are its blocks, its cases, the arms of its expressions, its optional parts, and its rules for missing keys.
"""

import ast
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from pydantic.fields import FieldInfo

from specloom.blocks.catalog import find_block
from specloom.blocks.stack.sublayer import SublayerOptions
from specloom.messages import models_in
from specloom.registry.config.scope import STANDARD_REQUIRED, case_names, case_word, chosen
from specloom.registry.factory import ends_of
from specloom.registry.language.editing import at
from specloom.registry.language.ends import Ends
from specloom.registry.language.expressions import bare_word, is_expression, parse, results, unparse
from specloom.registry.language.tree import REMOVE, KeyPath, Map, Where, locate, walk
from specloom.registry.spec import Spec
from specloom.registry.validate.outline import drawn_for, keys_under

SIZES = (*STANDARD_REQUIRED, "max_position_embeddings")  # keys that every model reads
FALLBACKS = ("defaults", "if_null", "per_layer")
NAMES = ("weights", "safetensors")
ROOT = ""
VARIED = "varied"  # the state of a number that is not at its default


@dataclass(frozen=True)
class SpecBranch:
    name: str  # such as `layer.mixer[conv]` or `layer.ffn.bias on`
    kind: Literal["block", "case", "arm", "part", "number", "fallback"]
    where: Where

    @property
    def is_of_model(self) -> bool:
        """Otherwise it only says how a config is read."""
        return self.kind == "case" or not self.name.startswith("config.")


class Guard(NamedTuple):
    """One condition on the way to a branch. `wanted` is the truth that `node` must have, or a test of its value."""

    node: ast.expr
    wanted: bool | Callable[[Any], bool]
    span: bool = False  # the value counts positions, which a sequence must outgrow


class Outline:
    """The branches of one spec, in the order of its tree."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.ends = ends_of(spec)
        self.names = spec.names("safetensors").without("draft", "draft_layers", "skip")
        self._written: dict[tuple[KeyPath, str, Where], KeyPath] = {}
        for path, node in walk(spec.tree):
            if isinstance(node, Map):
                for key in node:
                    self._written.setdefault((_without_cases(path), key, node.where[key]), path)
        walk_of_all = _EveryCase(self)
        self.branches = walk_of_all.run()
        self._leads_to = walk_of_all.leads_to

    def cut_off_by(self, closed: Collection[str]) -> set[str]:
        """The branches that lie only within those in `closed`."""
        found = {ROOT}
        pending = [ROOT]
        while pending:
            new = self._leads_to[pending.pop()] - found
            found |= new
            pending += new.difference(closed)
        return self.branches.keys() - found

    def name(self, path: KeyPath, key: str, where: Where) -> str:
        """The dotted name of `key` in the map at `path`, with the cases that it is written in: `layer.mixer[conv]`."""
        name = ""
        words = iter((*self._written.get((path, key, where), path), key))
        for word in words:
            name += f"[{next(words)}]" if word == "cases" else f".{word}"
        return name.removeprefix(".")

    def fallback(self, kind: str, key: str) -> SpecBranch | None:
        """The branch of a rule for a missing key. A default that reads no key has none: it is compared as a value."""
        rules = self.spec.tree.get("config", {}).get(kind, {})
        if key not in rules or (kind == "defaults" and not keys_under(rules[key])):
            return None
        return SpecBranch(f"config.{kind}.{key}", "fallback", rules.where[key])


class Walk(ABC):
    """Goes through a spec's tree, and meets each branch with the guards that lead to it."""

    def __init__(self, outline: Outline) -> None:
        self.outline = outline
        self._sublayer = Map()

    @abstractmethod
    def meet(self, branch: SpecBranch, guards: Iterable[Guard]) -> None: ...

    @abstractmethod
    def follow(self, expression: str, where: Where) -> None:
        """Go on to the rules of the keys that it reads."""

    @abstractmethod
    def taken(self, node: Map, names: Mapping[str, str]) -> Iterable[Any]:
        """What a `match` node may come to. `names` has the name of each case's branch."""

    def visit_ends(self) -> None:
        outline = self.outline
        self._map(outline.ends, (), Ends.model_fields)
        self._node(outline.names.without("layer"), NAMES, "", locate(outline.spec.tree, NAMES), None)
        for key in SIZES:
            self.follow(f"${key}", locate(outline.spec.tree, ()))

    def visit_layer(self) -> None:
        self._map(self.outline.spec.tree.only(["layer"]), (), {})
        self._map(self.outline.names.only(["layer"]), NAMES, {})

    def visit_rule(self, kind: str, key: str) -> None:
        self._map(self.outline.spec.tree["config"][kind].only([key]), ("config", kind), {})

    def _map(self, node: Map, path: KeyPath, fields: Mapping[str, FieldInfo]) -> None:
        for key, value in node.items():
            if value == REMOVE:
                continue
            where = node.where[key]
            name = "" if isinstance(value, Map) else self.outline.name(path, key, where)
            self._node(value, (*path, key), name, where, fields.get(key))

    def _node(self, node: Any, path: KeyPath, name: str, where: Where, field: FieldInfo | None) -> None:
        if isinstance(node, list):
            for index, item in enumerate(node):
                self._node(item, (*path, index), f"{name}.{index}", where, None)
        elif not isinstance(node, Map):
            self._value(node, name, where, field)
        elif "match" in node:
            self._match(node, path, field)
        elif (len(path) == 2 and path[0] == "layer") or path == ("residual",):
            self._sublayer = node
            self._map(node, path, self._sublayer_fields(node, path))
        else:
            models = models_in(field.annotation) if field else []
            self._map(node, path, models[0].model_fields if models else {})

    def _value(self, value: Any, name: str, where: Where, field: FieldInfo | None) -> None:
        if is_expression(value):
            for label, guards in _arms(parse(value), ()):
                self.meet(SpecBranch(f"{name} {label}", "arm", where), guards)
            self.follow(value, where)
        if field:
            for label, guard in _states(value, field, self._sublayer):
                kind: Literal["number", "part"] = "number" if label == VARIED else "part"
                self.meet(SpecBranch(f"{name} {label}", kind, where), [guard])

    def _match(self, node: Map, path: KeyPath, field: FieldInfo | None) -> None:
        subject = parse(node["match"])
        where = node.where["match"]
        cases = node["cases"]
        name = self.outline.name(path, "match", where)
        for label, guards in _arms(subject, (), is_test=True):
            self.meet(SpecBranch(f"{name} {label}", "arm", where), guards)
        self.follow(node["match"], where)
        is_flag = _is_flag(cases)
        names = {}
        keys = ("true", "false") if is_flag else cases
        for key in keys:
            wanted = (key == "true") if is_flag else _takes(cases, key)
            if key in cases:
                case_name = self.outline.name((*path, "cases"), key, cases.where[key])
                branch = SpecBranch(case_name, "case", cases.where[key])
            else:
                branch = SpecBranch(f"{name.removesuffix('.match')}[{key}]", "case", where)
            self.meet(branch, [Guard(subject, wanted)])
            names[key] = branch.name
        for result in self.taken(node, names):
            key = next((key for key, case in cases.items() if case is result), None)
            if key is None:
                self._node(result, path, name, where, field)
            else:
                case_name = self.outline.name((*path, "cases"), key, cases.where[key])
                self._node(result, path, case_name, cases.where[key], field)

    def _sublayer_fields(self, sublayer: Map, path: KeyPath) -> dict[str, FieldInfo]:
        fields = dict(SublayerOptions.model_fields)
        block = sublayer.get("block")
        subject = parse(block) if is_expression(block) else ast.Constant(block)
        for word in [bare_word(node) or getattr(node, "value", None) for node in results(subject)]:
            if isinstance(word, str) and (found := find_block(word)):
                fields |= found.options_type.model_fields
                branch = SpecBranch(f"{'.'.join(map(str, path))} block {word}", "block", sublayer.where["block"])
                self.meet(branch, [Guard(subject, _takes([word], word))])
        return fields


class _EveryCase(Walk):
    def __init__(self, outline: Outline) -> None:
        super().__init__(outline)
        self._found: dict[str, SpecBranch] = {}
        self._followed: set[tuple[str, bool]] = set()
        self._deriving = ""
        self._inside = ROOT
        self.leads_to: dict[str, set[str]] = defaultdict(set)  # from a case or a key's rules, to what is within it

    def run(self) -> dict[str, SpecBranch]:
        self.visit_layer()
        self.visit_ends()
        return self._found

    def meet(self, branch: SpecBranch, guards: Iterable[Guard]) -> None:
        self._found.setdefault(branch.name, branch)
        self.leads_to[self._inside].add(branch.name)

    def taken(self, node: Map, names: Mapping[str, str]) -> Iterable[Any]:
        cases = node["cases"]
        for key, name in names.items():
            with self._within(name):
                if key in cases:
                    yield chosen(node, cases[key])
                else:
                    yield node.without("match", "cases") or None

    @contextmanager
    def _within(self, name: str) -> Iterator[None]:
        outer = self._inside
        self.leads_to[outer].add(name)
        self._inside = name
        yield
        self._inside = outer

    def follow(self, expression: str, where: Where) -> None:
        deriving = self._deriving
        for read in keys_under(expression):
            for key in dict.fromkeys((read, read.partition(".")[0])):
                derived = key in self.outline.spec.schema.config.derived and key != deriving
                with self._within(f"derived {key}" if derived else f"key {key}"):
                    self._follow_key(key, derived)
        self._deriving = deriving

    def _follow_key(self, key: str, derived: bool) -> None:
        if (key, derived) in self._followed:
            return
        self._followed.add((key, derived))
        self._deriving = key if derived else ""
        if derived:
            self.visit_rule("derived", key)
            return
        rules = self.outline.spec.tree.get("config", {})
        for kind in FALLBACKS:
            if branch := self.outline.fallback(kind, key):
                self.meet(branch, ())
                with self._within(branch.name):
                    self.visit_rule(kind, key)
        if key == "rope_parameters":
            for kind in rules.get("rope_by_kind", ()):
                self.visit_rule("rope_by_kind", kind)


def _arms(node: ast.AST, guards: tuple[Guard, ...], is_test: bool = False) -> Iterator[tuple[str, tuple[Guard, ...]]]:
    """Each side of an `if`, and each operand that an `and` or an `or` may end on, unless that is a test in itself."""
    if isinstance(node, ast.IfExp):
        yield from _arms(node.test, guards, is_test=True)
        for word, wanted, arm in (("if", True, node.body), ("unless", False, node.orelse)):
            inner = (*guards, Guard(node.test, wanted))
            yield f"{word} {unparse(node.test)}", inner
            yield from _arms(arm, inner, is_test)
    elif isinstance(node, ast.BoolOp):
        ends_on = isinstance(node.op, ast.Or)
        for operand in node.values:
            if not is_test:
                last = operand is node.values[-1]
                yield f"from {unparse(operand)}", guards if last else (*guards, Guard(operand, ends_on))
            yield from _arms(operand, guards, is_test)
            guards = (*guards, Guard(operand, not ends_on))
    else:
        for child in ast.iter_child_nodes(node):
            yield from _arms(child, guards, is_test)


def _states(value: Any, field: FieldInfo, sublayer: Map) -> Iterator[tuple[str, Guard]]:
    """The states in which examples must show an option, such as on and off. Each comes with its guard."""
    draw = drawn_for(field)
    if not draw or value is None:
        return
    node = _as_node(value)
    if draw.span:
        yield "passed", Guard(node, True, span=True)
    elif draw.out_of:
        total = at(sublayer, tuple(draw.out_of.split(".")))
        if is_expression(total) or (type(total) is int and is_expression(value)):
            yield "selects", Guard(ast.Compare(node, [ast.Lt()], [_as_node(total)]), True)
    elif not is_expression(value) or isinstance(node, ast.IfExp):
        return
    elif all(isinstance(drawn, bool) for drawn in draw.values):
        yield "on", Guard(node, True)
        yield "off", Guard(node, False)
    elif None in draw.values or field.default in draw.values:
        label = "on" if None in draw.values or not field.default else VARIED
        yield label, Guard(node, lambda given: given not in (None, field.default))


def _as_node(value: Any) -> ast.expr:
    return parse(value) if is_expression(value) else ast.Constant(value)


def _is_flag(cases: Map) -> bool:
    return cases.keys() <= {"true", "false"}


def _takes(cases: Iterable[str], key: str) -> Callable[[Any], bool]:
    if key == "else":
        return lambda value: not any(case_word(value) in case_names(other) for other in cases)
    return lambda value: case_word(value) in case_names(key)


def _without_cases(path: KeyPath) -> KeyPath:
    """The path that a node has once the cases above it are chosen."""
    if "cases" not in path[:-1]:
        return path
    index = path.index("cases")
    return _without_cases((*path[:index], *path[index + 2 :]))
