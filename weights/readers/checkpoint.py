"""A checkpoint in a folder or on the hub. Its small files come first, and its weights on demand."""

import glob
import logging
import os
import re
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from specloom.errors import CheckpointError, ConfigError
from specloom.weights.readers import hub
from specloom.weights.readers.converted_folder import RECORD, refuse_unfinished
from specloom.weights.readers.converted_folder import WEIGHTS as CONVERTED
from specloom.weights.readers.quantized.side_file import has_several_rules, with_rules_in_order, with_side_file
from specloom.weights.text_files import read_json, user_path

if TYPE_CHECKING:  # the readers import torch, which finding a checkpoint and reading its config do not need
    from specloom.weights.tensors import Tensors

HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
# Wherever transformers finds a tokenizer, a chat template or a special token.
TOKENIZER_FILES = (
    *("tokenizer*.json", "tokenizer.model*", "*.model", "*.spm", "*.tiktoken", "*.tokenizer", "tekken.json"),
    *("*vocab*.json", "*vocab*.txt", "merges.txt", "bpe.codes", "dict.txt", "special_tokens_map.json"),
    *("added_tokens.json", "byte_maps.json", "emoji.json", "normalizer.json", "word_*.json"),
    *("chat_template.*", "additional_chat_templates/*.jinja", "processor_config.json"),
)
LICENCE_FILES = ("LICENSE*", "NOTICE*")

_INDEX = ".index.json"
_WEIGHTS = ("model.safetensors", "pytorch_model.bin", CONVERTED)
_LAYOUTS = tuple(name for single in _WEIGHTS for name in (single, single + _INDEX))  # in order of preference
_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "specloom.yaml", *TOKENIZER_FILES, *LICENCE_FILES]
_DESCRIBE_THE_WEIGHTS = ("config.json", "hf_quant_config.json", "specloom.yaml")
_USUALLY_THERE = ("tokenizer_config.json", "generation_config.json")

_log = logging.getLogger("specloom.loading")


