"""Random configs against the reference."""

import os
import shlex
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from specloom.arguments import public
from specloom.engine.execute.placement import choose_backend
from specloom.engine.load.options import LoadOptions
from specloom.engine.parallel.followers import keeping_followers
from specloom.errors import RequestError
from specloom.kernels.cpu import instruction_sets
from specloom.parity.configs.cases import Case
from specloom.parity.configs.defaults import wrong_defaults
from specloom.parity.configs.space import REFERENCE_REFUSES, Space
from specloom.parity.fuzz.campaign import Campaign
from specloom.parity.fuzz.coverage import add_coverage, unproved_lines
from specloom.parity.fuzz.images.campaign import ImageCampaign
from specloom.parity.fuzz.images.drawing import takes_images
from specloom.parity.fuzz.locating import locate
from specloom.parity.fuzz.shrinking import shrink
from specloom.parity.fuzz.trial import Inconclusive, KeptTrials, Mismatch, RunCase, Trial, run_case, trial_of
from specloom.parity.locate.divergence import quoted, spec_lines_of
from specloom.parity.reference import CANNOT_RUN, ReferenceUnavailable, find_reference, quietly
from specloom.parity.reports import Failure, FuzzReport
from specloom.registry.spec import SpecLike, load_spec
from specloom.registry.validate.outline import ROPE_KEYS
from specloom.registry.validate.validation import validate


