"""What callers ask of the engine: to continue a sequence, to compute all of its logits, or to score it."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Collection, Container
from collections.abc import Sequence as Listed
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Any, Literal, NamedTuple, Self

import torch
from torch import Tensor

from specloom.blocks.stack.decoder import Tap
from specloom.engine.chat.answer import AnswerParser
from specloom.engine.chat.constraint import Constraint
from specloom.engine.chat.tools import CallDelta as CallDelta
from specloom.engine.given import Given
from specloom.engine.sampling.draws import Draw
from specloom.engine.sampling.logprobs import Logprob, logprobs_of
from specloom.engine.sampling.masks import without
from specloom.engine.sampling.sampler import Sampler
from specloom.engine.schedule.sequence import Sequence
from specloom.engine.text.detokenizer import Detokenizer

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True)
class Piece:
    """Part of a streamed answer. Only the first has `prompt_logprobs`, and only the last a `finish_reason`."""

    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None = None
    cached_tokens: int = field(default=0, compare=False)
    logprobs: list[Logprob] | None = None
    prompt_logprobs: list[Logprob | None] | None = None
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # each whole
    # For the server, which streams calls as they are written, and says what ended an answer.
    call_deltas: list[CallDelta] = field(default_factory=list, compare=False, repr=False)
    stop_string: str | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class Completion:
    """The new tokens. An end token is the last of `token_ids`, but is not in `text`."""

    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    cached_tokens: int = field(default=0, compare=False)  # of the prompt, supplied by the prefix cache
    logprobs: list[Logprob] | None = None
    prompt_logprobs: list[Logprob | None] | None = None  # nothing predicts the first token, whose entry is None
    reasoning: str | None = None
    tool_calls: list[dict[str, Any]] = field(default_factory=list)

    @staticmethod
    def of(pieces: Listed[Piece]) -> "Completion":
        first = pieces[0]
        reason = pieces[-1].finish_reason
        assert reason
        return Completion(
            "".join(piece.text for piece in pieces),
            [token for piece in pieces for token in piece.token_ids],
            reason,
            first.cached_tokens,
            None if first.logprobs is None else [entry for piece in pieces for entry in piece.logprobs or ()],
            first.prompt_logprobs,
            "".join(piece.reasoning for piece in pieces) or None,
            [call for piece in pieces for call in piece.tool_calls],
        )


@dataclass(frozen=True)
class Results:
    """One job's rows of a step's results. The tensors are valid only until the next."""

    position: int  # that the first row of logits belongs to, or else the end of the rows
    logits: Tensor
    first_row: int  # where they begin among the logits of the whole batch
    taps: dict[Tap, Tensor]


class _Token(NamedTuple):
    number: int
    reason: FinishReason | None  # if the answer ends here whatever its text is
    logprobs: list[Logprob] | None


class Job(ABC):
    taps: Container[Tap] = ()
    given: Given | None = None

    def __init__(self, sequence: Sequence) -> None:
        self.sequence = sequence
        self.done = False  # whether it needs no more steps
        self.error: BaseException | None = None
        self.active = False  # from when it is submitted until the engine has let go of it
        self.interrupted = False  # by Ctrl-C. A step is abandoned once all of its jobs are
        self._wakeups: SimpleQueue[None] = SimpleQueue()

    def with_given(self, given: Given | None) -> Self:
        if given:
            given.apply_to(self.sequence)
        self.given = given
        return self

    @abstractmethod
    def consume(self, results: Results) -> None:
        """The step thread calls it after each step that computed logits for this job, or taps if it needs no logits."""

    @property
    def backlogged(self) -> bool:
        """Whether it should pause until its reader catches up."""
        return False

    @property
    def has_news(self) -> bool:
        """Whether its caller is worth waking, which takes a core from the kernels for a moment."""
        return not self.active

    def fail(self, error: BaseException) -> None:
        self.error = error
        self.done = True

    def wake(self) -> None:
        if self.has_news and self._wakeups.empty():
            self._wakeups.put(None)

    def sleep(self) -> None:
        """Until `wake`, or for a moment: Python hears a signal that another thread received only when it runs."""
        with suppress(Empty):
            self._wakeups.get(timeout=0.25)


class Generation(Job):
    def __init__(
        self,
        prompt: list[int],
        limit: int,
        sampler: Sampler,
        text: Detokenizer,
        ends: Collection[int],
        boundaries: Collection[int] = (),
        answer: AnswerParser | None = None,
        constraint: Constraint | None = None,
    ) -> None:
        super().__init__(Sequence(list(prompt), len(prompt) + limit, cacheable=True, boundaries=boundaries))
        self.pieces: deque[Piece] = deque()
        self.max_unread: int | None = None  # pieces. None where they are read only at the end
        self._sampler = sampler
        self._text = text
        self._ends = ends
        self._shortest = len(prompt) + sampler.options.min_tokens
        self._answer = answer
        self._constraint = constraint
        if answer is not None and answer.new_turn:
            text.stand_alone()
        if constraint is not None:
            text.keep_spaces()
        self._row: tuple[Results, int] | None = None  # of logits, from which the next token is to be drawn
        self._unwritten: _Token | None = None
        self._scored: list[Logprob | None] | None = None  # the prompt's, until a piece takes them
        if sampler.options.prompt_logprobs is not None:
            self._scored = [None]
            self.sequence.outputs_from = 0
        elif limit == 0:
            self._emit("", [], "length", self._logprobs(None, []))

    @property
    def backlogged(self) -> bool:
        return self.max_unread is not None and len(self.pieces) >= self.max_unread

    @property
    def has_news(self) -> bool:
        return not self.active or (self.max_unread is not None and bool(self.pieces))

    def consume(self, results: Results) -> None:
        sequence = self.sequence
        alternatives = self._sampler.options.prompt_logprobs
        last = len(sequence.tokens) - 1 - results.position  # the row that predicts a new token
        if self._scored is not None and alternatives is not None:
            following = sequence.tokens[results.position + 1 : results.position + 1 + len(results.logits)]
            self._scored += logprobs_of(results.logits, following, alternatives)
            sequence.outputs_from = len(self._scored) - 1 if last >= len(results.logits) else None
        if last < len(results.logits) and len(sequence.tokens) == sequence.limit:
            self._emit("", [], "length", self._logprobs(None, []))
        elif last < len(results.logits):
            self._row = results, last

    @property
    def wants_token(self) -> bool:
        return self._row is not None and not self.done

    def next_draw(self) -> Draw:
        assert self._row
        results, row = self._row
        width = results.logits.shape[1]
        mask = None if self._constraint is None else self._constraint.mask(width)
        if len(self.sequence.tokens) < self._shortest:
            mask = without(self._ends, mask, width)
        return self._sampler.next_draw(results.first_row + row, width, mask)

    def add(self, drawn: int, write_later: bool) -> None:
        """Takes the result of its latest draw. With `write_later`, its text may wait for `write`."""
        assert self._row
        results, row = self._row
        sequence = self.sequence
        token = self._sampler.accept(drawn)
        # A draft token that turns out right makes the next row of logits valid.
        guesses = sequence.draft[len(sequence.draft) - (len(results.logits) - 1 - row) :]
        self._row = (results, row + 1) if guesses[:1] == [token] else None
        complete = self._constraint is not None and self._constraint.add(token)
        sequence.tokens.append(token)
        reason: FinishReason | None = "length" if len(sequence.tokens) == sequence.limit else None
        if complete or token in self._ends:
            reason = "stop"
        self._unwritten = _Token(token, reason, self._logprobs(results.logits[row : row + 1], [token]))
        is_first = len(sequence.tokens) == sequence.prompt_length + 1
        may_pause = self.max_unread is not None and len(self.pieces) + 1 >= self.max_unread
        if not write_later or reason or is_first or may_pause:
            self.write()

    def write(self) -> None:
        """Turns the latest token into a piece, if that is still to do. Its text may end the answer."""
        if self._unwritten is None:
            return
        token, reason, logprobs = self._unwritten
        self._unwritten = None
        self._text.look_for_stops(len(self.sequence.tokens) > self._shortest)
        text = "" if token in self._ends else self._text.add(token)
        if reason or self._text.stopped:
            text += self._text.finish()
        self._emit(text, [token], "stop" if self._text.stopped else reason, logprobs)

    def _logprobs(self, logits: Tensor | None, tokens: list[int]) -> list[Logprob] | None:
        if (alternatives := self._sampler.options.logprobs) is None:
            return None
        return [] if logits is None else logprobs_of(logits, tokens, alternatives)

    def _emit(self, text: str, tokens: list[int], reason: FinishReason | None, logprobs: list[Logprob] | None) -> None:
        reasoning = ""
        calls: list[dict[str, Any]] = []
        deltas: list[CallDelta] = []
        if (answer := self._answer) is not None:
            parts = answer.add(text, final=reason is not None, cut_off=reason == "length")
            text = parts.text
            reasoning = parts.reasoning
            calls = parts.calls
            deltas = parts.deltas
            if answer.complete or (answer.called and reason == "stop"):
                reason = "tool_calls"
        cached = self.sequence.cached or 0
        self.pieces.append(
            Piece(text, tokens, reason, cached, logprobs, self._scored, reasoning, calls, deltas, self._text.stopped)
        )
        self._scored = None
        self.done = reason is not None


class ForwardJob(Job):
    """Collects the logits, and the taps asked for, at every position."""

    def __init__(self, tokens: list[int], taps: Container[Tap] = (), cuts: Collection[int] = ()) -> None:
        super().__init__(Sequence(tokens, outputs_from=0, cuts=cuts))
        self.taps = taps
        self.logits = torch.empty(0)
        self.tapped: dict[Tap, Tensor] = {}

    def consume(self, results: Results) -> None:
        logits = results.logits
        taps = results.taps
        length = len(self.sequence.tokens)
        rows = slice(results.position, results.position + len(logits))
        if rows.start == 0:
            self.logits = logits.new_empty(length, logits.shape[1], dtype=torch.float32)
            self.tapped = {tap: x.new_empty(length, x.shape[1]) for tap, x in taps.items() if tap in self.taps}
        self.logits[rows] = logits
        for tap, whole in self.tapped.items():
            whole[rows] = taps[tap]
        self.done = rows.stop == length
        if self.done and logits.is_cuda:  # the caller may read them on a stream of its own
            torch.cuda.current_stream(logits.device).synchronize()


class Scoring(Job):
    """The log-probability of a continuation. Its context needs no logits, so the prefix cache can supply it."""

    def __init__(self, context: list[int], continuation: list[int]) -> None:
        tokens = [*context, *continuation[:-1]]
        first = len(context) - 1
        super().__init__(Sequence(tokens, len(tokens), outputs_from=first, cacheable=True, boundaries=[first]))
        self._continuation = continuation
        self._first = first
        self.logprob = 0.0
        self.greedy = True  # whether every token was the likeliest
        self.done = not continuation

    def consume(self, results: Results) -> None:
        start = results.position - self._first
        end = results.position - self._first + len(results.logits)
        tokens = self._continuation[start:end]
        self.logprob += sum(entry.logprob for entry in logprobs_of(results.logits, tokens, 0))
        self.greedy &= results.logits.argmax(1).tolist() == tokens
        self.sequence.outputs_from = self._first + end  # so that no row is counted again after a preemption
        self.done = end == len(self._continuation)
