"""The tree of a spec, in which every key remembers its line, and how two trees merge."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from specloom.messages import KeyPath

REMOVE = "$remove"
# These belong to a sublayer and not to its block, so they outlive a change of block.
SUBLAYER_KEYS = (
    "norm",
    "parallel",
    "direct",
    "input",
    "output",
    "input_scale",
    "branch_scale",
    "learned_scale",
    "skip_scale",
    "skip_from_norm",
)


@dataclass(frozen=True, order=True)
class Where:
    file: Path
    line: int

    def __str__(self) -> str:
        here = Path.cwd()
        return f"{self.file.relative_to(here) if self.file.is_relative_to(here) else self.file}:{self.line}"


class Map(dict[str, Any]):
    """A YAML mapping that knows the file and line of each key."""

    def __init__(self) -> None:
        super().__init__()
        self.where: dict[str, Where] = {}
        self.reads: dict[str, frozenset[str]] = {}  # once bound: the config keys behind each value

    def put(self, key: str, value: Any, where: Where) -> None:
        self[key] = value
        self.where[key] = where

    def only(self, keys: Iterable[str]) -> "Map":
        kept = Map()
        for key in keys:
            if key in self:
                kept.put(key, self[key], self.where[key])
                if key in self.reads:
                    kept.reads[key] = self.reads[key]
        return kept

    def without(self, *keys: str) -> "Map":
        return self.only(key for key in self if key not in keys)


def merge(base: Any, change: Any) -> Any:
    """`change` over `base`. Two maps merge key by key, and any other value replaces the old one.

    If `change` names another block, the old block's options are dropped.
    If `change` restates every key of `base`, its order of keys is used.
    `$remove` deletes a key. If there is no such key yet, it is kept for a later merge.
    """
    if not (isinstance(base, Map) and isinstance(change, Map)):
        return change
    if change.get("block", base.get("block")) != base.get("block"):
        base = base.only(SUBLAYER_KEYS)
    merged = base.only(change if base.keys() <= change.keys() else base)
    for key, value in change.items():
        if value == REMOVE and merged.get(key, REMOVE) != REMOVE:
            del merged[key]
        else:
            merged.put(key, merge(merged.get(key), value), change.where[key])
    return merged.only(change) if base.keys() <= change.keys() else merged


def settled(node: Any) -> Any:
    """`node` without any `$remove` that found no key. Those within `cases` stay: they apply once a case is chosen."""
    if not isinstance(node, Map):
        return node
    kept = node.only(key for key, value in node.items() if value != REMOVE)
    kept.update({key: settled(value) for key, value in kept.items() if key != "cases"})
    return kept


def walk(node: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Every node under `node`, itself first."""
    yield path, node
    if isinstance(node, dict):
        for key, child in node.items():
            yield from walk(child, (*path, key))
    elif isinstance(node, list):
        for index, child in enumerate(node):
            yield from walk(child, (*path, index))


def trail(root: Any, path: Iterable[str | int]) -> list[tuple[Map, str]]:
    """The maps on `path`, each with the key taken in it, as far as the tree goes."""
    found = []
    node = root
    for key in path:
        if isinstance(node, Map) and isinstance(key, str) and key in node:
            found.append((node, key))
        elif not (isinstance(node, list) and isinstance(key, int) and key < len(node)):
            break
        node = node[key]
    return found


def locate(root: Map, path: Iterable[str | int]) -> Where:
    """The line of the deepest key on `path`. If the tree has none of them, its first line."""
    found = trail(root, path)
    if not found:
        return min(root.where.values(), key=lambda where: where.line)
    node, key = found[-1]
    return node.where[key]


def plain(node: Any) -> Any:
    """A copy made of ordinary dicts and lists."""
    if isinstance(node, dict):
        return {key: plain(value) for key, value in node.items()}
    return [plain(item) for item in node] if isinstance(node, list) else node
