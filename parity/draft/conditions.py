"""Making an edit depend on a key, where it is right for one case and wrong for the others."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel

from specloom.parity.draft.adapting import Adapter, as_spec, with_default
from specloom.parity.draft.sites import option_sites
from specloom.parity.fields import UNKNOWN
from specloom.registry.editing import at, differences, edited
from specloom.registry.expressions import is_expression
from specloom.registry.outline import ROPE_KEYS, used_keys
from specloom.registry.tree import REMOVE, Map


def conditional(adapter: Adapter, before: Map, after: Map, suspects: Mapping[str, Any]) -> Iterator[Map]:
    """Drafts that are `after` where one of the suspects has its value, and otherwise `before`."""
    unset = {s.path: s.field.default for tree in (after, before) for s in option_sites(as_spec(tree))}
    paths = [path for path in differences(before, after) if path in unset]
    own = {adapter.spelling(key, after): key for key in used_keys(as_spec(after))}
    for name, value in suspects.items() if paths else ():
        if name in ROPE_KEYS or name not in adapter.fields.by_key:
            continue
        key, default = own.get(name, name), adapter.fields.by_key[name].default
        declared = after if name in own else with_default(after, key, None if default is UNKNOWN else default)
        for test in _tests(f"${key}", value):
            tree = declared
            for path in paths:
                new, old = (at(side, path, REMOVE) for side in (after, before))
                new, old = (unset[path] if node == REMOVE else node for node in (new, old))
                tree = edited(tree, path, _either(test, new, old))
            yield adapter.fit(tree)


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