class Checkpoint:
    _listed: frozenset[str] = frozenset()  # a hub model's files, fetched or not, where they are known

    def __init__(self, source: str | os.PathLike[str], revision: str | None = None, code: bool = False) -> None:
        """With `code`, a hub model's Python files are fetched too."""
        self.name = os.fspath(source)
        self.revision = revision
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
            self._fetch_small_files(code)

    def has(self, name: str) -> bool:
        """Whether the file is on this machine or on the hub."""
        return name in self._listed or os.path.exists(self.folder / name)

    def lacks(self, name: str) -> bool:
        """Whether the file is known not to exist."""
        return not self.has(name) and (bool(self._listed) or not self.on_hub)

    def config(self) -> dict[str, Any]:
        path = self.folder / self.config_name
        if not path.exists():
            raise ConfigError(f"{self.name} has no config.json.")
        return read_config(path)

    @cached_property
    def config_name(self) -> str:
        """config.json, unless its `configuration_files` names another for the installed transformers."""
        names = self.optional_json("config.json").get("configuration_files")
        if not names or self._is_converted():
            return "config.json"
        from transformers.configuration_utils import get_configuration_file

        fault = f"{self.name}: configuration_files in config.json"
        try:
            name = get_configuration_file(names)
        except (AttributeError, TypeError, ValueError):
            raise ConfigError(f"{fault} must list names like config.4.0.0.json, not {names!r:.200}.") from None
        if not (self.folder / name).is_file():
            raise ConfigError(f"{fault} names {name}, which is missing. Download or copy it too, or remove the key.")
        return name

    def optional_json(self, name: str) -> dict[str, Any]:
        path = self.folder / name
        return read_json(path, ConfigError) if path.exists() else {}

    def weight_files(self) -> list[Path]:
        """The files that transformers would choose; they may not be fetched yet."""
        layout = self._layout()
        if not layout:
            return []
        names = _shards(self.folder / layout) if layout.endswith(_INDEX) else [layout]
        return [self.folder / name for name in names]

    def has_weights(self) -> bool:
        """For a folder, whether any file of weights is there. For a hub model, whether all have been fetched."""
        present = [path.exists() for path in self.weight_files()]
        return any(present) and (all(present) or not self.on_hub)

    def download_bytes(self) -> int | None:
        """The bytes still to fetch, or None if unknown. The index of shards says, or for a single file, the hub."""
        if self.has_weights():
            return 0
        layout = self._layout() or _WEIGHTS[0]
        if layout.endswith(_INDEX):
            metadata = self.optional_json(layout).get("metadata")
            size = metadata.get("total_size") if isinstance(metadata, dict) else None
            return int(size) if isinstance(size, int | float) else None
        if not self.on_hub:
            return None
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        try:
            return get_hf_file_metadata(hf_hub_url(self.name, layout, revision=self.revision)).size
        except Exception:  # the client's transport raises errors of many kinds, and the plan is of use without this
            return None

    def open(self) -> "Tensors":
        from specloom.weights.readers.converted import ConvertedFile
        from specloom.weights.readers.pickle_files import read_pickles
        from specloom.weights.readers.safetensors_files import SafetensorsFiles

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

    def _is_converted(self) -> bool:
        """Whether `specloom convert` wrote it. Its config may then name files of its source, which it does not need."""
        return self.has(RECORD) or self.has(CONVERTED)

    def _layout(self) -> str | None:
        """The name of the single file of weights, or of the index of shards."""
        if self._named_weights:
            return self._named_weights
        present = [name for name in _LAYOUTS if os.path.exists(self.folder / name)]
        if present and self.on_hub and hub.is_offline():
            return present[0]
        return next(filter(self.has, _LAYOUTS), None)

    @cached_property
    def _named_weights(self) -> str | None:
        """What `transformers_weights` in the config names."""
        name = self.optional_json(self.config_name).get("transformers_weights")
        if name is None or self._is_converted():
            return None
        fault = f"{self.name}: transformers_weights in {self.config_name} names {name!r:.200}, which"
        if not isinstance(name, str) or not name.endswith((".safetensors", f".safetensors{_INDEX}")):
            raise ConfigError(f"{fault} is neither a safetensors file nor an index of them. Correct or remove the key.")
        path = PurePosixPath(name)
        if path.is_absolute() or ".." in path.parts:
            raise ConfigError(f"{fault} lies outside the model's folder. Correct or remove the key.")
        if self.on_hub and name.endswith(_INDEX):
            hub.download_or_cached(self.name, self.revision, [glob.escape(str(path))], nested=True)
        if self.lacks(str(path)):
            raise CheckpointError(f"{fault} is missing. Download or copy it too, or remove the key.")
        return str(path)

    def _fetch_small_files(self, code: bool) -> None:
        patterns = [*_SMALL_FILES, "*.py"] if code else _SMALL_FILES
        commit = hub.commit_serving(self.name, self.revision, "config.json")
        self.folder = hub.download_or_cached(self.name, commit, patterns)
        self.revision = self.folder.name  # the commit, so that the weights match these files
        self._listed = frozenset(hub.listed_files(self.name, self.revision))
        if nested := self._unfetched(TOKENIZER_FILES):
            hub.download_or_cached(self.name, self.revision, list(map(glob.escape, nested)), nested=True)
        offline = "The hub cannot be reached, and its cache lacks"
        if names := self._unfetched(_DESCRIBE_THE_WEIGHTS):
            raise CheckpointError(f"{offline} {names[0]} of {self.name}. Load the model once with a connection.")
        if names := self._unfetched((*TOKENIZER_FILES, "generation_config.json")):
            _log.warning("%s %s of %s, so the model goes without.", offline, ", ".join(names), self.name)
        if not self._listed and (names := [name for name in _USUALLY_THERE if not self.has(name)]):
            doubt = "%s %s of %s. If the model has such a file, it goes without its chat template or its stop tokens."
            _log.warning(doubt, offline, " and ".join(names), self.name)

    def _unfetched(self, patterns: tuple[str, ...]) -> list[str]:
        return sorted(
            name
            for name in self._listed
            if any(fnmatchcase(name, pattern) and name.count("/") == pattern.count("/") for pattern in patterns)
            and not os.path.exists(self.folder / name)
        )

    def _fetch_weights(self) -> None:
        named = [path.relative_to(self.folder).as_posix() for path in self.weight_files()]
        attempts = [named] if named else [[single] for single in _WEIGHTS]
        for names in attempts:
            patterns = list(map(glob.escape, names))
            self.folder = hub.download(self.name, self.revision, patterns, quiet=False, nested=True)
            if self.has_weights():
                return


def holds_weights(folder: Path) -> bool:
    """Whether the folder has a config.json and weights, whatever else lies in it."""
    return os.path.exists(folder / "config.json") and any(os.path.exists(folder / name) for name in _LAYOUTS)


def read_config(path: Path) -> dict[str, Any]:
    """A config.json, with the quantisation settings that some tools write only in a file beside it."""
    config = read_json(path, ConfigError)
    modelopt_file = path.with_name("hf_quant_config.json")
    if modelopt_file.exists():
        side = read_json(modelopt_file, ConfigError)
        config["quantization_config"] = with_side_file(config.get("quantization_config"), side)
    own: Any = config.get("quantization_config")
    gptq_file = path.with_name("quantize_config.json")
    if has_several_rules(own) and gptq_file.exists():
        config["quantization_config"] = with_rules_in_order(own, read_json(gptq_file, ConfigError))
    return config


def _shards(index: Path) -> list[str]:
    names = read_json(index, CheckpointError).get("weight_map")
    if not isinstance(names, dict) or not names:
        raise CheckpointError(f"{index} has no weight_map.")
    for name in names.values():
        if not isinstance(name, str) or Path(name).name != name or "\0" in name:
            raise CheckpointError(f"{index} lists {name!r}, which is not a file of its own folder.")
    return sorted(set(names.values()))
