"""A GGUF model in a file, in a folder or on the hub."""

import glob
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from specloom.errors import CheckpointError
from specloom.weights.checkpoint import Checkpoint
from specloom.weights.gguf import hub
from specloom.weights.gguf.choosing import Wanted, choose, models_among, parts_of
from specloom.weights.gguf.tensors import GgufTensors, LocalFile


class GgufCheckpoint(Checkpoint):
    """`header` describes the whole model. Of one on the hub, nothing more is fetched before `open`."""

    def __init__(self, name: str, folder: Path, files: list[str]) -> None:
        self.name, self.folder, self.revision, self.on_hub, self._files = name, folder, None, False, files
        self.header = self._local()

    def optional_json(self, name: str) -> dict[str, Any]:
        return {}

    def weight_files(self) -> list[Path]:
        return [self.folder / name for name in self._files]

    def open(self) -> GgufTensors:
        return self.header

    def _local(self) -> GgufTensors:
        paths = self.weight_files()
        _require_parts(self.name, self._files, [name for name in self._files if not os.path.exists(self.folder / name)])
        return GgufTensors([LocalFile(path) for path in paths], str(paths[0]))


class HubGguf(GgufCheckpoint):
    def __init__(self, wanted: Wanted, revision: str | None, commit: str, sizes: dict[str, int]) -> None:
        self.name, self.revision, self.on_hub = wanted.place, revision, True
        self.folder, self._files = hub.snapshot_folder(self.name, commit), choose(sizes, wanted.tag, self.name)
        _require_parts(self.name, self._files, [name for name in self._files if name not in sizes])
        self._remote = [hub.HubFile(self.name, commit, name, sizes[name]) for name in self._files]
        self._fetched = self.has_weights()
        self.header = self._local() if self._fetched else GgufTensors(self._remote, self._remote[0].name)

    def download_bytes(self) -> int:
        return sum(file.size for file in self._remote if not file.path.exists())

    def open(self) -> GgufTensors:
        if not self._fetched:
            # By the revision's name and not its commit, so that the cache can find it again with no connection.
            commit = self.folder.name
            self._download([glob.escape(name) for name in self._files], quiet=False, nested=True)
            if self.folder.name != commit:
                raise CheckpointError(f"{self.name} changed on the hub while it was being read. Try again.")
            self.header, self._fetched = self._local(), True
        return self.header


def find_checkpoint(wanted: Wanted, revision: str | None) -> GgufCheckpoint | None:
    """None where a repository that only seemed to hold GGUF has none."""
    if wanted.path is None:
        commit, sizes = hub.list_files(wanted.place, revision)
        return HubGguf(wanted, revision, commit, sizes) if wanted.tag or models_among(sizes) else None
    if revision is not None:
        raise CheckpointError(f"{wanted.place} is on this machine, and has no revision {revision!r}.")
    if not os.path.isdir(wanted.path):
        return GgufCheckpoint(wanted.place, wanted.path.parent, parts_of(wanted.path.name))
    names = []
    with suppress(OSError):  # large models keep each quantisation in a folder of its own
        names = [path.relative_to(wanted.path).as_posix() for form in ("*", "*/*") for path in wanted.path.glob(form)]
    names = names if wanted.tag else [name for name in names if "/" not in name]
    return GgufCheckpoint(wanted.place, wanted.path, choose(names, wanted.tag, wanted.place))


def _require_parts(model: str, parts: list[str], missing: list[str]) -> None:
    if missing:
        raise CheckpointError(
            f"{model} lacks {len(missing)} of its {len(parts)} parts, first {missing[0]}. Download or copy them too."
        )
