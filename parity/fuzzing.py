"""Random configs against the reference."""

import os
import shlex
import shutil
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from specloom.blocks.decoder import EveryTap
from specloom.engine.placement import choose_backend
from specloom.engine.ranks.team import keeping_followers
from specloom.engine.settings import Settings
from specloom.errors import RequestError
from specloom.kernels.cpu import instruction_sets
from specloom.parity.bounds import largest_error
from specloom.parity.cases import Case
from specloom.parity.defaults import wrong_defaults
from specloom.parity.divergence import lines_behind, locate_divergence, quoted, trace
from specloom.parity.examples import choice_strings, picker
from specloom.parity.reference import ReferenceUnavailable, find_reference, quietly
from specloom.parity.reports import Failure, FuzzReport
from specloom.parity.shrinking import shrink
from specloom.parity.space import Space, Unusable
from specloom.parity.trial import Mismatch, SetAside, Trial, run_case, trial_of
from specloom.parity.workers import in_order, worker_count
from specloom.registry.outline import ROPE_KEYS
from specloom.registry.spec import SpecLike, load_spec
from specloom.registry.validation import validate

HOPELESS = 20  # examples set aside, before any was compared
_CANNOT_RUN = ("the reference cannot run it", "the reference refuses it")


def fuzz(
    spec: str | os.PathLike[str],
    reference: Any = None,
    examples: int = 100,
    seed: int = 0,
    *,
    backend: str | None = None,
    trust_remote_code: bool = False,
    tensor_parallel: int = 1,
) -> FuzzReport:
    """Compare `spec`, a model type or a file, with its reference on tiny random models.

    `reference` is a model class, a live module, a folder or a hub id; left out, it is the class
    that transformers has for the type. Each example runs on `backend`, or on all that the CPU has,
    split over `tensor_parallel` ranks.
    """
    return Fuzzer.of(spec, reference, backend, trust_remote_code, tensor_parallel).run(examples, seed)


