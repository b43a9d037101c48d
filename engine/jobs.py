"""What callers ask of the engine: to continue a sequence, or to read one."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Collection, Container
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from specloom.blocks.decoder import Tap
from specloom.engine.detokenizer import Detokenizer
from specloom.engine.sampling import Sampler
from specloom.engine.scheduler import Sequence

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Piece:
    """Part of a streamed answer. Only the last has a `finish_reason`."""

    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None = None


@dataclass(frozen=True)
class Completion:
    """The new tokens. An end token is the last of `token_ids`, but is not in `text`."""

    text: str
    token_ids: list[int]
    finish_reason: FinishReason


class Job(ABC):
    taps: Container[Tap] = ()

    def __init__(self, sequence: Sequence) -> None:
        self.sequence = sequence
        self.done = False
        self.error: BaseException | None = None

    @abstractmethod
    def consume(self, position: int, logits: Tensor | None, taps: dict[Tap, Tensor]) -> None:
        """Take the results of a run that began at `position`. They are valid only during the call."""


class Generation(Job):
    def __init__(
        self, prompt: list[int], limit: int, sampler: Sampler, text: Detokenizer, ends: Container[int]
    ) -> None:
        super().__init__(Sequence(list(prompt)))
        self.pieces: deque[Piece] = deque()
        self._last, self._sampler, self._text, self._ends = len(prompt) + limit, sampler, text, ends
        if limit == 0:
            self.pieces.append(Piece("", [], "length"))
            self.done = True

    def consume(self, position: int, logits: Tensor | None, taps: dict[Tap, Tensor]) -> None:
        if logits is None:
            return
        token = self._sampler.draw(logits[-1])
        self.sequence.tokens.append(token)
        text = "" if token in self._ends else self._text.add(token)
        reason: FinishReason | None = None
        if token in self._ends or self._text.stopped or len(self.sequence.tokens) == self._last:
            text += self._text.finish()
            reason = "stop" if token in self._ends or self._text.stopped else "length"
        self.pieces.append(Piece(text, [token], reason))
        self.done = reason is not None

    def completion(self) -> Completion:
        reason = self.pieces[-1].finish_reason
        assert reason
        tokens = [token for piece in self.pieces for token in piece.token_ids]
        return Completion("".join(piece.text for piece in self.pieces), tokens, reason)


class Reading(Job):
    """Collects the logits, and the taps asked for, at every position."""

    def __init__(self, tokens: list[int], taps: Container[Tap] = (), cuts: Collection[int] = ()) -> None:
        super().__init__(Sequence(tokens, all_outputs=True, cuts=cuts))
        self.taps = taps
        self.logits = torch.empty(0)
        self.tapped: dict[Tap, Tensor] = {}

    def consume(self, position: int, logits: Tensor | None, taps: dict[Tap, Tensor]) -> None:
        assert logits is not None
        length, rows = len(self.sequence.tokens), slice(position, position + len(logits))
        if position == 0:
            self.logits = logits.new_empty(length, logits.shape[1], dtype=torch.float32)
            self.tapped = {tap: x.new_empty(length, x.shape[1]) for tap, x in taps.items() if tap in self.taps}
        self.logits[rows] = logits
        for tap, whole in self.tapped.items():
            whole[rows] = taps[tap]
        self.done = rows.stop == length
