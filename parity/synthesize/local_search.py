"""Editing a candidate until it agrees with one more counterexample, and still with the earlier ones."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain

from specloom.errors import SpecError, SpecloomError
from specloom.parity.synthesize.clock import Clock
from specloom.parity.synthesize.conditions import conditional, on_keys, on_layer
from specloom.parity.synthesize.config.fitting import ConfigFitter, as_spec
from specloom.parity.synthesize.counterexamples import Counterexample
from specloom.parity.synthesize.edits import Editor
from specloom.parity.synthesize.modules.grafting import Grafter
from specloom.parity.synthesize.scoring import MISPLACED, Score, Scorer
from specloom.parity.synthesize.similarity import CodeDiff
from specloom.registry.language.editing import at, differences, edited
from specloom.registry.language.tree import REMOVE, Map
from specloom.registry.validate.validation import validate

PATIENCE = 30  # edits that are still tried after one has clearly helped
LONG_PATIENCE = 150  # edits that are tried before one that helps a little is taken: a part may have two faults
MAX_EDITS = 700  # that are tried on one candidate
USELESS_ERROR = 0.45  # an error this large is no better than an output of zeros, which many edits tend to give
MAX_SLOW_EDITS = 4  # edits in a row that may lessen an error without putting anything right


@dataclass(frozen=True)
class _Point:
    """Where the search stands. Edits that break earlier examples are kept, and put under one condition together."""

    score: Score  # with the edits as they are
    safe: Score  # with the edits under that condition, if they need one
    anchor: Score  # the last score that needed no condition

    @property
    def rank(self) -> tuple[float, bool, int]:
        """Lower is better. Of two with the same cost, one with no condition wins, and then the shorter one."""
        return self.score.cost, self.safe is not self.score, len(repr(self.score.tree))


@dataclass
class LocalSearch:
    fitter: ConfigFitter
    code_diff: CodeDiff
    example: Counterexample
    earlier: Sequence[Scorer]
    clock: Clock
    grafter: Grafter

    def run(self, tree: Map, hurried: bool) -> Score:
        """The best candidate found. A `hurried` search gives up early."""
        score = self._score(tree)
        if not score.cost and not self._keeps(score.tree, self.earlier):
            # It agrees only with new names for its tensors, and those replace names that earlier examples need.
            return Score(MISPLACED, tree)
        max_slow_edits = 1 if hurried else MAX_SLOW_EDITS
        max_edits = 2 * PATIENCE if hurried else MAX_EDITS
        seen = set[str]()
        slow_edits = 0
        point = _Point(score, score, score)
        while point.score.cost and slow_edits < max_slow_edits:
            best = self._best_neighbour(point, seen, max_edits)
            if self.grafter.lacks_a_block(best.score.unplaced_names):
                self.clock.note_no_block()
            if best is point:
                break
            if int(best.score.cost) < int(point.score.cost):
                slow_edits = 0
                self.clock.note_progress()
            else:
                slow_edits += 1
            point = best
        if point.safe.cost:
            return point.safe
        return Score(0.0, self._without_needless_edits(tree, point.safe.tree))

    def _best_neighbour(self, point: _Point, seen: set[str], max_edits: int) -> _Point:
        """The best result of one edit, or `point` itself if none helps."""
        score = point.score
        best = point
        count = 0
        filled = self.example.scorer.filled
        layer_tests = on_layer(self.fitter, score.tree, filled, score.layer) if score.layer else []
        grafts = self.grafter.candidates(score.tree, score.unplaced_names)
        for candidate in chain(grafts, Editor(self.fitter, self.code_diff, score, self.example).candidates()):
            solved = best.rank[:2] == (0, False)
            if solved or count >= max_edits or (count and self.clock.expired):
                break
            text = repr(candidate)
            if text in seen:
                continue
            seen.add(text)
            count += 1
            tried = self._score(candidate)
            if score.layer and tried.layer is not None and tried.layer < score.layer:
                # The edit broke an earlier layer, so it may suit some layers only.
                by_layer = self._under(layer_tests, score, tried)
                tried = next((each for each in by_layer if int(each.cost) < int(score.cost)), tried)
            unconditional = _Point(tried, tried, tried)
            if not _helps(tried, score, 0.97) or (best is not point and unconditional.rank >= best.rank):
                continue
            if self._keeps(tried.tree, self.earlier):
                best = unconditional
            elif tried.cost < best.score.cost:
                safe = self._made_conditional(point.anchor, tried)
                if safe:
                    best = _Point(tried, safe, point.anchor)
            if best is not point:
                enough = count + PATIENCE
                if not _clearly_helps(best.score, score):
                    enough = max(enough, LONG_PATIENCE)
                max_edits = min(max_edits, enough)
        return best

    def _made_conditional(self, anchor: Score, tried: Score) -> Score | None:
        """`tried`, under a condition that leaves the earlier cases right."""
        tests = on_keys(self.fitter, anchor.tree, self.example.suspects)
        as_good = (each for each in self._under(tests, anchor, tried) if each.cost <= tried.cost)
        return next((each for each in as_good if self._keeps(each.tree, self.earlier)), None)

    def _under(self, tests: Sequence[str], score: Score, tried: Score) -> Iterator[Score]:
        """For each test, the score of a candidate that has the edits of `tried` only where the test holds."""
        with suppress(SpecloomError):
            yield from map(self._score, conditional(self.fitter, score.tree, tried.tree, tests))

    def _without_needless_edits(self, before: Map, after: Map) -> Map:
        """`after`, with each of its edits undone that no example needs."""
        for path in list(differences(before, after)):
            if path[0] != "weights" and path[:2] != ("config", "defaults"):
                with suppress(SpecloomError):
                    undone = self.fitter.fit(edited(after, path, at(before, path, REMOVE)))
                    if self._keeps(undone, [*self.earlier, self.example.scorer]):
                        after = undone
        return after

    def _keeps(self, tree: Map, scorers: Sequence[Scorer]) -> bool:
        """Whether the candidate is valid, and agrees with all of these examples."""
        try:
            validate(as_spec(tree))
        except SpecError:
            return False
        return all(scorer.agrees(tree, self.fitter.library) for scorer in reversed(scorers))

    def _score(self, tree: Map) -> Score:
        return self.example.scorer.score(tree, self.fitter.library)


def _helps(new: Score, old: Score, fraction: float) -> bool:
    """Fewer things are wrong, or the first error has fallen to `fraction` of what it was."""
    count, error = divmod(new.cost, 1)
    old_count, old_error = divmod(old.cost, 1)
    if old.cost >= MISPLACED:
        return count < old_count
    if (new.part, new.layer) == (old.part, old.layer) and error >= USELESS_ERROR > old_error:
        return count + 2 < old_count  # a branch that is silenced may match a value or two by chance
    return count < old_count or (count == old_count and error < min(fraction * old_error, USELESS_ERROR))


def _clearly_helps(new: Score, old: Score) -> bool:
    """While some tensors have no place, only placing one counts. Dropping a parameter may just hide a wrong size."""
    return len(new.unplaced) < len(old.unplaced) if old.unplaced else _helps(new, old, 0.5)
