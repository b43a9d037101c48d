"""Running one config in another engine, and telling a difference from rounding."""

import hashlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from specloom.parity.against.engines import NoLogits, OtherEngine, Verdict
from specloom.parity.bounds import FLOAT32_BOUND, largest_error
from specloom.parity.fuzz.trial import Trial
from specloom.parity.reference import logits_of

ROUNDING_MARGIN = 3  # times the error that float16 activations give the reference itself
MOST_ROUNDING = 0.02  # of the largest logit: no rounding excuses more


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict | None = None  # None if the engine agrees
    message: str = ""
    rounded: bool = False  # it agrees only to 16-bit precision
    file: str | None = None  # a hash of what the engine ran, if it converts checkpoints


def judge(engine: OtherEngine, trial: Trial, tokens: list[int]) -> Outcome:
    expected = trial.expected(tokens)
    try:
        logits = engine.logits(trial.folder, tokens)
    except NoLogits as why:
        return Outcome(why.verdict, str(why).replace(f"{trial.folder}/", ""), file=_hash(engine, trial.folder))
    file = _hash(engine, trial.folder)
    if logits.shape != expected.shape:
        return Outcome("differs", f"there are {logits.shape[1]} logits a token, not {expected.shape[1]}", file=file)
    error = largest_error(logits, expected)
    if error <= FLOAT32_BOUND:
        return Outcome(file=file)
    if not engine.exact and error <= MOST_ROUNDING and error <= ROUNDING_MARGIN * _half_error(trial, tokens):
        return Outcome(rounded=True, file=file)
    message = f"logits are off by {error:.2g} of the largest" if logits.isfinite().all() else "logits are not finite"
    return Outcome("differs", message, file=file)


def _hash(engine: OtherEngine, folder: Path) -> str | None:
    file = engine.file(folder)
    return None if file is None else hashlib.sha256(file).hexdigest()


def _half_error(trial: Trial, tokens: list[int]) -> float:
    with _rounding_to_half(trial.module):
        return largest_error(logits_of(trial.module, tokens), trial.expected(tokens))


@contextmanager
def _rounding_to_half(model: torch.nn.Module) -> Iterator[None]:
    def rounded(module: torch.nn.Module, inputs: Any, output: Any) -> Any:
        return output.half().to(output.dtype) if isinstance(output, Tensor) and output.is_floating_point() else output

    with ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_hook(rounded))
        yield
