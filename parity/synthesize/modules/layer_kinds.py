"""Learning which layers of the reference have one kind of module, from models that have shapes and no values."""

import random
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from torch.nn import ModuleList

from specloom.parity.configs.fields import Fields
from specloom.parity.reference import Reference
from specloom.parity.synthesize.config.layer_rules import condition_for, layer_counts
from specloom.parity.synthesize.stored_modules import Signature, StoredModule, signature_of

SETTINGS = 16


class _Layer(NamedTuple):
    values: dict[str, Any]  # that a test may read
    entries: dict[str, str]  # its own, in each per-layer list of the config
    modules: set[Signature]


class Listed(NamedTuple):
    """A per-layer list that tells whether a layer has a module."""

    key: str
    with_module: list[str]
    without: list[str]


@dataclass
class LayerKinds:
    reference: Reference
    fields: Fields
    config: Mapping[str, Any]  # one that the reference accepts
    layers_key: str

    def is_in_some_only(self, module: StoredModule) -> bool:
        return len({module.signature in layer.modules for layer in self._layers}) == 2

    def listed(self, module: StoredModule) -> Listed | None:
        for key in self._layers[0].entries if self._layers else ():
            kinds: dict[bool, set[str]] = {True: set(), False: set()}
            for layer in self._layers:
                kinds[module.signature in layer.modules].add(layer.entries.get(key, ""))
            if all(kinds.values()) and kinds[True].isdisjoint(kinds[False]):
                return Listed(key, sorted(kinds[True]), sorted(kinds[False]))
        return None

    def condition(self, module: StoredModule) -> str | None:
        """A test on `$layer` and the reference's keys."""
        observations = [(layer.values, module.signature in layer.modules) for layer in self._layers]
        memberships = [f"$layer {test} ${key}" for key in self._sets for test in ("in", "not in")]
        return condition_for(observations, self._counts, memberships)

    @property
    def _counts(self) -> list[str]:
        return [key for key in layer_counts(self.fields) if key != self.layers_key]

    @property
    def _sets(self) -> list[str]:
        """The keys that may list the numbers of layers."""
        return [key for key, own in self.fields.by_key.items() if "list[int]" in str(own.annotation) and "layer" in key]

    @cached_property
    def _layers(self) -> list[_Layer]:
        found = list[_Layer]()
        draw = random.Random(0)
        for setting in range(SETTINGS):
            count = draw.randint(5, 8)
            values: dict[str, Any] = {key: draw.randint(1, 5) for key in self._counts}
            values |= {key: draw.randrange(min(values.values())) for key in self._counts if "offset" in key}
            if setting % 2:  # a reference may refuse such lists
                values |= {key: sorted(draw.sample(range(count), draw.randint(0, 2))) for key in self._sets}
            with suppress(Exception):  # it refuses these settings
                found += list(self._built(values, count))
        return found

    def _built(self, values: Mapping[str, Any], count: int) -> Iterator[_Layer]:
        section = self.fields.section
        own = self.config[section] if section else self.config
        given = {key: value for key, value in own.items() if not isinstance(value, list)}
        given |= {**values, self.layers_key: count}
        skeleton = self.reference.skeleton({**self.config, section: given} if section else given)
        config = skeleton.config.get_text_config() if section else skeleton.config
        lists = {key: value for key, value in vars(config).items() if key in self.fields.by_key}
        lists = {key: value for key, value in lists.items() if isinstance(value, list) and len(value) == count}
        stacks = (each for each in skeleton.modules() if isinstance(each, ModuleList) and len(each) == count)
        layers = max(stacks, key=lambda each: len(each.state_dict()))
        for layer in range(count):
            yield _Layer(
                {key: [] for key in self._sets} | {**values, "layer": layer, "num_hidden_layers": count},
                {key: entries[layer] for key, entries in lists.items() if isinstance(entries[layer], str)},
                set(map(signature_of, layers[layer].children())),
            )
