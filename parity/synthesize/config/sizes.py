"""Choosing small values for the sizes that a candidate does not read yet, so that the reference can be built."""

import random
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from specloom.parity.configs.cases import Case
from specloom.parity.configs.space import ROPE, Space
from specloom.parity.synthesize.config.fitting import BOOKKEEPING
from specloom.parity.synthesize.config.sections import config_for

TRIES = 4  # values for one key
SMALL_CONFIGS = 150
_COUNTS = (3, 5, 2, 4, 6, 7, 8, 9, 10, 12)
_WIDTHS = (10, 14, 22, 26, 34, 38, 18, 28, 44, 46, 16, 32)
_IS_A_COUNT = re.compile("heads|groups?$|experts|kernel|conv|expand|mult|count|ratio")


def distinct_sizes(space: Space, given: Mapping[str, Any], filled: Mapping[str, Any]) -> dict[str, Any]:
    """`given`, with another value for each unread key that sets a shape and is large, or equal to another size."""
    values = dict(given)
    sizes = {key: filled[key] for key in space.fields.by_key if type(filled.get(key)) is int}
    shapes = _shapes(space, values)
    for key in _unread_sizes(space, filled):
        taken = {1, *(size for other, size in sizes.items() if other != key)}
        pool = _COUNTS if _IS_A_COUNT.search(key) else _WIDTHS
        if sizes[key] not in taken and sizes[key] <= max(pool):
            continue
        lengths = {size for shape in shapes.values() for size in shape}
        choices = sorted((size for size in pool if size not in taken), key=lambda size: size in lengths)
        for size in choices[:TRIES]:
            changed = values | {key: size}
            found = _shapes(space, changed)
            if found == shapes or (found and _layout(found) != _layout(shapes)):
                break  # it sets no shape, or it decides which modules there are
            if found and space.reference.runs(config_for(space, changed)):
                values = changed
                shapes = found
                sizes[key] = size
                break
    return values


def with_small_sizes(space: Space, case: Case, draw: random.Random) -> Iterator[Case]:
    """Cases whose sizes are all powers of two, which meet most of the rules that an unfamiliar config has."""
    values = {key: value for key, value in space.flatten(case.config).items() if key != ROPE}
    defaults = {key: field.default for key, field in space.fields.by_key.items()}
    given = [key for key, value in values.items() if type(value) is int and not BOOKKEEPING.search(key)]
    keys = [key for key in {*given, *_unread_sizes(space, defaults)} if not re.search("vocab|position|layer", key)]
    # A size whose default is null may be one that the reference works out, or one that it cannot do without.
    nullable = [key for key, field in space.fields.by_key.items() if field.default is None and field.accepts(4)]
    nullable = [key for key in nullable if key not in keys and not BOOKKEEPING.search(key) and "layer" not in key]
    for _ in range(SMALL_CONFIGS):
        chosen = [*sorted(keys), *draw.choice(([], nullable))]
        sizes = {key: draw.choice((2, 4, 1, 2) if _IS_A_COUNT.search(key) else (8, 16, 32)) for key in chosen}
        with suppress(Exception):  # it refuses these sizes
            config = config_for(space, values | sizes)
            space.reference.config(config)
            yield case.changed(config=config)


def _unread_sizes(space: Space, values: Mapping[str, Any]) -> list[str]:
    keys = (key for key, domain in space.domains.items() if domain.role == "unread" and not BOOKKEEPING.search(key))
    return [key for key in keys if type(values.get(key)) is int and values[key] > 0 and key in space.fields.by_key]


def _shapes(space: Space, values: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    with suppress(Exception):  # it refuses these sizes
        skeleton = space.reference.skeleton(config_for(space, values))
        return {name: tuple(tensor.shape) for name, tensor in skeleton.state_dict().items()}
    return {}


def _layout(shapes: Mapping[str, Any]) -> set[str]:
    """The names, without the numbers of experts."""
    return {re.sub(r"(\.\d+\..*?)\.\d+\.", r"\1.", name) for name in shapes}
