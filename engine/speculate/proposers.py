"""Guessing the tokens that the next step will verify.

A guess is accepted only if it is the very token that the request's sampler draws, so a proposer can
change the speed of an answer and nothing else.
"""

from collections.abc import Container
from collections.abc import Sequence as Listed
from dataclasses import dataclass
from typing import Protocol
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from specloom.blocks.stack.decoder import Tap
from specloom.engine.execute.runner import Runner
from specloom.engine.schedule.scheduler import Scheduler
from specloom.engine.schedule.sequence import Sequence
from specloom.engine.speculate.ngram import Lookup
from specloom.kernels.batch import Span

HIDDEN = Tap(None, "final_norm")
_HIDDEN_ONLY = frozenset([HIDDEN])


@dataclass(frozen=True)
class Progress:
    """What a step did for one sequence."""

    sequence: Sequence
    span: Span
    row: int  # of the batch, where its run began
    end: int  # the position up to which the run stands
    decoding: bool  # whether its next run starts with its last token


class Proposer(Protocol):
    taps: Container[Tap]  # of the main stack

    def propose(self, scheduler: Scheduler, batch: Listed[Progress], taps: dict[Tap, Tensor]) -> None:
        """Set the `draft` of the sequences that are decoding."""


class NgramProposer:
    taps: Container[Tap] = ()

    def __init__(self, count: int) -> None:
        self._count = count
        self._lookups: WeakKeyDictionary[Sequence, Lookup] = WeakKeyDictionary()

    def propose(self, scheduler: Scheduler, batch: Listed[Progress], taps: dict[Tap, Tensor]) -> None:
        for sequence in (progress.sequence for progress in batch if progress.decoding):
            lookup = self._lookups.setdefault(sequence, Lookup())
            sequence.draft = lookup.guess(sequence.tokens, min(self._count, scheduler.draft_room(sequence)))


class MtpProposer:
    """Runs the draft stack, whose row at a position takes the main stack's output there and the next token.

    Its pages are numbered as the main stack's, so they are shared and evicted together.
    """

    taps: Container[Tap] = _HIDDEN_ONLY

    def __init__(self, count: int, runner: Runner, inputs: Tensor) -> None:
        self._count = count
        self.runner = runner
        self._inputs = inputs

    def propose(self, scheduler: Scheduler, batch: Listed[Progress], taps: dict[Tap, Tensor]) -> None:
        # First every row that stands, of prompts and ended answers too: the prefix cache will hold their keys.
        spans = []
        rows = list[int]()
        guessing = []
        for progress in (progress for progress in batch if progress.sequence.cacheable):
            sequence = progress.sequence
            start = progress.span.position
            count = min(self._count, scheduler.draft_room(sequence)) if progress.decoding else 0
            if tokens := sequence.tokens[start + 1 : progress.end + 1]:
                spans.append(Span(tokens, start, progress.span.horizon, sequence.pages, outputs=int(count > 0)))
                rows += range(progress.row, progress.row + len(tokens))
            if count:
                reach = scheduler.cache.extend(sequence, progress.end + count - 1)
                guessing.append(_Guessing(progress, reach - progress.end + 1, len(rows) - 1))
        hidden = taps[HIDDEN]
        while spans:
            torch.index_select(hidden, 0, torch.tensor(rows, device=hidden.device), out=self._inputs[: len(rows)])
            result = self.runner.run(spans, _HIDDEN_ONLY)
            guesses = [] if result.logits is None else result.logits[: len(guessing)].argmax(1).tolist()
            for each, guess in zip(guessing, guesses, strict=True):
                each.progress.sequence.draft.append(guess)
            # Then each guess in turn, with the draft stack's own output in place of the main one's.
            guessing = [each for each in guessing if len(each.progress.sequence.draft) < each.count]
            spans = [each.span() for each in guessing]
            rows = [each.row for each in guessing]
            hidden = result.taps[HIDDEN]
            for row, each in enumerate(guessing):
                each.row = row


@dataclass
class _Guessing:
    progress: Progress
    count: int
    row: int  # that gave its latest guess

    def span(self) -> Span:
        sequence = self.progress.sequence
        position = self.progress.end + len(sequence.draft) - 1
        return Span(sequence.draft[-1:], position, self.progress.span.horizon, sequence.pages)
