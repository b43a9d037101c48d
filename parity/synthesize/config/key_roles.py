"""Finding which of a reference's config keys plays each role that specs know.

Where names do not tell, each size is doubled in turn on the meta device, to see which tensors grow.
"""

import math
import re
import typing
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Any

from specloom.blocks.core.activation import Name
from specloom.parity.configs.fields import UNKNOWN, Fields
from specloom.parity.reference import Reference
from specloom.parity.synthesize.library import SpecLibrary
from specloom.parity.synthesize.name_patterns import NamePattern, layer_prefix, name_patterns

_SIZES = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size")
_UNUSUAL = 1_680  # a size that no config class has as its default, and most counts of heads divide
_OF_OTHER_BLOCKS = re.compile("conv|state|expand|rank|kernel|chunk|groups")  # sizes that attention and MLPs lack
_BY_NAME = {
    "num_attention_heads": "head",
    "max_position_embeddings": "pos|ctx|context|seq|len",
    "num_experts_per_tok": "top|per_tok|active",
}


@dataclass(frozen=True)
class _Effect:
    """What doubling one size does to the tensors."""

    changed: frozenset[str]  # patterns
    outside: bool  # some are outside the layers
    inside: bool
    columns: bool  # some matrix gains columns
    doubles: bool  # every one of them doubles


def key_roles(reference: Reference, fields: Fields, library: SpecLibrary) -> dict[str, str]:
    """For each key that specs read and the reference spells otherwise, its spelling."""
    own = fields.by_key
    roles = {key: name for key, name in fields.spellings.items() if name in own}
    for key, names in library.spellings.items():
        further = {other for name in names for other in library.spellings[name]}
        if key not in {*own, *roles} and (found := sorted(names & own.keys()) or sorted(further & own.keys())):
            roles[key] = found[0]
    values = {key: reference.sample.get(key, field.default) for key, field in own.items() if "." not in key}
    known = {*roles.values(), *_SIZES, *_BY_NAME, "num_key_value_heads", "head_dim", "rms_norm_eps", "hidden_act"}
    free = {key: value for key, value in values.items() if key not in known and "token_id" not in key}

    def assign(role: str, candidates: list[str]) -> None:
        """Give a role that has no key yet the unused candidate whose name is most like it."""
        unused = [key for key in candidates if key not in roles.values()]
        if unused and role not in own and role not in roles:
            roles[role] = max(unused, key=lambda key: SequenceMatcher(None, key, role).ratio())

    assign("rms_norm_eps", [key for key, value in free.items() if _may_be_epsilon(key, value)])
    assign("hidden_act", [key for key, value in free.items() if value in typing.get_args(Name)])
    if "rope_parameters" not in own:
        assign("rope_theta", [key for key, value in free.items() if _may_be_theta(key, value)])
    sizes = [
        key for key, value in free.items() if type(value) is int and value > 0 and not _OF_OTHER_BLOCKS.search(key)
    ]
    if any(key not in {*own, *roles} for key in _SIZES) and not fields.section:
        sample = {k: v for k, v in values.items() if v is not UNKNOWN and not isinstance(v, list)}
        probed = [*sizes, *(key for key in ("num_key_value_heads", "head_dim") if type(values.get(key)) is int)]
        for role, candidates in _roles_by_shape(reference, sample, probed).items():
            assign(role, [key for key in candidates if key in sizes])
    for role, pattern in _BY_NAME.items():
        assign(role, [key for key in sizes if re.search(pattern, key)])
    for role in sorted({key for keys in library.keys.values() for key in keys} - {*own, *roles}):
        if "." not in role and (alike := [key for key in free if _core_words(key) == _core_words(role)]):
            roles[role] = alike[0]
    return roles


