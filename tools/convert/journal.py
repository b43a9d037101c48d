"""The target folder of a conversion. Whenever the process dies, the folder is either resumable or complete."""

import fcntl
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from specloom.errors import CheckpointError, RequestError
from specloom.weights.readers.converted_folder import RECORD, STATE, WEIGHTS, WORK
from specloom.weights.text_files import read_json


class Journal:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.work = folder / WORK
        self.weights = self.work / "weights.part"
        self.receipts = self.work / "receipts"
        self._state = self.work / STATE

    @property
    def finished(self) -> bool:
        return (self.folder / WEIGHTS).exists()

    def state(self) -> dict[str, Any]:
        """What was last saved, or the record of a finished conversion. Empty before the first save."""
        path = self.folder / RECORD if self.finished else self._state
        return read_json(path, CheckpointError) if path.exists() else {}

    def require_ours(self) -> None:
        if not os.path.lexists(self.folder):
            return
        if not self.folder.is_dir():
            raise RequestError(f"{self.folder} is not a folder. Give a new or an empty folder as the target.")
        ours = self.work.is_dir() or (self.finished and (self.folder / RECORD).exists())
        if not ours and (self.folder / RECORD).exists():
            raise self.damaged(f"{WEIGHTS} is missing")
        if not ours and self.finished:
            raise self.damaged(f"{RECORD} is missing")
        if not ours and any(self.folder.iterdir()):
            raise RequestError(f"{self.folder} has other files in it. Give a new or an empty folder as the target.")

    def damaged(self, fault: str) -> CheckpointError:
        return CheckpointError(
            f"{self.folder} holds a damaged conversion: {fault}. To convert again, delete it or give another target."
        )

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Marks the folder as unfinished, and locks it. If nothing is saved meanwhile, it is left as it was."""
        made = [] if self.folder.exists() else [self.folder]
        self.folder.mkdir(parents=True, exist_ok=True)
        with locked(self.folder):
            self.require_ours()
            try:
                if not self.finished:
                    self.work.mkdir(exist_ok=True)
                yield
            finally:
                for folder in (self.work, *made):
                    with suppress(OSError):  # it is not empty
                        folder.rmdir()

    def save(self, state: Mapping[str, Any]) -> None:
        self.put(self._state, json.dumps(state).encode())

    def put(self, path: Path, data: bytes) -> None:
        """The file appears whole or not at all."""
        with (partial := self.work / "file.part").open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        path.parent.mkdir(exist_ok=True)
        os.replace(partial, path)

    def finish(self) -> None:
        if not self.finished:
            os.replace(self.weights, self.folder / WEIGHTS)
        if self.work.exists():
            shutil.rmtree(self.work)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """The system frees the lock when the process ends, however it ends."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RequestError(f"another conversion is writing to {path}. Wait, or give another target.") from None
        except OSError:
            pass  # some network file systems cannot lock a folder
        yield
    finally:
        os.close(descriptor)
