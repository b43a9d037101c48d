"""The search: the fuzzer finds a case that a draft gets wrong, and edits are tried until it is right."""

import random
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from specloom.errors import SpecError, SpecloomError
from specloom.parity.cases import Case
from specloom.parity.draft.adapting import Adapter, as_spec
from specloom.parity.draft.edits import Editor
from specloom.parity.draft.key_roles import key_roles
from specloom.parity.draft.library import Library
from specloom.parity.draft.placing import NAMES, with_prefixes
from specloom.parity.draft.specimens import MISPLACED, UNBUILT, Score, Specimen
from specloom.parity.fields import UNKNOWN, read_fields
from specloom.parity.fuzzing import Fuzzer
from specloom.parity.reference import Reference, ReferenceUnavailable, brief
from specloom.parity.space import Space, Unusable
from specloom.registry.editing import at, differences, edited
from specloom.registry.expressions import is_expression
from specloom.registry.outline import used_keys
from specloom.registry.spec import Spec
from specloom.registry.tree import REMOVE, Map, plain, walk
from specloom.registry.validation import validate

NEAREST = 10  # specs that are scored as starting points
STARTS = 3  # of which this many are searched from
PATIENCE = 40  # edits that are still tried once one has helped
SHRINK_TRIALS = 40
CHECK_EXAMPLES = 60  # in each round of fuzzing during the search
TEXT_SECTION = "text_config"


@dataclass
class Draft:
    base: Spec
    tree: Map
    solved: int = 0  # cases that it was edited to agree with
    last: Score | None = None  # on the case that it still gets wrong
    refused: list[str] = field(default_factory=list)

    @property
    def rank(self) -> tuple[float, ...]:
        return (self.last is None, -len(self.refused), self.solved, -(self.last.cost if self.last else 0))


