"""Which tokens run in the next step. Plain Python: there is no tensor here."""

from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field

from specloom.engine.schedule.cache_manager import CacheManager, PageCopy
from specloom.engine.schedule.prefix_cache import Hit
from specloom.engine.schedule.sequence import Sequence, common_length
from specloom.kernels.batch import NONE, PAGE_SIZE, Bounds, Span

MAX_SEQUENCES = 256  # that hold memory at once; more wait their turn
MAX_OUTPUTS = 256  # rows of logits in a step, each as wide as the vocabulary
WORTH_WAITING = 4 * PAGE_SIZE  # tokens that a sequence would rather take from another than compute beside it


@dataclass(frozen=True)
class Policy:
    max_batch_tokens: int
    recurrent: bool = False  # whether slots hold anything
    prefix_cache: bool = False
    lookahead: int = 0  # how many later tokens the cache entry of a position depends on: 1 with an MTP stack
    thresholds: Collection[int] = ()  # lengths past which every position is rotated differently


@dataclass
class BatchPlan:
    runs: list[tuple[Sequence, Span]] = field(default_factory=list)
    copies: list[PageCopy] = field(default_factory=list)  # made in order, before the forward
    tokens: int = 0
    outputs: int = 0


class Scheduler:
    """A sequence is waiting, running or paused. Only the last two hold memory."""

    def __init__(self, bounds: Bounds, policy: Policy) -> None:
        self.policy = policy
        self.cache = CacheManager(bounds, policy.recurrent, policy.prefix_cache, policy.lookahead)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # in order of priority
        self.paused: list[Sequence] = []  # longest paused first. One that is preempted leaves it until it is resumed

    @property
    def has_work(self) -> bool:
        return bool(self.running or self.waiting)

    @property
    def idle(self) -> bool:
        """Whether no sequence is left, and none still holds memory."""
        return not self.has_work and self.cache.unused

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence, intact: bool = True) -> None:
        """Free its memory. If that is `intact`, the prefix cache may keep it."""
        for holders in (self.running, self.paused):
            if sequence in holders:
                holders.remove(sequence)
                self.cache.free(sequence, intact)
                return
        if sequence in self.waiting:
            self.waiting.remove(sequence)

    def preempt(self, sequence: Sequence, intact: bool = True) -> None:
        """Free its memory and put it next in line, to be recomputed from whatever the prefix cache then has."""
        self.remove(sequence, intact)
        self.waiting.appendleft(sequence)

    def pause(self, sequence: Sequence) -> None:
        """Leave it out of every step until `resume`. It keeps its memory until another sequence needs that."""
        if sequence in self.running:
            self.running.remove(sequence)
            self.paused.append(sequence)
        else:
            self.waiting.remove(sequence)

    def resume(self, sequence: Sequence) -> None:
        if sequence in self.paused:
            self.paused.remove(sequence)
            self.running.insert(0, sequence)  # it is decoding, so it goes before any prefill
        else:
            self.waiting.appendleft(sequence)

    def plan(self) -> BatchPlan:
        """The next batch. Older sequences go first, so decoding precedes prefill and takes its pages when short."""
        plan = BatchPlan()
        if self._schedule_alone(plan):
            return plan
        while plan.tokens < self.policy.max_batch_tokens and plan.outputs < MAX_OUTPUTS:
            if len(plan.runs) == len(self.running):
                must_run_alone = plan.runs and self.waiting and self.waiting[0].alone_until
                if must_run_alone or not self._admit(plan):
                    break
            sequence = self.running[len(plan.runs)]
            if not self._schedule(sequence, plan) or sequence.alone_until:
                break
        return plan

    def advance(self, sequence: Sequence, span: Span, end: int) -> None:
        """Record that `span` has run. Its tokens from `end` on were rejected drafts."""
        self.cache.advance(sequence, span, end)
        if end >= sequence.alone_until:
            sequence.alone_until = 0

    def outgrew_regime(self, sequence: Sequence) -> bool:
        return self._regime(sequence) != sequence.regime

    def draft_room(self, sequence: Sequence) -> int:
        """How many draft tokens could be verified before it ends or enters another regime."""
        length = len(sequence.tokens)
        thresholds = (threshold for threshold in self.policy.thresholds if threshold >= length)
        return max(0, min([sequence.limit - 1, *thresholds]) - length)

    def _schedule_alone(self, plan: BatchPlan) -> bool:
        """A sequence that was in a failed step runs by itself, so that a second failure shows who is at fault."""
        suspect = next((sequence for sequence in self.running if sequence.alone_until), None)
        if not suspect and self.waiting and self.waiting[0].alone_until and self._admit(plan):
            suspect = self.running[-1]
        return suspect is not None and self._schedule(suspect, plan)

    def _schedule(self, sequence: Sequence, plan: BatchPlan) -> bool:
        """Add as many of its tokens to the plan as fit. False if it had to wait, or be preempted, instead.

        Positions that cannot be cut may take a step past its limits, but only a step that is at most half full.
        """
        start = sequence.computed
        least = sequence.around(start + 1).stop if sequence.uncut else start + 1
        most = self.policy.max_batch_tokens
        if plan.tokens + least - start > most and plan.tokens > most // 2:
            return False
        if not self._make_room(sequence, least):
            return False
        length = len(sequence.tokens)
        first_output = max(start, sequence.first_output)
        end = self._chunk_end(sequence, first_output, plan)
        if sequence.uncut:
            end = max(least, sequence.around(min(end, self.cache.reach(sequence))).start)
        end = self.cache.extend(sequence, end)
        del sequence.draft[max(0, end - length) :]
        if self.policy.recurrent:
            rollbacks = range(length, end)
            snapshots = (mark for mark in sequence.marks if start < mark <= end)
            for saved in (*rollbacks, *snapshots):
                self.cache.save_state_at(sequence, saved)
        span = Span(
            sequence.tokens[start:end] + sequence.draft,
            position=start,
            horizon=max(length, end),
            pages=sequence.pages,
            source_slot=sequence.snapshot if sequence.snapshot != NONE or not start else sequence.slot,
            target_slot=sequence.slot,
            saves=[(saved - 1 - start, slot) for saved, slot in sequence.saved.items()],
            outputs=max(0, end - first_output),
        )
        plan.runs.append((sequence, span))
        plan.tokens += len(span.tokens)
        plan.outputs += span.outputs
        return True

    def _make_room(self, sequence: Sequence, length: int) -> bool:
        """Preempt others until it has pages up to `length`: paused ones first, and then the youngest."""
        while self.cache.reach(sequence) < length:
            if self._preempt_paused():
                continue
            youngest = self.running[-1]
            self.preempt(youngest)
            if youngest is sequence:
                return False
        return True

    def _preempt_paused(self) -> bool:
        if not self.paused:
            return False
        self.remove(self.paused[0])
        return True

    def _chunk_end(self, sequence: Sequence, first_output: int, plan: BatchPlan) -> int:
        """How far it may run, drafts included, within the step's limits on tokens and on rows of logits."""
        start = sequence.computed
        length = len(sequence.tokens)
        room = min(self.policy.max_batch_tokens - plan.tokens, first_output - start + MAX_OUTPUTS - plan.outputs)
        behind = len(self.running) - len(plan.runs) - 1  # each of them is left a row
        drafts = min(len(sequence.draft), room - (length - start) - behind)
        if self.policy.recurrent:  # each draft token needs a slot to roll back to
            drafts = min(drafts, self.cache.slots.available)
        cuts = (cut for cut in sequence.cuts if cut > start)
        return min(length + max(0, drafts), start + room, *cuts)

    def _admit(self, plan: BatchPlan) -> bool:
        """Move the first waiting sequence to `running`, if memory can be found for it."""
        if not self.waiting or len(self.running) >= MAX_SEQUENCES:
            return False
        sequence = self.waiting[0]
        sequence.regime = self._regime(sequence)
        while True:
            hit = self.cache.find_prefix(sequence)
            if any(self._worth_waiting(sequence, hit, other) for other, _ in plan.runs):
                return False
            if self._allocate(sequence, hit, plan):
                break
            if not self._preempt_paused():
                return False
        if self.cache.caches(sequence):
            last = len(sequence.tokens) - 1
            boundaries = (min(last, length - self.policy.lookahead) for length in sequence.boundaries)
            sequence.marks = {hit.known, *boundaries}  # where it parts from an earlier sequence, a third may too
        if sequence.alone_until:
            sequence.alone_until = max(sequence.alone_until, sequence.computed + 1)
        if sequence.cached is None:
            sequence.cached = sequence.computed
        self.running.append(self.waiting.popleft())
        return True

    def _allocate(self, sequence: Sequence, hit: Hit, plan: BatchPlan) -> bool:
        holders = len(self.running) + len(self.paused)
        if holders >= MAX_SEQUENCES or not self.cache.slots.available:
            return False
        # Each running sequence is left a page to grow into, or it would soon preempt this one.
        if self.cache.allocate(sequence, hit, len(self.running), plan.copies):
            return True
        # A hit holds a page and a slot more than a cold start, which even a lone sequence may lack.
        return not holders and self.cache.allocate(sequence, Hit(), 0, plan.copies)

    def _worth_waiting(self, sequence: Sequence, hit: Hit, other: Sequence) -> bool:
        """Whether `other` is now computing a long prefix of `sequence`, which it will leave in the prefix cache."""
        if not (self.cache.caches(sequence) and other.cacheable) or other.regime != sequence.regime:
            return False
        if other.computed >= max(other.marks, default=0):
            return False
        shared = min(common_length(sequence.keys, other.keys), sequence.first_output)
        return shared - max(hit.length, other.computed) >= WORTH_WAITING

    def _regime(self, sequence: Sequence) -> int:
        """How many of the rotary thresholds it has passed."""
        return sum(len(sequence.tokens) > threshold for threshold in self.policy.thresholds)
