"""The examples with images that follow those of the text model."""

import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from typing import Any

from specloom.parity.configs.cases import Case
from specloom.parity.configs.space import Space, Unusable
from specloom.parity.fuzz.campaign import MAX_SET_ASIDE_AT_START, ROUNDING_ALLOWANCE, ROUNDING_FRACTION
from specloom.parity.fuzz.examples import choice_strings, picker
from specloom.parity.fuzz.images.drawing import draw_case
from specloom.parity.fuzz.images.trial import ImageTrial, Place
from specloom.parity.fuzz.trial import NOISY, Inconclusive, Mismatch, trial_of
from specloom.parity.fuzz.workers import in_order, worker_count
from specloom.parity.locate.divergence import quoted
from specloom.parity.reports import Failure, FuzzReport
from specloom.registry.language.tree import Map, walk

# The keys of `vision` that describe each place.
_SECTIONS = {
    "embedding": ("patches",),
    "output": ("norm", "layer"),
    "final_norm": ("norm", "final_norm"),
    "projector": ("reads", "projector", "added"),
    "text": ("prompt",),
}

Result = tuple[Case, Mismatch | None] | tuple[str, str]  # or why it was set aside, and a detail


class ImageCampaign:
    def __init__(self, space: Space, backends: Sequence[str], command: str) -> None:
        self.failing: Case | None = None
        self._space = space
        self._backends = backends
        self._command = command

    def run(self, examples: int, seed: int, report: FuzzReport) -> None:
        """It stops at the first difference."""
        set_aside = Counter[str]()

        def attempt(choices: bytes) -> Result:
            try:
                case = draw_case(self._space, picker(choices), self._backends, seed, Counter())
                return case, self.compare(case)
            except (Unusable, Inconclusive) as why:
                return why.reason, str(why)

        with closing(in_order(attempt, choice_strings(examples, seed), worker_count(examples))) as results:
            for first, second in results:
                if isinstance(first, str):
                    set_aside[first] += 1
                    report.set_aside[f"{first}, with images"] = set_aside[first]
                    report.set_aside_examples.setdefault(f"{first}, with images", f"with images, {second}")
                elif isinstance(second, Mismatch):
                    report.failure = self.explain(self._shrunk(first, second))
                    return
                else:
                    report.with_images += 1
                if report.with_images == examples or (
                    not report.with_images and set_aside.total() > MAX_SET_ASIDE_AT_START
                ):
                    break
        if report.with_images < examples or set_aside[NOISY] > ROUNDING_ALLOWANCE + ROUNDING_FRACTION * examples:
            message = f"{report.with_images} examples with images were compared, and {set_aside.total()} were set aside"
            report.failure = Failure(message, replay=self._command)

    def compare(self, case: Case) -> Mismatch | None:
        with trial_of(self._space.reference, case) as trial:
            return ImageTrial(self._space, trial).check()

    def explain(self, case: Case) -> Failure:
        self.failing = case
        with trial_of(self._space.reference, case) as trial:
            own = ImageTrial(self._space, trial)
            mismatch = own.check()
            assert mismatch, "a case is a function of its seed"
            place = own.locate(mismatch) if mismatch.kind == "logits" else None
        replay = f"{self._command} --replay {shlex.quote(case.to_json())}"
        found: dict[str, Any] = place._asdict() | {"spec_lines": self._lines(place)} if place else {}
        return Failure(mismatch.message, mismatch.backend, config=case.config, replay=replay, **found)

    def _shrunk(self, case: Case, like: Mismatch) -> Case:
        for change in _simplifications(case):
            with suppress(Inconclusive):
                found = self.compare(case.changed(**change))
                if found and found.kind == like.kind:
                    case = case.changed(**change)
        return case

    def _lines(self, place: Place) -> list[str]:
        assert self._space.spec.vision
        nodes = self._space.spec.vision.only(_SECTIONS[place.part or place.stack])
        places = {where for _, node in walk(nodes) if isinstance(node, Map) for where in node.where.values()}
        return [quoted(where) for where in sorted(places)]


def _simplifications(case: Case) -> Iterator[dict[str, object]]:
    yield {"images": case.images[:1]}
    yield {"decoded": 0, "batch_tokens": 512, "layout": "saved"}
    yield {"backends": case.backends[:1]}
