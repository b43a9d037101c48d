"""The places in a spec's tree at which an option may be set."""

from collections.abc import Iterator
from dataclasses import replace

from specloom.registry.language.editing import at
from specloom.registry.language.tree import KeyPath
from specloom.registry.spec import Spec
from specloom.registry.validate.outline import Setting, settings


def option_sites(spec: Spec) -> Iterator[Setting]:
    """Every setting, and each option that is chosen by cases once more, as a whole."""
    wholes = set[KeyPath]()
    for setting in settings(spec):
        yield setting
        path = setting.path
        while path[-2:-1] == ("cases",):
            path = path[:-2]
        if path != setting.path and path not in wholes:
            wholes.add(path)
            yield replace(setting, path=path, value=at(spec.tree, path))


def step_of(path: KeyPath) -> str:
    """Empty outside the layers."""
    steps = path[1:] if path[0] == "layer" else ("",)
    while steps[0] == "cases":
        steps = steps[2:]
    return str(steps[0])
