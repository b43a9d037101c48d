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
from specloom.parity.reference import Reference, quietly
from specloom.parity.reports import Failure, FuzzReport
from specloom.parity.synthesize import SEARCH_SECONDS
from specloom.parity.synthesize.library import SpecLibrary
from specloom.parity.synthesize.search import Search, SpecDraft
from specloom.parity.synthesize.writing import spec_text


@dataclass(frozen=True)
class Drafted:
    report: FuzzReport
    base: str  # the spec that it started from
    refused: list[str]  # keys that it holds to their defaults, having found no way to obey them
    assumed: list[str]  # conditions outside which it was not fuzzed


def model_type_of(reference: Reference) -> str:
    return str(reference.sample.get("model_type") or getattr(reference.config_class, "model_type", "") or "custom")


def draft_spec(
    reference: Reference,
    target: Path,
    library: SpecLibrary,
    examples: int = 100,
    seconds: float = SEARCH_SECONDS,
    trust_remote_code: bool = False,
    say: Callable[[str], None] = lambda text: None,
) -> Drafted:
    """Writes `target` whether or not the draft passes; if not, its comments say where it stands."""
    model_type = model_type_of(reference)
    with quietly(), one_thread(), tempfile.TemporaryDirectory(prefix="specloom-") as folder:
        court = _Court(reference, Path(folder, "draft.yaml"), examples, trust_remote_code)
        draft = Search(reference, model_type, library, seconds, court.fuzz, say).run()
        report = draft.report if draft.report and draft.passed else court.explain(draft)
    notes = _notes(draft, reference)
    if failure := report.failure:
        message, replay = (
            text and text.replace(str(court.path), str(target)) for text in (failure.message, failure.replay)
        )
        report.failure = replace(failure, message=message or "", spec_lines=[], replay=replay)
        notes += _unfinished(draft, report.failure)
    _write(target, spec_text(draft.tree, draft.base, notes))
    return Drafted(report, draft.base.model_type, draft.refused, draft.assumed)


@dataclass
class _Court:
    """Fuzzes drafts as the files that they would be."""

    reference: Reference
    path: Path
    examples: int
    trust_remote_code: bool
    runs: int = 0  # each has a seed of its own, so that no draft is judged on the cases that it was edited for

    def fuzz(self, draft: SpecDraft, explain: bool = False) -> tuple[FuzzReport, Case | None]:
        try:
            fuzzer = self._fuzzer(draft)
            self.runs = self.runs + 1
            return fuzzer.run(self.examples, self.runs - 1, explain), fuzzer.failing
        except SpecError as error:
            return FuzzReport(model_type_of(self.reference), self.reference.name, Failure(str(error))), None

    def explain(self, draft: SpecDraft) -> FuzzReport:
        """A case that it is known to get wrong fails it, however rarely the fuzzer would draw one."""
        with suppress(SpecError):
            fuzzer = self._fuzzer(draft)
            report = draft.wrong and fuzzer.replay(draft.wrong.changed(backends=tuple(fuzzer.backends)))
            if report and report.failure and report.failure.replay:
                return report
        return self.fuzz(draft, explain=True)[0]

    def _fuzzer(self, draft: SpecDraft) -> Fuzzer:
        self.path.write_text(spec_text(draft.tree, draft.base, []), encoding="utf-8")
        return Fuzzer.of(self.path, self.reference, None, self.trust_remote_code)


def _notes(draft: SpecDraft, reference: Reference) -> list[str]:
    refusal = f"No way was found to obey {', '.join(draft.refused)}, so other values are refused."
    return [f"Drafted from {draft.base.model_type}, against {reference.name}.", *[refusal] * bool(draft.refused)]


def _unfinished(draft: SpecDraft, failure: Failure) -> list[str]:
    unplaced = draft.last.unplaced if draft.last else []
    lines = ["", "UNFINISHED: this draft does not pass.", *replace(failure, replay=None).lines()]
    return [*lines, "unplaced tensors:" + " none" * (not unplaced), *(f"  {name}" for name in unplaced)]


def _write(target: Path, text: str) -> None:
    staging = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        staging.write_text(text, encoding="utf-8")
        staging.replace(target)
    except OSError as cause:
        staging.unlink(missing_ok=True)
        raise RequestError(f"{target} cannot be written: {cause.strerror}. The draft is:\n{text}") from None
