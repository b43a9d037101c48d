"""A GGUF model in a file, in a folder or on the hub."""

import glob
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from specloom.engine.gguf.choosing import Wanted, choose, models_among, parts_of
from specloom.engine.gguf.header import File
from specloom.engine.gguf.tensors import GgufTensors, LocalFile
from specloom.errors import CheckpointError
from specloom.weights.readers.checkpoint import Checkpoint
from specloom.weights.readers.hub import download


class GgufCheckpoint(Checkpoint):
    """A model whose files are on this machine. `header` describes the whole model."""

    def __init__(self, name: str, folder: Path, files: list[str]) -> None:
        self.name = name
        self.folder = folder
        self.revision = None
        self.on_hub = False
        self._files = files
        self.header = self._read_local_files()

    def optional_json(self, name: str) -> dict[str, Any]:
        return {}

    def weight_files(self) -> list[Path]:
        return [self.folder / name for name in self._files]

    def open(self) -> GgufTensors:
        return self.header

    def _read_local_files(self) -> GgufTensors:
        paths = self.weight_files()
        _require_parts(self.name, self._files, [name for name in self._files if not os.path.exists(self.folder / name)])
        return GgufTensors([LocalFile(path) for path in paths], str(paths[0]))


class HubGguf(GgufCheckpoint):
    """A model on the hub. Only the headers of its files are fetched before `open`."""

    def __init__(self, name: str, revision: str | None, folder: Path, remote: dict[str, File]) -> None:
        self.name = name
        self.revision = revision
        self.on_hub = True
        self.folder = folder
        self._files = list(remote)
        self._remote = list(remote.values())
        self._fetched = self.has_weights()
        self.header = self._read_local_files() if self._fetched else GgufTensors(self._remote, self._remote[0].name)

    def download_bytes(self) -> int:
        return sum(file.size for file in self._remote if not file.path.exists())

    def open(self) -> GgufTensors:
        if not self._fetched:
            # By the revision's name and not its commit, so that the cache can find it again with no connection.
            commit = self.folder.name
            patterns = [glob.escape(name) for name in self._files]
            self.folder = download(self.name, self.revision, patterns, quiet=False, nested=True)
            if self.folder.name != commit:
                raise CheckpointError(f"{self.name} changed on the hub while it was being read. Try again.")
            self.header = self._read_local_files()
            self._fetched = True
        return self.header


def find_checkpoint(wanted: Wanted, revision: str | None) -> GgufCheckpoint | None:
    """None if the name of a hub repository suggested GGUF, but it holds no such model."""
    if wanted.path is None:
        return _find_on_hub(wanted, revision)
    if revision is not None:
        raise CheckpointError(f"{wanted.place} is on this machine, and has no revision {revision!r}.")
    if not os.path.isdir(wanted.path):
        return GgufCheckpoint(wanted.place, wanted.path.parent, parts_of(wanted.path.name))
    names = []
    with suppress(OSError):  # large models keep each quantisation in a folder of its own
        names = [path.relative_to(wanted.path).as_posix() for form in ("*", "*/*") for path in wanted.path.glob(form)]
    if not wanted.tag:
        names = [name for name in names if "/" not in name]
    return GgufCheckpoint(wanted.place, wanted.path, choose(names, wanted.tag, wanted.place))


def _find_on_hub(wanted: Wanted, revision: str | None) -> HubGguf | None:
    from specloom.engine.gguf.hub import HubFile, list_files, snapshot_folder  # the hub's client is slow to import

    repository = wanted.place
    commit, sizes = list_files(repository, revision)
    if not (wanted.tag or models_among(sizes)):
        return None
    parts = choose(sizes, wanted.tag, repository)
    _require_parts(repository, parts, [name for name in parts if name not in sizes])
    remote: dict[str, File] = {name: HubFile(repository, commit, name, sizes[name]) for name in parts}
    return HubGguf(repository, revision, snapshot_folder(repository, commit), remote)


def _require_parts(model: str, parts: list[str], missing: list[str]) -> None:
    if missing:
        raise CheckpointError(
            f"{model} lacks {len(missing)} of its {len(parts)} parts, first {missing[0]}. Download or copy them too."
        )
