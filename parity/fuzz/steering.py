"""Making examples that reach the branches which random ones have missed.

A search starts from a config that has been compared, and changes the keys that a branch's conditions read.
It keeps each change that comes no further from the branch.
"""

import math
import random
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from enum import IntEnum

from specloom.errors import SpecError
from specloom.parity.configs.branches import Outline, SpecBranch
from specloom.parity.configs.cases import Case
from specloom.parity.configs.neighbours import Neighbours
from specloom.parity.configs.reach import MAX_TOKENS, Reach, reach_of
from specloom.parity.configs.space import (
    ASSUMED_OTHERWISE,
    CANNOT_BUILD,
    MAX_PARAMETERS,
    MAX_STEERED_PARAMETERS,
    TOO_LARGE,
    Choices,
    FuzzRuleError,
    Space,
    Unusable,
)
from specloom.parity.fuzz.trial import ROUNDING_REASONS
from specloom.registry.config.scope import ABSENT
from specloom.registry.language.expressions import is_expression
from specloom.registry.language.tree import Map

EXAMPLES_PER_BRANCH = 2  # examples for each branch, since one config's sizes can hide a fault
WITNESSES = 8  # examples that are kept for each branch
ATTEMPTS = 12  # examples for one branch that may be set aside
STARTS = 3  # of a search, at each degree of freedom
CHANGES = 80  # that are tried from each start
FURTHER_CHANGES = 12  # that are tried to make an example reach one more branch
TOKENS = 40  # past the windows and original contexts that are drawn
SHORT = 200  # tokens; a longer sequence is made only for a branch that nothing shorter reaches


class Freedom(IntEnum):
    """What a search may do. Each is used only where the one before finds nothing."""

    DRAWN = 0  # the values that random examples have
    ANY_VALUE = 1  # also those that the conditions name, and those that `fuzz.values` leaves out
    UNASSUMED = 2  # also configs that `fuzz.assume` keeps out


@dataclass(frozen=True)
class Example:
    case: Case
    choices: Choices
    aims: tuple[str, ...] = ()  # the branches that it was made for


@dataclass(frozen=True)
class Unreached:
    reason: str
    unproved: bool = False  # a valid config does reach it, so the run cannot pass
    settled: bool = False  # the spec declares it, or itself shows that no config can reach it


@dataclass
class _Point:
    choices: Choices
    reach: Reach = field(default_factory=Reach)
    refusal: Unusable | None = None

    @property
    def cost(self) -> tuple[float, bool]:
        return self.reach.distance, self.refusal is not None

    @property
    def hits(self) -> bool:
        """Whether it takes the branch that is aimed at, and both sides accept it."""
        return self.reach.distance == 0 and self.refusal is None


