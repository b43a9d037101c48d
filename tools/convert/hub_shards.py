"""Safetensors on the hub, of which each shard is fetched when it is first read and may then be dropped."""

import errno
import json
import shutil
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from specloom.errors import CheckpointError
from specloom.weights.readers.checkpoint import Checkpoint
from specloom.weights.readers.hub import hub_errors
from specloom.weights.readers.safetensors_files import MAX_HEADER_BYTES, SafetensorsFiles

_SINGLE = "model.safetensors"


class HubShards(SafetensorsFiles):
    """Shards go to `folder` and never to the hub's cache. Those that the cache has are read there, and left there."""

    def __init__(self, checkpoint: Checkpoint, names: Sequence[str], folder: Path) -> None:
        self._checkpoint = checkpoint
        self._folder = folder.absolute()
        self.sizes: dict[str, int] = {}  # of those that the cache lacks
        cached = [checkpoint.folder / name for name in names]
        super().__init__([path if path.exists() else self._folder / path.name for path in cached], checkpoint.name)

    @staticmethod
    def of(checkpoint: Checkpoint, folder: Path) -> "HubShards | None":
        """None where there is nothing to fetch, or the weights are of another format or in a subfolder."""
        from huggingface_hub import file_exists

        if not checkpoint.on_hub or checkpoint.has_weights():
            return None
        paths = checkpoint.weight_files()
        if any(path.suffix != ".safetensors" or path.parent != checkpoint.folder for path in paths):
            return None
        names = [path.name for path in paths]
        with hub_errors(checkpoint.name):
            if not names and file_exists(checkpoint.name, _SINGLE, revision=checkpoint.revision):
                names = [_SINGLE]
        return HubShards(checkpoint, names, folder) if names else None

    def read_into(self, name: str, first: int, data: Tensor) -> Tensor:
        path = self.stored[name].extents[0].path
        if path.name in self.sizes and not path.exists():
            self._fetch(path)
        return super().read_into(name, first, data)

    def keep_only(self, names: Collection[str]) -> None:
        for path in (self._folder / name for name in self.sizes if name not in names):
            if path.exists():
                self.close()
                path.unlink()

    def _fetch(self, path: Path) -> None:
        from huggingface_hub import hf_hub_download

        hub = self._checkpoint
        arriving = self._folder / "arriving"
        shutil.rmtree(arriving, ignore_errors=True)  # what a killed download left
        arriving.mkdir(parents=True)
        try:
            with hub_errors(hub.name):
                hf_hub_download(hub.name, path.name, revision=hub.revision, local_dir=arriving)
        except CheckpointError as error:
            if isinstance(cause := error.__cause__, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT):
                raise cause from None
            reason = str(cause or error).strip().partition("\n")[0]
            raise CheckpointError(
                f"{hub.name}: {path.name} cannot be fetched: {reason}\nRun the same command again to resume."
            ) from cause
        (arriving / path.name).replace(path)

    def _header(self, path: Path) -> tuple[dict[str, Any], int, int]:
        from huggingface_hub import get_hf_file_metadata, get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

        if path.parent != self._folder:
            return super()._header(path)
        hub = self._checkpoint
        start = bytearray()
        url = hf_hub_url(hub.name, path.name, revision=hub.revision)
        with hub_errors(hub.name):
            size = self.sizes[path.name] = get_hf_file_metadata(url).size or 0
            headers = build_hf_headers() | {"range": f"bytes=0-{min(size, 8 + MAX_HEADER_BYTES) - 1}"}
            with get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=60) as response:
                hf_raise_for_status(response)
                for piece in response.iter_bytes():
                    start += piece
                    if len(start) >= 8 + min(int.from_bytes(start[:8], "little"), MAX_HEADER_BYTES):
                        break
        end = 8 + int.from_bytes(start[:8], "little")
        try:
            if start[8:9] == b"{" and end <= len(start):
                return json.loads(start[8:end]), end, size
        except (ValueError, RecursionError):
            pass
        raise CheckpointError(f"{hub.name}: {path.name} is not a safetensors file: it does not start with a header.")
