"""Finding and reading chat formats. They lie where specs do, and the shipped ones in `formats/`."""

import logging
from dataclasses import dataclass, field
from functools import cache, lru_cache
from pathlib import Path

from specloom import errors
from specloom.errors import SpecError, did_you_mean
from specloom.registry import discovery
from specloom.registry.formats.schema import ChatFormat
from specloom.registry.language.document import parse_document, read_spec_text
from specloom.registry.language.files import validated
from specloom.registry.language.tree import Map, Where, merge, settled

SHIPPED = (Path(errors.__file__).parent / "formats").resolve()
MAX_BASES = 16

_parse = lru_cache(256)(parse_document)


@dataclass
class Formats:
    """Every chat format that is registered, by name."""

    own: dict[str, ChatFormat] = field(default_factory=dict)  # users', the highest precedence first
    broken: dict[str, SpecError] = field(default_factory=dict)

    @property
    def all(self) -> dict[str, ChatFormat]:
        return self.own | {name: each for name, each in _shipped().items() if name not in self.own}

    def named(self, name: str) -> ChatFormat:
        if name in self.broken:  # another of that name would silently stand in for the one that is meant
            raise self.broken[name]
        if name not in self.all:
            raise SpecError(unknown_format(name))
        return self.all[name]


def formats() -> Formats:
    found = Formats()
    for path in _own_files():
        if path.stem in found.own or path.stem in found.broken:
            continue
        try:
            found.own[path.stem] = read_format(path)
        except SpecError as error:
            found.broken[path.stem] = error
            _warn_once(str(error))
    return found


def unknown_format(name: str) -> str | None:
    """What to tell the user, if no format has this name. No file is parsed."""
    names = sorted({path.stem for path in (*_own_files(), *discovery.files_in(SHIPPED))})
    if name in names:
        return None
    advice = did_you_mean(name, names) or f" There are {', '.join(names)}."
    return f'no chat format is named "{name:.60}".{advice}'


def read_format(path: Path) -> ChatFormat:
    """Its name is that of its file."""
    tree = settled(_with_bases(path, [])).without("extends")
    if "name" in tree:
        raise SpecError(f'{tree.where["name"]}: a chat format has the name of its file. Remove "name".')
    data = tree.only(tree)
    data.put("name", path.stem, Where(path, 1))
    return validated(ChatFormat, data, data, "a chat format")


def _with_bases(path: Path, heirs: list[Path]) -> Map:
    tree = _parse(read_spec_text(path), path)
    if "extends" not in tree:
        return tree
    name = tree["extends"]
    heirs = [*heirs, path]
    if len(heirs) > MAX_BASES:
        raise SpecError(f"{tree.where['extends']}: the chain of extends is longer than the limit of {MAX_BASES}.")
    others = [file for file in (*_own_files(path), *discovery.files_in(SHIPPED)) if file not in heirs]
    base = next((file for file in others if file.stem == name), None)
    if base is None:
        advice = did_you_mean(str(name), [file.stem for file in others])
        raise SpecError(f'{tree.where["extends"]}: extends: no other chat format is named "{name!s:.60}".{advice}')
    return merge(_with_bases(base, heirs).without("mentions"), tree)


def _own_files(reading: Path | None = None) -> list[Path]:
    """Users' formats, the highest precedence first. A file that is being read looks beside itself before that."""
    if reading and reading.parent == SHIPPED:  # it never extends a user's
        return []
    roots = [root for level in discovery.roots() for root in level if root != discovery.SHIPPED]
    beside = [reading.parent] if reading else []
    return [file.resolve() for root in (*beside, *roots) for file in discovery.files_in(root) if is_format_file(file)]


def is_format_file(path: Path) -> bool:
    try:
        return discovery.is_format(read_spec_text(path))
    except SpecError:  # it is reported among the specs
        return False


@cache
def _shipped() -> dict[str, ChatFormat]:
    return {path.stem: read_format(path) for path in discovery.files_in(SHIPPED)}


@cache
def _warn_once(message: str) -> None:
    logging.getLogger("specloom").warning("%s", message)
