"""Log-probabilities under the model itself, before any penalty or temperature."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

_ROWS = 16  # at a time, which bounds the temporary memory


@dataclass(frozen=True)
class Logprob:
    token_id: int
    logprob: float
    top: dict[int, float]  # the likeliest tokens at this position, best first


def logprobs_of(logits: Tensor, tokens: Sequence[int], alternatives: int) -> list[Logprob]:
    """Row i of `logits` predicts tokens[i]. A token that the head has no row for is impossible."""
    found = []
    width = logits.shape[1]
    for first in range(0, len(tokens), _ROWS):
        ids = list(tokens[first : first + _ROWS])
        scores = logits[first : first + len(ids)].float().log_softmax(1)
        columns = torch.tensor(ids, device=scores.device)[:, None]
        own = scores.gather(1, columns.clamp(max=width - 1)).masked_fill(columns >= width, -torch.inf)
        values, indices = (part.tolist() for part in scores.topk(min(alternatives, width)))
        for token, (value,), top, top_values in zip(ids, own.tolist(), indices, values, strict=True):
            found.append(Logprob(token, value, dict(zip(top, top_values, strict=True))))
    return found
