"""Which expert lies in which slot of a pool. It is plain Python, and holds no tensor."""

from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence

Places = dict[int, int]  # slots, by expert
_Key = tuple[int, int]  # a layer, and one of its experts


class Slots:
    """Least recently used, but for one rule: of what a single step needs, a layer keeps no more than its share.

    The rest is first to go. Otherwise a step that needs more than the pool holds, as a long prompt does, would
    evict each expert shortly before the next step asks for it.

    An interrupt may fall between any two statements. Only `_owners` says what a slot holds, and it names nothing
    while the slot is being written.
    """

    def __init__(self, count: int, layers: int) -> None:
        self.count = count
        self.share = count // (layers + 1)
        self._transit = count - layers * self.share  # what one pass may fill without taking from any share
        self._owners: list[_Key | None] = [None] * count
        self._last: dict[_Key, int] = {}  # where each expert was last put
        self._order: OrderedDict[int, None] = OrderedDict()  # the slots ever used, next to go first

    def find(self, layer: int, expert: int) -> int | None:
        slot = self._last.get(key := (layer, expert))
        return slot if slot is not None and self._owners[slot] == key else None

    def passes(
        self, layer: int, needed: Iterable[int], recent: Sequence[int], fill: Callable[[Places], None]
    ) -> Iterator[Places]:
        """The `needed` experts in ascending order, as many at a time as can be in the pool together.

        `recent` has those of the whole step, the last to be used first. `fill` writes the missing ones.
        """
        rest = deque(sorted(needed))
        kept = set(recent[: self.share])
        while rest:
            places, missing = self._next_pass(layer, rest)
            if missing:
                fill(missing)
            for expert, slot in missing.items():
                self._last[layer, expert] = slot
                self._owners[slot] = layer, expert
            yield places
            for expert in places.keys() - kept:
                self._order.move_to_end(places[expert], last=False)

    def _next_pass(self, layer: int, rest: deque[int]) -> tuple[Places, Places]:
        """Takes its experts from `rest`. Returns the slots of all of them, and of those that are missing."""
        wanted = set()
        for expert in reversed(rest):  # if one of these must go, let it be the one that is needed last
            if (slot := self.find(layer, expert)) is not None:
                self._order.move_to_end(slot)
                wanted.add(slot)
        places: Places = {}
        missing: Places = {}
        while rest:
            if (slot := self.find(layer, rest[0])) is None:
                slot = len(self._order) if len(self._order) < self.count else next(iter(self._order))
                if places and (slot in wanted or len(missing) == self._transit):
                    break
                self._owners[slot] = self._order[slot] = None
                self._order.move_to_end(slot)
                wanted.add(slot)
                missing[rest[0]] = slot
            places[rest.popleft()] = slot
        return places, missing
