"""A checkpoint in a folder or on the hub. Its small files come first, and its weights on demand."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from specloom.errors import CheckpointError, ConfigError
from specloom.weights.journal import WEIGHTS as CONVERTED
from specloom.weights.journal import refuse_unfinished
from specloom.weights.quantized.side_file import with_side_file
from specloom.weights.text_files import read_json, user_path

if TYPE_CHECKING:
    from specloom.weights.tensors import Tensors

_WEIGHTS = ("model.safetensors", "pytorch_model.bin", CONVERTED)  # in order of preference
_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "specloom.yaml"]
HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


class Checkpoint:
    def __init__(self, source: str | os.PathLike[str], revision: str | None = None, code: bool = False) -> None:
        """With `code`, a hub model's Python files are fetched too."""
        self.name, self.revision = os.fspath(source), revision
        self.folder = user_path(source)
        self.on_hub = not (self.name and os.path.exists(self.folder))
        if not self.on_hub and not self.folder.is_dir():
            raise CheckpointError(f"{self.name} is a file. Give a .gguf file, or the folder that holds config.json.")
        if not self.on_hub and revision is not None:
            raise CheckpointError(f"{self.name} is a local folder, which has no revision {revision!r}.")
        refuse_unfinished(self.folder)
        if self.on_hub:
            if not isinstance(source, str) or not HUB_ID.fullmatch(source):
                raise CheckpointError(f'there is no folder "{self.name}", and it is not a hub id like org/model.')
            self._download(_SMALL_FILES + ["*.py"] * code, quiet=True)
            self.revision = self.folder.name  # the commit, so that the weights match these files

    def config(self) -> dict[str, Any]:
        path = self.folder / "config.json"
        if not path.exists():
            raise ConfigError(f"{self.name} has no config.json.")
        return read_config(path)

    def optional_json(self, name: str) -> dict[str, Any]:
        path = self.folder / name
        return read_json(path, ConfigError) if path.exists() else {}

    def weight_files(self) -> list[Path]:
        """The files of the preferred format that the folder has or lists; they may not be fetched yet."""
        for single in _WEIGHTS:
            if (self.folder / single).exists():
                return [self.folder / single]
            if (index := self.folder / f"{single}.index.json").exists():
                return [self.folder / name for name in _shards(index)]
        return []

    def has_weights(self) -> bool:
        """Whether any weights are on this machine; of a hub model, whether all are."""
        present = [path.exists() for path in self.weight_files()]
        return any(present) and (all(present) or not self.on_hub)

    def download_bytes(self) -> int | None:
        """From the index of shards, or for a lone file, from the hub's headers."""
        if self.has_weights():
            return 0
        for name in ("model.safetensors", "pytorch_model.bin"):
            metadata = self.optional_json(f"{name}.index.json").get("metadata")
            if isinstance(metadata, dict) and isinstance(size := metadata.get("total_size"), int | float):
                return int(size)
        if not self.on_hub:
            return None
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        try:
            return get_hf_file_metadata(hf_hub_url(self.name, "model.safetensors", revision=self.revision)).size
        except Exception:  # the client's transport raises errors of many kinds, and the plan is of use without this
            return None

    def open(self) -> "Tensors":
        from specloom.weights.converted import ConvertedFile
        from specloom.weights.pickle_files import read_pickles
        from specloom.weights.safetensors_files import SafetensorsFiles

        if self.on_hub and not self.has_weights():
            self._fetch_weights()
        paths = self.weight_files()
        if not paths and any(self.folder.glob("model-*-of-*.safetensors")):
            raise CheckpointError(f"{self.name} has shards but no {_WEIGHTS[0]}.index.json. Download or copy it too.")
        if not paths:
            raise CheckpointError(
                f"{self.name} has no weights: no {' or '.join(_WEIGHTS[:2])}, and no index of shards."
            )
        if missing := [path.name for path in paths if not path.exists()]:
            raise CheckpointError(
                f"{self.name} lacks {len(missing)} of the {len(paths)} shards that its index lists, "
                f"first {missing[0]}. Download or copy them again."
            )
        if paths[0].name == CONVERTED:
            return ConvertedFile(paths[0], self.name)
        return read_pickles(paths, self.name) if paths[0].suffix == ".bin" else SafetensorsFiles(paths, self.name)

    def _fetch_weights(self) -> None:
        for single in _WEIGHTS:
            index = self.folder / f"{single}.index.json"
            self._download(_shards(index) if index.exists() else [single], quiet=False)
            if self.has_weights():
                return

    def _download(self, patterns: list[str], quiet: bool, nested: bool = False) -> None:
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils import (
            are_progress_bars_disabled,
            disable_progress_bars,
            enable_progress_bars,
        )

        hide = (quiet or not os.isatty(2)) and not are_progress_bars_disabled()
        try:
            if hide:
                disable_progress_bars()
            with hub_errors(self.name):
                folder = snapshot_download(
                    self.name,
                    revision=self.revision,
                    allow_patterns=patterns,
                    ignore_patterns=None if nested else "*/*",
                )
        finally:
            if hide:
                enable_progress_bars()
        self.folder = Path(str(folder))


def holds_weights(folder: Path) -> bool:
    """Whether it is a checkpoint with a config, whatever else lies in it."""
    names = (name for single in _WEIGHTS for name in (single, f"{single}.index.json"))
    return os.path.exists(folder / "config.json") and any(os.path.exists(folder / name) for name in names)


def read_config(path: Path) -> dict[str, Any]:
    """Sometimes only a file beside the config says that the model is quantised."""
    config, beside = read_json(path, ConfigError), path.with_name("hf_quant_config.json")
    if beside.exists():
        side = read_json(beside, ConfigError)
        config["quantization_config"] = with_side_file(config.get("quantization_config"), side)
    return config


def _shards(index: Path) -> list[str]:
    names = read_json(index, CheckpointError).get("weight_map")
    if not isinstance(names, dict) or not names:
        raise CheckpointError(f"{index} has no weight_map.")
    for name in names.values():
        if not isinstance(name, str) or Path(name).name != name or "\0" in name:
            raise CheckpointError(f"{index} lists {name!r}, which is not a file of its own folder.")
    return sorted(set(names.values()))


@contextmanager
def hub_errors(name: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError:
        raise CheckpointError(f"{name} is gated. Accept its terms on the hub, then run `hf auth login`.") from None
    except errors.RevisionNotFoundError:
        raise CheckpointError(f"{name} has no such revision on the hub.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise CheckpointError(
            f"{name} is neither a folder nor a model on the hub. If it is private, run `hf auth login`."
        ) from None
    except Exception as cause:  # the client's transport raises errors of many kinds
        reason = str(cause).strip().partition("\n")[0]
        raise CheckpointError(
            f"{name} is not a folder, and cannot be fetched from the hub: {reason}\n"
            "Check the connection, or give a folder that holds the model."
        ) from cause
