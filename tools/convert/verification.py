"""Holding a finished conversion to its record, and to the conversion that is asked for now."""

import hashlib
import logging
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from specloom.errors import SpecloomError
from specloom.registry.factory import Blueprint, build
from specloom.registry.spec import LOCAL_SPEC, load_spec
from specloom.tools.convert.fingerprint import checksum
from specloom.tools.convert.journal import Journal
from specloom.weights.readers.converted_folder import RECORD, WEIGHTS

_log = logging.getLogger("specloom.conversion")


def layout_digest(order: bytes, files: Mapping[str, bytes]) -> str:
    """Of all but the source's weights that decides what is written. `order` stands for the tensors and their order."""
    digest = hashlib.sha256(order)
    for name, data in files.items():
        digest.update(os.fsencode(name) + data)
    return digest.hexdigest()


def require_checksums(journal: Journal, checksums: Any, advance: Callable[[int], None]) -> None:
    if not isinstance(checksums, dict) or WEIGHTS not in checksums:
        raise journal.damaged(f"{RECORD} has no checksum of {WEIGHTS}")
    for name, expected in checksums.items():
        if not os.path.isfile(journal.folder / name):
            raise journal.damaged(f"{name:.200} is missing")
        if checksum(journal.folder / name, advance) != expected:
            raise journal.damaged(f"{name:.200} has changed since it was written")


def side_file_difference(
    folder: Path, record: Mapping[str, Any], order: bytes, files: Mapping[str, bytes], blueprint: Blueprint
) -> str | None:
    """How the small files of a finished conversion differ from `files`, if they do.

    Another version of specloom may word the same spec differently, and may copy fewer files.
    """
    stored = _read(folder, files)
    for name, data in stored.items():
        if data != files[name] and not (name == LOCAL_SPEC and _builds_the_same(folder / name, blueprint)):
            return f"{name} differs"
    missing = [name for name in files if name not in stored]
    intact = layout_digest(order, stored) == record.get("layout")
    if missing and (not intact or "checksums" in record):
        return f"{missing[0]} is missing"
    if not intact:
        return f"the files do not match {RECORD}"
    if missing:
        _log.warning("%s was converted without the source's %s.", folder, ", ".join(missing))
    return None


def _read(folder: Path, names: Iterable[str]) -> dict[str, bytes]:
    return {name: (folder / name).read_bytes() for name in names if (folder / name).is_file()}


def _builds_the_same(spec: Path, blueprint: Blueprint) -> bool:
    try:
        theirs = build(load_spec(spec), blueprint.scope.outer)
    except SpecloomError:
        return False
    return (theirs.ends, theirs.layers) == (blueprint.ends, blueprint.layers)
