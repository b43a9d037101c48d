"""Fuzzing another engine, and shrinking each disagreement to the config keys that cause it.

The search first finds a usual config for which the engine agrees. Each example is a set of changes to that config. If
the engine disagrees, the set is cut down until every change in it is needed. Later examples go without those
changes, so one run finds every cause that its examples hold.
"""

import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from specloom.parity.against.engines import OtherEngine
from specloom.parity.against.folders import case_of, staged, write_example, write_expected
from specloom.parity.against.judging import Outcome, judge
from specloom.parity.against.report import AgainstReport, Finding
from specloom.parity.against.variants import Changes, Usual, draws, features, usual_configs, without_one_setting
from specloom.parity.configs.cases import Case
from specloom.parity.configs.space import Space, Unusable
from specloom.parity.fuzz.fuzzing import one_thread
from specloom.parity.fuzz.trial import Inconclusive
from specloom.parity.reference import ReferenceUnavailable, quietly
from specloom.registry.config.scope import ABSENT
from specloom.registry.validate.outline import ROPE_KEYS

USUAL_TRIES = 12  # configs among which one that agrees is sought
USUAL_HANGS = 3  # the most of those that are waited for in vain
SUSPECTS = 2  # keys that are tried alone before the changes are halved


class Search:
    def __init__(self, space: Space, engine: OtherEngine, seed: int = 0, suspects: Counter[str] | None = None) -> None:
        """`suspects` counts the keys that were causes, and may be shared with the searches of other types."""
        self.space = space
        self.engine = engine
        self.seed = seed
        self.hints = engine.hints(space.model_type)
        self._outcomes: dict[str, Outcome | None] = {}
        self._suspects = Counter[str]() if suspects is None else suspects
        self._causes: list[frozenset[str]] = []

    def run(self, examples: int, tries: int = USUAL_TRIES) -> AgainstReport:
        """The usual config is the first of `examples`. It is sought among `tries` configs."""
        report = AgainstReport(self.space.model_type, self.engine.name, self.seed)
        with quietly(), one_thread():
            usual = self._find_usual(report, tries)
            if usual is None:
                return report
            spare = islice(draws(self.space, examples, self.seed), 1, None)
            while report.agreed < examples and (drawn := next(spare, None)):
                self._try_example(usual, usual.changes_to(drawn), report)
        return report

    def replay(self, case: Case) -> AgainstReport:
        report = AgainstReport(self.space.model_type, self.engine.name, case.seed)
        with quietly():
            outcome = self.outcome(case)
        if outcome is None:
            raise ReferenceUnavailable(f"{self.space.reference.name} cannot run that case.")
        if outcome.verdict:
            report.findings.append(Finding(outcome.verdict, outcome.message, {}, case.config))
        else:
            self._count(outcome, report)
        return report

    def reproduce(self, case: Case, folder: Path) -> None:
        """Writes the checkpoint, its input, the expected values, and what the engine makes of them."""
        with quietly(), staged(folder) as staging:
            trial, tokens = write_example(self.space, case, staging, self.hints.get("class"))
            write_expected(self.space, trial, tokens)
            judge(self.engine, trial, tokens)
            (staging / "case.json").write_text(case.to_json())

    def outcome(self, case: Case) -> Outcome | None:
        """None if the reference cannot run the case."""
        key = case.to_json()
        if key not in self._outcomes:
            self._outcomes[key] = None
            with tempfile.TemporaryDirectory(prefix="specloom-") as parent, suppress(Inconclusive):
                folder = Path(parent, "tiny")  # a converter may copy the name into its file
                folder.mkdir()
                self._outcomes[key] = judge(
                    self.engine, *write_example(self.space, case, folder, self.hints.get("class"))
                )
        return self._outcomes[key]

    def _find_usual(self, report: AgainstReport, tries: int) -> Usual | None:
        failures = []
        for usual in usual_configs(self.space, self.hints):
            config = usual.config({})
            outcome = self.outcome(case_of(config, self.seed))
            if outcome and outcome.verdict:
                failures.append((usual, Finding(outcome.verdict, outcome.message, {}, config)))
            elif outcome:
                report.usual = config
                self._count(outcome, report)
                for failed, _ in failures[:1]:  # its sizes are a cause that later examples may not hold
                    changes = {key: value for key, value in failed.values.items() if value != usual.values[key]}
                    self._explain(usual, changes, report)
                return usual
            if len(failures) == tries or sum(found.verdict == "hangs" for _, found in failures) == USUAL_HANGS:
                break
        if not failures:
            raise ReferenceUnavailable(f"{self.space.reference.name} cannot be built at a small size.")
        # Wrong logits say more than a refusal, which may only be of some size.
        report.findings.append(min((finding for _, finding in failures), key=lambda found: found.verdict != "differs"))
        return None

    def _try_example(self, usual: Usual, changes: Changes, report: AgainstReport) -> None:
        while changes := self._without_causes(changes):
            outcome = self._outcome_of(usual, changes)
            if outcome and not outcome.verdict:
                self._count(outcome, report)
                return
            if not outcome or not self._explain(usual, changes, report):
                return

    def _explain(self, usual: Usual, changes: Changes, report: AgainstReport) -> bool:
        """Adds a finding, unless the disagreement goes away with other weights, as a near-tie in a router does."""

        def fails(fewer: Changes) -> bool:
            outcome = self._outcome_of(usual, fewer)
            return bool(outcome and outcome.verdict)

        if not fails(changes):
            return False
        likeliest = [{key: changes[key]} for key, _ in self._suspects.most_common() if key in changes]
        changes = _shrunk(next(filter(fails, likeliest[:SUSPECTS]), changes), fails)
        config = usual.config(changes)
        outcome = self.outcome(case_of(config, self.seed))
        assert outcome and outcome.verdict
        verdict = outcome.verdict
        if verdict == "differs" and self._is_lost(usual, changes, outcome):
            verdict = "is lost in the file"
        elif verdict == "differs":
            others = (self.outcome(case_of(config, self.seed + reseed)) for reseed in (1, 2))
            if not any(other and other.verdict for other in others):
                return False
        self._causes.append(features(changes))
        self._suspects.update(changes.keys())
        report.findings.append(Finding(verdict, outcome.message, self._as_written(changes, config), config))
        return True

    def _is_lost(self, usual: Usual, changes: Changes, outcome: Outcome) -> bool:
        """Whether a config that agrees gives the very same file, so that no reader could tell the two apart."""
        neighbours = (self._outcome_of(usual, fewer) for fewer in _one_fewer(changes))
        return bool(outcome.file) and any(other and other.file == outcome.file for other in neighbours)

    def _outcome_of(self, usual: Usual, changes: Changes) -> Outcome | None:
        try:
            return self.outcome(case_of(usual.config(changes), self.seed))
        except Unusable:
            return None

    def _without_causes(self, changes: Changes) -> Changes:
        for cause in self._causes:
            if cause <= features(changes):
                changes = {key: value for key, value in changes.items() if not cause & features({key: value})}
        return changes

    def _as_written(self, changes: Changes, config: dict[str, Any]) -> dict[str, Any]:
        written = self.space.flatten(config)
        names = {key: key if key in ROPE_KEYS else self.space.domains[key].spellings[0] for key in changes}
        return {name: "left out" if changes[key] is ABSENT else written[name] for key, name in names.items()}

    @staticmethod
    def _count(outcome: Outcome, report: AgainstReport) -> None:
        report.agreed += 1
        report.rounded += outcome.rounded


def _shrunk(changes: Changes, fails: Callable[[Changes], bool]) -> Changes:
    """Halving finds a single cause in few runs. What is then left is tried without each of its parts."""
    while len(changes) > 2:
        items = list(changes.items())
        halves = (dict(items[len(items) // 2 :]), dict(items[: len(items) // 2]))
        half = next(filter(fails, halves), None)
        if half is None:
            break
        changes = half
    before = None
    while changes != before:
        before = changes
        for key in before:
            fewer = {name: value for name, value in changes.items() if name != key}
            if fails(fewer):
                changes = fewer
    while (simpler := next(filter(fails, _one_fewer(changes)), None)) is not None:
        changes = simpler
    return changes


def _one_fewer(changes: Changes) -> Iterator[Changes]:
    for key, value in changes.items():
        yield {name: other for name, other in changes.items() if name != key}
        yield from (changes | {key: smaller} for smaller in without_one_setting(value))
