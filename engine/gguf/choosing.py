"""Which of the files in a folder or a hub repository hold the GGUF model that was asked for."""

import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from specloom.errors import CheckpointError
from specloom.weights.readers.checkpoint import HUB_ID, holds_weights
from specloom.weights.text_files import user_path

MAX_PARTS = 512  # each stays open

_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)
_GGUF_REPOSITORY = r"(?i)\w[\w.-]*/(\w[\w.-]*)?gguf[\w.-]*"
# Files that lie beside a model and are not one: a vision projector, a head for speculation, an importance matrix.
_NOT_A_MODEL = re.compile(r"(?i)(^|[-_.])mmproj|^(mtp|dflash|eagle3|dspark)-|(^|[-_.])imatrix(_\w+)?\.gguf$")


class Wanted(NamedTuple):
    """The GGUF model that a source names."""

    place: str  # a file, a folder or a hub id, as it was given
    tag: str | None  # what follows the colon, such as Q4_K_M
    path: Path | None  # None on the hub


def wanted_gguf(source: str | os.PathLike[str]) -> Wanted | None:
    """None if `source` names no GGUF model. This uses no network, and reads at most four bytes."""
    name = os.fspath(source)
    path = user_path(source)
    if name and os.path.isdir(path):
        is_gguf = not holds_weights(path) and models_among(file.name for file in path.glob("*"))
        return Wanted(name, None, path) if is_gguf else None
    if name and os.path.exists(path):
        return Wanted(name, None, path) if has_suffix(name) or _starts_as_gguf(path) else None
    place, _, tag = name.rpartition(":")
    if place and tag and os.path.isdir(user_path(place)):
        return Wanted(place, tag, user_path(place))
    if isinstance(source, str) and tag and "/" in place and HUB_ID.fullmatch(place):
        return Wanted(place, tag, None)
    if has_suffix(name):
        raise CheckpointError(f'there is no file "{name}". For one on the hub, write org/model:Q4_K_M.')
    # Such a repository often has a config.json as well, so only its name tells it apart without a request.
    if isinstance(source, str) and re.fullmatch(_GGUF_REPOSITORY, name):
        return Wanted(name, None, None)
    return None


def _starts_as_gguf(path: Path) -> bool:
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return file.read(4) == b"GGUF"
    except OSError:
        return False


def has_suffix(name: str) -> bool:
    return name.lower().endswith(".gguf")


def parts_of(name: str) -> list[str]:
    """All the files of the model to which this one belongs, in order."""
    found = _PART.fullmatch(name)
    if not found:
        return [name]
    stem, _, count, suffix = found.groups()
    if not 1 <= int(count) <= MAX_PARTS:
        raise CheckpointError(f"{name} is one of {int(count):,} parts, and the limit is from 1 to {MAX_PARTS}.")
    return [f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, int(count) + 1)]


def models_among(names: Iterable[str]) -> dict[str, str]:
    """One file of each model, by the model's stem: the file's name without its suffix or part number."""
    models = {}
    for name in sorted(names):
        file = PurePosixPath(name).name
        if not has_suffix(name) or file.startswith(".") or _NOT_A_MODEL.search(file):
            continue
        part = _PART.fullmatch(name)
        stem = part[1] if part else name[: -len(".gguf")]
        models[stem] = name
    return models


def choose(names: Iterable[str], tag: str | None, place: str) -> list[str]:
    """The files of the one model that `tag` picks. It matches the end of a name, or else words within a name."""
    models = models_among(names)
    if not models:
        raise CheckpointError(f"{place} holds no GGUF model.")
    found = _tagged(models, tag) if tag else list(models)
    if len(found) == 1:
        return parts_of(models[found[0]])
    tags = [_shortest_tag(stem, models) for stem in found or models]
    fault = f"holds {len(found)} GGUF models" if found else "holds no GGUF model"
    if tag:
        fault += f" tagged {tag}"
    raise CheckpointError(f"{place} {fault}. Choose one, as in {place}:{tags[0]}. The choices are {', '.join(tags)}.")


def _tagged(models: dict[str, str], tag: str) -> list[str]:
    word = re.escape(next(iter(models_among([tag])), tag))
    for pattern in (f"^{word}$", f"(^|/){word}$", f"[-.]{word}$", f"_(?=[bfiqt]){word}$", f"(^|[-./]){word}[-./]"):
        if found := [stem for stem in models if re.search(pattern, stem, re.IGNORECASE)]:
            # Of model-Q4_0 and model-UD-Q4_0, the tag Q4_0 means the first: the other has a tag of its own.
            heads = {stem: re.split(word, PurePosixPath(stem).name, flags=re.IGNORECASE)[0] for stem in found}
            return [stem for stem in found if all(head.startswith(heads[stem]) for head in heads.values())] or found
    return []


def _shortest_tag(stem: str, models: dict[str, str]) -> str:
    endings = (stem[mark.end() :] for mark in reversed(list(re.finditer(r"[-./]", stem))))
    return next((ending for ending in endings if ending and _tagged(models, ending) == [stem]), stem)
