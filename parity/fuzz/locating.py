"""Where a failing case first differs."""

import torch

from specloom.blocks.stack.decoder import EveryTap
from specloom.engine.model import engine_of
from specloom.parity.bounds import largest_error
from specloom.parity.configs.space import Space
from specloom.parity.fuzz.trial import Trial
from specloom.parity.locate.divergence import Divergence, bound_within, locate_divergence, trace
from specloom.parity.locate.pinpointing import pinpoint


def locate(trial: Trial, space: Space, backend: str) -> Divergence:
    """The first value that differs, in the sequence whose logits differ the most."""
    model = trial.load(space.spec, backend)
    sequences, _ = trial.sequences(model)
    jobs = trial.read(model, sequences, EveryTap())
    worst = max(jobs, key=lambda job: largest_error(job.logits.cpu(), trial.expected(job.sequence.tokens)))
    tokens = worst.sequence.tokens
    blueprint = space.blueprint(trial.case.config)
    theirs = trace(trial.module, tokens, len(blueprint.layers), blueprint.scope.size("hidden_size"))
    if trial.case.dtype != "float32":
        return locate_divergence(theirs, worst.tapped, worst.logits, bound=8 * torch.finfo(model.dtype).eps)
    bound = bound_within(largest_error(worst.logits.cpu(), theirs.logits))
    found = locate_divergence(theirs, worst.tapped, worst.logits, bound)
    if trial.case.ranks > 1:
        model = trial.load(space.spec, backend, whole=True)
    return pinpoint(found, engine_of(model).runner, trial.module, theirs, tokens, bound)
