"""Editing a draft until it agrees with one more case, and still with the earlier ones."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from specloom.errors import SpecError, SpecloomError
from specloom.parity.draft.adapting import Adapter, as_spec
from specloom.parity.draft.conditions import conditional, on_keys, on_layer
from specloom.parity.draft.edits import Editor
from specloom.parity.draft.evidence import Lesson
from specloom.parity.draft.kinship import Signs
from specloom.parity.draft.specimens import MISPLACED, Score, Specimen
from specloom.registry.editing import at, differences, edited
from specloom.registry.tree import REMOVE, Map
from specloom.registry.validation import validate

PATIENCE = 30  # edits that are still tried once one has clearly helped
DOUBT = 150  # edits after which one that helps a little is taken, since two faults may share a part
REACH = 700  # edits that are tried on one draft
VAIN = 0.45  # an error this large is no better than an output of zeros, which many edits tend to
SLOW_STEPS = 4  # edits in a row that may lessen an error and put nothing right


@dataclass
class Descent:
    adapter: Adapter
    signs: Signs
    lesson: Lesson
    earlier: Sequence[Specimen]
    expired: Callable[[], bool]

    def run(self, tree: Map, hurried: bool) -> Score:
        score, seen, slow = self._score(tree), set[str](), 0
        if not score.cost and not self._keeps(score.tree, self.earlier):  # its names take the place of needed ones
            return Score(MISPLACED, tree)
        while score.cost and slow < (1 if hurried else SLOW_STEPS):
            if (best := self._step(score, seen, 2 * PATIENCE if hurried else REACH)) is score:
                break
            score, slow = best, 0 if int(best.cost) < int(score.cost) else slow + 1
        return score if score.cost else Score(0.0, self._tidied(tree, score.tree))

    def _step(self, score: Score, seen: set[str], reach: int) -> Score:
        best, count, hedged = score, 0, False  # an edit that needs a condition gives way to a plain one as good
        by_key = on_keys(self.adapter, score.tree, self.lesson.suspects)
        by_layer = on_layer(self.adapter, score.tree, self.lesson.specimen.filled, score.layer) if score.layer else []
        for candidate in Editor(self.adapter, self.signs, score, self.lesson).drafts():
            if not (best.cost or hedged) or count >= reach or self.expired():
                break
            if (text := repr(candidate)) in seen:
                continue
            seen.add(text)
            count, tried = count + 1, self._score(candidate)
            if score.layer and tried.layer is not None and tried.layer < score.layer:  # it may suit some layers only
                tried = next((t for t in self._under(by_layer, score, tried) if int(t.cost) < int(score.cost)), tried)
            if not _helps(tried.cost, score.cost, 0.97) or _rank(tried, False) >= _rank(best, hedged):
                continue
            if self._keeps(tried.tree, self.earlier):
                best, hedged = tried, False
            elif tried.cost < best.cost and (found := self._hedged(by_key, score, tried)):
                best, hedged = found, True
            if best is not score:
                reach = min(reach, count + PATIENCE if _clearly_helps(best, score) else max(count + PATIENCE, DOUBT))
        return best

    def _hedged(self, tests: Sequence[str], score: Score, tried: Score) -> Score | None:
        """`tried`, under a condition that leaves the earlier cases right."""
        as_good = (each for each in self._under(tests, score, tried) if each.cost <= tried.cost)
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


def _rank(score: Score, hedged: bool) -> tuple[float, bool, int]:
    """Of two that do as well, the shorter has fewer needless parts."""
    return score.cost, hedged, len(repr(score.tree))


def _helps(new: float, old: float, share: float) -> bool:
    """Fewer things are wrong, or the first error has fallen to `share` of what it was."""
    return int(new) < int(old) or (old < MISPLACED and int(new) == int(old) and new % 1 < min(share * (old % 1), VAIN))


def _clearly_helps(new: Score, old: Score) -> bool:
    """While tensors have no place, a parameter that lacks one may be of the wrong size, and not needless."""
    return len(new.unplaced) < len(old.unplaced) if old.unplaced else _helps(new.cost, old.cost, 0.5)
