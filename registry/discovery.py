"""Finding specs. There is no central list: a file's presence in a folder registers it."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path

from specloom import errors
from specloom.errors import SpecError, did_you_mean
from specloom.registry.language.document import read_spec_text
from specloom.registry.language.files import SpecSource, parse_source
from specloom.weights.text_files import user_path

SHIPPED = (Path(errors.__file__).parent / "specs").resolve()
SUFFIXES = (".yaml", ".yml")
_NO_CLAIM = re.compile(r"^(#.*|extends:[^&\n]*)$", re.M)  # an anchor could be used again
_FORMAT = re.compile(r"""^[ \t{"']*format_version["']?[ \t]*:""", re.M)

registered: list[Path] = []  # files and folders, by specloom.register


@dataclass
class Level:
    """Specs of equal precedence."""

    sources: list[SpecSource] = field(default_factory=list)
    broken: dict[Path, SpecError] = field(default_factory=dict)


def files_in(root: Path) -> list[Path]:
    if not os.path.isdir(root):
        return [root]
    return sorted(p for p in root.iterdir() if p.suffix.lower() in SUFFIXES and not p.name.startswith("."))


def roots() -> list[list[Path]]:
    """The files and folders of each level, highest precedence first."""
    variable = os.environ.get("SPECLOOM_SPECS", "")
    folders = [user_path(part) for part in variable.split(os.pathsep) if part]
    return [registered, folders, _packaged(), [SHIPPED]]


def levels(claiming: str = "") -> Iterator[Level]:
    """The specs of each level, highest precedence first.

    With `claiming`, files that cannot claim that name are left out, which saves most of the parsing.
    """
    for paths in roots():
        level = Level()
        for path in dict.fromkeys(file.resolve() for root in paths for file in files_in(root)):
            try:
                text = read_spec_text(path)
                if not is_format(text) and (_may_claim(text, claiming) or path.stem == claiming):
                    level.sources.append(parse_source(text, path))
            except SpecError as error:
                level.broken[path] = error
        yield level


def is_format(text: str) -> bool:
    """Whether a file describes a chat format. Those lie in the same places as specs."""
    return bool(_FORMAT.search(text))


def _may_claim(text: str, name: str) -> bool:
    """False only if the text cannot hold `name`. Only an escape could hide a plain name in YAML."""
    return not re.fullmatch(r"[\w.-]+", name) or "\\" in text or name in _NO_CLAIM.sub("", text)


@cache
def _packaged() -> list[Path]:
    """Each entry point names a package, whose folder holds specs."""
    folders: list[Path] = []
    for point in entry_points(group="specloom.specs"):
        try:
            package = find_spec(point.module)
        except Exception:  # a broken package is reported like a folder that has gone
            package = None
        places = package.submodule_search_locations if package else None
        if places:
            folders += map(Path, places)
        else:
            folders.append(Path(f"<package {point.module}>"))
    return folders


def model_types() -> list[str]:
    return sorted({name for level in levels() for source in level.sources for name in source.header.model_type})


def problems() -> list[SpecError]:
    """The files that were passed over because they cannot be read."""
    return [error for level in levels() for error in level.broken.values()]


def find(name: str, by: str = "model_type", skip: Path | None = None) -> SpecSource | None:
    """The spec of highest precedence that lists `name` under the header key `by`."""
    for level in levels(name):
        matches = [s for s in level.sources if name in getattr(s.header, by) and s.path != skip]
        if len(matches) > 1:
            remedy = "Remove or rename one" if by == "model_type" else "Add model_type to config.json"
            raise SpecError(f'{matches[0].path} and {matches[1].path} both claim the {by} "{name}". {remedy}.')
        if matches:
            return matches[0]
        for path, error in level.broken.items():
            # Falling through to a lower level would silently run another spec than the one meant.
            if _seems_to_claim(path, name, by):
                raise error
    return None


def _seems_to_claim(path: Path, name: str, by: str) -> bool:
    try:
        with path.open("rb") as file:
            start = file.read(4096).decode(errors="ignore")
    except OSError:
        return False
    return path.stem == name or bool(re.search(rf"^{by}:.*(?<![\w.-]){re.escape(name)}(?![\w.-])", start, re.M))


def unknown_type(name: str) -> SpecError:
    return SpecError(
        f'no spec has the model_type "{name}".{did_you_mean(name, model_types(), 3)}\n'
        "`specloom list` shows those that exist. To add one, write a spec (`specloom new` drafts it), then pass "
        "it with --spec, put it beside config.json as specloom.yaml, or name its folder in SPECLOOM_SPECS."
    )
