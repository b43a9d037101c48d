"""Reading the small text files that people edit: specs, configs and indexes."""

import codecs
import json
import os
from pathlib import Path
from typing import Any

from specloom.errors import SpecloomError

MAX_JSON_BYTES = 64 * 2**20
MAX_JSON_DEPTH = 64
_LFS_POINTER = b"version https://git-lfs"


def user_path(path: str | os.PathLike[str]) -> Path:
    """With ~ expanded. Unlike `Path.expanduser`, it leaves an unknown user's name as it is."""
    return Path(os.path.expanduser(path))


def refuse_pointer(start: bytes, path: Path, error: type[SpecloomError]) -> None:
    if start.startswith(_LFS_POINTER):
        raise error(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository.")


def read_text(path: Path, limit: int, error: type[SpecloomError]) -> str:
    """UTF-8, or UTF-16 or UTF-32 with a byte-order mark; any line ends."""
    try:
        if path.exists() and not path.is_file():
            raise error(f"{path} is not a file.")
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as cause:
        raise error(f"{path} cannot be read: {cause.strerror}.") from None
    if len(data) > limit:
        raise error(f"{path} is larger than the limit of {limit:,} bytes.")
    refuse_pointer(data, path, error)
    encoding = "utf-8-sig"
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as cause:
        line = data.count(b"\n", 0, cause.start) + 1
        raise error(f"{path}:{line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    if "\0" in text:
        raise error(f"{path} is not UTF-8 text. Save the file as UTF-8.")
    if text.lstrip().startswith("```"):
        raise error(f"{path} starts with a Markdown fence. Remove the lines of backticks.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path, error: type[SpecloomError]) -> dict[str, Any]:
    """A JSON object. Infinity is understood, bare or as transformers wraps it."""

    def build(pairs: list[tuple[str, Any]]) -> Any:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key in found and found[key] != value:
                raise error(f'{path}: "{key}" is given twice, with different values. Remove one.')
            found[key] = value
        return float(found["__float__"]) if found.keys() == {"__float__"} else found

    too_deep = error(f"{path} is nested deeper than the limit of {MAX_JSON_DEPTH}.")
    try:
        data = json.loads(read_text(path, MAX_JSON_BYTES, error), object_pairs_hook=build)
    except json.JSONDecodeError as cause:
        raise error(f"{path}:{cause.lineno}:{cause.colno}: this is not JSON: {_reason(cause)}.") from None
    except RecursionError:
        raise too_deep from None
    except (ValueError, TypeError) as cause:
        raise error(f"{path}: this is not JSON: {cause}.") from None
    if not isinstance(data, dict):
        raise error(f"{path} must hold a JSON object, with keys and values in braces.")
    level: list[Any] = [data]
    for _ in range(MAX_JSON_DEPTH):
        inner = (node.values() if isinstance(node, dict) else node for node in level)
        level = [child for children in inner for child in children if isinstance(child, dict | list)]
    if level:
        raise too_deep
    return data


def _reason(error: json.JSONDecodeError) -> str:
    before = error.doc[: error.pos].rstrip()
    after = error.doc[error.pos :]
    if not error.doc.strip():
        return "the file is empty"
    if after.startswith(("//", "/*", "#")):
        return "it may have no comments"
    if before.endswith(",") and after.startswith(("}", "]")):
        return "the last entry may have no trailing comma"
    return error.msg
