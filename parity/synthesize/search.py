"""The search: a case is found that a draft gets wrong, and edits are tried until it is right."""

import os
import random
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

from specloom.errors import SpecloomError
from specloom.parity.configs.cases import Case
from specloom.parity.configs.fields import Fields, read_fields
from specloom.parity.configs.space import Space
from specloom.parity.reference import Reference, ReferenceUnavailable, brief
from specloom.parity.reports import FuzzReport
from specloom.parity.synthesize.concessions import Concession, concession
from specloom.parity.synthesize.config.adapting import Adapter, as_spec
from specloom.parity.synthesize.config.key_roles import key_roles, synonyms
from specloom.parity.synthesize.descent import Descent
from specloom.parity.synthesize.evidence import Lesson, counterexample, first_lesson, lesson_from
from specloom.parity.synthesize.library import SpecLibrary
from specloom.parity.synthesize.placing import with_prefixes
from specloom.parity.synthesize.similarity import Kinship
from specloom.parity.synthesize.specimens import MISPLACED, UNBUILT, Score
from specloom.parity.synthesize.starts import adopted, key_distance
from specloom.registry.language.editing import edited
from specloom.registry.language.tree import Map
from specloom.registry.spec import Spec

NEAREST = 12  # specs that are scored as starting points
STARTS = 4  # of which this many are searched from
GLANCE = 16  # configs that a draft must agree on before it is fuzzed
CASE_SHARE = 0.35  # of the time, for any one case, so that a poor start leaves some for the next
KINSHIP = 15  # keys that wholly different code is worth
TEXT_SECTION = "text_config"


@dataclass
class SpecDraft:
    base: Spec
    tree: Map
    solved: int = 0  # cases that it was edited to agree with
    conceded: list[tuple[Concession, Lesson]] = field(default_factory=list)
    wrong: Case | None = None  # one that it still gets wrong
    last: Score | None = None  # on that case
    report: FuzzReport | None = None  # of the fuzzer, on this very tree

    @property
    def refused(self) -> list[str]:
        return list(self.tree.get("config", {}).get("fixed", ()))

    @property
    def assumed(self) -> list[str]:
        return list(self.tree.get("fuzz", {}).get("assume", ()))

    @property
    def given_up(self) -> int:
        """Keys that are refused, though another start might find a way to obey them."""
        return sum(each.path[1] == "fixed" and not each.usual for each, _ in self.conceded)

    @property
    def passed(self) -> bool:
        return bool(self.report and self.report.passed)

    @property
    def rank(self) -> tuple[float, ...]:
        return self.passed, -self.given_up * self.passed, self.solved, -(self.last.cost if self.last else 0)


