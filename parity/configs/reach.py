"""The branches that one config takes, and how near it comes to one that it does not."""

import ast
import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from specloom.errors import SpecloomError
from specloom.parity.configs.branches import FALLBACKS, Guard, Outline, SpecBranch, Walk
from specloom.registry.config.scope import Scope
from specloom.registry.language.expressions import ExpressionError, evaluate, is_expression, key_of, parse
from specloom.registry.language.tree import Map, Where
from specloom.registry.spec import Spec

MIN_TOKENS = 9  # in a shorter sequence, positions and recurrent state have too little effect to count
MAX_TOKENS = 4200  # past a window of 4,096

_NO_VALUE = (SpecloomError, ExpressionError)


@dataclass
class Reach:
    taken: dict[str, int] = field(default_factory=dict)  # by branch: the tokens that a sequence needs to exercise it
    met: set[str] = field(default_factory=set)  # branches whose conditions were looked at
    # Of the branch that is aimed at:
    distance: float = math.inf  # 0 if it is taken, and infinite if it is not even met
    keys: set[str] = field(default_factory=set)  # those that its conditions read
    values: list[Any] = field(default_factory=list)  # what they compare


def reach_of(outline: Outline, config: Mapping[str, Any], aim: str | None = None, tokens: int = MAX_TOKENS) -> Reach:
    """The config need not be valid: what cannot be worked out is passed over. No sequence is longer than `tokens`."""
    walk = _OneConfig(outline, config, aim, tokens)
    with suppress(*_NO_VALUE):
        walk.run()
    return walk.reach


class _WatchedScope(Scope):
    def __init__(self, spec: Spec, config: Mapping[str, Any], watch: Callable[[str, str], None]) -> None:
        super().__init__(spec, config, "config.json")
        self._watch = watch

    def rule(self, kind: str, name: str) -> Any:
        self._watch(kind, name)
        return super().rule(kind, name)


class _OneConfig(Walk):
    def __init__(self, outline: Outline, config: Mapping[str, Any], aim: str | None, tokens: int) -> None:
        super().__init__(outline)
        self.reach = Reach()
        self._aim = aim
        self._tokens = tokens
        self._scope = _WatchedScope(outline.spec, config, self._rule)
        # Guards read what the model itself may not, so they have a scope that nothing watches.
        self._probe = Scope(outline.spec, config, "config.json")
        self._deriving = ""
        self._dotted: set[str] = set()  # keys within an object, which the scope tracks only as a whole

    def run(self) -> None:
        self.visit_ends()
        for layer in range(self._scope.layer_count()):
            with self._scope.in_layer(layer):
                self.visit_layer()
        for key in self._scope.values:
            for branch in filter(None, (self.outline.fallback(kind, key) for kind in FALLBACKS)):
                self.reach.met.add(branch.name)
                if branch.name == self._aim:
                    self.reach.distance = min(self.reach.distance, 1)
                    self.reach.keys.add(key)

    def follow(self, expression: str, where: Where) -> None:
        with suppress(*_NO_VALUE):
            self._scope.evaluate(expression, where)

    def taken(self, node: Map, names: Mapping[str, str]) -> Iterable[Any]:
        try:
            return [self._scope.choose(node)]
        except _NO_VALUE:
            return []

    def meet(self, branch: SpecBranch, guards: Iterable[Guard]) -> None:
        reach = self.reach
        aimed = branch.name == self._aim
        reach.met.add(branch.name)
        if reach.taken.get(branch.name) == MIN_TOKENS:
            return
        guards = list(guards)
        self._dotted = set()
        with self._probe.in_layer(self._scope.layer), self._probe.tracking() as reads:
            if all(map(self._holds, guards)):
                tokens = max([MIN_TOKENS, *(self._evaluate(guard.node) + 3 for guard in guards if guard.span)])
                reach.taken[branch.name] = min(tokens, reach.taken.get(branch.name, tokens))
                distance = 0.0
            else:
                distance = max(1e-9, sum(map(self._distance, guards))) if aimed else math.inf
        if aimed:
            reach.distance = min(reach.distance, distance)
            reach.keys |= reads | self._dotted

    def _rule(self, kind: str, key: str) -> None:
        outer = self._deriving
        self._deriving = key if kind == "derived" else ""
        if kind in FALLBACKS and (branch := self.outline.fallback(kind, key)):
            self.meet(branch, ())
        self.visit_rule(kind, key)
        self._deriving = outer

    def _read(self, key: str) -> Any:
        if "." in key:
            self._dotted.add(key)
        with self._probe.deriving(self._deriving):
            return self._probe.read(key)

    def _evaluate(self, node: ast.expr) -> Any:
        return evaluate(node, self._read)

    def _holds(self, guard: Guard) -> bool:
        try:
            value = self._evaluate(guard.node)
            if guard.span:
                return type(value) is int and 0 < value + 3 <= min(self._tokens, self._read("max_position_embeddings"))
        except _NO_VALUE:
            return False
        return guard.wanted(value) if callable(guard.wanted) else bool(value) == guard.wanted

    def _distance(self, guard: Guard) -> float:
        """0 for a guard that holds. Otherwise it grows with the number of conditions still to meet."""
        node, wanted, _ = guard
        if self._holds(guard):
            return 0.0
        if callable(wanted):
            return 1.0
        key = key_of(node) or ""
        rule = self._probe.rules.derived.get(key)
        if is_expression(rule) and key != self._deriving and not guard.span:
            return self._within(key, Guard(parse(rule), wanted))
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            return self._distance(Guard(node.operand, not wanted))
        if isinstance(node, ast.BoolOp) and not guard.span:
            distances = [self._distance(Guard(operand, wanted)) for operand in node.values]
            needs_all = wanted == isinstance(node.op, ast.And)  # an `and` must be true, or an `or` false
            return sum(distances) if needs_all else min(distances)
        if isinstance(node, ast.Compare):
            with suppress(*_NO_VALUE):
                sides = [self._evaluate(side) for side in (node.left, *node.comparators)]
                self.reach.values += sides
                if all(type(side) in (int, float) for side in sides):
                    return 1 - 0.5 / (1 + abs(sides[0] - sides[1]))
        return 1.0

    def _within(self, derived: str, guard: Guard) -> float:
        outer = self._deriving
        self._deriving = derived
        try:
            return self._distance(guard)
        except RecursionError:  # derived values that read each other; building the model reports that
            return 1.0
        finally:
            self._deriving = outer
