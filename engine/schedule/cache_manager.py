"""Which pages and slots each sequence holds. Plain Python: there is no tensor here."""

from specloom.engine.schedule.pool import Pool
from specloom.engine.schedule.prefix_cache import STATE, Hit, Kind, PrefixCache, first_visible, pages_for
from specloom.engine.schedule.sequence import Sequence
from specloom.kernels.batch import NONE, PAGE_SIZE, Bounds, PageGroup, Span

PageCopy = tuple[PageGroup, int, int]  # the group, the page to read, the page to write


def pages_at_once(group: PageGroup, length: int) -> int:
    """The fewest pages with which a sequence can reach `length`. A sliding window gives its old pages back."""
    return pages_for(length) if group is None else min(pages_for(length), pages_for(group - 1) + 1)


def longest_sequence(bounds: Bounds) -> int:
    """The longest that both the model's context and the KV cache allow."""
    short = [count for group, count in bounds.pages.items() if count < pages_at_once(group, bounds.positions)]
    return min(short) * PAGE_SIZE if short else bounds.positions


class CacheManager:
    """Hands out pages and slots, evicting from the prefix cache when none is free. It never preempts a sequence."""

    def __init__(self, bounds: Bounds, recurrent: bool, prefix_cache: bool, lookahead: int) -> None:
        self.pages = {group: Pool(count) for group, count in bounds.pages.items()}
        self.slots = Pool(bounds.slots)
        self.prefixes = PrefixCache(self.pages, self.slots if recurrent else None, lookahead)
        self._prefix_cache = prefix_cache
        self._lookahead = lookahead

    @property
    def unused(self) -> bool:
        """Whether no sequence holds anything. The prefix cache still may."""
        return all(pool.available == pool.size for pool in (self.slots, *self.pages.values()))

    def find_prefix(self, sequence: Sequence) -> Hit:
        if not self.caches(sequence):
            return Hit()
        return self.prefixes.find(sequence.regime, sequence.keys, sequence.first_output)

    def caches(self, sequence: Sequence) -> bool:
        """Whether it reads and feeds the prefix cache."""
        return self._prefix_cache and sequence.cacheable

    def allocate(self, sequence: Sequence, hit: Hit, spare_pages: int, copies: list[PageCopy]) -> bool:
        """Start it from `hit`, if the rest of its tokens would fit with `spare_pages` left over in each group.

        A last page that is only part full is shared, so the sequence gets its own, and an entry in `copies`.
        """
        sequence.computed = hit.length
        sequence.snapshot = hit.slot
        sequence.pages = {group: list(hit.pages.get(group, ())) for group in self.pages}
        self.slots.use(hit.slot)
        fits = self.slots.available > 0
        for group, pages in sequence.pages.items():
            for page in pages:
                self.pages[group].use(page)
            full_pages = hit.length // PAGE_SIZE - first_visible(group, hit.length)
            needed = max(1, pages_at_once(group, len(sequence.tokens)) - full_pages)
            fits &= needed + spare_pages <= self.pages[group].available
        if not fits:
            self._release(sequence)
            return False
        sequence.slot = self._take(STATE)
        if hit.length % PAGE_SIZE:
            for group, pages in sequence.pages.items():
                shared = pages[-1]
                pages[-1] = self._take(group)
                copies.append((group, shared, pages[-1]))
                self.pages[group].release(shared)
        return True

    def reach(self, sequence: Sequence) -> int:
        """The length that it could grow to, at no other sequence's cost."""
        counts = (len(pages) + self.pages[group].available for group, pages in sequence.pages.items())
        return min(counts, default=2**31) * PAGE_SIZE

    def extend(self, sequence: Sequence, end: int) -> int:
        """Give it pages up to `end`, or up to its `reach` if that is less. Returns how far they go."""
        end = min(end, self.reach(sequence))
        for group, pages in sequence.pages.items():
            while len(pages) * PAGE_SIZE < end:
                pages.append(self._take(group))
        return end

    def save_state_at(self, sequence: Sequence, length: int) -> None:
        """Lend it a slot, if one is available, in which the next step saves its state after `length` tokens."""
        if self.slots.available:
            sequence.saved[length] = self._take(STATE)

    def advance(self, sequence: Sequence, span: Span, end: int) -> None:
        """Record that `span` has run. Its tokens from `end` on were rejected drafts, so the state rolls back."""
        if end in sequence.saved and end < span.position + len(span.tokens):
            sequence.slot, sequence.saved[end] = sequence.saved[end], sequence.slot
        sequence.computed = end
        for mark in sorted(mark for mark in sequence.marks if span.position < mark <= end):
            self._store(sequence, mark, sequence.saved.get(mark, NONE))
        self._release_borrowed(sequence)
        for group, pages in sequence.pages.items():
            for index in range(first_visible(group, span.position), first_visible(group, end)):
                self.pages[group].release(pages[index])
                pages[index] = NONE

    def free(self, sequence: Sequence, intact: bool) -> None:
        """Take its memory back. The prefix cache may keep what is `intact`."""
        if intact:
            self._store(sequence, sequence.computed, sequence.slot)
        self._release(sequence)

    def _take(self, kind: Kind) -> int:
        pool = self.slots if kind == STATE else self.pages[kind]
        if not pool.free:
            self.prefixes.evict(kind)
        return pool.take()

    def _store(self, sequence: Sequence, length: int, slot: int) -> None:
        if self.caches(sequence) and 0 < length <= len(sequence.tokens) - self._lookahead:
            self.prefixes.store(sequence.regime, sequence.keys, length, sequence.pages, slot)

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
