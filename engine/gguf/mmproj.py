"""llama.cpp's mmproj files, each of which holds a model's vision tower and projector."""

import glob
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from specloom.engine.gguf.checkpoint import GgufCheckpoint
from specloom.engine.gguf.config import Metadata
from specloom.engine.gguf.metadata import rules_of
from specloom.engine.gguf.tensors import GgufTensors, LocalFile
from specloom.errors import CheckpointError, ConfigError, RequestError
from specloom.messages import shown
from specloom.registry import discovery
from specloom.registry.factory import Blueprint
from specloom.registry.language.editing import at
from specloom.registry.spec import Spec, tower_from
from specloom.registry.towers import TowerBlueprint, build_tower, tower_spec
from specloom.weights.readers.hub import download
from specloom.weights.tensors import Tensors

_IS_MMPROJ = re.compile(r"(?i)(^|[-_.])mmproj.*\.gguf$")
_TYPES = ("bf16", "f16", "f32", "q8_0")  # in order of preference
_NOT_OF_THE_NAME = re.compile(r"mmproj|model|\.gguf$|-\d{5}-of-\d{5}|(?<![a-z0-9])(ud-)?(i?q\d\w*|b?f\d\d)|[^a-z0-9]")
_PATCHES = "v.patch_embd.weight"
_SECOND_FRAME = f"{_PATCHES}.1"
_FOR_THE_PROCESSOR = ("processor", "image_processor", "special_tokens")


class _Mmproj:
    """The file as a spec's rules see it. `clip.text.key` is a key of the text model's file."""

    def __init__(self, path: Path, text: GgufTensors) -> None:
        self._file = GgufTensors([LocalFile(path)], str(path))
        self.origin = self._file.origin
        self.main_type = self._file.main_type
        self.vector = self._file.vector
        if self._file.metadata.get("general.architecture") != "clip":
            raise CheckpointError(f"{path} is not an mmproj file: its general.architecture is not clip.")
        prefix = f"{text.metadata['general.architecture']}."
        own = {key.removeprefix(prefix): value for key, value in text.metadata.items() if key.startswith(prefix)}
        self.metadata = self._file.metadata | {f"clip.text.{key}": value for key, value in own.items()}
        self.metadata["general.type"] = "model"
        self.stored = dict(self._file.stored)
        # A projection of two frames is stored a frame at a time.
        first = self.stored.get(_PATCHES)
        self._in_frames = first and _SECOND_FRAME in self.stored and self.stored[_SECOND_FRAME].shape == first.shape
        if first and self._in_frames:
            del self.stored[_SECOND_FRAME]
            self.stored[_PATCHES] = replace(first, shape=(*first.shape[:2], 2, *first.shape[2:]), scheme=None)

    def read(self, name: str, first: int, count: int) -> Tensor:
        if name == _PATCHES and self._in_frames:
            return self._frames[first : first + count]
        return self._file.read(name, first, count)

    @cached_property
    def _frames(self) -> Tensor:
        shape = self._file.stored[_PATCHES].shape
        frames = [self._file.read(name, 0, math.prod(shape)).view(shape) for name in (_PATCHES, _SECOND_FRAME)]
        return torch.stack(frames, dim=2).flatten()


def find_mmproj(checkpoint: GgufCheckpoint) -> Path:
    """The one beside the model, which is downloaded if that is on the hub."""
    model = checkpoint.weight_files()[0]
    if not checkpoint.on_hub:
        paths = [*model.parent.iterdir(), *checkpoint.folder.iterdir()]
        return Path(_chosen([str(path) for path in dict.fromkeys(paths)], model.name, checkpoint.name))
    from specloom.engine.gguf.hub import list_files  # the hub's client is slow to import

    name = _chosen(list(list_files(checkpoint.name, checkpoint.revision)[1]), model.name, checkpoint.name)
    return download(checkpoint.name, checkpoint.revision, [glob.escape(name)], quiet=False, nested=True) / name


def read_mmproj(path: Path, header: GgufTensors, text: Blueprint) -> tuple[TowerBlueprint, Tensors, dict[str, Any]]:
    """The tower, its tensors, and what its processor's files would say. `header` is that of the text model."""
    file = _Mmproj(path, header)
    spec = next((own for own in _towers(text.spec) if Metadata(own, file).holds()), None)
    if spec is None:
        kind = file.metadata.get("clip.projector_type") or file.metadata.get("clip.vision.projector_type")
        raise ConfigError(f"{path}: no tower has a map for its kind of projector, {shown(kind)}.")
    metadata = Metadata(spec, file)
    metadata.refuse_unimplemented()
    metadata.layer_count()
    values = {key: metadata.config_value(key) for key in rules_of(spec)["config"] if not key.startswith("_")}
    processor = {key: values.pop(key, {}) for key in _FOR_THE_PROCESSOR}
    placeholder = values.pop("placeholder", None)
    tokens = header.metadata.get("tokenizer.ggml.tokens", [])
    if placeholder not in tokens:
        raise CheckpointError(f"{header.origin} has no token {placeholder}, so {path.name} is for another model.")
    config = {key.removeprefix("outer."): values.pop(key) for key in list(values) if key.startswith("outer.")}
    config |= {"image_token_id": tokens.index(placeholder), str(spec.schema.config.section): values}
    return build_tower(spec, config, text, "gguf"), file, processor


def _towers(text: Spec) -> Iterator[Spec]:
    """Those that have a map for such files: the model's own, and then the shipped ones."""
    shipped = (tower_from([f"towers/{path.stem}"]) for path in discovery.files_in(discovery.SHIPPED / "towers"))
    for vision in (text.vision, *shipped):
        if at(vision, ("weights", "gguf", "when")):
            yield tower_spec(replace(text, vision=vision))


def _chosen(paths: Sequence[str], model: str, place: str) -> str:
    """Of several files that differ only in their number format, it is the first in `_TYPES`."""
    found = sorted(path for path in paths if _IS_MMPROJ.search(Path(path).name))
    if not found:
        raise RequestError(
            f"image input needs a vision tower, and there is no mmproj file beside {place}. Name one with --mmproj."
        )
    own = [path for path in found if _bare(path) == _bare(model)] or [
        path for path in found if _bare(path) in _bare(model)
    ]
    if len({_bare(path) for path in own}) != 1:
        names = ", ".join(Path(path).name for path in found)
        raise RequestError(f"the names do not show which of {names:.300} is for {model}. Name one with --mmproj.")
    return next((path for kind in _TYPES for path in own if kind in Path(path).name.lower()), own[0])


def _bare(path: str) -> str:
    """What a file's name says of its model."""
    return _NOT_OF_THE_NAME.sub("", Path(path).name.lower())
