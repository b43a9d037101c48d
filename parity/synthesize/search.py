"""The search: a case is found that a candidate gets wrong, and edits are tried until it is right."""

import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from specloom.errors import ResourceError, SpecloomError
from specloom.parity.configs.cases import Case
from specloom.parity.configs.fields import Fields, read_fields
from specloom.parity.configs.space import Space
from specloom.parity.reference import Reference, ReferenceUnavailable, brief
from specloom.parity.reports import FuzzReport
from specloom.parity.synthesize.clock import Clock
from specloom.parity.synthesize.config.fitting import ConfigFitter, as_spec
from specloom.parity.synthesize.config.key_roles import key_roles, synonyms
from specloom.parity.synthesize.config.sections import find_sections, with_sections
from specloom.parity.synthesize.config.ties import find_ties, with_ties
from specloom.parity.synthesize.counterexamples import (
    Counterexample,
    find_counterexample,
    first_example,
    minimized,
    with_distinct_sizes,
    with_keys_given,
)
from specloom.parity.synthesize.library import SpecLibrary
from specloom.parity.synthesize.local_search import LocalSearch
from specloom.parity.synthesize.modules.grafting import Grafter
from specloom.parity.synthesize.modules.unmatched import Unmatched, unmatched_modules
from specloom.parity.synthesize.placing import with_prefixes
from specloom.parity.synthesize.restrictions import Restriction, restriction_for
from specloom.parity.synthesize.scoring import MISPLACED, UNBUILT, Score
from specloom.parity.synthesize.similarity import CodeSimilarity
from specloom.parity.synthesize.starts import key_distance, starting_tree
from specloom.registry.language.editing import edited
from specloom.registry.language.tree import Map
from specloom.registry.spec import Spec

NEAREST = 12  # specs that are scored as starting points
STARTS = 4  # of which this many are searched from
QUICK_CHECKS = 16  # configs that a candidate must agree on before it is fuzzed in full
DESCENT_WEIGHT = 10  # and deriving every class from one model counts for it as much as this many
CODE_WEIGHT = 15  # wholly different modeling code counts as much as this many config keys
TEXT_SECTION = "text_config"

Starts = dict[Spec, Map]  # by the spec that each was made from, nearest first


@dataclass
class CandidateSpec:
    base: Spec
    tree: Map
    solved: int = 0  # cases that it was edited to agree with
    restrictions: list[tuple[Restriction, Counterexample]] = field(default_factory=list)
    wrong: Case | None = None  # one that it still gets wrong
    last: Score | None = None  # on that case
    unmatched: list[Unmatched] = field(default_factory=list)  # the modules at fault in that case
    report: FuzzReport | None = None  # of the fuzzer, on this very tree
    stopped_by: str | None = None  # an error that ended its search

    @property
    def refused(self) -> list[str]:
        return list(self.tree.get("config", {}).get("fixed", ()))

    @property
    def assumed(self) -> list[str]:
        return list(self.tree.get("fuzz", {}).get("assume", ()))

    @property
    def given_up(self) -> int:
        """How many keys it refuses, though a search from another spec might find a way to obey them."""
        return sum(each.path[1] == "fixed" and not each.usual for each, _ in self.restrictions)

    @property
    def passed(self) -> bool:
        return bool(self.report and self.report.passed)

    @property
    def rank(self) -> tuple[float, ...]:
        """Higher is better."""
        given_up = self.given_up if self.passed else 0
        cost = self.last.cost if self.last else UNBUILT * (not self.solved)
        return self.passed, -given_up, self.solved, -cost


Judge = Callable[
    [CandidateSpec], tuple[FuzzReport, Case | None]
]  # fuzzes a candidate in full; the case is the one that failed


