"""Which tokens run next, and in whose memory. Plain Python: there is no tensor here."""

from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field

from specloom.kernels.batch import NONE, PAGE_SIZE, Bounds, PageGroup, Span


class Pool:
    """Numbers below a limit. Those given back go out first, so memory is touched only as it is needed."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._fresh = 0
        self._returned: list[int] = []

    @property
    def free(self) -> int:
        return self.size - self._fresh + len(self._returned)

    def take(self) -> int:
        if self._returned:
            return self._returned.pop()
        self._fresh += 1
        return self._fresh - 1

    def give(self, number: int) -> None:
        if number != NONE:
            self._returned.append(number)


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    all_outputs: bool = False  # logits for every token, and not only the last
    cuts: Collection[int] = ()  # positions at which a run must end
    computed: int = 0
    slot: int = NONE
    pages: dict[PageGroup, list[int]] = field(default_factory=dict)


class Scheduler:
    def __init__(self, bounds: Bounds, max_batch_tokens: int) -> None:
        self.max_batch_tokens = max_batch_tokens
        self.pages = {group: Pool(count) for group, count in bounds.pages.items()}
        self.slots = Pool(bounds.slots)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.waiting:
            self.waiting.remove(sequence)
        if sequence in self.running:
            self.running.remove(sequence)
        for group, pages in sequence.pages.items():
            while pages:
                self.pages[group].give(pages.pop())
        self.slots.give(sequence.slot)
        sequence.slot, sequence.computed = NONE, 0

    def restart(self, sequence: Sequence) -> None:
        """Free its memory. It is next in line, to be computed from its first token."""
        self.remove(sequence)
        self.waiting.appendleft(sequence)

    def plan(self) -> list[tuple[Sequence, Span]]:
        """The next batch. Older sequences go first, and take the pages of younger ones when short."""
        batch: list[tuple[Sequence, Span]] = []
        room = self.max_batch_tokens
        while room and (len(batch) < len(self.running) or self._admit()):
            sequence = self.running[len(batch)]
            start = sequence.computed
            end = min(len(sequence.tokens), start + room, *(cut for cut in sequence.cuts if cut > start))
            while not self._fits(sequence, end):
                youngest = self.running[-1]
                self.restart(youngest)
                if youngest is sequence:
                    return batch
            batch.append((sequence, self._span(sequence, end)))
            room -= end - start
        return batch

    def advance(self, sequence: Sequence, span: Span) -> None:
        sequence.computed = span.position + len(span.tokens)
        for window, pages in sequence.pages.items():
            if window is not None:
                first, last = (max(0, at - window + 1) // PAGE_SIZE for at in (span.position, sequence.computed))
                for index in range(first, last):
                    self.pages[window].give(pages[index])
                    pages[index] = NONE

    def _admit(self) -> bool:
        if not (self.waiting and self.slots.free and self._fits(self.waiting[0], len(self.waiting[0].tokens))):
            return False
        sequence = self.waiting.popleft()
        sequence.slot, sequence.pages = self.slots.take(), {group: [] for group in self.pages}
        self.running.append(sequence)
        return True

    def _fits(self, sequence: Sequence, end: int) -> bool:
        needed = -(-end // PAGE_SIZE)
        return all(needed - len(sequence.pages.get(group, ())) <= pool.free for group, pool in self.pages.items())

    def _span(self, sequence: Sequence, end: int) -> Span:
        for group, pages in sequence.pages.items():
            while len(pages) * PAGE_SIZE < end:
                pages.append(self.pages[group].take())
        start, length = sequence.computed, len(sequence.tokens)
        return Span(
            sequence.tokens[start:end],
            position=start,
            horizon=length,
            pages=sequence.pages,
            source_slot=sequence.slot if start else NONE,
            target_slot=sequence.slot,
            outputs=end - start if sequence.all_outputs else int(end == length),
        )
