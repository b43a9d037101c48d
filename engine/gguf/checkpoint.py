"""A GGUF model in a file, in a folder or on the hub."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from specloom.engine.gguf.choosing import Wanted, choose, parts_of
from specloom.engine.gguf.tensors import GgufTensors, LocalFile
from specloom.errors import CheckpointError
from specloom.weights.readers.checkpoint import Checkpoint


class GgufCheckpoint(Checkpoint):
    """`header` describes the whole model. Of one on the hub, nothing more is fetched before `open`."""

    def __init__(self, name: str, folder: Path, files: list[str]) -> None:
        self.name = name
        self.folder = folder
        self.revision = None
        self.on_hub = False
        self._files = files
        self.header = self._local()

    def optional_json(self, name: str) -> dict[str, Any]:
        return {}

    def weight_files(self) -> list[Path]:
        return [self.folder / name for name in self._files]

    def open(self) -> GgufTensors:
        return self.header

    def _local(self) -> GgufTensors:
        paths = self.weight_files()
        require_parts(self.name, self._files, [name for name in self._files if not os.path.exists(self.folder / name)])
        return GgufTensors([LocalFile(path) for path in paths], str(paths[0]))


def find_checkpoint(wanted: Wanted, revision: str | None) -> GgufCheckpoint | None:
    """None where a repository that only seemed to hold GGUF has none."""
    if wanted.path is None:
        from specloom.engine.gguf.hub import find_on_hub  # its client is slow to import

        return find_on_hub(wanted, revision)
    if revision is not None:
        raise CheckpointError(f"{wanted.place} is on this machine, and has no revision {revision!r}.")
    if not os.path.isdir(wanted.path):
        return GgufCheckpoint(wanted.place, wanted.path.parent, parts_of(wanted.path.name))
    names = []
    with suppress(OSError):  # large models keep each quantisation in a folder of its own
        names = [path.relative_to(wanted.path).as_posix() for form in ("*", "*/*") for path in wanted.path.glob(form)]
    names = names if wanted.tag else [name for name in names if "/" not in name]
    return GgufCheckpoint(wanted.place, wanted.path, choose(names, wanted.tag, wanted.place))


def require_parts(model: str, parts: list[str], missing: list[str]) -> None:
    if missing:
        raise CheckpointError(
            f"{model} lacks {len(missing)} of its {len(parts)} parts, first {missing[0]}. Download or copy them too."
        )
