"""Changed copies of a spec's tree."""

from collections.abc import Iterator
from typing import Any

from specloom.registry.language.tree import REMOVE, KeyPath, Map, Where


def at(tree: Any, path: KeyPath, default: Any = None) -> Any:
    """The node at `path`, or `default` if there is none."""
    for key in path:
        in_map = isinstance(tree, dict) and key in tree
        in_list = isinstance(tree, list) and isinstance(key, int)
        if not (in_map or in_list):
            return default
        tree = tree[key]
    return tree


def as_tree(value: Any, where: Where) -> Any:
    """Plain data as a node whose every key is at `where`."""
    if isinstance(value, list):
        return [as_tree(item, where) for item in value]
    if isinstance(value, Map) or not isinstance(value, dict):
        return value
    node = Map()
    for key, item in value.items():
        node.put(key, as_tree(item, where), where)
    return node


def edited(tree: Map, path: KeyPath, value: Any = REMOVE) -> Map:
    """A copy with `value` at `path`, or without that key. It shares all that did not change."""
    return _edited(tree, path, value, next(iter(tree.where.values())))


def differences(old: Any, new: Any, path: KeyPath = ()) -> Iterator[KeyPath]:
    """The deepest paths at which two trees differ."""
    if isinstance(old, Map) and isinstance(new, Map):
        for key in {**old, **new}:
            yield from differences(old.get(key, REMOVE), new.get(key, REMOVE), (*path, key))
    elif old != new:
        yield path


def _edited(node: Any, path: KeyPath, value: Any, where: Where) -> Any:
    if not path:
        return as_tree(value, where)
    key = path[0]
    rest = path[1:]
    if isinstance(key, int):
        return [_edited(item, rest, value, where) if index == key else item for index, item in enumerate(node)]
    copy = node.only(node) if isinstance(node, Map) else Map()
    if value == REMOVE and (not rest or key not in copy):
        return copy.without(key)
    where = copy.where.get(key, where)
    copy.put(key, _edited(copy.get(key), rest, value, where), where)
    return copy
