"""A type's configs, each given as its differences from a usual one."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import Any

from specloom.parity.configs.fields import UNKNOWN
from specloom.parity.configs.space import LAYERS, MAX_PARAMETERS, Choices, Space, Unusable
from specloom.parity.fuzz.examples import choice_strings, picker
from specloom.registry.config.scope import ABSENT
from specloom.registry.validate.outline import ROPE_KEYS

Changes = dict[str, Any]  # by the spec's name for each key; ABSENT leaves the key out

_SMALL = 6  # a whole number up to this is a period, a kernel's width or the like, which suits a tiny model too
# Engines often take for granted what most published models have, such as heads that together are as wide as the model.
_CONVENTIONAL = {
    "vocab_size": 48,
    "num_hidden_layers": 4,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": "$hidden_size // $num_attention_heads",
}


@dataclass(frozen=True)
class Usual:
    """A config of tiny sizes whose options are all at their defaults."""

    space: Space
    values: Mapping[str, Any]
    always: Mapping[str, Any]

    def changes_to(self, drawn: Choices) -> Changes:
        values = {**drawn.values, **drawn.rope}
        return {
            key: value
            for key, value in values.items()
            if key not in self.always and value != self.values.get(key, ABSENT) and not self._restates(key, value)
        }

    def config(self, changes: Changes, most: int = MAX_PARAMETERS) -> dict[str, Any]:
        """Raises Unusable unless the spec and its reference both accept the result."""
        space = self.space
        values = dict(self.values)
        if changes.keys() & {"rope_parameters", "rope_scaling", "rope_theta"}:
            values.pop("rope_parameters", None)
        values |= {**changes, **self.always}
        if isinstance(layers := values.get(LAYERS), int):
            values = {key: self._fitted(key, value, layers) for key, value in values.items()}
        rope = {key: values.pop(key) for key in ROPE_KEYS if key in values}
        names = {key: space.domains[key].spellings[0] if key in space.domains else key for key in values}
        config = space.config_of(Choices(values, names, rope))
        space.admit(config, most)
        return config

    def switched(self) -> Iterator["Usual"]:
        """Copies that each have one switch away from its default, since an engine may assume what models publish."""
        for key, domain in self.space.domains.items():
            default = _default(self.space, key)
            if domain.role == "read" and type(default) is bool and self.values.get(key) is ABSENT:
                other = replace(self, values={**self.values, key: not default})
                if key not in self.always and _is_usable(other):
                    yield other

    def _restates(self, key: str, value: Any) -> bool:
        return self.values.get(key, ABSENT) is ABSENT and value == _default(self.space, key)

    def _fitted(self, key: str, value: Any, layers: int) -> Any:
        """A list that was drawn for another number of layers, cut or repeated to this one."""
        domain = self.space.domains.get(key)
        if not domain or not value or not isinstance(value, list | str) or "$" in value:
            return value
        if domain.form == "layers":
            return [layer for layer in value if not isinstance(layer, int) or layer < layers]
        if domain.form == "per_layer":
            entries = list(islice(cycle(value), layers))
            return "".join(entries) if isinstance(value, str) else entries
        return value


def draws(space: Space, count: int, seed: int) -> Iterator[Choices]:
    """Those that the fuzzer would try in a run of `count` examples, the simplest first, and some to spare."""
    for choices in choice_strings(count, seed):
        with suppress(Unusable):
            yield space.draw_with_choices(picker(choices), ["reference"], seed, Counter())[1]


def usual_configs(space: Space, hints: Mapping[str, Any]) -> Iterator[Usual]:
    """Candidates, the likeliest first. They do not depend on a run's seed."""
    sized = tiny_configs(space, hints)
    first = list(islice(sized, 1))
    yield from first
    yield from islice(sized, 2)
    for usual in first:
        yield from usual.switched()
    yield from sized


def tiny_configs(space: Space, hints: Mapping[str, Any]) -> Iterator[Usual]:
    """Drawn configs, with their options put back to the defaults. The first has conventional sizes."""
    given = {key: ABSENT if value == "default" else value for key, value in hints.get("usual", {}).items()}
    read = [key for key, domain in space.domains.items() if domain.role == "read"]
    conventional = {key: value for key, value in _CONVENTIONAL.items() if key in read}
    for drawn in draws(space, 1, 0):
        rope = {key: value for key, value in drawn.rope.items() if key in space.spec.schema.fuzz.values}
        usual = Usual(space, {**drawn.values, **rope, **given}, hints.get("always", {}))
        wanted = {key: ABSENT for key in drawn.values if is_option(space, key)} | conventional
        usual = _with_those_usable(usual, {key: value for key, value in wanted.items() if key not in given})
        conventional = {}
        if _is_usable(usual):
            yield usual


def _with_those_usable(usual: Usual, wanted: Changes) -> Usual:
    """Some default may not suit the sizes, and is then passed over."""
    changed = replace(usual, values={**usual.values, **wanted})
    if _is_usable(changed):
        return changed
    items = list(wanted.items())
    if len(items) > 1:
        for half in (items[len(items) // 2 :], items[: len(items) // 2]):
            usual = _with_those_usable(usual, dict(half))
    return usual


def features(changes: Changes) -> frozenset[str]:
    """The keys that are changed. A rotary setting is named the same in each of its spellings and places."""
    found = set[str]()
    for key, value in changes.items():
        if key in ROPE_KEYS:
            found |= set(_rope_features(key, value))
        else:
            found.add(key)
    return frozenset(found)


def without_one_setting(value: Any) -> Iterator[Any]:
    """Copies of a nested mapping that each lack one of its innermost keys."""
    if not isinstance(value, dict):
        return
    for key, inner in value.items():
        if isinstance(inner, dict):
            yield from (value | {key: smaller} for smaller in without_one_setting(inner))
        else:
            yield {name: other for name, other in value.items() if name != key}


def _rope_features(key: str, value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _rope_features(name, inner)
    elif key not in ("type", "rope_type"):
        yield key
    elif value != "default":
        yield f"rope_type={value}"


def _default(space: Space, key: str) -> Any:
    names = space.domains[key].spellings if key in space.domains else ()
    return next((space.fields.by_key[name].default for name in names if name in space.fields.by_key), UNKNOWN)


def is_option(space: Space, key: str) -> bool:
    """Whether the key can be left to its default. A tiny model has to give its sizes."""
    domain = space.domains[key]
    default = _default(space, key)
    is_size = domain.role == "read" and type(default) is int and (default > _SMALL or bool(domain.out_of))
    return domain.optional and not is_size


def _is_usable(usual: Usual) -> bool:
    try:
        usual.config({})
    except Unusable:
        return False
    return True
