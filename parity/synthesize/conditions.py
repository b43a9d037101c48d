"""Making an edit depend on a key, where it is right for one case or layer and wrong for the others."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pydantic import BaseModel
from pydantic_core import PydanticUndefined

from specloom.parity.synthesize.config.fitting import ConfigFitter, as_spec
from specloom.parity.synthesize.config.layer_rules import first_holding_at
from specloom.parity.synthesize.sites import option_sites
from specloom.registry.language.editing import at, differences, edited
from specloom.registry.language.expressions import is_expression
from specloom.registry.language.tree import REMOVE, KeyPath, Map
from specloom.registry.validate.outline import ROPE_KEYS, keys_under, used_keys

_ROTARY_TESTS = ("$rope_parameters.partial_rotary_factor", "$rope_parameters.rope_type != default")


def on_keys(fitter: ConfigFitter, tree: Map, suspects: Mapping[str, Any]) -> list[str]:
    """Tests that hold where one of the suspects has its value."""
    own = _own_names(fitter, tree)
    plain = {name: value for name, value in suspects.items() if name not in ROPE_KEYS and name in fitter.fields.by_key}
    tests = [test for name, value in plain.items() for test in _tests(f"${own.get(name, name)}", value)]
    if suspects.keys() & set(ROPE_KEYS):
        tests += _ROTARY_TESTS
    return tests


def on_layer(fitter: ConfigFitter, tree: Map, filled: Mapping[str, Any], layer: int) -> list[str]:
    """Tests that hold for this layer and for none before it. `filled` is the config as the reference completes it."""
    own = _own_names(fitter, tree)
    count = filled.get(fitter.spelling("num_hidden_layers", tree) or "")
    values = {own.get(name, name): value for name, value in filled.items() if name in fitter.fields.by_key}
    lists = {key: value for key, value in values.items() if isinstance(value, list) and len(value) == count}
    tests = [_tests(f"${key}", [each[layer]])[0] for key, each in lists.items() if each[layer] not in each[:layer]]
    return tests or first_holding_at(layer, values)[:2]


def conditional(fitter: ConfigFitter, before: Map, after: Map, tests: Sequence[str]) -> Iterator[Map]:
    """For each test, a candidate that is `after` where the test holds, and otherwise `before`."""
    defaults = {site.path: site.field.default for tree in (after, before) for site in option_sites(as_spec(tree))}
    paths = _changed_options(before, after, defaults)
    if not paths:
        return
    for path in paths:
        required = defaults[path] is PydanticUndefined
        if required and REMOVE in (at(before, path, REMOVE), at(after, path, REMOVE)):
            return  # the two have different blocks, which one condition on the options cannot express

    def value_in(tree: Map, path: KeyPath) -> Any:
        node = at(tree, path, REMOVE)
        return defaults[path] if node == REMOVE else node

    for test in tests:
        tree = after
        for key in keys_under(test):
            tree = fitter.declaring(tree, key)
        for path in paths:
            tree = edited(tree, path, _either(test, value_in(after, path), value_in(before, path)))
        yield fitter.fit(tree)


def _changed_options(before: Map, after: Map, defaults: Mapping[KeyPath, Any]) -> list[KeyPath]:
    """The options that differ. A new group is listed option by option, so that each stays open to later edits."""
    paths = [path for path in differences(before, after) if path in defaults]
    for group in list(paths):
        if not isinstance(defaults[group], BaseModel) or at(before, group) is not None:
            continue
        node = at(after, group)
        inner = [(*group, name) for name in node] if isinstance(node, Map) else []
        if inner and all(path in defaults for path in inner):
            paths = [path for path in paths if path != group] + inner
    return paths


def _own_names(fitter: ConfigFitter, tree: Map) -> dict[str | None, str]:
    """The candidate's name for each key that it reads, by the reference's name."""
    return {fitter.spelling(key, tree): key for key in used_keys(as_spec(tree))}


def _tests(key: str, value: Any) -> list[str]:
    if isinstance(value, list):
        return [f"{key}[$layer] == {_literal(entry)}" for entry in dict.fromkeys(map(json.dumps, value))]
    if isinstance(value, dict):
        return []
    if isinstance(value, str):
        return [f"{key} == {_literal(json.dumps(value))}"]
    return [key] if value else [f"not {key}", f"{key} == {json.dumps(value)}"]


def _either(test: str, new: Any, old: Any) -> Any:
    """A node whose value is `new` where `test` holds, and otherwise `old`."""
    new, old = ({} if isinstance(node, BaseModel) else node for node in (new, old))
    if isinstance(new, dict | list) or isinstance(old, dict | list):
        return {"match": test, "cases": {"true": new, "false": old}}
    if new is True and old is False:
        return test
    return f"{_term(new)} if {test} else {_term(old)}"


def _term(node: Any) -> str:
    if is_expression(node):
        return f"({node})" if " if " in node else str(node)
    return _literal(json.dumps(node))


def _literal(text: str) -> str:
    """A JSON value as an expression writes it. A plain word needs no quotes."""
    return text.strip('"') if text.strip('"').isidentifier() else text
