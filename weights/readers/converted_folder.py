"""The files in the folder of a converted checkpoint, and telling a finished one from an unfinished one."""

import os
import shlex
from contextlib import suppress
from pathlib import Path

from specloom.errors import CheckpointError
from specloom.weights.text_files import read_json

WEIGHTS = "specloom.safetensors"  # it gets this name only when the conversion is complete
RECORD = "specloom.json"  # what was converted, and how
WORK = "specloom.unfinished"  # a folder that is made first, and so marks a conversion that has begun
STATE = "state.json"  # in WORK: the arguments, and how far the conversion got


def refuse_unfinished(folder: Path) -> None:
    if os.path.isdir(folder / WORK) and not os.path.exists(folder / WEIGHTS):
        raise CheckpointError(f"{folder} is an unfinished conversion. {how_to_resume(folder)}")


def how_to_resume(folder: Path) -> str:
    with suppress(CheckpointError, KeyError, TypeError, ValueError):
        source, *options = read_json(folder / WORK / STATE, CheckpointError)["arguments"]
        command = shlex.join(["specloom", "convert", source, str(folder), *options])
        if command.isprintable():
            return f"To resume it, run: {command}"
    return "To resume it, run the same specloom convert command again."
