"""Comparing the trainable module's loss and every gradient with the reference's."""

import copy
import random
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from specloom.errors import SpecloomError
from specloom.parity.bounds import FLOAT32_BOUND, GRADIENT_BOUND, GRADIENT_FLOOR, ROUTER_TIE
from specloom.parity.configs.cases import Case
from specloom.parity.fuzz.routing import closest_choices
from specloom.parity.fuzz.trial import NOISY, NUDGES, ROUTER_NEAR_TIE, Inconclusive, Mismatch, Trial, nudged, trial_of
from specloom.parity.reference import CANNOT_RUN, Reference, brief
from specloom.registry.spec import Spec
from specloom.training.loading import module
from specloom.training.losses import IGNORED
from specloom.training.states import in_own_layout
from specloom.weights.readers.live import as_saved

BACKEND = "autograd"
UNLABELLED = 0.2  # the share of tokens that have no loss

Gradients = dict[str, Tensor]


def run_gradient_case(
    spec: Spec, reference: Reference, case: Case, allowed: Counter[str] | None = None
) -> Mismatch | None:
    """In float32 and without dropout. Several sequences go in as one batch, padded on the right."""
    with trial_of(reference, case.changed(dtype="float32", layout="saved")) as trial:
        trial.expected([0, 1])  # a config that the reference cannot run proves nothing
        try:
            return _compare(trial, spec)
        except Inconclusive:
            raise
        except SpecloomError as error:
            return Mismatch("load", str(error).replace(str(trial.folder), "the checkpoint"))
        except Exception as error:
            return Mismatch("crash", brief(error), BACKEND)


def _compare(trial: Trial, spec: Spec) -> Mismatch | None:
    ours = module(trial.folder, spec, torch.float32)
    sequences = _sequences(trial.case, ours)
    inputs = _inputs(sequences, trial.case.seed)
    their_loss, theirs = _their_side(trial.module, inputs, ours)
    loss = ours(**inputs).loss
    loss.backward()
    found = _gradients(ours)
    if not abs(loss - their_loss) <= FLOAT32_BOUND * abs(their_loss):
        _raise_if_tied(trial, spec, sequences)
        return Mismatch("gradients", f"the loss is {loss:.6g}, and the reference's is {their_loss:.6g}", BACKEND)
    names = [name for name, _ in ours.named_parameters()]
    errors = _errors(found, theirs, names)
    worst = max(names, key=errors.__getitem__)
    if errors[worst] <= GRADIENT_BOUND:
        return None
    others = (_their_side(nudged(trial.module, seed), inputs, ours)[1] for seed in range(NUDGES))
    noise = max(_errors(other, theirs, names)[worst] for other in others)
    if noise > GRADIENT_BOUND / 4 and errors[worst] < 100 * noise:
        raise Inconclusive(NOISY)
    _raise_if_tied(trial, spec, sequences)
    count = sum(error > GRADIENT_BOUND for error in errors.values())
    message = (
        f"the gradient of {worst} differs by {errors[worst]:.2g} of its largest entry, and the bound is "
        f"{GRADIENT_BOUND:g}. {count} of {len(names)} gradients are past it"
    )
    return Mismatch("gradients", message, BACKEND, errors[worst] / GRADIENT_BOUND)


def _sequences(case: Case, ours: Any) -> list[list[int]]:
    """They get one length where transformers lets padding count: in a z-loss, and in the choice of rotary regime."""
    decoder = ours.architecture.decoder
    lengths = [max(length, 2) for length in case.lengths]
    if decoder.cache_layout.thresholds or ours.architecture.blueprint.spec.schema.training.z_loss:
        lengths = [lengths[0]] * len(lengths)
    return case.changed(lengths=tuple(lengths)).prompts(min(decoder.vocabulary, decoder.head.rows.size))


def _inputs(sequences: list[list[int]], seed: int) -> dict[str, Tensor]:
    draw = random.Random(seed)
    labels = [[IGNORED if draw.random() < UNLABELLED else token for token in tokens] for tokens in sequences]
    labels[0][-1] = sequences[0][-1]
    width = max(map(len, sequences))

    def padded(rows: list[list[int]], value: int) -> Tensor:
        return torch.tensor([row + [value] * (width - len(row)) for row in rows])

    inputs = {"input_ids": padded(sequences, 0), "labels": padded(labels, IGNORED)}
    mask = padded([[1] * len(tokens) for tokens in sequences], 0)
    return inputs if mask.all() else {**inputs, "attention_mask": mask}


def _their_side(model: Any, inputs: Mapping[str, Tensor], ours: Any) -> tuple[Tensor, Gradients]:
    """Its gradients are under the names of ours."""
    try:
        loss = _their_loss(model, inputs)
        loss.backward()
    except Exception as error:
        raise Inconclusive(CANNOT_RUN, brief(error)) from error
    gradients = _gradients(model)
    if not all(values.isfinite().all() for values in (loss, *gradients.values())):
        raise Inconclusive("the reference's gradients are not finite")
    _undo_rescaling(gradients, model.state_dict(), ours.state_dict())
    own = ours.architecture.layout.stored.keys()
    if not own <= gradients.keys() and isinstance(model, transformers.PreTrainedModel):
        gradients = as_saved(model, gradients)
    if not own <= gradients.keys():
        gradients = in_own_layout(ours.architecture, gradients) or gradients
    return loss.detach(), gradients


def _undo_rescaling(gradients: Gradients, theirs: Mapping[str, Tensor], saved: Mapping[str, Tensor]) -> None:
    """A reference may halve some weights in place when it first runs. Gradients are those of the weights as saved."""
    for name in theirs.keys() & saved.keys():
        if saved[name].is_floating_point() and saved[name].any():
            halvings = (saved[name].norm() / theirs[name].norm()).log2().round()
            gradients[name] = gradients[name] / 2**halvings if halvings > 0 else gradients[name]


def _their_loss(model: Any, inputs: Mapping[str, Tensor]) -> Tensor:
    """A model of the user's need only give logits. Padding on the right cannot reach those that count."""
    if isinstance(model, transformers.PreTrainedModel):
        loss: Tensor = model(**copy.deepcopy(inputs), use_cache=False).loss
        return loss
    out = model(inputs["input_ids"])
    logits = out if isinstance(out, Tensor) else out.logits if hasattr(out, "logits") else out[0]
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), inputs["labels"][:, 1:].flatten())


def _gradients(model: torch.nn.Module) -> Gradients:
    """For every tensor of its state. A tensor that the loss does not reach has zeros."""
    state = model.state_dict(keep_vars=True)
    return {name: torch.zeros_like(own) if own.grad is None else own.grad for name, own in state.items()}


def _errors(found: Gradients, expected: Gradients, names: list[str]) -> dict[str, float]:
    """Each is a fraction of the gradient's largest entry. Some, such as that of a key's bias, are only rounding."""
    largest = {name: float(expected[name].abs().max()) for name in names if name in expected}
    floor = max(GRADIENT_FLOOR * max(largest.values()), 1e-30)
    errors = dict.fromkeys(names, float("inf"))
    for name in largest:
        if found[name].shape == expected[name].shape and found[name].isfinite().all():
            errors[name] = float((found[name] - expected[name]).abs().max()) / max(largest[name], floor)
    return errors


def _raise_if_tied(trial: Trial, spec: Spec, sequences: list[list[int]]) -> None:
    model = trial.load(spec, "reference", whole=True)
    if any(closest_choices(model, tokens).min() < ROUTER_TIE for tokens in sequences):
        raise Inconclusive(ROUTER_NEAR_TIE)
