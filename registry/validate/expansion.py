"""A node of a spec with a case chosen at every `match`, in enough ways that each case appears at least once."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from specloom.errors import SpecError
from specloom.registry.config.scope import chosen
from specloom.registry.language.expressions import is_expression
from specloom.registry.language.tree import REMOVE, Map
from specloom.registry.spec import Spec

MAX_VARIANTS = 2000
MAX_WORK = 100_000  # nodes in all the variants of one spec


@dataclass(frozen=True)
class Unbound:
    """Stands for an expression, whose value only a config can give."""

    text: str


class Expansion:
    """Expands the nodes of one spec. Cases within cases multiply, so the work is counted against MAX_WORK."""

    def __init__(self, spec: Spec) -> None:
        self._path = spec.path
        self._work = 0

    def spend(self, work: int) -> None:
        self._work += work
        if self._work > MAX_WORK:
            raise SpecError(
                f"{self._path}: with its cases written out, the spec passes the limit of {MAX_WORK:,} values. "
                "Use fewer cases within cases."
            )

    def of(self, node: Any) -> Iterator[Any]:
        """The variants of `node`. Each has a case chosen at every `match`, and `Unbound` for every expression."""
        self.spend(1)
        if is_expression(node):
            yield Unbound(node)
        elif isinstance(node, list):
            yield [next(self.of(item)) for item in node]
        elif not isinstance(node, Map):
            yield node
        elif "match" in node:
            for case in node["cases"].values():
                yield from self.of(chosen(node, case))
            if len(node["cases"]) == 1 and node["cases"].keys() <= {"true", "false"}:
                yield from self.of(node.without("match", "cases") or None)
        else:
            yield from self._of_map(node)

    def _of_map(self, node: Map) -> Iterator[Map]:
        """The map with the first variant of each value, then with one value at a time varied."""
        first = node.only(key for key in node if node[key] != REMOVE)
        choices = {key: list(islice(self.of(node[key]), MAX_VARIANTS + 2)) for key in first}
        first.update({key: values[0] for key, values in choices.items()})
        yield first
        for key, values in choices.items():
            for value in values[1:]:
                self.spend(len(first))
                other = first.only(first)
                other[key] = value
                yield other