class Search:
    def __init__(
        self,
        reference: Reference,
        model_type: str,
        library: SpecLibrary,
        seconds: float,
        judge: Judge,
        say: Callable[[str], None],
    ) -> None:
        self.reference = reference
        self.model_type = model_type
        self.library = library
        self.judge = judge
        self.say = say
        self._clock = Clock(seconds)
        self._draw = random.Random(1)
        self.similarity = CodeSimilarity(reference, library.specs)
        self._kin = sorted(filter(self.similarity.is_kin, library.specs), key=self.similarity.distance)[:STARTS]
        try:
            fields = read_fields(reference, TEXT_SECTION)
            roles = key_roles(reference, fields, library)
            filled = _filled(fields)
            self.fitter = ConfigFitter(fields, library, roles, filled, synonyms(fields, filled))
        except Exception as cause:
            raise ReferenceUnavailable(f"{reference.name} cannot be built: {brief(cause)}") from cause

    def run(self) -> CandidateSpec:
        nearest = dict(self._nearest())
        if not nearest:
            raise ReferenceUnavailable(f"no spec could be made to fit the config of {self.reference.name}.")
        candidates: list[CandidateSpec] = []
        with self._surviving(CandidateSpec(*next(iter(nearest.items()))), candidates):
            first, nearest = self._first_example(nearest)
            scorer = first.scorer
            scores = {base: scorer.score(with_prefixes(nearest[base], scorer.prefix), self.library) for base in nearest}
            for base in sorted(scores, key=lambda base: self._distance(base) + _edits_to_go(scores[base]))[:STARTS]:
                self.say(f"starting from {base.model_type}")
                candidate = CandidateSpec(base, scores[base].tree)
                with self._surviving(candidate, candidates):
                    candidates.append(self._improve(candidate, first))
                if (candidate.passed and not candidate.given_up) or self._clock.spent or _hopeless(candidates):
                    break
        return max(candidates, key=lambda candidate: candidate.rank)

    @contextmanager
    def _surviving(self, candidate: CandidateSpec, candidates: list[CandidateSpec]) -> Iterator[None]:
        """The reference is unfamiliar code, run on guessed configs. Whatever it raises, the work so far is kept."""
        try:
            yield
        except ResourceError:  # no candidate would run
            raise
        except Exception as cause:
            candidate.stopped_by = str(cause) if isinstance(cause, SpecloomError) else brief(cause)
            self.say(f"the search stopped: {candidate.stopped_by}")
            candidates.append(candidate)

    def _first_example(self, starts: Starts) -> tuple[Counterexample, Starts]:
        """A config that the reference runs, and the starts with what the fuzzer must know to draw more like it."""
        sections = find_sections(self.reference, self.fitter)
        drawing = {base: with_sections(self.fitter, tree, sections) for base, tree in starts.items()}
        spaces = self._spaces(drawing)
        first = first_example(spaces)
        if sections and self.reference.runs(spaces[0].assemble(first.given)):
            drawing = {base: with_sections(self.fitter, tree, None) for base, tree in starts.items()}
        if ties := find_ties(spaces[0], first.given):
            drawing = {base: with_ties(self.fitter, tree, ties) for base, tree in drawing.items()}
            spaces = self._spaces(drawing)
            first = first_example(spaces)
        first = with_distinct_sizes(spaces[0], first)
        return with_keys_given(spaces[0], first, self._required_keys(drawing.values())), drawing

    def _spaces(self, starts: Starts) -> list[Space]:
        return [self._space(tree) for tree in islice(starts.values(), STARTS)]

    def _nearest(self) -> Iterator[tuple[Spec, Map]]:
        bases = sorted(self.library.specs, key=lambda base: (self._distance(base), len(repr(base.tree))))
        for base in bases[:NEAREST]:
            with suppress(Exception):  # this spec's rules make no sense for the reference's config
                name = self.reference.model_class.__name__
                same_code = self.similarity.shares_code(base)
                yield base, starting_tree(self.fitter, base, self.model_type, name, same_code, base in self._kin)

    def _required_keys(self, trees: Iterable[Map]) -> set[str]:
        """As the reference spells them."""
        names = (self.fitter.spelling(key, tree) for tree in trees for key in as_spec(tree).schema.config.required)
        return {name for name in names if name}

    def _distance(self, base: Spec) -> float:
        by_code = CODE_WEIGHT * self.similarity.distance(base) - DESCENT_WEIGHT * self.similarity.descent(base)
        return key_distance(self.fitter, base) + by_code

    def _improve(self, candidate: CandidateSpec, first: Counterexample) -> CandidateSpec:
        """Edit the candidate until the fuzzer finds no difference, or finds one that no edit mends."""
        earlier = list[Counterexample]()
        code_diff = self.similarity.code_diff(candidate.base)
        example: Counterexample | None = first
        while example:
            if earlier and example.scorer.score(candidate.tree, self.library).unplaced:
                example = with_distinct_sizes(self._space(candidate.tree), example)
            restriction = restriction_for(self.fitter, candidate.tree, example, earlier, self._kin)
            scorers = [each.scorer for each in earlier]
            grafter = Grafter(self.fitter, example.scorer)
            self._clock.note_progress()
            local_search = LocalSearch(self.fitter, code_diff, example, scorers, self._clock, grafter)
            score = local_search.run(candidate.tree, hurried=bool(restriction and restriction.usual))
            if not score.cost:
                candidate.tree = score.tree
                candidate.solved += 1
                earlier.append(example)
                earlier += self._withdraw(candidate)
            elif restriction and not self._clock.spent:
                self.say(restriction.words)
                candidate.tree = edited(candidate.tree, restriction.path, restriction.value)
                candidate.restrictions.append((restriction, example))
            else:
                if not earlier:
                    candidate.tree = score.tree
                candidate.wrong = example.scorer.case
                candidate.last = score
                candidate.unmatched = unmatched_modules(grafter, score)
                if candidate.unmatched:
                    self.say(f"it stops at {', '.join(each.name for each in candidate.unmatched)}")
                break
            example = self._next_counterexample(candidate)
            if example:
                candidate.report = None
                self.say(f"it differs when a config gives {', '.join(example.suspects) or 'other sizes'}")
        return candidate

    def _withdraw(self, candidate: CandidateSpec) -> Iterator[Counterexample]:
        """Remove the restrictions that a later edit has made needless, and yield their examples."""
        for restriction, example in list(candidate.restrictions):
            without = edited(candidate.tree, restriction.path)
            if example.scorer.agrees(without, self.library):
                candidate.tree = without
                candidate.restrictions.remove((restriction, example))
                yield example

    def _next_counterexample(self, candidate: CandidateSpec) -> Counterexample | None:
        space = self._space(candidate.tree)
        if example := find_counterexample(space, self.library, self._draw, QUICK_CHECKS):
            return example
        self.say("fuzzing the draft")
        candidate.report, candidate.wrong = self.judge(candidate)
        return minimized(space, self.library, candidate.wrong) if candidate.wrong else None

    def _space(self, tree: Map) -> Space:
        return Space(as_spec(tree), self.reference, self.model_type)


def _filled(fields: Fields) -> dict[str, Any]:
    with suppress(Exception):  # a user's class may have keys with no default
        return dict(vars(fields.config_class()))
    return {}


def _hopeless(candidates: list[CandidateSpec]) -> bool:
    """Whether another start would stop at the same module: no block has its tensors, or two starts failed on it."""
    *others, last = candidates
    failed_before = {each.kind for other in others for each in other.unmatched}
    return any(each.lacks_a_block or each.kind in failed_before for each in last.unmatched)


def _edits_to_go(score: Score) -> float:
    """A rough count of the edits that a starting point needs, to weigh against the keys that it lacks."""
    if not score.cost:
        return 0.0
    if score.cost >= UNBUILT:
        edits = 6.0
    elif score.cost >= MISPLACED:
        edits = 2 + (score.cost - MISPLACED) / 4
    else:
        edits = 1.5
    return edits + len(repr(score.tree["layer"])) / 400  # an elaborate layer has more to undo
