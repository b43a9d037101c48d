"""Guessing which config key sets an option, for a block or a part that no spec need have used yet."""

import re
import typing
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from specloom.blocks.core.activation import Name
from specloom.messages import models_in
from specloom.parity.synthesize.config.fitting import BOOKKEEPING, ConfigFitter, as_spec
from specloom.parity.synthesize.values import samples
from specloom.parity.synthesize.wording import likeness
from specloom.registry.language.tree import Map
from specloom.registry.validate.outline import keys_under, used_keys

CLEAR_LIKENESS = 0.6  # from which an option that has a default is still set from a key


class Guess(NamedTuple):
    """An option as a spec writes it, and what that comes to for the config at hand."""

    node: Any
    value: Any


@dataclass(frozen=True)
class Guesser:
    fitter: ConfigFitter
    values: Mapping[str, Any]  # the reference's plain values, by the candidate's name for each key
    unread: frozenset[str]
    nearby: frozenset[str]  # words in the code of the module that is being matched

    @staticmethod
    def of(fitter: ConfigFitter, tree: Map, filled: Mapping[str, Any], source: str = "") -> "Guesser":
        names = {fitter.spelling(key, tree): key for key in used_keys(as_spec(tree))}
        values = {
            names.get(key, key): value
            for key, value in filled.items()
            if key in fitter.fields.by_key and type(value) in (bool, int, float, str) and not BOOKKEEPING.search(key)
        }
        nearby = {names.get(word, word) for word in re.findall(r"config\.(\w+)", source)}
        return Guesser(fitter, values, frozenset(fitter.unread(tree)), frozenset(nearby))

    def affinity(self, option: str, key: str) -> float:
        """From 0 to about 2. `option` is dotted. The keys from which specs set it count as further names for it."""
        last = option.rpartition(".")[2]
        known = self.fitter.library.keys_of_option.get(last, ())
        by_name = max(likeness(option, key), likeness(last, key) - 0.2 * ("." in option))
        by_use = max((likeness(other, key) for other in known), default=0.0)
        by_part = likeness(option.rpartition(".")[0], key)
        score = max(by_name, 0.8 * by_use) + 0.3 * by_name + 0.8 * by_part
        return score and score + 0.4 * (key in self.nearby) + 0.15 * (key in self.unread)

    def keys_for(self, option: str, field: FieldInfo) -> list[str]:
        """The keys whose values are of the option's kind, likeliest first."""
        kinds = {type(sample) for sample in samples(field)}
        words = {*_words(field), *(typing.get_args(Name) if "activation" in option else ())}
        numbers = [key for key, value in self.values.items() if type(value) in kinds - {str}]
        keys = [key for key in numbers if type(self.values[key]) is not int or self.values[key] > 0]
        keys += [key for key, value in self.values.items() if value in words]
        return sorted(keys, key=lambda key: -self.affinity(option, key))

    def reading(self, key: str) -> Guess:
        return Guess(f"${key}", self.values[key])

    def completed(self, model: type[BaseModel], given: Guess, within: str = "", eager: bool = False) -> Guess:
        """A group of options with each required one set. With `eager`, so is each that an unread key seems to name."""
        node = dict(given.node)
        value = dict(given.value)
        wanted = {}
        for name, field in model.model_fields.items():
            inner = models_in(field.annotation)
            is_group = bool(inner) and not samples(field)
            if inner and (isinstance(value.get(name), dict) or (is_group and field.is_required() and name not in node)):
                own = Guess(node.get(name, {}), value.get(name, {}))
                if isinstance(own.node, dict) and "match" not in own.node:
                    node[name], value[name] = self.completed(model_of(field, own.value), own, f"{within}{name}.", eager)
            elif name not in node and (field.is_required() or (eager and not inner)):
                wanted[name] = field

        # The clearest pairs come first, and a key sets one option if it can.
        pairs = [(name, key) for name, field in wanted.items() for key in self.keys_for(within + name, field)]
        taken = set(keys_under(node))
        for name, key in sorted(pairs, key=lambda pair: -self.affinity(within + pair[0], pair[1])):
            clear = key in self.unread and likeness(within + name, key) >= CLEAR_LIKENESS
            if name not in node and key not in taken and (wanted[name].is_required() or clear):
                node[name], value[name] = self.reading(key)
                taken.add(key)
        for name, field in wanted.items():
            if name not in node and field.is_required():
                node[name] = value[name] = next(iter((*_words(field), *samples(field))), 1)
        return Guess(node, value)

    def parts(self, option: str, field: FieldInfo) -> Iterator[Guess]:
        """Ways to give an option that is a group, plainest first."""
        for model in models_in(field.annotation):
            plain, eager = (self.completed(model, Guess({}, {}), f"{option}.", each) for each in (False, True))
            yield plain if plain.node else Guess(True, True)
            if eager != plain:
                yield eager


def model_of(field: FieldInfo, value: Mapping[str, Any]) -> type[BaseModel]:
    """Of the groups that an option may be, the one that has most of these keys."""
    return max(models_in(field.annotation), key=lambda model: len(value.keys() & model.model_fields.keys()))


def _words(field: FieldInfo) -> list[str]:
    listed = typing.get_args(field.annotation) if typing.get_origin(field.annotation) is Literal else ()
    return [word for word in (*samples(field), *listed) if isinstance(word, str)]
