"""Changing a config's values without editing its file."""

import copy
from collections.abc import Mapping
from typing import Any

from specloom.errors import ConfigError, did_you_mean
from specloom.registry.scope import declared_keys
from specloom.registry.spec import Spec

_ALWAYS_KNOWN = ("model_type", "architectures", "dtype", "torch_dtype", "eos_token_id", "quantization_config")


def overridden(config: Mapping[str, Any], overrides: Mapping[str, Any], spec: Spec) -> dict[str, Any]:
    """A key applies under all of its spellings, and within the spec's section. Dots reach into objects."""
    result, rules = copy.deepcopy(dict(config)), spec.schema.config
    section = result.get(rules.section or "")
    inner = section if isinstance(section, dict) else result
    spellings = [[key, *others] for key, others in rules.aliases.items()]
    known = {*_ALWAYS_KNOWN, *result, *inner, *rules.fixed, *rules.inert, *sum(spellings, [])}  # noqa: RUF017
    known |= {key.partition(".")[0] for key in declared_keys(rules)}
    for key, value in overrides.items():
        first = str(key).partition(".")[0]
        if first not in known:
            raise ConfigError(
                f'cannot set "{key}": neither the config nor its spec has it.{did_you_mean(first, known)}'
            )
        if first in result and inner is not result:
            _put(result, key, value)
        if first in inner or first not in result:
            for other in next((names for names in spellings if key in names), ()):
                inner.pop(other, None)
            _put(inner, key, value)
    return result


def _put(node: dict[str, Any], key: str, value: Any) -> None:
    *outer, last = key.split(".")
    for name in outer:
        if node.get(name) is None:
            node[name] = {}
        node = node[name]
        if not isinstance(node, dict):
            raise ConfigError(f'cannot set "{key}": {name} is not an object.')
    node[last] = copy.deepcopy(value)