class Search:
    def __init__(
        self, reference: Reference, model_type: str, library: Library, seconds: float, say: Callable[[str], None]
    ) -> None:
        self.reference, self.model_type, self.library, self.say = reference, model_type, library, say
        self._deadline = time.process_time() + seconds  # the processor's time, so a busy machine searches as far
        try:
            fields = read_fields(reference, TEXT_SECTION)
            rope = (
                getattr(fields.config_class(), "rope_parameters", None) if "rope_parameters" in fields.by_key else None
            )
            self.adapter = Adapter(fields, key_roles(reference, fields, library), rope or {})
        except Exception as cause:
            raise ReferenceUnavailable(f"{reference.name} cannot be built: {brief(cause)}") from cause

    @property
    def expired(self) -> bool:
        return time.process_time() > self._deadline

    def run(self) -> Draft:
        nearest = sorted(self.library.specs, key=self._key_distance)[:NEAREST]
        first = self._first_specimen([self._adopt(base) for base in nearest])
        wrapped = bool(self.adapter.fields.section)
        trees = (with_prefixes(self._adopt(base), first.prefix, first.shapes, wrapped) for base in nearest)
        starts = [(base, first.score(tree, self.library)) for base, tree in zip(nearest, trees, strict=True)]
        starts.sort(key=lambda start: self._key_distance(start[0])[0] + _edits_to_go(start[1].cost))
        drafts: list[Draft] = []
        for base, score in starts[:STARTS]:
            if drafts and (self.expired or max(d.rank for d in drafts)[:2] == (True, 0)):
                break
            self.say(f"starting from {base.model_type}")
            drafts.append(self.improve(Draft(base, score.tree), [first]))
        return max(drafts, key=lambda draft: draft.rank)

    def improve(self, draft: Draft, specimens: list[Specimen]) -> Draft:
        """Until the fuzzer finds nothing, or something that no edit mends."""
        while True:
            *earlier, specimen = specimens
            score = self._descend(draft.tree, specimen, earlier)
            trees = (draft.tree, score.tree) if score.cost and earlier else ()
            if refusal := next(((tree, held) for tree in trees if (held := self._refusal(tree, specimen))), None):
                tree, held = refusal
                draft.tree = edited(tree, ("config", "fixed", held[0]), held[1])
                draft.refused.append(held[0])
                specimens = earlier
                self.say(f"refusing other values of {held[0]}")
            elif score.cost:
                draft.tree, draft.last = draft.tree if earlier else score.tree, score
                return draft
            else:
                draft.tree, draft.solved = self._tidied(draft.tree, score.tree, specimens), draft.solved + 1
            try:
                case = self._counterexample(draft.tree, len(specimens))
                if case is None:
                    return draft
                specimens = [*specimens, Specimen(self.reference, case, bool(self.adapter.fields.section))]
                is_new = specimens[-1].score(draft.tree, self.library)
            except SpecloomError:
                draft.last = Score(UNBUILT, draft.tree)
                return draft
            if is_new.cost == 0 and is_new.tree is draft.tree:  # the fuzzer sees what a specimen cannot
                draft.last = Score(1.0, draft.tree)
                return draft

    def _descend(self, tree: Map, specimen: Specimen, earlier: Sequence[Specimen]) -> Score:
        score, seen = specimen.score(tree, self.library), set[str]()
        given = self._space(tree).flatten(specimen.config)
        while score.cost and not self.expired:
            best, left = score, None
            for candidate in Editor(self.library, self.adapter, score, given).drafts():
                if self.expired or left == 0 or best.cost == 0:
                    break
                if (text := repr(plain(candidate))) in seen:
                    continue
                seen.add(text)
                left = left and left - 1
                tried = specimen.score(candidate, self.library)
                if _helps(tried.cost, score.cost) and tried.cost < best.cost and self._keeps(tried.tree, earlier):
                    best, left = tried, PATIENCE if left is None else left
            if best is score:
                break
            score = best
        return score

    def _tidied(self, before: Map, after: Map, specimens: Sequence[Specimen]) -> Map:
        """Without the edits on the way that proved to be needless."""
        for path in list(differences(before, after)):
            if path[0] != "weights" and path[:2] != ("config", "defaults"):
                with suppress(SpecloomError):
                    undone = self.adapter.fit(edited(after, path, at(before, path, REMOVE)))
                    after = undone if self._keeps(undone, specimens) else after
        return after

    def _keeps(self, tree: Map, specimens: Sequence[Specimen]) -> bool:
        try:
            validate(as_spec(tree))
        except SpecError:
            return False
        scores = (specimen.score(tree, self.library) for specimen in reversed(specimens))
        return all(score.cost == 0 and score.tree is tree for score in scores)

    def _refusal(self, tree: Map, specimen: Specimen) -> tuple[str, Any] | None:
        """An unread key of the case, and the default at which it can be held."""
        given, unread = self._space(tree).flatten(specimen.config), self.adapter.unread(tree)
        defaults = {key: None if unread[key] is UNKNOWN else unread[key] for key in given if key in unread}
        held = [(k, v) for k, v in defaults.items() if given[k] != v and isinstance(v, bool | int | float | str | None)]
        optional = {key for key, domain in self._space(tree).domains.items() if domain.optional}
        held = [(key, value) for key, value in held if key in optional]
        return held[0] if len(held) == 1 and not self.expired else None

    def _counterexample(self, tree: Map, seed: int) -> Case | None:
        fuzzer = Fuzzer(self._space(tree), ["auto"], "")
        report = fuzzer.run(CHECK_EXAMPLES, seed, explain=False)
        if report.failure and not (fuzzer.failing and fuzzer.mismatch):
            raise SpecloomError(report.failure.message)
        if fuzzer.failing and fuzzer.mismatch:
            self.say(f"the fuzzer finds that {fuzzer.mismatch.message[:100]}")
            return fuzzer.shrunk(fuzzer.failing, fuzzer.mismatch, SHRINK_TRIALS)
        return None

    def _space(self, tree: Map) -> Space:
        return Space(as_spec(tree), self.reference, self.model_type)

    def _adopt(self, base: Spec) -> Map:
        tree = edited(base.tree, ("model_type",), self.model_type)
        tree = edited(tree, ("architectures",), [self.reference.model_class.__name__])
        for particular in (("draft",), (*NAMES, "draft"), ("fuzz", "values")):
            tree = edited(tree, particular)
        for path, node in walk(tree["layer"], ("layer",)):  # a group of options under a name could not be edited
            if is_expression(node) and isinstance(named := at(tree, ("config", "derived", node[1:])), Map):
                tree = edited(tree, path, named)
        section = self.adapter.fields.section
        tree = edited(tree, ("config", "section"), section) if section else edited(tree, ("config", "section"))
        if section and "outer.tie_word_embeddings" in self.adapter.fields.by_key:
            tree = edited(tree, ("config", "if_null", "outer.tie_word_embeddings"), "$tie_word_embeddings")
            tree = edited(tree, ("head", "tied"), "$outer.tie_word_embeddings")
        return self.adapter.fit(tree)

    def _key_distance(self, base: Spec) -> tuple[float, int]:
        """Keys that only one side has. Those that the spec would leave unread weigh more."""
        keys = used_keys(base)
        theirs = {self.adapter.spelling(key, base.tree) for key in (*keys, *at(base.tree, ("config", "fixed"), ()))}
        lacking = sum(self.adapter.spelling(key, base.tree) is None for key in keys)
        lacking += 4 * (bool(base.schema.config.rope_by_kind) != self.adapter.rope_by_kind)
        lacking += 4 * (("rope_parameters" in keys) != bool(self.adapter.rope))
        return 0.8 * lacking - len(theirs - {None}), len(repr(plain(base.tree)))

    def _first_specimen(self, trees: Sequence[Map]) -> Specimen:
        """With sizes that differ, so that shapes tell the tensors apart, and all else as the reference defaults it."""
        problem, draw = "no spec's sizes fit its config", random.Random(0)
        for tree in trees:
            space, cases = self._space(tree), []
            for _ in range(12):
                with suppress(Unusable, SpecloomError):
                    cases.append(space.draw(draw.choice, ["auto"], 0).changed(lengths=(1,), dtype="float32"))
            bare = sorted((_sizes_alone(space, case) for case in cases), key=lambda case: _sameness(space, case))
            for case in (*bare[:4], *cases):
                try:
                    return Specimen(self.reference, case, bool(self.adapter.fields.section))
                except Exception as cause:
                    problem = brief(cause)
        raise ReferenceUnavailable(f"{self.reference.name} cannot be built at a small size: {problem}")


