"""Changing a config's values without editing its file."""

import copy
from collections.abc import Mapping
from itertools import chain
from typing import Any

from specloom.errors import ConfigError, did_you_mean
from specloom.registry.config.scope import declared_keys
from specloom.registry.spec import Spec

_ALWAYS_KNOWN = ("model_type", "architectures", "eos_token_id", "quantization_config")
_ROPE_FORMS = ("rope_scaling", "rope_parameters")  # old and new; where a config has both, the first is read
_ROPE_BASE = ("rope_theta", "partial_rotary_factor")  # beside the old form, but within the new


def overridden(config: Mapping[str, Any], overrides: Mapping[str, Any], spec: Spec) -> dict[str, Any]:
    """A copy of `config` with `overrides` applied.

    An override replaces its key under every alias, also within the spec's section. A dot reaches into an object.
    """
    result = copy.deepcopy(dict(config))
    rules = spec.schema.config
    section = result.get(rules.section or "")
    inner = section if isinstance(section, dict) else result
    spellings = [["dtype", "torch_dtype"], *([key, *others] for key, others in rules.aliases.items())]
    known = {*_ALWAYS_KNOWN, *result, *inner, *rules.fixed, *rules.inert, *chain(*spellings)}
    known |= {key.partition(".")[0] for key in declared_keys(rules)}
    for given, value in overrides.items():
        key = str(given) if inner is result else str(given).removeprefix(f"{rules.section}.")
        first = key.partition(".")[0]
        if first not in known:
            raise ConfigError(
                f'cannot set "{given}": neither the config nor its spec has it.{did_you_mean(first, known)}'
            )
        names = next((names for names in spellings if key in names), [first])
        targets = []
        if inner is not result and key == given and any(name in result for name in names):
            targets.append(result)
        if not targets or any(name in inner for name in names):
            targets.append(inner)
        for node in targets:
            for other in set(names) - {first, key}:
                node.pop(other, None)
            if first in _ROPE_FORMS + _ROPE_BASE:
                _put_rope(node, key, value)
            else:
                _put(node, key, value)
    return result


def _put_rope(node: dict[str, Any], key: str, value: Any) -> None:
    """Set a rotary key, given in the old form or the new, in whichever form the config uses."""
    form = next((name for name in _ROPE_FORMS if node.get(name) and isinstance(node[name], dict)), None)
    settings = node[form] if form else {}
    first, dot, rest = key.partition(".")
    if kinds := [kind for kind, own in settings.items() if isinstance(own, dict)]:
        if first in _ROPE_BASE:
            raise ConfigError(f'cannot set "{key}": each kind of layer has its own. Set {form}.{kinds[0]}.{key}.')
    elif first in _ROPE_BASE:
        if key in settings:
            settings[key] = value
    elif dot:
        key = f"{form or first}.{rest}"
    elif key == "rope_parameters":
        node.pop("rope_scaling", None)
    elif form == "rope_parameters" and isinstance(value, Mapping | None):
        key = form
        value = {name: settings[name] for name in _ROPE_BASE if name in settings} | dict(value or {})
    _put(node, key, value)


def _put(node: dict[str, Any], key: str, value: Any) -> None:
    *outer, last = key.split(".")
    for name in outer:
        if node.get(name) is None:
            node[name] = {}
        node = node[name]
        if not isinstance(node, dict):
            raise ConfigError(f'cannot set "{key}": {name} is not an object.')
    node[last] = copy.deepcopy(value)
