"""From a reference to a spec file, and the fuzzer's verdict on that file."""

import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from specloom.errors import RequestError, SpecError
from specloom.parity.draft.library import Library
from specloom.parity.draft.search import Draft, Search
from specloom.parity.draft.writing import spec_text
from specloom.parity.fuzzing import Fuzzer, one_thread
from specloom.parity.reference import Reference, quietly
from specloom.parity.reports import Failure, FuzzReport

SEARCH_SECONDS = 75


@dataclass(frozen=True)
class Drafted:
    report: FuzzReport
    base: str  # the spec that it started from
    refused: list[str]  # keys that it holds to their defaults, having found no way to obey them


def model_type_of(reference: Reference) -> str:
    return str(reference.sample.get("model_type") or getattr(reference.config_class, "model_type", "") or "custom")


def draft_spec(
    reference: Reference,
    target: Path,
    library: Library,
    examples: int = 100,
    seconds: float = SEARCH_SECONDS,
    trust_remote_code: bool = False,
    say: Callable[[str], None] = lambda text: None,
) -> Drafted:
    """Writes `target` whether or not the draft passes; if not, its comments say where it stands."""
    model_type = model_type_of(reference)
    with quietly(), one_thread():
        draft = Search(reference, model_type, library, seconds, say).run()
    notes = [f"Drafted from {draft.base.model_type}, against {reference.name}."]
    notes += [f"No way was found to obey {', '.join(draft.refused)}, so other values are refused."] * bool(
        draft.refused
    )
    say("fuzzing the draft")
    with tempfile.TemporaryDirectory(prefix="specloom-") as folder:
        path = Path(folder, "draft.yaml")
        path.write_text(spec_text(draft.tree, draft.base, notes), encoding="utf-8")
        report = _verdict(path, reference, model_type, examples, trust_remote_code)
        if failure := report.failure:
            replay = failure.replay and failure.replay.replace(str(path), str(target))
            report.failure = replace(
                failure, message=failure.message.replace(str(path), str(target)), spec_lines=[], replay=replay
            )
            notes += _unfinished(draft, report.failure)
    _write(target, spec_text(draft.tree, draft.base, notes))
    return Drafted(report, draft.base.model_type, draft.refused)


def _verdict(path: Path, reference: Reference, model_type: str, examples: int, trust: bool) -> FuzzReport:
    try:
        return Fuzzer.of(path, reference, None, trust).run(examples, seed=0)
    except SpecError as error:
        return FuzzReport(model_type, reference.name, Failure(str(error)))


def _unfinished(draft: Draft, failure: Failure) -> list[str]:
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