@contextmanager
def one_thread() -> Iterator[None]:
    """Test models are so small that a second thread only waits."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@dataclass
class Fuzzer:
    space: Space
    backends: Sequence[str]
    command: str  # the command line that fuzzes the same spec against the same reference
    failing: Case | None = None  # of the last run
    mismatch: Mismatch | None = None

    @staticmethod
    def of(
        target: SpecLike, reference: Any = None, backend: str | None = None, trust: bool = False, ranks: int = 1
    ) -> "Fuzzer":
        ranks = Settings(tensor_parallel=ranks).tensor_parallel
        spec = load_spec(target)
        validate(spec)
        backends = [backend] if backend else ["reference", *["cpu"] * bool(instruction_sets())]
        backends = [choose_backend(name, torch.device("cpu")).name for name in backends]
        named = isinstance(target, str) and target in spec.schema.model_type
        model_type = str(target) if named else spec.model_type
        with quietly():
            found = find_reference(reference, model_type, trust)
            space = Space(spec, found, model_type, ranks)
        words = ["specloom", "fuzz", model_type if named else str(spec.path)]
        words += (["--reference", found.argument] if found.argument else []) + ["--trust-remote-code"] * trust
        if reference is not None and not found.argument:
            words += ["--reference", f"{found.model_class.__module__}:{found.model_class.__qualname__}"]
        return Fuzzer(space, backends, shlex.join(map(str, words)))

    def run(self, examples: int, seed: int, explain: bool = True) -> FuzzReport:
        """Without `explain`, a failure is reported as found."""
        for name, value, least in (("examples", examples, 1), ("seed", seed, 0)):
            if type(value) is not int or value < least:
                raise RequestError(f"{name} must be a whole number from {least}, not {value!r}.")
        space, self.failing = self.space, None
        report = FuzzReport(space.model_type, space.reference.name, seed=seed, backends=list(self.backends))
        if wrong := list(wrong_defaults(space)):
            lines = sorted({quoted(where) for _, where in wrong if where})
            report.failure = Failure(
                "\n  ".join(message for message, _ in wrong), spec_lines=lines, replay=self.command
            )
            return report
        seen: dict[str, set[str]] = defaultdict(set)
        aside: Counter[str] = Counter()

        workers = worker_count(examples) if space.ranks == 1 else 1  # a fork cannot talk to this one's followers
        outcomes = in_order(partial(self._attempt, seed), choice_strings(examples, seed), workers)
        with quietly(), one_thread(), keeping_followers():
            with closing(outcomes):
                for outcome in outcomes:
                    if isinstance(outcome, str):
                        aside[outcome.partition(":")[0]] += 1
                        report.set_aside_examples.setdefault(outcome.partition(":")[0], outcome)
                    elif outcome[1]:
                        self.failing, self.mismatch = outcome
                    else:
                        report.compared += 1
                        self._note_values(outcome[0], seen)
                    if (
                        self.failing
                        or report.compared == examples
                        or (not report.compared and aside.total() > HOPELESS)
                    ):
                        break
            if (case := self.failing) and (mismatch := self.mismatch):
                found = Failure(mismatch.message, mismatch.backend, config=case.config)
                report.failure = self._explain(self._shrunk(case, mismatch)) if explain else found
        report.set_aside, report.fields = dict(aside), self._statuses(seen)
        if report.passed and not report.compared:
            commonest = report.set_aside_examples[aside.most_common(1)[0][0]]
            if commonest.startswith(_CANNOT_RUN):
                raise ReferenceUnavailable(f"{report.reference} cannot be built at a small size: {commonest}")
            report.failure = Failure("every example was set aside, so nothing was compared")
        return report

    def _attempt(self, seed: int, choices: bytes) -> tuple[Case, Mismatch | None] | str:
        """A case and its result, or why it was set aside."""
        try:
            case = self.space.draw(picker(choices), self.backends, seed)
            return case, run_case(self.space.spec, self.space.reference, case)
        except (Unusable, SetAside) as why:
            return str(why)

    def replay(self, case: Case) -> FuzzReport:
        space = self.space
        report = FuzzReport(space.model_type, space.reference.name, seed=case.seed, backends=list(case.backends))
        with quietly(), keeping_followers():
            try:
                if run_case(space.spec, space.reference, case):
                    report.failure = self._explain(case)
                report.compared = int(report.passed)
            except SetAside as why:
                report.failure = Failure(f"nothing was compared: {why}")
        return report

    def save(self, folder: Path) -> None:
        """Write the failing case as a checkpoint. The folder appears whole or not at all."""
        assert self.failing
        folder.parent.mkdir(parents=True, exist_ok=True)
        staging = Path(tempfile.mkdtemp(prefix=f".{folder.name}-", dir=folder.parent))
        try:
            with quietly():
                Trial(self.space.reference, self.failing, staging)
            (staging / "case.json").write_text(self.failing.to_json())
            shutil.copymode(folder.parent, staging)
            staging.rename(folder)
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    def _shrunk(self, case: Case, like: Mismatch) -> Case:
        def fails(simpler: Case) -> bool:
            with suppress(SetAside):
                found = run_case(self.space.spec, self.space.reference, simpler)
                # A simpler case must fail clearly, and not drift to the edge of the bound.
                return found is not None and found.kind == like.kind and found.error >= min(like.error, 3)
            return False

        return shrink(self.space, case, fails)

    def _explain(self, case: Case) -> Failure:
        space, self.failing = self.space, case
        with trial_of(space.reference, case) as trial:
            mismatch = trial.check(space.spec)
            assert mismatch, "a case is a function of its seed"
            given = space.flatten(case.config)
            unread = [key for key, domain in space.domains.items() if domain.role == "unread" and key in given]
            unread += [key for key in ROPE_KEYS if key in given and not space.rope_keys]
            replay = f"{self.command} --replay {shlex.quote(case.to_json())}"
            failure = Failure(mismatch.message, mismatch.backend, config=case.config, replay=replay)
            failure = replace(failure, unread=[key for key in unread if self._matters(case, key)])
            if mismatch.kind != "logits" or mismatch.backend is None:
                return failure
            model = trial.load(space.spec, mismatch.backend)
            sequences, _ = trial.sequences(model)
            jobs = trial.read(model, sequences, EveryTap())
            worst = max(jobs, key=lambda job: largest_error(job.logits.cpu(), trial.expected(job.sequence.tokens)))
            blueprint = space.blueprint(case.config)
            theirs = trace(
                trial.module, worst.sequence.tokens, len(blueprint.layers), blueprint.scope.size("hidden_size")
            )
            bound = {"bound": 8 * torch.finfo(model.dtype).eps} if case.dtype != "float32" else {}
            found = locate_divergence(theirs, worst.tapped, worst.logits, **bound)
        return replace(
            failure, layer=found.layer, part=found.part, errors=found.errors, spec_lines=lines_behind(blueprint, found)
        )

    def _matters(self, case: Case, key: str) -> bool:
        """Whether the reference's result changes when `key` is left out, or has another value."""
        space, values = self.space, self.space.flatten(case.config)
        others = [{k: v for k, v in values.items() if k != key}]
        others += [{**values, key: value} for value in (space.domains[key].values[:2] if key in space.domains else ())]
        results = []
        for changed in (values, *others):
            with suppress(SetAside), trial_of(space.reference, case.changed(config=space.assemble(changed))) as trial:
                results.append(trial.expected(case.prompts(20)[0]))
        return any(not torch.equal(other, results[0]) for other in results[1:])

    def _note_values(self, case: Case, seen: dict[str, set[str]]) -> None:
        space = self.space
        given, read = space.flatten(case.config), space.blueprint(case.config).scope.values
        for key in (*space.domains, *space.rope_keys):
            if key in read:
                seen[key].add(repr(read[key]))
            elif key in given and space.domains[key].role == "unread" if key in space.domains else False:
                seen[key] |= {repr(given[key]), repr(space.fields.by_key[key].default)}

    def _statuses(self, seen: dict[str, set[str]]) -> dict[str, str]:
        roles = {key: domain.role for key, domain in self.space.domains.items()} | dict.fromkeys(
            self.space.rope_keys, "read"
        )
        when_varied = {"read": "exercised", "unread": "inert"}
        return {
            key: "refused" if role == "fixed" else when_varied[role] if len(seen[key]) > 1 else "unvaried"
            for key, role in sorted(roles.items())
        }
