"""Which tokens run next, and in whose memory. Plain Python: there is no tensor here."""

from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field

from specloom.engine.schedule.pool import Pool
from specloom.engine.schedule.prefix_cache import STATE, Hit, Kind, PrefixCache, first_visible, pages_for
from specloom.engine.schedule.sequence import Sequence, common_length
from specloom.kernels.batch import NONE, PAGE_SIZE, Bounds, PageGroup, Span

MAX_SEQUENCES = 256  # that run at once; more wait their turn
MAX_OUTPUTS = 256  # rows of logits in a step, each as wide as the vocabulary
WORTH_WAITING = 4 * PAGE_SIZE  # tokens that a sequence would rather take from another than compute beside it


@dataclass(frozen=True)
class Policy:
    max_batch_tokens: int
    recurrent: bool = False  # whether slots hold anything
    prefix_cache: bool = False
    lookahead: int = 0  # later tokens on which what a position stores depends
    thresholds: Collection[int] = ()  # lengths past which every position is rotated differently


@dataclass
class BatchPlan:
    runs: list[tuple[Sequence, Span]] = field(default_factory=list)
    copies: list[tuple[PageGroup, int, int]] = field(default_factory=list)  # (group, from, to), made first, in order
    tokens: int = 0
    outputs: int = 0


def pages_at_once(group: PageGroup, length: int) -> int:
    """The fewest pages with which a sequence can reach `length`."""
    return pages_for(length) if group is None else min(pages_for(length), pages_for(group - 1) + 1)


def longest_sequence(bounds: Bounds) -> int:
    short = [count for group, count in bounds.pages.items() if count < pages_at_once(group, bounds.positions)]
    return min(short) * PAGE_SIZE if short else bounds.positions


