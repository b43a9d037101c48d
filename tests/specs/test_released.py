"""Specs that users wrote against a release keep working.

released/ holds files as they were at commit 4408d9e, and is never edited. Its specs are resolved against today's,
as a user's would be. names.txt has, for each file of that release, the names that a user's spec could override.
"""

import shutil
from pathlib import Path

import pytest

import specloom
from specloom.registry.discovery import SHIPPED
from specloom.registry.language.files import read_source
from specloom.registry.language.tree import Map, settled, walk
from specloom.registry.spec import inherited, load_spec

RELEASED = Path(__file__).parent / "released"


def overridable(path):
    """Its sublayers, cases, derived values and constraints."""
    tree = settled(inherited(read_source(path)))
    for keys, node in walk(tree):
        named = keys in (("layer",), ("config", "derived"), ("config", "constraints"))
        if isinstance(node, Map) and (named or (keys[:1] == ("layer",) and keys[-1] == "cases")):
            yield from (".".join((*keys, name)) for name in node)


def test_every_released_file_keeps_its_names():
    lines = [line.split("\t") for line in (RELEASED / "names.txt").read_text().splitlines()]
    lost = {file: set(names) - set(overridable(SHIPPED / f"{file}.yaml")) for file, *names in lines}
    assert len(lost) == 139
    assert {file: names for file, names in lost.items() if names} == {}


def as_a_users(name, folder):
    return Path(shutil.copy(RELEASED / f"{name}.yaml", folder / "mine.yaml"))


@pytest.mark.parametrize("name", [path.stem for path in sorted(RELEASED.glob("*.yaml"))])
def test_a_released_spec_still_describes_the_same_model(name, tmp_path):
    then, now = load_spec(as_a_users(name, tmp_path)).tree, load_spec(name).tree
    assert list(then["layer"]) == list(now["layer"])
    for section in ("layer", "norm", "embedding", "head"):
        assert then.get(section) == now.get(section)
    assert then["weights"]["safetensors"] == now["weights"]["safetensors"]
    assert then["config"].get("constraints") == now["config"].get("constraints")


@pytest.mark.parametrize("name", ["qwen2_moe", "cohere2_moe"])
def test_a_released_spec_still_passes(name, tmp_path):
    specloom.fuzz(as_a_users(name, tmp_path), examples=2, backend="reference").assert_passed()
