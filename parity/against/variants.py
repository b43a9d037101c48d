"""A type's configs, each given as its differences from a usual one."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import Any

from specloom.parity.configs.fields import UNKNOWN
from specloom.parity.configs.space import LAYERS, Choices, Space, Unusable
from specloom.parity.fuzz.examples import choice_strings, picker
from specloom.registry.config.scope import ABSENT
from specloom.registry.validate.outline import ROPE_KEYS

Changes = dict[str, Any]  # by the spec's name for each key; ABSENT leaves the key out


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

    def config(self, changes: Changes) -> dict[str, Any]:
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
        space.admit(config)
        return config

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
    """Candidates, which differ in their sizes. They do not depend on a run's seed."""
    for drawn in draws(space, 1, 0):
        usual = Usual(space, {**drawn.values, **hints.get("usual", {})}, hints.get("always", {}))
        options = [key for key in drawn.values if _is_option(space, key) and key not in hints.get("usual", {})]
        plain = replace(usual, values={**usual.values, **dict.fromkeys(options, ABSENT)})
        if _is_usable(plain):
            yield plain
        elif _is_usable(usual):  # some default does not suit these sizes
            for key in options:
                plainer = replace(usual, values={**usual.values, key: ABSENT})
                if usual.values[key] is not ABSENT and _is_usable(plainer):
                    usual = plainer
            yield usual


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


def _is_option(space: Space, key: str) -> bool:
    """Whether the key can be left to its default. A whole number is a size, which a tiny model has to give."""
    domain = space.domains[key]
    default = _default(space, key)
    is_size = domain.role == "read" and type(default) is int and default > 1
    return domain.optional and not is_size


def _is_usable(usual: Usual) -> bool:
    try:
        usual.config({})
    except Unusable:
        return False
    return True
