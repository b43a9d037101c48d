"""A config for a spec that comes with none, so that it can be drawn or compared."""

import random
from contextlib import suppress
from typing import Any

import transformers

from specloom.errors import ConfigError
from specloom.parity.configs.domains import uses_of
from specloom.parity.reference import quietly
from specloom.registry.factory import Blueprint, build
from specloom.registry.spec import Spec

ATTEMPTS = 50
_SIZES = {"vocab_size": 32_000, "hidden_size": 768, "num_hidden_layers": 8}


def example(spec: Spec, model_type: str) -> tuple[Blueprint, str]:
    """The model, and a sentence that says where its sizes come from."""
    with suppress(Exception), quietly():  # some defaults contradict each other
        defaults = transformers.CONFIG_MAPPING[model_type]().to_dict()
        return build(spec, defaults, "the default config"), "The sizes are the defaults of transformers' config."
    uses = uses_of(spec)
    draw = random.Random(0)
    for _ in range(ATTEMPTS):
        config: dict[str, Any] = {"model_type": model_type, **_SIZES}
        for key in (key for key in spec.schema.config.required if key not in _SIZES):
            values = [value for value in (*uses.drawn[key], *uses.compared[key]) if value is not None] or [2, 4]
            config[key] = draw.choices(values, k=8) if key in uses.indexed else draw.choice(values)
        try:
            return build(spec, config, "an example config"), "The sizes are only examples."
        except ConfigError as error:
            fault = error
    raise ConfigError(f"no sizes could be made up for {model_type}: {fault}\nGive a config.json, and --spec.")
