"""What quantisation costs: how far a model's predictions over a text move from another model's."""

import math
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import IO, Any

import torch
from torch import Tensor

from specloom.engine.execute.placement import in_units
from specloom.engine.model import Model
from specloom.errors import RequestError, ResourceError
from specloom.parity.compare.sample_text import TEXT

WINDOW = 256  # tokens read as one sequence, whose logits are all that is held at once
MAX_TOKENS = 8192  # of a longer text, the first are used
MAX_TEXT_BYTES = 64 * 2**20
_RANDOM_TOKENS = 512
_ROWS = 16  # of float64 log-probabilities at once


@dataclass(frozen=True)
class Loss:
    tokens: int
    kl_divergence: float  # the mean over positions of KL(baseline || model), in nats
    kl_divergence_max: float
    top1_agreement: float  # the fraction of positions at which the two have the same likeliest token


def windows_of(text: str | None, tokenizer: Any, vocabulary: int, context: int) -> list[list[int]]:
    """With no text, the sample; and with no tokenizer either, random tokens."""
    if tokenizer is None and text is not None:
        raise RequestError("the model has no tokenizer, so it cannot read a text. Leave --text out.")
    if tokenizer is None:
        start = []
        ids = torch.randint(vocabulary, (_RANDOM_TOKENS,), generator=torch.Generator().manual_seed(0)).tolist()
    else:
        # A model that is trained with a start token makes little sense of a window without one.
        start = [token for token in tokenizer.encode("a")[:1] if token == tokenizer.bos_token_id and context > 1]
        text = TEXT if text is None else text[: 32 * MAX_TOKENS]
        ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)[:MAX_TOKENS]
    if not ids:
        raise RequestError("the text is empty.")
    length = min(WINDOW, context) - len(start)
    return [start + ids[first : first + length] for first in range(0, len(ids), length)]


class Baseline:
    """One model's logits, kept in a temporary file, so that the model need not stay in memory beside the next."""

    def __init__(self, model: Model, windows: Sequence[list[int]], file: IO[bytes]) -> None:
        self._windows = windows
        self._file = file
        for window in windows:
            logits = _logits(model, window)
            self._vocabulary = logits.shape[1]
            try:
                file.write(logits.numpy().data)
                file.flush()
            except OSError as cause:
                size = in_units(4 * self._vocabulary * sum(map(len, windows)))
                raise ResourceError(
                    f"{size} of logits cannot be kept in {tempfile.gettempdir()}: {cause.strerror}. "
                    "Use a shorter text, or set TMPDIR to another folder."
                ) from None

    def loss(self, model: Model) -> Loss:
        self._file.seek(0)
        divergences = []
        agreements = 0
        for ours in (rows for window in self._windows for rows in _logits(model, window).split(_ROWS)):
            if ours.shape[1] != self._vocabulary:
                raise RequestError(f"the two models have {ours.shape[1]:,} and {self._vocabulary:,} tokens.")
            theirs = torch.frombuffer(bytearray(self._file.read(ours.nbytes)), dtype=torch.float32).view_as(ours)
            agreements += int((ours.argmax(1) == theirs.argmax(1)).sum())
            p = theirs.double().log_softmax(1)
            q = ours.double().log_softmax(1)
            divergences += (p.exp() * (p - q)).sum(1).clamp_(min=0).tolist()
        count = len(divergences)
        return Loss(count, math.fsum(divergences) / count, max(divergences), agreements / count)


def measure(load_baseline: Callable[[], Model], load_model: Callable[[], Model], windows: Sequence[list[int]]) -> Loss:
    with tempfile.TemporaryFile() as file:
        with load_baseline() as model:
            baseline = Baseline(model, windows, file)
        with load_model() as model:
            return baseline.loss(model)


def _logits(model: Model, window: list[int]) -> Tensor:
    return model(torch.tensor([window])).logits[0].to("cpu", torch.float32).contiguous()