class Scheduler:
    def __init__(self, bounds: Bounds, policy: Policy) -> None:
        self.policy = policy
        self.pages = {group: Pool(count) for group, count in bounds.pages.items()}
        self.slots = Pool(bounds.slots)
        self.prefixes = PrefixCache(self.pages, self.slots if policy.recurrent else None, policy.lookahead)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first

    @property
    def idle(self) -> bool:
        """Whether no sequence is left, and none still holds memory."""
        pools = (self.slots, *self.pages.values())
        return not self.running and not self.waiting and all(pool.available == pool.size for pool in pools)

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence, intact: bool = True) -> None:
        """Free its memory. If that is `intact`, the prefix cache may keep it."""
        if sequence not in self.running:
            self.waiting.remove(sequence)
            return
        self.running.remove(sequence)
        if intact:
            self._store(sequence, sequence.computed, sequence.slot)
        self._release(sequence)

    def restart(self, sequence: Sequence, intact: bool = True) -> None:
        """It is next in line, to be computed again from whatever the prefix cache then has."""
        self.remove(sequence, intact)
        self.waiting.appendleft(sequence)

    def plan(self) -> BatchPlan:
        """The next batch. Older sequences go first, so decoding precedes prefill and takes its pages when short."""
        plan = BatchPlan()
        suspect = next((sequence for sequence in self.running if sequence.alone_until), None)
        if not suspect and self.waiting and self.waiting[0].alone_until and self._admit(plan):
            suspect = self.running[-1]
        if suspect and self._schedule(suspect, plan):
            return plan
        while plan.tokens < self.policy.max_batch_tokens and plan.outputs < MAX_OUTPUTS:
            if len(plan.runs) == len(self.running):
                alone = plan.runs and self.waiting and self.waiting[0].alone_until
                if alone or not self._admit(plan):
                    break
            sequence = self.running[len(plan.runs)]
            if not self._schedule(sequence, plan) or sequence.alone_until:
                break
        return plan

    def advance(self, sequence: Sequence, span: Span, end: int) -> None:
        """Record a run. Only the part up to `end` stands: the rest was wrong guesses."""
        if end in sequence.saved and end < span.position + len(span.tokens):
            sequence.slot, sequence.saved[end] = sequence.saved[end], sequence.slot
        sequence.computed = end
        if end >= sequence.alone_until:
            sequence.alone_until = 0
        for mark in sorted(mark for mark in sequence.marks if span.position < mark <= end):
            self._store(sequence, mark, sequence.saved.get(mark, NONE))
        self._release_borrowed(sequence)
        for group, pages in sequence.pages.items():
            for index in range(first_visible(group, span.position), first_visible(group, end)):
                self.pages[group].release(pages[index])
                pages[index] = NONE

    def outgrew_regime(self, sequence: Sequence) -> bool:
        return self._regime(sequence) != sequence.regime

    def draft_room(self, sequence: Sequence) -> int:
        """How many guesses could be verified before it ends or enters another regime."""
        length = len(sequence.tokens)
        return max(0, min([sequence.limit - 1, *(n for n in self.policy.thresholds if n >= length)]) - length)

    def extend(self, sequence: Sequence, end: int) -> int:
        """Give it pages up to `end`, or as far as they go at no other sequence's cost. Returns how far."""
        end = min(end, self._reach(sequence))
        for group, pages in sequence.pages.items():
            while len(pages) * PAGE_SIZE < end:
                pages.append(self._take(group))
        return end

    def _schedule(self, sequence: Sequence, plan: BatchPlan) -> bool:
        start = sequence.computed
        length = len(sequence.tokens)
        while self._reach(sequence) <= start:
            youngest = self.running[-1]
            self.restart(youngest)
            if youngest is sequence:
                return False
        first_output = max(start, sequence.first_output)
        room = min(self.policy.max_batch_tokens - plan.tokens, first_output - start + MAX_OUTPUTS - plan.outputs)
        # Guesses take only the rows that the sequences behind this one can spare.
        spare = room - (length - start) - (len(self.running) - len(plan.runs) - 1)
        guesses = max(0, min(len(sequence.draft), spare, self.slots.available if self.policy.recurrent else spare))
        end = min(length + guesses, start + room, *(cut for cut in sequence.cuts if cut > start))
        end = self.extend(sequence, end)
        del sequence.draft[max(0, end - length) :]
        if self.policy.recurrent:
            for saved in (*range(length, end), *(mark for mark in sequence.marks if start < mark <= end)):
                if self.slots.available:
                    sequence.saved[saved] = self._take(STATE)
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
        plan.tokens = plan.tokens + len(span.tokens)
        plan.outputs = plan.outputs + span.outputs
        return True

    def _admit(self, plan: BatchPlan) -> bool:
        if not self.waiting or len(self.running) >= MAX_SEQUENCES or not self.slots.available:
            return False
        sequence = self.waiting[0]
        hit = Hit()
        sequence.regime = self._regime(sequence)
        if self._caches(sequence):
            hit = self.prefixes.find(sequence.regime, sequence.tokens, sequence.first_output)
            if any(self._worth_waiting(sequence, hit, other) for other, _ in plan.runs):
                return False
        # A hit holds a page and a slot more than a cold start, which a sequence that runs alone may lack.
        if not (self._seat(sequence, hit, plan) or (not self.running and self._seat(sequence, Hit(), plan))):
            return False
        if self._caches(sequence):
            last = len(sequence.tokens) - 1
            lookahead = self.policy.lookahead
            # Where it parts from an earlier sequence, a third is likely to part too.
            sequence.marks = {hit.known, *(min(last, length - lookahead) for length in sequence.boundaries)}
        if sequence.alone_until:
            sequence.alone_until = max(sequence.alone_until, sequence.computed + 1)
        if sequence.cached is None:
            sequence.cached = sequence.computed
        self.running.append(self.waiting.popleft())
        return True

    def _worth_waiting(self, sequence: Sequence, hit: Hit, other: Sequence) -> bool:
        """Whether `other` is now computing a long prefix of `sequence`, which it will leave in the cache."""
        if not other.shares or other.regime != sequence.regime or other.computed >= max(other.marks, default=0):
            return False
        shared = min(common_length(sequence.tokens, other.tokens), sequence.first_output)
        return shared - max(hit.length, other.computed) >= WORTH_WAITING

    def _seat(self, sequence: Sequence, hit: Hit, plan: BatchPlan) -> bool:
        """Give it the memory of `hit` and a slot, if the rest of its tokens would then fit."""
        sequence.computed = hit.length
        sequence.snapshot = hit.slot
        sequence.pages = {group: list(hit.pages.get(group, ())) for group in self.pages}
        self.slots.use(hit.slot)
        fits = self.slots.available > 0
        for group, pages in sequence.pages.items():
            for page in pages:
                self.pages[group].use(page)
            whole = hit.length // PAGE_SIZE - first_visible(group, hit.length)
            needed = max(1, pages_at_once(group, len(sequence.tokens)) - whole)
            # Each running sequence is left a page to grow into, or it would soon evict this one.
            fits &= needed + len(self.running) <= self.pages[group].available
        if not fits:
            self._release(sequence)
            return False
        sequence.slot = self._take(STATE)
        for group, pages in sequence.pages.items() if hit.length % PAGE_SIZE else ():
            shared = pages[-1]
            pages[-1] = self._take(group)
            plan.copies.append((group, shared, pages[-1]))
            self.pages[group].release(shared)
        return True

    def _reach(self, sequence: Sequence) -> int:
        counts = (len(pages) + self.pages[group].available for group, pages in sequence.pages.items())
        return min(counts, default=2**31) * PAGE_SIZE

    def _take(self, kind: Kind) -> int:
        pool = self.slots if kind == STATE else self.pages[kind]
        if not pool.free:
            self.prefixes.evict(kind)
        return pool.take()

    def _regime(self, sequence: Sequence) -> int:
        return sum(len(sequence.tokens) > threshold for threshold in self.policy.thresholds)

    def _caches(self, sequence: Sequence) -> bool:
        return self.policy.prefix_cache and sequence.shares

    def _store(self, sequence: Sequence, length: int, slot: int) -> None:
        if self._caches(sequence) and 0 < length <= len(sequence.tokens) - self.policy.lookahead:
            self.prefixes.store(sequence.regime, sequence.tokens, length, sequence.pages, slot)

    def _release_borrowed(self, sequence: Sequence) -> None:
        for slot in (sequence.snapshot, *sequence.saved.values()):
            self.slots.release(slot)
        sequence.snapshot = NONE
        sequence.saved = {}

    def _release(self, sequence: Sequence) -> None:
        for group, pages in sequence.pages.items():
            while pages:
                self.pages[group].release(pages.pop())
        self._release_borrowed(sequence)
        self.slots.release(sequence.slot)
        sequence.slot = NONE
        sequence.computed = 0
        sequence.draft = []
