"""A checkpoint's tensor names, with the numbers of layers and experts taken out."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")


@dataclass
class NamePattern:
    """The weights that one name stands for."""

    name: str  # without .weight
    shapes: dict[int | None, tuple[int, ...]] = field(default_factory=dict)  # by layer; experts make a first axis


def layer_prefix(names: Iterable[str]) -> str:
    """What precedes the layer's number in most names."""
    stems = Counter(name[: found.start()] for name in names if (found := _NUMBER.search(name)))
    return max(stems, key=stems.__getitem__, default="")


def split(name: str, prefix: str) -> tuple[str, int | None, int | None]:
    """A name's pattern, its layer, and its expert or head."""
    if not (prefix and name.startswith(prefix)):
        return name, None, None
    layer, _, rest = name.removeprefix(prefix).partition(".")
    number = _NUMBER.search(rest)
    bare = number and rest[number.end() :] in (".weight", ".bias")  # one of a list of norms, or of a sequence
    if not number or (bare and "norm" not in rest):
        return f"{prefix}{{layer}}.{rest}", int(layer), None
    rest = _NUMBER.sub("{head}" if bare else "{expert}", rest, 1)
    return f"{prefix}{{layer}}.{rest}", int(layer), int(number[0])


def name_patterns(shapes: Mapping[str, tuple[int, ...]], prefix: str) -> dict[str, NamePattern]:
    found: dict[str, NamePattern] = {}
    counts = Counter(split(name, prefix)[:2] for name in shapes)
    for name, shape in shapes.items():
        pattern, layer, expert = split(name, prefix)
        stack = () if expert is None else (counts[pattern, layer],)
        stem = pattern.removesuffix(".weight")
        found.setdefault(stem, NamePattern(stem)).shapes[layer] = stack + shape
    return found
