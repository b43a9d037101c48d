"""GGUF files on the hub. Their headers are read by ranges, so that a refusal costs no download."""

from pathlib import Path

import huggingface_hub as hub
import numpy as np
from huggingface_hub import constants, errors
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

from specloom.errors import CheckpointError
from specloom.weights.readers.hub import cached_snapshot, hub_errors
from specloom.weights.text_files import user_path

_TIMEOUT = 30  # seconds


class HubFile:
    def __init__(self, repository: str, commit: str, name: str, size: int) -> None:
        self.name = f"{repository}/{name}"
        self.size = size
        self._repository = repository
        self.path = snapshot_folder(repository, commit) / name
        self._url = hub.hf_hub_url(repository, name, revision=commit)

    def read(self, offset: int, count: int) -> np.ndarray:
        headers = build_hf_headers() | {"Range": f"bytes={offset}-{offset + count - 1}"}
        data = bytearray()
        with (
            hub_errors(self._repository),
            get_session().stream("GET", self._url, headers=headers, follow_redirects=True, timeout=_TIMEOUT) as answer,
        ):
            hf_raise_for_status(answer)
            start = 0 if answer.status_code == 206 else offset  # a mirror may send the whole file
            for piece in answer.iter_bytes():
                data += piece[start:]
                start = max(0, start - len(piece))
                if len(data) >= count:
                    break
        if len(data) < count:
            raise CheckpointError(f"the hub sent only a part of {self.name}. Try again.")
        return np.frombuffer(data, np.uint8, count)


def list_files(repository: str, revision: str | None) -> tuple[str, dict[str, int]]:
    """The commit, and the size of each file. With no connection, only the files in the cache are listed."""
    with hub_errors(repository):
        try:
            info = hub.HfApi().model_info(repository, revision=revision, files_metadata=True, timeout=_TIMEOUT)
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
            raise
        except Exception:  # the client's transport raises errors of many kinds
            if (folder := cached_snapshot(repository, revision)) is None:
                raise
            paths = filter(Path.is_file, folder.rglob("*"))
            return folder.name, {path.relative_to(folder).as_posix(): path.stat().st_size for path in paths}
    return str(info.sha), {file.rfilename: file.size or 0 for file in info.siblings or ()}


def snapshot_folder(repository: str, commit: str) -> Path:
    """Where the cache has, or will have, the files."""
    own = repo_folder_name(repo_id=repository, repo_type="model")
    return user_path(constants.HF_HUB_CACHE).absolute() / own / "snapshots" / commit