Judge = Callable[[SpecDraft], tuple[FuzzReport, Case | None]]  # fuzzes a draft in full; the case is the one that failed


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
        self._seconds = seconds
        self._deadline = processor_time() + seconds
        self._draw = random.Random(1)
        self.kinship = Kinship(reference, library.specs)
        try:
            fields = read_fields(reference, TEXT_SECTION)
            roles = key_roles(reference, fields, library)
            filled = _filled(fields)
            self.adapter = Adapter(fields, library, roles, filled, synonyms(fields, filled))
        except Exception as cause:
            raise ReferenceUnavailable(f"{reference.name} cannot be built: {brief(cause)}") from cause

    def run(self) -> SpecDraft:
        nearest = dict(self._nearest())
        first = first_lesson(self._space(tree) for tree in islice(nearest.values(), STARTS))
        specimen = first.specimen
        wrapped = bool(self.adapter.fields.section)
        scores = {
            base: specimen.score(with_prefixes(tree, specimen.prefix, specimen.shapes, wrapped), self.library)
            for base, tree in nearest.items()
        }
        drafts: list[SpecDraft] = []
        for base in sorted(scores, key=lambda base: self._distance(base) + _edits_to_go(scores[base]))[:STARTS]:
            self.say(f"starting from {base.model_type}")
            drafts.append(self._improve(SpecDraft(base, scores[base].tree), first))
            if (drafts[-1].passed and not drafts[-1].given_up) or _past(self._deadline):
                break
        return max(drafts, key=lambda draft: draft.rank)

    def _nearest(self) -> Iterator[tuple[Spec, Map]]:
        bases = sorted(self.library.specs, key=lambda base: (self._distance(base), len(repr(base.tree))))
        for base in bases[:NEAREST]:
            with suppress(SpecloomError):
                name = self.reference.model_class.__name__
                same_code = self.kinship.shares_code(base)
                yield base, adopted(self.adapter, base, self.model_type, name, same_code)

    def _distance(self, base: Spec) -> float:
        return key_distance(self.adapter, base) + KINSHIP * self.kinship.distance(base)

    def _improve(self, draft: SpecDraft, first: Lesson) -> SpecDraft:
        """Until the fuzzer finds nothing, or something that no edit mends."""
        earlier = list[Lesson]()
        signs = self.kinship.signs(draft.base)
        lesson: Lesson | None = first
        while lesson:
            way_out = concession(self.adapter, draft.tree, lesson, earlier)
            deadline = min(self._deadline, processor_time() + self._seconds * CASE_SHARE)
            specimens = [each.specimen for each in earlier]
            descent = Descent(self.adapter, signs, lesson, specimens, partial(_past, deadline))
            score = descent.run(draft.tree, hurried=bool(way_out and way_out.usual))
            if not score.cost:
                draft.tree = score.tree
                draft.solved = draft.solved + 1
                earlier = [*earlier, lesson]
                earlier += self._withdraw(draft)
            elif way_out and not _past(self._deadline):
                self.say(way_out.words)
                draft.tree = edited(draft.tree, way_out.path, way_out.value)
                draft.conceded.append((way_out, lesson))
            else:
                draft.tree = draft.tree if earlier else score.tree
                draft.wrong = lesson.specimen.case
                draft.last = score
                break
            lesson = self._next_lesson(draft)
            if lesson:
                draft.report = None
                self.say(f"it differs when a config gives {', '.join(lesson.suspects) or 'other sizes'}")
        return draft

    def _withdraw(self, draft: SpecDraft) -> Iterator[Lesson]:
        """Concessions that a later edit has made needless. Gives their cases."""
        for way_out, lesson in list(draft.conceded):
            if lesson.specimen.agrees(without := edited(draft.tree, way_out.path), self.library):
                draft.tree = without
                draft.conceded.remove((way_out, lesson))
                yield lesson

    def _next_lesson(self, draft: SpecDraft) -> Lesson | None:
        space = self._space(draft.tree)
        if lesson := counterexample(space, self.library, self._draw, GLANCE):
            return lesson
        self.say("fuzzing the draft")
        draft.report, draft.wrong = self.judge(draft)
        return lesson_from(space, self.library, draft.wrong) if draft.wrong else None

    def _space(self, tree: Map) -> Space:
        return Space(as_spec(tree), self.reference, self.model_type)


def _filled(fields: Fields) -> dict[str, Any]:
    with suppress(Exception):  # a user's class may have keys with no default
        return dict(vars(fields.config_class()))
    return {}


def processor_time() -> float:
    """With that of the fuzzer's workers. It is not the clock's, so that a busy machine searches as far."""
    return sum(os.times()[:4])


def _past(deadline: float) -> bool:
    return processor_time() > deadline


def _edits_to_go(score: Score) -> float:
    """A rough count, to weigh against the keys that a spec does not share. An elaborate layer has more to undo."""
    if score.cost >= MISPLACED:
        wrong = 100 if score.cost >= UNBUILT else 2 + (score.cost - MISPLACED) / 4
    else:
        wrong = 1.5 * (score.cost > 0)
    return wrong + len(repr(score.tree["layer"])) / 400 * (score.cost > 0)
