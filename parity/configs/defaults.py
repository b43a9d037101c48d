"""Comparing a spec's defaults with the reference's, as values.

Leaving a key out of a test model shows most wrong defaults, but not a wrong epsilon or a long window.
"""

from collections.abc import Iterator
from typing import Any

from specloom.messages import shown
from specloom.parity.configs.fields import UNKNOWN
from specloom.parity.configs.space import Space
from specloom.registry.config.scope import STANDARD_DEFAULTS
from specloom.registry.language.expressions import is_expression
from specloom.registry.language.tree import Where, plain, trail


def wrong_defaults(space: Space) -> Iterator[tuple[str, Where | None]]:
    """A message for each default that differs, with its line if the spec has one."""
    rules = space.spec.schema.config
    for key in (*(key for key, domain in space.domains.items() if domain.role == "read"), *space.rope_keys):
        if key in rules.required and key not in rules.defaults:
            continue
        kind = "if_null" if key in rules.if_null and rules.defaults.get(key) is None else "defaults"
        ours = plain({**STANDARD_DEFAULTS, **getattr(rules, kind)}.get(key, UNKNOWN))
        theirs = _their_default(space, (key, *rules.aliases.get(key, ())))
        # The reference often works out a default that it declares as null; test models show those.
        if ours is UNKNOWN or theirs is UNKNOWN or theirs is None or is_expression(ours) or "$" in shown(ours):
            continue
        if ours != (list(theirs) if isinstance(theirs, tuple) else theirs):
            found = trail(space.spec.tree, ("config", kind, key))
            where = found[-1][0].where[key] if len(found) == 3 else None
            yield f"{key} defaults to {shown(theirs)} in the reference, but to {shown(ours)} in the spec", where


def _their_default(space: Space, names: tuple[str, ...]) -> Any:
    fields = space.fields
    if names[0] == "rope_theta" and "rope_theta" not in fields.by_key:
        theta = getattr(fields.config_class, "default_theta", None) if "rope_parameters" in fields.by_key else None
        return theta if isinstance(theta, float) else UNKNOWN
    return next((fields.by_key[name].default for name in names if name in fields.by_key), UNKNOWN)
