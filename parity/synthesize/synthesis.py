"""From a reference to a spec file, and the fuzzer's verdict on that file."""

import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from specloom.errors import RequestError, SpecError
from specloom.parity.configs.cases import Case
from specloom.parity.fuzz.fuzzing import Fuzzer, one_thread
from specloom.parity.reference import Reference, ReferenceUnavailable, quietly
from specloom.parity.reports import Failure, FuzzReport
from specloom.parity.synthesize import SEARCH_SECONDS
from specloom.parity.synthesize.library import SpecLibrary
from specloom.parity.synthesize.search import CandidateSpec, Search
from specloom.parity.synthesize.writing import spec_text


@dataclass(frozen=True)
class Synthesized:
    report: FuzzReport
    base: str  # the spec that it started from
    refused: list[str]  # keys that may have only their defaults, since no way was found to obey them
    assumed: list[str]  # conditions outside which it was not fuzzed
    unmatched: list[str]  # a sentence for each module of the reference that no block was found for


def model_type_of(reference: Reference) -> str:
    return str(reference.sample.get("model_type") or getattr(reference.config_class, "model_type", "") or "custom")


def synthesize_spec(
    reference: Reference,
    target: Path,
    library: SpecLibrary,
    examples: int = 100,
    seconds: float = SEARCH_SECONDS,
    trust_remote_code: bool = False,
    say: Callable[[str], None] = lambda text: None,
) -> Synthesized:
    """Writes `target` whether or not the candidate passes; if not, its comments say where it stands."""
    model_type = model_type_of(reference)
    with quietly(), one_thread(), tempfile.TemporaryDirectory(prefix="specloom-") as folder:
        judge = _CandidateFuzzer(reference, Path(folder, "draft.yaml"), examples, trust_remote_code)
        candidate = Search(reference, model_type, library, seconds, judge.fuzz, say).run()
        report = candidate.report if candidate.report and candidate.passed else judge.explain(candidate)
    notes = _notes(candidate, reference)
    if failure := report.failure:
        message = failure.message.replace(str(judge.path), str(target))
        replay = failure.replay and failure.replay.replace(str(judge.path), str(target))
        report.failure = replace(failure, message=message, spec_lines=[], replay=replay)
        notes += _unfinished(candidate, report.failure)
    _write(target, spec_text(candidate.tree, candidate.base, notes))
    unmatched = [str(module) for module in candidate.unmatched]
    return Synthesized(report, candidate.base.model_type, candidate.refused, candidate.assumed, unmatched)


@dataclass
class _CandidateFuzzer:
    """Writes a candidate to a spec file, and fuzzes that file."""

    reference: Reference
    path: Path
    examples: int
    trust_remote_code: bool
    runs: int = 0  # each has a seed of its own, so that no candidate is judged on the cases that it was edited for

    def fuzz(self, candidate: CandidateSpec, explain: bool = False) -> tuple[FuzzReport, Case | None]:
        try:
            fuzzer = self._fuzzer(candidate)
            seed = self.runs
            self.runs += 1
            return fuzzer.run(self.examples, seed, explain), fuzzer.failing
        except (SpecError, ReferenceUnavailable) as error:
            return self._failed(str(error)), None

    def explain(self, candidate: CandidateSpec) -> FuzzReport:
        """The final report. A case that the candidate is known to get wrong comes first, since it may be rare."""
        if candidate.stopped_by:
            return self._failed(f"the search stopped: {candidate.stopped_by}")
        if candidate.wrong:
            with suppress(SpecError):
                fuzzer = self._fuzzer(candidate)
                report = fuzzer.replay(candidate.wrong.changed(backends=tuple(fuzzer.backends)))
                if report.failure and report.failure.replay:
                    return report
        return self.fuzz(candidate, explain=True)[0]

    def _failed(self, message: str) -> FuzzReport:
        return FuzzReport(model_type_of(self.reference), self.reference.name, Failure(message))

    def _fuzzer(self, candidate: CandidateSpec) -> Fuzzer:
        self.path.write_text(spec_text(candidate.tree, candidate.base, []), encoding="utf-8")
        return Fuzzer.of(self.path, self.reference, None, self.trust_remote_code)


def _notes(candidate: CandidateSpec, reference: Reference) -> list[str]:
    notes = [f"Drafted from {candidate.base.model_type}, against {reference.name}."]
    if candidate.refused:
        notes.append(f"No way was found to obey {', '.join(candidate.refused)}, so other values are refused.")
    return notes


def _unfinished(candidate: CandidateSpec, failure: Failure) -> list[str]:
    unplaced = candidate.last.unplaced if candidate.last else []
    lines = ["", "UNFINISHED: this draft does not pass.", *map(str, candidate.unmatched)]
    lines += replace(failure, replay=None).lines()
    if not unplaced:
        return [*lines, "unplaced tensors: none"]
    return [*lines, "unplaced tensors:", *(f"  {name}" for name in unplaced)]


def _write(target: Path, text: str) -> None:
    staging = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        staging.write_text(text, encoding="utf-8")
        staging.replace(target)
    except OSError as cause:
        staging.unlink(missing_ok=True)
        raise RequestError(f"{target} cannot be written: {cause.strerror}. The draft is:\n{text}") from None
