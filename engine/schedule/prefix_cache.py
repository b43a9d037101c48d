"""The prefix cache: a tree of tokens, a page at a time, whose nodes keep pages and snapshots of state.

Pages are only ever appended to. So a node for part of a page can keep one that its sequence is
still filling, and whoever continues from there takes a copy.
"""

from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Final, Literal

from specloom.engine.schedule.pool import Pool
from specloom.kernels.batch import NONE, PAGE_SIZE, PageGroup

MAX_SNAPSHOTS = 128  # each is a whole slot, so they would otherwise fill the budget in a few hundred requests
STATE: Final = "state"

Kind = PageGroup | Literal["state"]


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def first_visible(group: PageGroup, position: int) -> int:
    """The index of the oldest page that the token at `position` reads."""
    return 0 if group is None else max(0, position - group + 1) // PAGE_SIZE


@dataclass(eq=False, slots=True)
class _Node:
    parent: "_Node | None" = None
    key: tuple[int, ...] = ()
    children: dict[tuple[int, ...], "_Node"] = field(default_factory=dict)
    held: dict[Kind, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Hit:
    length: int = 0  # tokens for which every layer has its state
    pages: Mapping[PageGroup, Sequence[int]] = field(default_factory=dict)
    slot: int = NONE
    known: int = 0  # tokens that an earlier sequence shared, whether or not their state was kept


class PrefixCache:
    def __init__(self, pages: Mapping[PageGroup, Pool], slots: Pool | None, lookahead: int) -> None:
        """`slots` is None without recurrent state. What a position stores depends on `lookahead` later tokens."""
        self._groups = list(pages)
        self._lookahead = lookahead
        self._pools: dict[Kind, Pool] = {group: pages[group] for group in self._groups}
        if slots:
            self._pools[STATE] = slots
        self._roots: dict[int, _Node] = {}  # by rotary regime
        self._recency: dict[Kind, OrderedDict[_Node, None]] = {kind: OrderedDict() for kind in self._pools}

    def find(self, regime: int, tokens: Sequence[int], limit: int) -> Hit:
        """The longest usable prefix of at most `limit` tokens."""
        path = [self._roots.setdefault(regime, _Node())]
        for end in range(PAGE_SIZE, limit + 1, PAGE_SIZE):
            if not (child := path[-1].children.get(self._key(tokens, end))):
                break
            path.append(child)
        known = (len(path) - 1) * PAGE_SIZE
        for length, nodes in self._ends(path, tokens, limit):
            if all(kind in node.held for node, kind in self._needs(nodes, length)):
                for node, kind in self._needs(nodes, length):
                    self._recency[kind].move_to_end(node)
                pages = {group: _table(nodes[1:], group, length) for group in self._groups}
                return Hit(length, pages, nodes[-1].held.get(STATE, NONE), known)
        return Hit(known=known)

    def store(
        self, regime: int, tokens: Sequence[int], length: int, pages: Mapping[PageGroup, Sequence[int]], slot: int
    ) -> None:
        """Keep the first `length` tokens' pages, and `slot` as the state after them."""
        path = [self._roots.setdefault(regime, _Node())]
        for start in range(0, length, PAGE_SIZE):
            key = self._key(tokens, min(length, start + PAGE_SIZE))
            parent = path[-1]
            path.append(parent.children.get(key) or parent.children.setdefault(key, _Node(parent, key)))
        # Last page first, so that a prefix outlives what follows it.
        for index in reversed(range(len(path) - 1)):
            for group in self._groups:
                self._keep(path[index + 1], group, pages[group][index])
        if STATE in self._pools:
            self._keep(path[-1], STATE, slot)
        self._prune(path[-1])
        if len(self._recency.get(STATE, ())) > MAX_SNAPSHOTS:
            self._drop(next(iter(self._recency[STATE])), STATE)

    def evict(self, kind: Kind) -> None:
        """Free one of `kind`, least recently used first. Its pool must have one available."""
        pool = self._pools[kind]
        while not pool.free:
            node = next(iter(self._recency[kind]))
            if pool.in_use(node.held[kind]):
                self._recency[kind].move_to_end(node)
            else:
                self._drop(node, kind)

    def clear(self) -> None:
        for kind, nodes in self._recency.items():
            while nodes:
                self._drop(next(iter(nodes)), kind)

    def _key(self, tokens: Sequence[int], end: int) -> tuple[int, ...]:
        return tuple(tokens[(end - 1) // PAGE_SIZE * PAGE_SIZE : end + self._lookahead])

    def _ends(self, path: list[_Node], tokens: Sequence[int], limit: int) -> Iterator[tuple[int, list[_Node]]]:
        """Each length at which a node ends, longest first, with the nodes up to it. It uses up `path`."""
        on_path = 0  # children that are known to be whole pages
        while path:
            start = (len(path) - 1) * PAGE_SIZE
            children = path[-1].children
            for end in range(min(limit, start + PAGE_SIZE - 1), start, -1) if len(children) > on_path else ():
                if child := children.get(self._key(tokens, end)):
                    yield end, [*path, child]
            if start:
                yield start, path
            path.pop()
            on_path = 1

    def _needs(self, path: list[_Node], length: int) -> Iterator[tuple[_Node, Kind]]:
        """What a sequence reads if it continues from `length`, likeliest to be missing first."""
        if STATE in self._pools:
            yield path[-1], STATE
        for group in sorted(self._groups, key=lambda group: group is None):
            for index in range(len(path) - 1, first_visible(group, length), -1):
                yield path[index], group

    def _keep(self, node: _Node, kind: Kind, number: int) -> None:
        if kind not in node.held and number != NONE:
            node.held[kind] = number
            self._pools[kind].keep(number)
            self._recency[kind][node] = None
        elif kind in node.held and number != NONE:
            self._recency[kind].move_to_end(node)

    def _drop(self, node: _Node, kind: Kind) -> None:
        if kind is None:  # every later token reads this page, so nothing below it is of use
            below = [node]
            while below:
                lost = below.pop()
                below += lost.children.values()
                lost.children.clear()
                for held in list(lost.held):
                    self._forget(lost, held)
        else:
            self._forget(node, kind)
        self._prune(node)

    def _forget(self, node: _Node, kind: Kind) -> None:
        self._pools[kind].forget(node.held.pop(kind))
        del self._recency[kind][node]

    def _prune(self, node: _Node) -> None:
        while node.parent and not node.held and not node.children:
            del node.parent.children[node.key]
            node = node.parent


def _table(nodes: Sequence[_Node], group: PageGroup, length: int) -> list[int]:
    first = first_visible(group, length)
    return [NONE] * first + [node.held[group] for node in nodes[first:]]
