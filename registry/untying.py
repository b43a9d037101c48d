"""Giving a model a head of its own, though its config ties that to the embedding."""

from specloom.registry.factory import Blueprint, build
from specloom.registry.language.tree import Map, locate, merge
from specloom.registry.spec import Spec


def untied(blueprint: Blueprint) -> Blueprint:
    """The spec is changed and not the config, since families keep the flag under different keys."""
    return with_head(blueprint, tied=False)


def with_head(blueprint: Blueprint, **options: bool) -> Blueprint:
    tree = blueprint.spec.whole
    where = locate(tree, ["head"])
    head = Map()
    for name, value in options.items():
        head.put(name, value, where)
    change = Map()
    change.put("head", head, where)
    spec = Spec.of(blueprint.spec.path, merge(tree, change))
    return build(spec, blueprint.scope.outer, blueprint.scope.origin, blueprint.format, blueprint.builder.collective)