class Steering:
    def __init__(self, space: Space, backends: Sequence[str], seed: int) -> None:
        self.space = space
        self.outline = Outline(space.spec)
        self.counts = Counter[str]()
        self.unreached: dict[str, Unreached] = {}
        self.witnesses: list[Case] = []  # compared examples, among which are some for every branch
        # An inherited declaration gives its reason and no more: a relative may have made the branch reachable.
        declared = space.spec.tree.get("fuzz", {}).get("unreachable", Map())
        self.declared_here = {name: at for name, at in declared.where.items() if at.file == space.spec.path}
        self._backends = tuple(backends)
        self._fixed = space.spec.schema.config.fixed
        self._random = random.Random(seed)
        self._neighbours = Neighbours(space, self._random)
        self._compared: list[_Point] = []
        self._set_aside = Counter[str]()
        self._abandoned: set[str] = set()

    def note_compared(self, example: Example) -> None:
        """16-bit examples do not count, since their bound would let a small fault through."""
        case = example.case
        reach = reach_of(self.outline, case.config)
        self._compared.append(_Point(example.choices, reach))
        exercised = {name for name, tokens in reach.taken.items() if tokens <= max(case.lengths)}
        if case.dtype != "float32":
            return
        if any(self.counts[name] < WITNESSES for name in exercised):
            self.witnesses.append(case)
        for name in exercised:
            self.counts[name] += 1
            self.unreached.pop(name, None)

    def note_set_aside(self, example: Example, reason: str, detail: str) -> None:
        self._set_aside.update(example.aims)
        for name in example.aims:
            if self._set_aside[name] >= ATTEMPTS:
                self._abandon(name, Unreached(detail, unproved=reason in ROUNDING_REASONS))

    def next_example(self) -> Example | None:
        """None once every branch has been reached, or has a reason why not."""
        while wanted := [name for name in self.outline.branches if self._wanted(name)]:
            met = set().union(*(point.reach.met for point in self._compared))
            # A branch within another is easier to find once that one has been reached.
            lead = next((name for name in wanted if name in met), wanted[0])
            branch = self.outline.branches[lead]
            found = self._ruled_out(branch) or self._search(branch)
            if isinstance(found, Unreached):
                self._abandon(lead, found)
                continue
            aims = [lead]
            # One example may serve several branches. Once one has been set aside, its branches are tried one by one.
            if found.choices.usual and not self._set_aside[lead]:
                for name in wanted:
                    if name == lead or self._set_aside[name]:
                        continue
                    further = self._extend_to(found, name, aims)
                    if further:
                        found = further
                        aims.append(name)
            return self._example(found, aims)
        return None

    def _wanted(self, name: str) -> bool:
        return self.counts[name] < EXAMPLES_PER_BRANCH and name not in self._abandoned

    def _abandon(self, name: str, why: Unreached) -> None:
        self._abandoned.add(name)
        if self.counts[name]:
            return
        if reason := self.space.spec.schema.fuzz.unreachable.get(name):
            why = Unreached(reason, unproved=why.unproved and name not in self.declared_here, settled=True)
        self.unreached[name] = why

    def _ruled_out(self, branch: SpecBranch) -> Unreached | None:
        """Why no config reaches the branch, if that is clear without a search."""
        if branch.name in self.outline.cut_off_by([name for name, why in self.unreached.items() if why.settled]):
            return Unreached("it lies within a branch that no config reaches", settled=True)
        reason = _never_missing(self.space, branch) if branch.kind == "fallback" else None
        return Unreached(reason, settled=True) if reason else None

    def _search(self, branch: SpecBranch) -> _Point | Unreached:
        nearest: list[_Point] = []
        for freedom in Freedom:
            if freedom > self._most_freedom(branch):
                break
            for start in self._starts(branch.name):
                point = self._climb(start, branch.name, freedom, CHANGES)
                if point.hits:
                    return point
                nearest.append(point)
            if all(point.reach.distance < math.inf and not point.reach.keys for point in nearest):
                return Unreached("the spec decides it, whatever the config says", settled=True)
            keys = set().union(*(point.reach.keys for point in nearest))
            if keys and all(point.reach.distance for point in nearest) and keys <= self._fixed.keys():
                return Unreached(f"config.fixed allows no other value of {', '.join(sorted(keys))}", settled=True)
        return self._reason(branch, nearest)

    def _most_freedom(self, branch: SpecBranch) -> Freedom:
        """The `fuzz` section may avoid the faults of the reference, but may not hide a part of the model."""
        if branch.kind in ("fallback", "number") or branch.name in self.declared_here:
            return Freedom.DRAWN
        return Freedom.UNASSUMED if branch.is_of_model else Freedom.ANY_VALUE

    def _reason(self, branch: SpecBranch, nearest: Sequence[_Point]) -> Unreached:
        """Why a search failed, judged from the points at which it ended."""
        for point in nearest:
            if point.reach.distance or not point.refusal:
                continue
            # A constraint refuses on purpose. Any other refusal of all that takes a branch is a fault in that branch.
            faulty = point.refusal.reason == CANNOT_BUILD and branch.is_of_model and point.choices.usual
            if faulty and self.space.reference.runs(self.space.config_of(point.choices)):
                return Unreached(f"the reference runs it, but {point.refusal}", unproved=True)
            if not any(other.refusal and other.refusal.reason == TOO_LARGE for other in nearest):
                assumed = point.refusal.reason == ASSUMED_OTHERWISE and self._most_freedom(branch) < Freedom.UNASSUMED
                return Unreached(str(point.refusal), settled=assumed)
            if point.refusal.reason == TOO_LARGE:
                return Unreached(str(point.refusal), unproved=True)
        if branch.name.endswith(" passed") and any(point.reach.keys for point in nearest):
            return Unreached(f"no config was found for which a sequence of {MAX_TOKENS:,} tokens is long enough")
        if keys := sorted(set().union(*(point.reach.keys for point in nearest))):
            return Unreached(f"no values of {', '.join(keys)} were found that lead to it")
        return Unreached("nothing that was reached leads to it")

    def _starts(self, name: str) -> list[Choices]:
        """Compared configs, by preference those that meet the branch and break no rule of the `fuzz` section."""
        points = self._random.sample(self._compared, len(self._compared))
        points.sort(key=lambda point: (name not in point.reach.met, not point.choices.usual))
        starts = [point.choices for point in (points * STARTS)[:STARTS]]
        if self._set_aside[name] % 2:  # what the compared configs share may be what the reference cannot run with it
            starts.insert(0, self.space.draw_choices(self._random.choice))
        return [self._neighbours.resized(start) for start in starts] if self.counts[name] else starts

    def _extend_to(self, point: _Point, name: str, kept: Collection[str]) -> _Point | None:
        """A point that also takes the branch `name`, and still takes those in `kept`."""
        if name in point.reach.taken:
            return point
        if name not in point.reach.met:
            return None
        further = self._climb(point.choices, name, Freedom.DRAWN, FURTHER_CHANGES, kept)
        return further if further.hits else None

    def _climb(self, start: Choices, aim: str, freedom: Freedom, changes: int, kept: Collection[str] = ()) -> _Point:
        """Hill climbing towards the branch `aim`, with at most `changes` tries. No branch in `kept` may be lost."""
        best = self._visit(start, aim, freedom)
        for _ in range(changes):
            decided_by_the_spec = 0 < best.reach.distance < math.inf and not best.reach.keys
            if best.hits or decided_by_the_spec:
                break
            if best.refusal:
                moved = self._neighbours.drawn(best.choices, best.refusal.keys)
            elif freedom == Freedom.DRAWN:
                moved = self._neighbours.drawn(best.choices, best.reach.keys)
            else:
                moved = self._neighbours.any(best.choices, best.reach.keys, best.reach.values)
            if moved == best.choices:
                continue
            point = self._visit(moved, aim, freedom)
            if point.cost <= best.cost and all(name in point.reach.taken for name in kept):
                best = point
        return best

    def _visit(self, choices: Choices, aim: str, freedom: Freedom) -> _Point:
        point = _Point(choices)
        try:
            config = self.space.config_of(choices)
            point.reach = reach_of(self.outline, config, aim, SHORT if freedom == Freedom.DRAWN else MAX_TOKENS)
            if point.reach.distance == 0:
                most = MAX_PARAMETERS if choices.usual else MAX_STEERED_PARAMETERS
                self.space.admit(config, most, assume=freedom < Freedom.UNASSUMED and choices.assumed)
                if freedom == Freedom.UNASSUMED:
                    point.choices = choices.unassumed()
        except Unusable as refusal:
            point.refusal = refusal
        except FuzzRuleError as error:
            if choices.usual:
                raise
            point.refusal = Unusable(ASSUMED_OTHERWISE, str(error))
        except SpecError:  # the trial reports it
            pass
        return point

    def _example(self, point: _Point, aims: list[str]) -> Example:
        longest = max(TOKENS, *(point.reach.taken[name] for name in aims))
        case = Case(
            config=self.space.config_of(point.choices),
            backends=self._backends,
            lengths=(longest,),
            decoded=self._random.choice((0, 3)),
            ranks=self.space.ranks,
            seed=self._random.randrange(10_000),
        )
        return Example(case, point.choices, tuple(aims))


def _never_missing(space: Space, fallback: SpecBranch) -> str | None:
    """Why no example can use this rule for a key that is left out or null. None if some example can."""
    _, kind, key = fallback.name.split(".", 2)
    if key not in space.domains:
        return None
    domain = space.domains[key]
    applies_when_left_out = kind == "defaults" or key not in space.spec.schema.config.defaults
    default = space.spec.schema.config.defaults.get(key, ABSENT)
    if domain.optional and (applies_when_left_out or default is None or is_expression(default)):
        return None
    if kind != "defaults" and None in domain.values:
        return None
    if applies_when_left_out:
        return f"every example gives {key}"
    theirs = next((space.fields.by_key[name] for name in domain.spellings if name in space.fields.by_key), None)
    if theirs and theirs.accepts(None):
        return f"{key} has a default, and null is not among its values"
    return f"{key} has a default, and the reference does not take null for it"
