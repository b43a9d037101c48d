"""The small files that go beside a converted checkpoint's weights."""

import glob
import json
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from specloom.engine.execute.placement import dtype_name
from specloom.engine.load.dtypes import declared_dtype
from specloom.engine.load.source import Source
from specloom.engine.load.tokenizers import choose_tokenizer
from specloom.errors import CheckpointError
from specloom.registry.factory import Blueprint
from specloom.registry.spec import LOCAL_SPEC
from specloom.weights.readers.checkpoint import LICENCE_FILES, TOKENIZER_FILES
from specloom.weights.readers.sentence_files import file_patterns

_COPIED = (*TOKENIZER_FILES, *LICENCE_FILES)
_DESCRIBE_THE_SOURCE = ("quantization_config", "compression_config", "quantization")


def side_files(
    source: Source, blueprint: Blueprint, dtype: torch.dtype, trust_remote_code: bool, given: Any = None
) -> dict[str, bytes]:
    """By name. `dtype` is the type in which the source would load, and `given` a tokenizer to replace its own."""
    config = _unquantized(blueprint.scope.outer)
    if not declared_dtype(blueprint):  # packed rows could not show it
        config["dtype"] = dtype_name(dtype)
    files = {"config.json": as_json(config), LOCAL_SPEC: blueprint.spec.to_yaml().encode()}
    if source.generation_config:
        files["generation_config.json"] = as_json(source.generation_config)
    tokenizer = choose_tokenizer(source, given, trust_remote_code)
    if source.folder and blueprint.format == "safetensors":
        files |= _read(source.folder, file_patterns(source.checkpoint) if source.checkpoint else ())
        if given is not None or (source.adapter and source.adapter.has_tokenizer):
            return files | _read(source.folder, LICENCE_FILES) | _saved(tokenizer)
        code = ("*.py", *_vocabulary_files(tokenizer)) if trust_remote_code else ()
        return files | _read(source.folder, _COPIED + code)
    return files | _saved(tokenizer)


def as_json(data: Mapping[str, Any]) -> bytes:
    return json.dumps(data, indent=2).encode() + b"\n"


def _saved(tokenizer: Any) -> dict[str, bytes]:
    with TemporaryDirectory() as folder:
        if tokenizer:
            tokenizer.save_pretrained(folder)
        return _read(Path(folder), _COPIED)


def _vocabulary_files(tokenizer: Any) -> list[str]:
    """A checkpoint's own tokenizer class may read files of any name."""
    names = getattr(tokenizer, "vocab_files_names", {}).values()
    return [glob.escape(Path(name).name) for name in names if name]


def _unquantized(config: Mapping[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in config.items() if key not in _DESCRIBE_THE_SOURCE}
    return {key: _unquantized(value) if isinstance(value, Mapping) else value for key, value in kept.items()}


def _read(folder: Path, patterns: tuple[str, ...]) -> dict[str, bytes]:
    paths = sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()})
    try:
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
    except OSError as cause:
        raise CheckpointError(f"{cause.filename} cannot be read: {cause.strerror}.") from None
