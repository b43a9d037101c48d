"""Learning which layers of the reference have one kind of module."""

import random
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from specloom.parity.configs.fields import Fields
from specloom.parity.reference import Reference
from specloom.parity.synthesize.config.layer_rules import Observation, condition_for, layer_counts
from specloom.parity.synthesize.modules.stored import StoredModule
from specloom.parity.synthesize.name_patterns import layer_prefix

SETTINGS = 24


def listed_kinds(module: StoredModule, fields: Fields, filled: Mapping[str, Any], count: int) -> tuple[str, Any] | None:
    """A per-layer list of the config, with the entry that it has for just the module's layers."""
    for key, entries in filled.items():
        if key in fields.by_key and isinstance(entries, list) and len(entries) == count:
            kind = entries[module.layers[0]]
            if isinstance(kind, str) and module.layers == tuple(i for i, each in enumerate(entries) if each == kind):
                return key, kind
    return None


def layer_condition(
    module: StoredModule, reference: Reference, fields: Fields, config: Mapping[str, Any], layers_key: str
) -> str | None:
    """A test on `$layer` and the reference's keys, learned from models that have shapes and no values."""
    counts = [key for key in layer_counts(fields) if key != layers_key]
    sets = [key for key, field in fields.by_key.items() if "list[int]" in str(field.annotation) and "layer" in key]
    own = config[fields.section] if fields.section else config
    sizes = {key: value for key, value in own.items() if not isinstance(value, list)}
    observations: list[Observation] = []
    draw = random.Random(0)
    for _ in range(SETTINGS):
        count = draw.randint(5, 8)
        values: dict[str, Any] = {key: draw.randint(1, 5) for key in counts}
        values |= {key: draw.randrange(min(values.values())) for key in counts if "offset" in key}
        values |= {key: sorted(draw.sample(range(count), draw.randint(0, 2))) for key in sets}
        given = sizes | values | {layers_key: count}
        with suppress(Exception):  # it refuses these settings
            skeleton = reference.skeleton({**config, fields.section: given} if fields.section else given)
            for layer, found in enumerate(_layers_with(module, skeleton, count, bool(fields.section))):
                observations.append((values | {"layer": layer, "num_hidden_layers": count}, found))
    return condition_for(observations, counts, [f"$layer {test} ${key}" for key in sets for test in ("in", "not in")])


def _layers_with(module: StoredModule, skeleton: Any, count: int, wrapped: bool) -> list[bool]:
    prefix = layer_prefix(skeleton.state_dict(), "language" if wrapped else "")
    layers = (skeleton.get_submodule(f"{prefix}{layer}") for layer in range(count))
    return [any(type(child) is module.code for child in layer.children()) for layer in layers]
