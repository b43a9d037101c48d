"""Rotary settings for a reference that has positions on several axes.

On text all the axes have the same position, so a spec needs nothing for them. But the reference may run only if the
list of sections adds up to the pairs of channels that rotate, so the fuzzer must be told how to draw it.
"""

import ast
import inspect
import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from specloom.parity.configs.space import ROPE, Choices, Space
from specloom.parity.reference import Reference
from specloom.parity.synthesize.config.fitting import ConfigFitter, as_spec
from specloom.registry.config.scope import declared_keys
from specloom.registry.language.editing import at, edited
from specloom.registry.language.tree import Map, plain, walk

DRAWS = ("fuzz", "values", ROPE)
_READ = re.compile(r"""(?:\.get\(|\[)["'](\w*rope_section)["'](?:,\s*(\[[\d, ]+]))?""")
_SCALINGS: Sequence[dict[str, Any]] = (
    {},
    {"rope_type": "default", "rope_theta": 100.0},
    {"rope_type": "linear", "factor": 2.0},
    {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16},
)


class Sections(NamedTuple):
    key: str  # within the rotary settings
    usual: Sequence[int]


def find_sections(reference: Reference, fitter: ConfigFitter) -> Sections | None:
    """From the config's own default, or else from where the reference's code reads them."""
    for path, node in walk(dict(fitter.rope)):
        if isinstance(node, list | tuple) and "section" in str(path[-1]):
            return Sections(str(path[-1]), node)
    with suppress(OSError, TypeError):  # a class may have no source
        reads = _READ.findall(inspect.getsource(sys.modules[reference.model_class.__module__]))
        for key, usual in sorted(reads, key=lambda read: not read[1]):
            return Sections(key, ast.literal_eval(usual or "[1, 1, 1]"))
    return None


def with_sections(fitter: ConfigFitter, tree: Map, sections: Sections | None) -> Map:
    """The tree with rotary settings to draw that have these sections, in place of any that have a relative's."""
    if "section" in repr(at(tree, DRAWS)):
        tree = edited(tree, DRAWS)
    if sections is None:
        return tree
    rules = as_spec(tree).schema.config
    widths = (f"${key}" for key in ("qk_rope_head_dim", "head_dim") if key in (*declared_keys(rules), *rules.derived))
    width = next(widths, "$hidden_size // $num_attention_heads")

    def entry(own: Mapping[str, Any], scaling: Mapping[str, Any]) -> dict[str, Any]:
        usual = {key: value for key, value in own.items() if key not in ("type", "rope_type", "rope_theta")}
        settings = {**usual, **scaling} if scaling else dict(own)
        fraction = settings.get("partial_rotary_factor") or 1
        pairs = f"{width} // 2" if fraction == 1 else f"int({width} * {fraction}) // 2"
        return settings | {sections.key: _divided(pairs, sections.usual)}

    other_fraction = 0.5 if fitter.rope.get("partial_rotary_factor") in (None, 1) else 1.0
    scalings = [*_SCALINGS, {"rope_type": "default", "partial_rotary_factor": other_fraction}]
    if not fitter.rope_by_kind:
        return edited(tree, DRAWS, [entry(fitter.rope, scaling) for scaling in scalings])
    kinds = {kind: own for kind, own in fitter.rope.items() if isinstance(own, dict)}
    return edited(tree, DRAWS, [{kind: entry(own, scaling) for kind, own in kinds.items()} for scaling in scalings])


def config_for(space: Space, values: Mapping[str, Any]) -> dict[str, Any]:
    """The config with these dotted keys. If it needs sections and has none, it gets the plainest that fit."""
    draws = at(space.spec.tree, DRAWS)
    if ROPE in values or "section" not in repr(draws):
        return space.assemble(values)
    return space.config_of(Choices(values, {key: key for key in values}, {ROPE: plain(draws[0])}))


def _divided(pairs: str, usual: Sequence[int]) -> list[str]:
    """Equal sections, but for one that takes the rest. Those that are usually equal may have to be."""
    odd_one = min(range(len(usual)), key=lambda index: usual.count(usual[index]))
    share = f"{pairs} // {len(usual)}"
    return [f"{pairs} - {len(usual) - 1} * ({share})" if index == odd_one else share for index in range(len(usual))]
