"""Running one case with images on both sides, and saying whether the tower, the projector or the text differs."""

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from specloom.blocks.stack.decoder import EveryTap
from specloom.engine.jobs import ForwardJob
from specloom.engine.model import Model, engine_of, inputs_of
from specloom.engine.vision.images import Images
from specloom.engine.vision.pixels import TOKEN_TYPES, patches_of
from specloom.errors import ResourceError, SpecloomError
from specloom.parity.bounds import FLOAT32_BOUND, excess, largest_error
from specloom.parity.configs.space import Space
from specloom.parity.fuzz.images.drawing import prompt_of, tower_of
from specloom.parity.fuzz.trial import NOISY, Inconclusive, Mismatch, Trial, nudged, reference_side
from specloom.parity.locate.divergence import bound_within
from specloom.parity.reference import brief, logits_of


class Place(NamedTuple):
    """Where a difference begins."""

    stack: str  # "tower", "projector" or "text"
    layer: int | None = None
    part: str | None = None


class ImageTrial:
    def __init__(self, space: Space, trial: Trial) -> None:
        self._space = space
        self._trial = trial
        config = trial.case.config
        blueprint = tower_of(space, config)
        self.ids, self.inputs = prompt_of(trial.case, blueprint, space.blueprint(config).decoder.vocabulary)
        types = (torch.tensor([self.ids]) == blueprint.prompt.token).long()
        taken = inspect.signature(trial.module.forward).parameters
        self.inputs |= {name: types for name in TOKEN_TYPES if name in taken}
        self._expected = self._logits(trial.module)
        if not self._expected.isfinite().all():
            raise Inconclusive("the reference's logits are not finite")

    def check(self) -> Mismatch | None:
        """Raises Inconclusive where the case cannot tell."""
        for backend in self._trial.case.backends:
            try:
                error = largest_error(self._ours(self._trial.load(self._space.spec, backend)), self._expected)
            except ResourceError:
                raise
            except SpecloomError as fault:
                return Mismatch("load", str(fault).replace(f"{self._trial.folder}/", ""))
            except Exception as fault:
                return Mismatch("crash", brief(fault), backend)
            if error > FLOAT32_BOUND:
                noise = max(
                    largest_error(self._logits(nudged(self._trial.module, seed)), self._expected) for seed in (0, 1)
                )
                if noise > FLOAT32_BOUND / 4 and error < 100 * noise:
                    raise Inconclusive(NOISY)
                return Mismatch("logits", excess(error), backend, error / FLOAT32_BOUND)
        return None

    def locate(self, mismatch: Mismatch) -> Place:
        """No names or orders are matched: a row of ours agrees if any module of the reference has such a row."""
        images = _images_of(self._trial.load(self._space.spec, str(mismatch.backend)))
        images.placed_in([self.ids], self.inputs)  # loads the tower
        tower = images.blueprint.tower
        theirs = self._rows_seen()
        bound = bound_within(mismatch.error * FLOAT32_BOUND)
        encoded = [images.encoder.run(own, EveryTap()) for own in patches_of(self.inputs, tower.patches.options)]
        for tap in encoded[0].taps:
            if not _among(torch.cat([own.taps[tap] for own in encoded]), theirs, bound):
                return Place("tower", tap.layer, tap.part)
        parts = torch.cat([own.rows for own in encoded]).split(tower.width, dim=1)
        return Place("text" if all(_among(rows, theirs, bound) for rows in parts) else "projector")

    def _logits(self, module: Any) -> Tensor:
        with reference_side():
            return logits_of(module, self.ids, **self.inputs).float()

    def _ours(self, model: Model) -> Tensor:
        (placed,) = _images_of(model).placed_in([self.ids], self.inputs)
        job = ForwardJob(list(self.ids), cuts=self._trial.case.cuts(self.ids)).with_given(placed)
        engine_of(model).run([job])
        return job.logits.cpu()

    def _rows_seen(self) -> list[Tensor]:
        seen = []

        def note(owner: Any, given: Sequence[Any], result: Any) -> None:
            for x in (*given, *(result if isinstance(result, tuple | list) else [result])):
                if isinstance(x, Tensor) and x.is_floating_point() and x.dim() > 1:
                    seen.append(x.detach().float().flatten(0, -2).clone())

        hooks = [inner.register_forward_hook(note) for inner in self._trial.module.modules()]
        try:
            self._logits(self._trial.module)
        finally:
            for hook in hooks:
                hook.remove()
        return seen


def _images_of(model: Model) -> Images:
    images = inputs_of(model).images
    assert images, "the case has a tower"
    return images


def _among(ours: Tensor, theirs: Sequence[Tensor], bound: float) -> bool:
    rows = ours.float().cpu()
    alike = [x for x in theirs if x.shape[1] == rows.shape[1]]
    return bool(alike) and bool(
        torch.cdist(rows, torch.cat(alike), p=torch.inf).amin(1).max() <= bound * rows.abs().max()
    )
