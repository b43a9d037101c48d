"""Moving a text model's map of names into the modules in which a wrapper may hold it."""

from collections.abc import Sequence
from typing import Any

from specloom.registry.language.expressions import is_expression
from specloom.registry.language.tree import Map, locate


def moved_names(names: Map, within: Sequence[str], towers: Sequence[str]) -> Map:
    """`names`, with each tensor's places in the wrapper ahead of its own, and the towers skipped."""
    prefixes = _alternatives(names.get("prefix")) or [""]
    bases = {prefix.partition(".")[0] for prefix in prefixes} - {""}

    def places(name: str) -> list[str]:
        """Of `model.norm` within `llm`: `llm.model.norm`, `llm.norm` and `model.norm`."""
        if is_expression(name) or name.startswith("*"):
            return [name]
        first, _, rest = name.partition(".")
        forms = [name, rest] if first in bases else [name]
        return [*(f"{module}.{form}".rstrip(".") for module in within for form in forms), name]

    def all_places(node: Any) -> list[Any]:
        found = [place for name in _alternatives(node) for place in (places(name) if isinstance(name, str) else [name])]
        return [place for index, place in enumerate(found) if place not in found[:index]]

    moved = names.only(names)
    for key, node in names.without("prefix", "skip").items():
        if absolute := [name[1:] for name in _alternatives(node) if _is_absolute(name)]:
            relative = [name for name in _alternatives(node) if not _is_absolute(name)]
            moved[key] = [*(f"/{place}" for place in all_places(absolute)), *relative]
    moved.put("prefix", all_places(prefixes), locate(names, ["prefix"]))
    beside = [pattern for tower in towers for pattern in (tower, f"model.{tower}")]
    moved.put("skip", [*all_places(names.get("skip")), *beside], locate(names, ["skip"]))
    if isinstance(draft := names.get("draft"), Map) and "prefix" in draft:
        moved["draft"] = draft.only(draft)
        moved["draft"]["prefix"] = all_places(draft["prefix"])
    return moved


def _is_absolute(name: Any) -> bool:
    """Whether it goes without the map's prefix, as the head's name does."""
    return isinstance(name, str) and name.startswith("/")


def _alternatives(node: Any) -> list[Any]:
    """As in weights/mapping, which imports torch. Finding a spec must not."""
    if node is None:
        return []
    return node if isinstance(node, list) else [node]