def synonyms(fields: Fields, filled: Mapping[str, Any]) -> dict[str, str]:
    """Keys that the config class takes only to set another, with that other."""
    found = {}
    for key in (key for key, field in fields.by_key.items() if not field.declared and key not in filled):
        with suppress(Exception):  # it refuses the value
            given = vars(fields.config_class(**{key: _UNUSUAL}))
            changed = [name for name in fields.by_key if name != key and given.get(name) == _UNUSUAL]
            if len(changed) == 1 and key not in given:
                found[key] = changed[0]
    return found


def _may_be_epsilon(key: str, value: Any) -> bool:
    return type(value) is float and 0 < value <= 0.05 and ("eps" in key or value <= 1e-4)


def _may_be_theta(key: str, value: Any) -> bool:
    return bool(re.search("theta|base|rope|rotary", key)) and isinstance(value, int | float) and value >= 100


def _core_words(key: str) -> list[str]:
    """A name without the words that families add or leave out. `moe` stays in a size, where it tells two apart."""
    words = [word[:5] for word in key.split("_") if word not in ("n", "num")]
    return words[1:] if words[:1] == ["moe"] and "size" not in words else words


def _roles_by_shape(reference: Reference, sample: Mapping[str, Any], sizes: list[str]) -> dict[str, list[str]]:
    try:
        before = _tensors(reference, sample)
    except Exception:  # some classes cannot be built from their own defaults
        return {}
    layer_count = []
    effects = {}
    for key in sizes:
        with suppress(Exception):  # a reference may refuse a size, and then it tells nothing
            after = _tensors(reference, {**sample, key: sample[key] * 2})
            if _layers(after) != _layers(before):
                layer_count.append(key)
            elif (effect := _effect(before, after)).changed:
                effects[key] = effect

    def where(test: typing.Callable[[_Effect], object]) -> list[str]:
        return [key for key, effect in effects.items() if test(effect)]

    def tensors_of(keys: list[str]) -> set[str]:
        return {name for key in keys for name in effects[key].changed}

    first = next(iter(before))
    kv_heads = where(lambda e: e.inside and not e.outside and not e.columns and _grows(e))
    head_dim = where(lambda e: e.columns and not e.outside and e.doubles and e.changed & tensors_of(kv_heads))
    attention = tensors_of(kv_heads + head_dim)
    return {
        "num_hidden_layers": layer_count,
        "hidden_size": where(lambda e: e.inside and e.outside),
        "vocab_size": where(lambda e: not e.inside and first in e.changed),
        "max_position_embeddings": where(lambda e: not e.inside and first not in e.changed),
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "num_attention_heads": where(lambda e: not e.outside and (e.changed & attention or not _grows(e))),
        "intermediate_size": where(lambda e: e.columns and not e.outside and not e.changed & attention),
    }


def _grows(effect: _Effect) -> bool:
    return effect.doubles or len(effect.changed) == 1  # one fused tensor grows by less than double


def _tensors(reference: Reference, values: Mapping[str, Any]) -> dict[str, NamePattern]:
    shapes = {name: tuple(tensor.shape) for name, tensor in reference.skeleton(values).state_dict().items()}
    return name_patterns({n: shape for n, shape in shapes.items() if not n.endswith(".bias")}, layer_prefix(shapes))


def _layers(tensors: Mapping[str, NamePattern]) -> set[int | None]:
    return {layer for pattern in tensors.values() for layer in pattern.shapes}


def _effect(before: Mapping[str, NamePattern], after: Mapping[str, NamePattern]) -> _Effect:
    pairs = {n: (next(iter(t.shapes.values())), next(iter(after[n].shapes.values()))) for n, t in before.items()}
    pairs = {name: (old, new) for name, (old, new) in pairs.items() if old != new}
    return _Effect(
        frozenset(pairs),
        outside=any("{layer}" not in name for name in pairs),
        inside=any("{layer}" in name for name in pairs),
        columns=any(len(old) > 1 and old[-1] != new[-1] for old, new in pairs.values()),
        doubles=all(math.prod(new) == 2 * math.prod(old) for old, new in pairs.values()),
    )