@public
def fuzz(
    spec: str | os.PathLike[str],
    reference: Any = None,
    examples: int = 100,
    seed: int = 0,
    *,
    backend: str | None = None,
    trust_remote_code: bool = False,
    tensor_parallel: int = 1,
    gradients: bool = False,
) -> FuzzReport:
    """Compare `spec`, a model type or a file, with its reference on tiny random models.

    `reference` is a model class, a live module, a folder or a hub id; left out, it is the class
    that transformers has for the type. Each example runs on `backend`, or on all that the CPU has,
    split over `tensor_parallel` ranks. `examples` is a minimum: more are made until every branch
    of the spec has been exercised. With `gradients`, the trainable module's loss and gradients are
    compared, in place of the engine's logits.
    """
    return Fuzzer.of(spec, reference, backend, trust_remote_code, tensor_parallel, gradients).run(examples, seed)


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
    campaign: Campaign | None = None
    kept: KeptTrials | None = None  # shared by runs on specs that are nearly the same
    other_check: RunCase | None = None  # in place of comparing logits

    @property
    def run_case(self) -> RunCase:
        return self.other_check or run_case

    @staticmethod
    def of(
        target: SpecLike,
        reference: Any = None,
        backend: str | None = None,
        trust: bool = False,
        ranks: int = 1,
        gradients: bool = False,
    ) -> "Fuzzer":
        ranks = LoadOptions(tensor_parallel=ranks).tensor_parallel
        if gradients and (backend or ranks > 1):
            raise RequestError("gradients takes neither a backend nor tensor_parallel.")
        spec = load_spec(target)
        validate(spec)
        backends = [backend or "reference"]
        if not backend and instruction_sets():
            backends.append("cpu")
        backends = [choose_backend(name, torch.device("cpu")).name for name in backends]
        named = isinstance(target, str) and target in spec.schema.model_type
        model_type = str(target) if named else spec.model_type
        with quietly():
            found = find_reference(reference, model_type, trust, encoder=not spec.has_head)
            space = Space(spec, found, model_type, ranks)
        words = ["specloom", "fuzz", model_type if named else str(spec.path)]
        if found.argument:
            words += ["--reference", found.argument]
        if trust:
            words.append("--trust-remote-code")
        if reference is not None and not found.argument:
            words += ["--reference", f"{found.model_class.__module__}:{found.model_class.__qualname__}"]
        if gradients:
            from specloom.parity.fuzz.gradients import BACKEND, run_gradient_case

            return Fuzzer(
                space, [BACKEND], shlex.join(map(str, [*words, "--gradients"])), other_check=run_gradient_case
            )
        return Fuzzer(space, backends, shlex.join(map(str, words)))

    def run(self, examples: int, seed: int, explain: bool = True) -> FuzzReport:
        """With `explain`, a failing case is shrunk, and the first value that differs is located.

        If the text model passes, so many further examples then have a vision tower and images, where there is one.
        """
        for name, value, least in (("examples", examples, 1), ("seed", seed, 0)):
            if type(value) is not int or value < least:
                raise RequestError(f"{name} must be a whole number from {least}, not {value!r}.")
        space = self.space
        self.failing = None
        report = FuzzReport(space.model_type, space.reference.name, seed=seed, backends=list(self.backends))
        wrong = list(wrong_defaults(space))
        if wrong:
            message = "\n  ".join(message for message, _ in wrong)
            lines = sorted({quoted(where) for _, where in wrong if where})
            report.failure = Failure(message, spec_lines=lines, replay=self.command)
            return report
        campaign = Campaign(space, self.backends, seed, self.kept, self.other_check)
        self.campaign = campaign
        with quietly(), one_thread(), keeping_followers():
            campaign.run(examples)
            case = campaign.failing
            mismatch = campaign.mismatch
            if case and mismatch:
                self.failing = case
                self.mismatch = mismatch
                if explain:
                    report.failure = self._explain(self._shrunk(case, mismatch))
                else:
                    report.failure = Failure(mismatch.message, mismatch.backend, config=case.config)
            add_coverage(report, campaign)
        if report.passed and not report.compared:
            reason = campaign.set_aside.most_common(1)[0][0]
            if reason in (CANNOT_RUN, REFERENCE_REFUSES):
                detail = campaign.first_set_aside[reason]
                raise ReferenceUnavailable(f"{report.reference} cannot be built at a small size: {detail}")
        if report.passed and (shortfall := campaign.shortfall(examples)):
            report.failure = Failure(shortfall, spec_lines=unproved_lines(campaign), replay=self.command)
        if report.passed and explain and not self.other_check and takes_images(space):
            images = ImageCampaign(space, self.backends, self.command)
            with quietly(), one_thread():
                images.run(examples, seed, report)
            self.failing = images.failing
        return report

    def replay(self, case: Case) -> FuzzReport:
        space = self.space
        report = FuzzReport(space.model_type, space.reference.name, seed=case.seed, backends=list(case.backends))
        with quietly(), keeping_followers():
            try:
                if case.images and not takes_images(space):
                    raise RequestError(f"this case has images, and {space.model_type} has no vision tower to fuzz.")
                images = ImageCampaign(space, case.backends, self.command)
                if case.images and images.compare(case):
                    report.failure = images.explain(case)
                    self.failing = case
                elif not case.images and self.run_case(space.spec, space.reference, case):
                    report.failure = self._explain(case)
                report.compared = int(report.passed)
            except Inconclusive as why:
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
            with suppress(Inconclusive):
                found = self.run_case(self.space.spec, self.space.reference, simpler)
                # A simpler case must fail clearly, and not drift to the edge of the bound.
                return found is not None and found.kind == like.kind and found.error >= min(like.error, 3)
            return False

        return shrink(self.space, case, fails)

    def _explain(self, case: Case) -> Failure:
        space = self.space
        self.failing = case
        with trial_of(space.reference, case) as trial:
            mismatch = self.run_case(space.spec, space.reference, case)
            assert mismatch, "a case is a function of its seed"
            given = space.flatten(case.config)
            unread = [key for key, domain in space.domains.items() if domain.role == "unread" and key in given]
            unread += [key for key in ROPE_KEYS if key in given and not space.rope_keys]
            replay = f"{self.command} --replay {shlex.quote(case.to_json())}"
            failure = Failure(mismatch.message, mismatch.backend, config=case.config, replay=replay)
            failure = replace(failure, unread=[key for key in unread if self._matters(case, key)])
            if mismatch.kind != "logits" or mismatch.backend is None:
                return failure
            found = locate(trial, space, mismatch.backend)
        lines = spec_lines_of(space.blueprint(case.config), found)
        return replace(failure, **vars(found), spec_lines=lines)

    def _matters(self, case: Case, key: str) -> bool:
        """Whether the reference's result changes when `key` is left out, or has another value."""
        space = self.space
        values = self.space.flatten(case.config)
        others = [{k: v for k, v in values.items() if k != key}]
        if key in space.domains:
            others += [{**values, key: value} for value in space.domains[key].values[:2]]
        results = []
        for changed in (values, *others):
            with (
                suppress(Inconclusive),
                trial_of(space.reference, case.changed(config=space.assemble(changed))) as trial,
            ):
                results.append(trial.expected(case.prompts(20)[0]))
        return any(not torch.equal(other, results[0]) for other in results[1:])
