"""How two architectures differ, in blocks and options."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from specloom.registry.comparison import alike
from specloom.registry.export.options import NONE, Described, Options, ends, layers, numbers
from specloom.registry.factory import Blueprint


@dataclass(frozen=True)
class Contrast:
    part: str  # "model", or a sublayer with its block
    option: str
    first: str
    second: str


def contrasts(first: Blueprint, second: Blueprint, of_types: bool = False) -> list[Contrast]:
    """Two types have no sizes of their own. With `of_types`, a size that both take from one key is no difference."""
    found = list(_options("model", {0: ends(first)}, {0: ends(second)}, of_types))
    stacks = [layers(first), layers(second)]
    orders = [dict(enumerate(" > ".join(own.name for own in layer) for layer in stack)) for stack in stacks]
    if set(orders[0].values()) != set(orders[1].values()):
        found.append(Contrast("layer", "sublayers", *(_by_layer(order) for order in orders)))
    sides = [_by_sublayer(stack) for stack in stacks]
    for name in dict.fromkeys((*sides[0], *sides[1])):
        own = [side.get(name, {}) for side in sides]
        blocks = [
            {index: side[index].block if index in side else NONE for index in range(len(stack))}
            for side, stack in zip(own, stacks, strict=True)
        ]
        if _differ(*blocks):
            found.append(Contrast(name, "block", *(_by_layer(side) for side in blocks)))
        if all(own):
            ours, theirs = ({i: each.around for i, each in side.items()} for side in own)
            found += _options(name, ours, theirs, of_types)
        for block in dict.fromkeys(each.block for side in own for each in side.values()):
            ours, theirs = ({i: each.options for i, each in side.items() if each.block == block} for side in own)
            found += _options(f"{name}: {block}", ours, theirs, of_types)
    return found


def _by_sublayer(stack: list[list[Described]]) -> dict[str, dict[int, Described]]:
    found: dict[str, dict[int, Described]] = defaultdict(dict)
    for index, layer in enumerate(stack):
        for sublayer in layer:
            found[sublayer.name][index] = sublayer
    return found


def _options(
    part: str, first: Mapping[int, Options], second: Mapping[int, Options], of_types: bool
) -> Iterator[Contrast]:
    """Each side has the options of some layers. Where one side lacks an option, the other's default is passed over."""
    for name in dict.fromkeys(name for side in (first, second) for options in side.values() for name in options):
        sides = [{i: options[name] for i, options in side.items() if name in options} for side in (first, second)]
        every = [option for side in sides for option in side.values()]
        keys = [frozenset().union(*(option.keys for option in side.values())) for side in sides]
        if not all(sides):
            differs = not all(option.is_default for option in every)
        elif of_types and keys[0] and keys[0] == keys[1] and all(type(option.value) is int for option in every):
            differs = False
        else:
            values = [{index: option.value for index, option in side.items()} for side in sides]
            differs = _differ(*values) or (of_types and bool(keys[0]) != bool(keys[1]))
        if differs:
            texts = [_by_layer({index: option.text for index, option in side.items()}) for side in sides]
            named = (
                f"{text} (${', $'.join(sorted(own))})" if of_types and own else text
                for text, own in zip(texts, keys, strict=True)
            )
            yield Contrast(part, name, *named)


def _differ(first: Mapping[int, object], second: Mapping[int, object]) -> bool:
    """In a layer that both have, or by a value that one of them has in no layer."""
    if any(not alike(first[index], second[index]) for index in first.keys() & second.keys()):
        return True
    ours, theirs = ([*{repr(value): value for value in side.values()}.values()] for side in (first, second))
    pairs = ((ours, theirs), (theirs, ours))
    return any(not any(alike(value, other) for other in others) for values, others in pairs for value in values)


def _by_layer(texts: Mapping[int, str]) -> str:
    groups: dict[str, list[int]] = defaultdict(list)
    for index, text in texts.items():
        groups[text].append(index)
    if len(groups) < 2:
        return next(iter(groups), "-")
    if len(groups) > 4:
        return f"{texts[min(texts)]} to {texts[max(texts)]}, by layer"
    return "; ".join(f"{text} in {numbers(indices)}" for text, indices in groups.items())
