"""The places in a spec's tree at which an option may be set."""

from collections.abc import Iterator
from dataclasses import replace

from specloom.registry.language.editing import at
from specloom.registry.language.tree import KeyPath
from specloom.registry.spec import Spec
from specloom.registry.validate.outline import Setting, settings

# These mean something only beside other sublayers. Set alone, `output` switches a wrong branch off, and seems to help.
_WIRING = ("input", "output", "direct")


def option_sites(spec: Spec) -> Iterator[Setting]:
    """Every setting. An option that has cases comes once for each case, and once more as a whole."""
    wholes = set[KeyPath]()
    for setting in settings(spec):
        if not setting.given and setting.option.partition(".")[0] in _WIRING:
            continue
        yield setting
        path = setting.path
        while path[-2:-1] == ("cases",):
            path = path[:-2]
        if path != setting.path and path not in wholes:
            wholes.add(path)
            yield replace(setting, path=path, value=at(spec.tree, path))


def sublayer_of(path: KeyPath) -> str:
    """The name of the sublayer that a path lies in. It is empty outside the layers."""
    if path[0] != "layer":
        return ""
    rest = path[1:]
    while rest[0] == "cases":
        rest = rest[2:]
    return str(rest[0])
