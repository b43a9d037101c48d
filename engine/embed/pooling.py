"""From a text's hidden states to one vector."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from specloom.blocks.stack.decoder import Tap
from specloom.engine.jobs import Job, Results
from specloom.engine.schedule.sequence import Sequence as Scheduled

_HIDDEN = Tap(None, "final_norm")


def _weighted_mean(rows: Tensor, first: int) -> Tensor:
    weights = torch.arange(first + 1, first + 1 + len(rows), dtype=rows.dtype, device=rows.device)
    return weights @ rows / weights.sum()


# Each takes the rows that count, and the position of the first. They are in the order in which old configs join them.
MODES: dict[str, Callable[[Tensor, int], Tensor]] = {
    "cls": lambda rows, _: rows[0],
    "max": lambda rows, _: rows.amax(0),
    "mean": lambda rows, _: rows.mean(0),
    "mean_sqrt_len_tokens": lambda rows, _: rows.sum(0) / len(rows) ** 0.5,
    "weightedmean": _weighted_mean,
    "lasttoken": lambda rows, _: rows[-1],
}


class Pooling(Job):
    """It needs no logits. The rows before `first` are those of a prompt that does not count."""

    taps = frozenset([_HIDDEN])

    def __init__(self, tokens: list[int], modes: Sequence[str], first: int = 0) -> None:
        super().__init__(Scheduled(tokens, needs_logits=False))
        self.vector: Tensor | None = None
        self._modes = modes
        self._first = min(first, len(tokens) - 1)
        self._chunks: list[Tensor] = []

    def consume(self, results: Results) -> None:
        rows = results.taps[_HIDDEN]
        if results.position == len(rows):  # it may have been preempted
            self._chunks = []
        self._chunks.append(rows.to(torch.float32, copy=True))
        if results.position == len(self.sequence.tokens):
            rows = self._chunks[0] if len(self._chunks) == 1 else torch.cat(self._chunks)
            self.vector = torch.cat([MODES[mode](rows[self._first :], self._first) for mode in self._modes]).cpu()
            self._chunks = []
            self.done = True
