"""Making an edit depend on a key, where it is right for one case or layer and wrong for the others."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pydantic import BaseModel
from pydantic_core import PydanticUndefined

from specloom.parity.synthesize.config.adapting import Adapter, as_spec
from specloom.parity.synthesize.config.layer_rules import first_holding_at
from specloom.parity.synthesize.sites import option_sites
from specloom.registry.language.editing import at, differences, edited
from specloom.registry.language.expressions import is_expression
from specloom.registry.language.tree import REMOVE, Map
from specloom.registry.validate.outline import ROPE_KEYS, keys_under, used_keys

_ROTARY_TESTS = ("$rope_parameters.partial_rotary_factor", "$rope_parameters.rope_type != default")


def on_keys(adapter: Adapter, tree: Map, suspects: Mapping[str, Any]) -> list[str]:
    """Tests that hold where one of the suspects has its value."""
    own = _own_names(adapter, tree)
    plain = {name: value for name, value in suspects.items() if name not in ROPE_KEYS and name in adapter.fields.by_key}
    tests = [test for name, value in plain.items() for test in _tests(f"${own.get(name, name)}", value)]
    return [*tests, *(_ROTARY_TESTS if suspects.keys() & set(ROPE_KEYS) else ())]


def on_layer(adapter: Adapter, tree: Map, filled: Mapping[str, Any], layer: int) -> list[str]:
    """Tests that hold for this layer and for none before it. `filled` is the config as the reference completes it."""
    own = _own_names(adapter, tree)
    count = filled.get(adapter.spelling("num_hidden_layers", tree) or "")
    values = {own.get(name, name): value for name, value in filled.items() if name in adapter.fields.by_key}
    lists = {key: value for key, value in values.items() if isinstance(value, list) and len(value) == count}
    tests = [_tests(f"${key}", [each[layer]])[0] for key, each in lists.items() if each[layer] not in each[:layer]]
    return tests or first_holding_at(layer, values)[:2]


def conditional(adapter: Adapter, before: Map, after: Map, tests: Sequence[str]) -> Iterator[Map]:
    """For each test, a draft that is `after` where it holds, and otherwise `before`."""
    unset = {s.path: s.field.default for tree in (after, before) for s in option_sites(as_spec(tree))}
    paths = [path for path in differences(before, after) if path in unset]
    for path in [path for path in paths if isinstance(unset[path], BaseModel)]:  # its options stay open to edits
        inner = [(*path, name) for name in at(after, path) or ()] if at(before, path) is None else []
        if inner and all(each in unset for each in inner):
            paths = [each for each in paths if each != path] + inner
    if any(
        unset[path] is PydanticUndefined and REMOVE in (at(before, path, REMOVE), at(after, path, REMOVE))
        for path in paths
    ):
        return  # the blocks differ
    for test in tests if paths else ():
        tree = after
        for key in keys_under(test):
            tree = adapter.declaring(tree, key)
        for path in paths:
            new, old = (at(side, path, REMOVE) for side in (after, before))
            new, old = (unset[path] if node == REMOVE else node for node in (new, old))
            tree = edited(tree, path, _either(test, new, old))
        yield adapter.fit(tree)


def _own_names(adapter: Adapter, tree: Map) -> dict[str | None, str]:
    return {adapter.spelling(key, tree): key for key in used_keys(as_spec(tree))}


def _tests(key: str, value: Any) -> list[str]:
    if isinstance(value, list):
        return [f"{key}[$layer] == {_literal(entry)}" for entry in dict.fromkeys(map(json.dumps, value))]
    if isinstance(value, dict):
        return []
    if isinstance(value, str):
        return [f"{key} == {_literal(json.dumps(value))}"]
    return [key] if value else [f"not {key}", f"{key} == {json.dumps(value)}"]


def _either(test: str, new: Any, old: Any) -> Any:
    new, old = ({} if isinstance(node, BaseModel) else node for node in (new, old))
    if isinstance(new, dict | list) or isinstance(old, dict | list):
        return {"match": test, "cases": {"true": new, "false": old}}
    if new is True and old is False:
        return test
    first, second = (_term(node) for node in (new, old))
    return f"{first} if {test} else {second}"


def _term(node: Any) -> str:
    if is_expression(node):
        return f"({node})" if " if " in node else str(node)
    return _literal(json.dumps(node))


def _literal(text: str) -> str:
    """From JSON. A word needs no quotes."""
    return text.strip('"') if text.strip('"').isidentifier() else text