def _edits_to_go(cost: float) -> float:
    """A rough count, to weigh against the keys that a spec does not share."""
    return 100 if cost >= UNBUILT else 1 + (cost - MISPLACED) / 3 if cost >= MISPLACED else 1.5 * (cost > 0)


def _helps(new: float, old: float) -> bool:
    """A slightly smaller error may be chance."""
    return int(new) < int(old) or (old < MISPLACED and new % 1 < 0.8 * (old % 1) and int(new) == int(old))


def _sizes_alone(space: Space, case: Case) -> Case:
    needed = {name for domain in space.domains.values() if not domain.optional for name in domain.spellings}
    sizes = {name for domain in space.domains.values() if domain.role == "read" for name in domain.spellings}
    sizes &= {name for name, field in space.fields.by_key.items() if field.declared} | space.fields.spellings.keys()
    values = space.flatten(case.config)
    kept = {k: v for k, v in values.items() if k in needed or "token_id" in k or (k in sizes and type(v) is int)}
    kept |= {key: 0 for key in space.domains if key.endswith("pad_token_id")}
    return case.changed(config=space.assemble(kept))


def _sameness(space: Space, case: Case) -> float:
    """How many of its tensors' sizes coincide."""
    try:
        parameters = space.admit(case.config).decoder.inventory.parameters
    except (Unusable, SpecloomError):
        return float("inf")
    axes = {(axis.name, axis.options, axis.size) for p in parameters for axis in p.axes if p.columns}
    layers = len({p.place.layer for p in parameters}) - 1
    return (
        len(axes)
        - len({size for _, _, size in axes})
        + 0.4 * abs(layers - 2)
        + sum(p.rows.count == 1 for p in parameters if p.columns) / 4
    )
