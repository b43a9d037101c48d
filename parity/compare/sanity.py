"""Whether a model makes sense of English: evidence about its weights that needs no second decoder."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

PREDICTS_BELOW = 0.7  # of the loss of an even guess. Small trained models are near 0.4.
_SAMPLE = 2048  # rows, and columns, of the embedding
_LEARNED_ABOVE = 2.0  # times the largest singular value that independent random weights would have


@dataclass(frozen=True)
class Prediction:
    loss: float  # the mean over the sample text, in nats a token
    chance: float  # the loss of an even guess
    trained: bool  # whether the embedding has a structure that random weights lack

    @property
    def makes_sense(self) -> bool:
        return self.loss < PREDICTS_BELOW * self.chance

    def __str__(self) -> str:
        return f"its loss on the sample text is {self.loss:.3g} nats a token, where an even guess has {self.chance:.3g}"


def prediction(tokens: Sequence[int], logits: Tensor, embedding: Tensor) -> Prediction | None:
    if len(tokens) < 2 or max(tokens) >= logits.shape[1]:
        return None
    loss = F.cross_entropy(logits[:-1].float(), torch.tensor(tokens[1:]))
    return Prediction(float(loss), math.log(logits.shape[1]), _is_learned(embedding))


def _is_learned(table: Tensor) -> bool:
    """Independent weights of deviation s, in r rows and c columns, have singular values up to s (√r + √c)."""
    sample = table.detach()[:: math.ceil(len(table) / _SAMPLE), :_SAMPLE].float()
    sample = sample - sample.mean(0)
    if not sample.isfinite().all():
        return False
    edge = sample.std() * sum(map(math.sqrt, sample.shape))
    return bool(torch.linalg.matrix_norm(sample, 2) > _LEARNED_ABOVE * edge)
