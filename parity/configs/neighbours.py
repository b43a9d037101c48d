"""Small changes to a drawn config, for the search that steers examples to a branch."""

import ast
import random
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from specloom.parity.configs.domains import Domain, domains
from specloom.parity.configs.space import LAYERS, Choices, Space
from specloom.registry.config.scope import ABSENT
from specloom.registry.language.editing import edited
from specloom.registry.language.expressions import bare_word, parse
from specloom.registry.spec import Spec
from specloom.registry.validate.outline import ROPE_KEYS
from specloom.registry.validate.words import expressions_of

MAX_LAYERS = 130
MAX_NUMBER = 2**20  # of any other whole number


class Neighbours:
    def __init__(self, space: Space, draw: random.Random) -> None:
        self._space = space
        self._random = draw
        self._read = [key for key, domain in space.domains.items() if domain.role == "read"]

    def drawn(self, choices: Choices, keys: Iterable[str]) -> Choices:
        """With one or two of `keys` drawn again. If there are none, and now and then, any key that the spec reads."""
        own = self._drawable(keys)
        if not own or self._random.random() < 0.1:
            own = self._drawable((*self._read, *self._space.rope_keys))
        changed = self._random.sample(own, min(len(own), self._random.choice((1, 1, 2))))
        return self._space.redrawn(choices, changed, self._random.choice)

    def resized(self, choices: Choices) -> Choices:
        """With about half of its keys drawn again, so that a second example is not a copy of the first."""
        keys = self._drawable(key for key in (*self._read, *self._space.rope_keys) if self._random.random() < 0.5)
        return self._space.redrawn(choices, keys, self._random.choice)

    def any(self, choices: Choices, keys: Collection[str], compared: Sequence[Any]) -> Choices:
        """With one of `keys` at a value that may never be drawn. `compared` are those that its conditions look at."""
        own = sorted({LAYERS if key == "layer" else key for key in keys})
        if not own or self._random.random() < 0.25:
            return self.drawn(choices, keys)
        key = self._random.choice(own)
        if key.partition(".")[0] in ROPE_KEYS:
            return self._with_rope(choices, key, compared)
        if key not in self._space.domains or self._space.domains[key].role == "fixed":
            return choices
        domain = self._unsteered.get(key, self._space.domains[key])
        old = choices.values[key]
        if domain.form == "value":
            drawn = [*domain.values, ABSENT] if domain.optional else domain.values
            new = self._value(old, drawn, compared)
        else:
            new = self._list(old, domain, choices.values.get(LAYERS, 2), compared)
        if key == LAYERS and not (type(new) is int and 1 <= new <= MAX_LAYERS):
            return choices
        moved = replace(choices, values={**choices.values, key: new}, usual=False)
        lists = [name for name, other in self._space.domains.items() if other.form != "value"]
        return self._space.redrawn(moved, lists, self._random.choice) if key == LAYERS else moved

    def _drawable(self, keys: Iterable[str]) -> list[str]:
        own = {LAYERS if key == "layer" else key for key in keys}
        own |= {key.partition(".")[0] for key in own}
        return sorted(key for key in own if key in self._space.domains or key in ROPE_KEYS)

    def _value(self, old: Any, drawn: Sequence[Any], compared: Sequence[Any]) -> Any:
        """A new value of the same type as the key's others: a usual one, or one near a constant in the spec."""
        kinds = {type(value) for value in (old, *drawn) if value is not None and value is not ABSENT}
        near = [value for value in (*compared, *_items(compared)) if type(value) in (int, float, str)]
        named = near if near and self._random.random() < 0.6 else self._constants
        numbers = [value for value in (*named, old) if type(value) in (int, float)]
        candidates = [*drawn, *(value for value in named if isinstance(value, str) and (str in kinds or not kinds))]
        if int in kinds or not kinds:
            for number in numbers:
                if abs(number) < MAX_NUMBER:
                    whole = int(number)
                    candidates += [whole, whole + 1, whole - 1, 2 * whole, whole // 2, (whole // 24 + 1) * 24]
        if float in kinds:
            for number in numbers:
                candidates += [float(number), 1.5 * number, 0.5 * number]
        return self._random.choice(candidates or [old])

    def _list(self, old: Any, domain: Domain, layers: int, compared: Sequence[Any]) -> Any:
        if domain.form == "layers":
            return [layer for layer in range(layers) if self._random.random() < 0.5]
        entries = [value for value in domain.values if not isinstance(value, list)]
        if not entries or self._random.random() < 0.1:
            return ABSENT if domain.optional else old
        new = list(old) if isinstance(old, list | str) and old else self._random.choices(entries, k=layers)
        index = self._random.randrange(len(new))
        new[index] = self._value(new[index], entries, compared)
        return "".join(map(str, new)) if isinstance(old, str) else new

    def _with_rope(self, choices: Choices, key: str, compared: Sequence[Any]) -> Choices:
        outer, _, inner = key.partition(".")
        rope = dict(choices.rope)
        form = next((name for name in ("rope_scaling", "rope_parameters") if rope.get(name)), None)
        if not inner and outer in ("rope_theta", "partial_rotary_factor"):
            rope[outer] = self._value(rope.get(outer, 1.0), (), compared)
        elif inner and form and "." not in inner:
            rope[form] = {**rope[form], inner: self._value(rope[form].get(inner), (), compared)}
        else:
            return self.drawn(choices, [outer])
        return replace(choices, rope=rope, usual=False)

    @cached_property
    def _unsteered(self) -> dict[str, Domain]:
        """The values that keys would have if the spec had no `fuzz` section."""
        spec = self._space.spec
        return domains(Spec.of(spec.path, edited(spec.tree, ("fuzz",))), self._space.fields)

    @cached_property
    def _constants(self) -> list[Any]:
        """The numbers and words in the spec's expressions."""
        texts = [text for path, text in expressions_of(self._space.spec) if path[:2] != ("weights", "gguf")]
        nodes = [node for text in texts for node in ast.walk(parse(text))]
        values = [node.value if isinstance(node, ast.Constant) else bare_word(node) for node in nodes]
        return [value for value in dict.fromkeys(values) if type(value) in (int, float, str)]


def _items(values: Iterable[Any]) -> Iterator[Any]:
    return (item for value in values if isinstance(value, list) for item in value)
