"""The option nodes of a spec and the keys that they read, found without a config."""

import typing
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from specloom.blocks.catalog import find_block
from specloom.blocks.core.options import Draw
from specloom.blocks.stack.residual import RESIDUAL
from specloom.blocks.stack.sublayer import SublayerOptions
from specloom.messages import models_in
from specloom.registry.language.ends import Ends
from specloom.registry.language.expressions import is_expression, keys_in, parse
from specloom.registry.language.tree import KeyPath, Map, walk
from specloom.registry.spec import Spec

ROPE_KEYS = ("rope_parameters", "rope_scaling", "rope_theta", "partial_rotary_factor")
_ALWAYS_READ = ("vocab_size", "hidden_size", "num_hidden_layers", "max_position_embeddings")


@dataclass(frozen=True)
class Setting:
    """One option at one place in a spec's tree, whether the spec sets it or not."""

    path: KeyPath  # in the tree, through any cases
    option: str  # dotted, from its sublayer or from the top
    field: FieldInfo
    given: bool
    value: Any

    @property
    def draw(self) -> Draw | None:
        return drawn_for(self.field)


def drawn_for(field: FieldInfo) -> Draw | None:
    """The field's `Draw`, which tells the fuzzer what values to try."""
    return next((mark for mark in (*field.metadata, *_marks(field.annotation)) if isinstance(mark, Draw)), None)


def settings(spec: Spec) -> Iterator[Setting]:
    yield from _settings(spec.tree.only(Ends.model_fields), (), (), Ends.model_fields)
    if isinstance(rule := spec.tree.get(RESIDUAL), Map):
        yield from _block_settings(rule, (RESIDUAL,), None, {})
    for path, layer in branches(spec.tree["layer"], ("layer",)):
        if not isinstance(layer, Map):
            continue
        for name, sublayer in layer.items():
            if isinstance(sublayer, Map) and name != "cases":
                yield from _block_settings(sublayer, (*path, name), None, SublayerOptions.model_fields)


def branches(node: Any, path: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    """A node, and each of its cases."""
    yield path, node
    if isinstance(node, Map):
        for name, case in node.get("cases", {}).items():
            yield from branches(case, (*path, "cases", name))


def used_keys(spec: Spec) -> list[str]:
    """The keys of a config that some case of the spec reads."""
    rules = spec.tree.get("config", {})
    pending = list(_ALWAYS_READ)
    pending += keys_under([spec.tree.without("config", "fuzz", "weights"), spec.names("safetensors")])
    pending += keys_under(rules.get("fixed"))
    pending += [key for text in rules.get("constraints", ()) for key in keys_in(parse(text))]
    if "tied" not in spec.tree.get("head", ()):
        pending.append("tie_word_embeddings")
    seen: set[tuple[str, bool]] = set()
    stack = [(key, True) for key in pending]
    while stack:
        key, may_derive = stack.pop()
        derived = may_derive and key in rules.get("derived", ())
        if (key, derived) in seen:
            continue
        seen.add((key, derived))
        if derived:
            stack += [(other, other != key) for other in keys_under(rules["derived"][key])]
            continue
        further = [rules.get(kind, {}).get(key) for kind in ("defaults", "if_null", "per_layer")]
        if key == "rope_parameters":
            further += [rules["rope_by_kind"]] if rules.get("rope_by_kind") else [f"${k}" for k in ROPE_KEYS]
            further += ["$original_max_position_embeddings"]
        elif key.startswith("rope_parameters."):
            further += ["$rope_parameters"]
        stack += [(other, True) for other in keys_under(further)]
    return sorted({key for key, derived in seen if not derived} - {"layer"})


def keys_under(node: Any) -> list[str]:
    return [key for _, text in walk(node) if is_expression(text) for key in keys_in(parse(text))]


def _block_settings(node: Map, path: KeyPath, block: Any, common: dict[str, FieldInfo]) -> Iterator[Setting]:
    """`common` are the options that the node takes besides those of its block."""
    block = node.get("block", block)
    found = find_block(block) if isinstance(block, str) and not is_expression(block) else None
    fields = {**common, **(found.options_type.model_fields if found else {})}
    yield from _settings(node.without("match", "cases"), path, (), fields)
    for name, case in node.get("cases", {}).items():
        if isinstance(case, Map):
            yield from _block_settings(case, (*path, "cases", name), block, common)


def _settings(node: Map, path: KeyPath, option: tuple[str, ...], fields: dict[str, FieldInfo]) -> Iterator[Setting]:
    for name, field in fields.items():
        dotted = ".".join((*option, name))
        if name not in node:
            yield Setting((*path, name), dotted, field, False, field.default)
            if isinstance(field.default, BaseModel) and "cases" not in path and name not in ("norm", "final_norm"):
                yield from _settings(Map(), (*path, name), (*option, name), type(field.default).model_fields)
            continue
        inner: list[type[BaseModel]] = models_in(field.annotation)
        for place, value in branches(node[name], (*path, name)):
            if not (isinstance(value, Map) and "match" in value):
                yield Setting(place, dotted, field, True, value)
            if inner and isinstance(value, Map) and value.keys() - {"match", "cases"}:
                yield from _settings(value.without("match", "cases"), place, (*option, name), inner[0].model_fields)


def _marks(annotation: Any) -> Iterator[Any]:
    for argument in typing.get_args(annotation):
        yield argument
        yield from _marks(argument)
