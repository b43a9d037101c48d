"""Editing a draft until it agrees with one more case, and still with the earlier ones."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from specloom.errors import SpecError, SpecloomError
from specloom.parity.synthesize.conditions import conditional, on_keys, on_layer
from specloom.parity.synthesize.config.adapting import Adapter, as_spec
from specloom.parity.synthesize.edits import Editor
from specloom.parity.synthesize.evidence import Lesson
from specloom.parity.synthesize.similarity import Signs
from specloom.parity.synthesize.specimens import MISPLACED, Score, Specimen
from specloom.registry.language.editing import at, differences, edited
from specloom.registry.language.tree import REMOVE, Map
from specloom.registry.validate.validation import validate

PATIENCE = 30  # edits that are still tried once one has clearly helped
DOUBT = 150  # edits after which one that helps a little is taken, since two faults may share a part
REACH = 700  # edits that are tried on one draft
VAIN = 0.45  # an error this large is no better than an output of zeros, which many edits tend to
SLOW_STEPS = 4  # edits in a row that may lessen an error and put nothing right


@dataclass(frozen=True)
class _Point:
    """Edits that break the earlier cases go on as they are, and are put under one condition together."""

    score: Score
    safe: Score  # the same, under that condition if it needs one
    anchor: Score  # the last that needed none

    @property
    def rank(self) -> tuple[float, bool, int]:
        """Of two that do as well, the one with no condition, and then the one with fewer needless parts."""
        return self.score.cost, self.safe is not self.score, len(repr(self.score.tree))


@dataclass
class Descent:
    adapter: Adapter
    signs: Signs
    lesson: Lesson
    earlier: Sequence[Specimen]
    expired: Callable[[], bool]

    def run(self, tree: Map, hurried: bool) -> Score:
        score = self._score(tree)
        seen = set[str]()
        slow = 0
        if not score.cost and not self._keeps(score.tree, self.earlier):  # its names take the place of needed ones
            return Score(MISPLACED, tree)
        point = _Point(score, score, score)
        while point.score.cost and slow < (1 if hurried else SLOW_STEPS):
            if (best := self._step(point, seen, 2 * PATIENCE if hurried else REACH)) is point:
                break
            point, slow = best, 0 if int(best.score.cost) < int(point.score.cost) else slow + 1
        return point.safe if point.safe.cost else Score(0.0, self._tidied(tree, point.safe.tree))

    def _step(self, point: _Point, seen: set[str], reach: int) -> _Point:
        score = point.score
        best = point
        count = 0
        filled = self.lesson.specimen.filled
        by_layer = on_layer(self.adapter, score.tree, filled, score.layer) if score.layer else []
        for candidate in Editor(self.adapter, self.signs, score, self.lesson).drafts():
            if best.rank[:2] == (0, False) or count >= reach or self.expired():
                break
            if (text := repr(candidate)) in seen:
                continue
            seen.add(text)
            count = count + 1
            tried = self._score(candidate)
            if score.layer and tried.layer is not None and tried.layer < score.layer:  # it may suit some layers only
                tried = next((t for t in self._under(by_layer, score, tried) if int(t.cost) < int(score.cost)), tried)
            plain = _Point(tried, tried, tried)
            if not _helps(tried, score, 0.97) or (best is not point and plain.rank >= best.rank):
                continue
            if self._keeps(tried.tree, self.earlier):
                best = plain
            elif tried.cost < best.score.cost and (safe := self._hedged(point.anchor, tried)):
                best = _Point(tried, safe, point.anchor)
            if best is not point:
                enough = count + PATIENCE
                reach = min(reach, enough if _clearly_helps(best.score, score) else max(enough, DOUBT))
        return best

    def _hedged(self, anchor: Score, tried: Score) -> Score | None:
        """`tried`, under a condition that leaves the earlier cases right."""
        tests = on_keys(self.adapter, anchor.tree, self.lesson.suspects)
        as_good = (each for each in self._under(tests, anchor, tried) if each.cost <= tried.cost)
        return next((each for each in as_good if self._keeps(each.tree, self.earlier)), None)

    def _under(self, tests: Sequence[str], score: Score, tried: Score) -> Iterator[Score]:
        with suppress(SpecloomError):
            yield from map(self._score, conditional(self.adapter, score.tree, tried.tree, tests))

    def _tidied(self, before: Map, after: Map) -> Map:
        """Without the edits on the way that proved to be needless."""
        for path in list(differences(before, after)):
            if path[0] != "weights" and path[:2] != ("config", "defaults"):
                with suppress(SpecloomError):
                    undone = self.adapter.fit(edited(after, path, at(before, path, REMOVE)))
                    after = undone if self._keeps(undone, [*self.earlier, self.lesson.specimen]) else after
        return after

    def _keeps(self, tree: Map, specimens: Sequence[Specimen]) -> bool:
        try:
            validate(as_spec(tree))
        except SpecError:
            return False
        return all(specimen.agrees(tree, self.adapter.library) for specimen in reversed(specimens))

    def _score(self, tree: Map) -> Score:
        return self.lesson.specimen.score(tree, self.adapter.library)


def _helps(new: Score, old: Score, share: float) -> bool:
    """Fewer things are wrong, or the first error has fallen to `share` of what it was."""
    (count, error) = divmod(new.cost, 1)
    (old_count, old_error) = divmod(old.cost, 1)
    if old.cost >= MISPLACED:
        return count < old_count
    if (new.part, new.layer) == (old.part, old.layer) and error >= VAIN > old_error:
        return count + 2 < old_count  # a branch that is silenced may match a value or two by chance
    return count < old_count or (count == old_count and error < min(share * old_error, VAIN))


def _clearly_helps(new: Score, old: Score) -> bool:
    """While tensors have no place, a parameter that lacks one may be of the wrong size, and not needless."""
    return len(new.unplaced) < len(old.unplaced) if old.unplaced else _helps(new, old, 0.5)
