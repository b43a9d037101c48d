"""The things that a model can be loaded from, behind one face."""

import copy
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from specloom.engine.gguf.choosing import Wanted, has_suffix, wanted_gguf
from specloom.engine.text.tokenizer_files import load_tokenizer
from specloom.errors import CheckpointError, RequestError
from specloom.registry.config.overrides import overridden
from specloom.registry.config.refusals import refuse_quantized
from specloom.registry.factory import Blueprint, build
from specloom.registry.spec import SpecLike, spec_for
from specloom.weights.mapping.plan import LoadPlan
from specloom.weights.readers.adapters import refuse_adapter, refuse_adapter_tensors
from specloom.weights.readers.checkpoint import Checkpoint, read_config
from specloom.weights.readers.converted_folder import RECORD, WEIGHTS
from specloom.weights.readers.live import live_layouts
from specloom.weights.readers.quantized.checkpoint import logical_tensors
from specloom.weights.readers.quantized.config import quantization_settings
from specloom.weights.tensors import Tensors
from specloom.weights.text_files import user_path


@dataclass
class Source:
    config: Mapping[str, Any]
    origin: str  # names the config in messages
    folder: Path | None = None
    layouts: Callable[[], Iterator[Tensors]] = lambda: iter(())  # the same weights, named in each known way
    generation_config: Mapping[str, Any] = field(default_factory=dict)
    checkpoint: Checkpoint | None = None
    format: str = "safetensors"  # the map of names that a spec needs for it

    @property
    def name(self) -> str:
        return self.checkpoint.name if self.checkpoint else "The model"

    @property
    def quantized(self) -> bool:
        """Whether its weights may take less memory than 16 bits each, which only their headers can settle."""
        converted = self.folder and any((self.folder / name).exists() for name in (WEIGHTS, RECORD))
        return bool(converted or quantization_settings(self.config))

    def has_weights(self) -> bool:
        """Whether `match` finds files on this machine, with no download."""
        return bool(self.checkpoint and self.checkpoint.has_weights())

    def preview(self, blueprint: Blueprint) -> tuple[Tensors, LoadPlan] | None:
        """As `match`, if the tensors' names and shapes can be had without downloading them."""
        return self.match(blueprint) if self.has_weights() else None

    def tokenizer(self, trust_remote_code: bool) -> Any:
        return load_tokenizer(self.checkpoint.folder, self.name, trust_remote_code) if self.checkpoint else None

    def reopener(self, blueprint: Blueprint) -> Callable[[], Tensors] | None:
        """What gives the tensors again, for a draft that is wanted later. A live model is not kept alive for that."""
        return (lambda: self.match(blueprint)[0]) if self.checkpoint else None

    def blueprint(self, spec: SpecLike | None, overrides: Mapping[str, Any] | None) -> Blueprint:
        if not isinstance(overrides, Mapping | None):
            raise RequestError("config_overrides must be a dict of keys and values.")
        config = {**self.config, **{k: v for k, v in (overrides or {}).items() if k in _PICK_THE_SPEC}}
        if not overrides:
            refuse_quantized(config, self.origin)
        found = spec_for(config, self.origin, spec, self.folder)
        return build(found, overridden(config, overrides, found) if overrides else config, self.origin, self.format)

    def match(self, blueprint: Blueprint) -> tuple[Tensors, LoadPlan]:
        errors = []
        for files in self.layouts():
            try:
                tensors = logical_tensors(files, blueprint.quantization, blueprint.planner)
                return tensors, blueprint.plan(tensors)
            except CheckpointError as error:
                errors.append(error)
        refuse_adapter_tensors(files.stored, files.origin)
        raise errors[-1]


_PICK_THE_SPEC = ("model_type", "architectures")


def open_source(source: Any, config: Any = None, revision: str | None = None, code: bool = False) -> Source:
    if isinstance(source, Mapping):
        if config is None:
            raise RequestError("a state dict needs its config: pass config=.")
        found = config_source(config)
        found.layouts = partial(live_layouts, source, found.config, None)
        return found
    if config is not None:
        raise RequestError("config= is for a state dict. To change a checkpoint's config, use config_overrides.")
    if isinstance(source, str | os.PathLike):
        return _stored_source(source, revision, code)
    if isinstance(source, torch.nn.Module) and hasattr(source, "config"):
        found = config_source(source.config)
        found.config = {**found.config, "dtype": str(next(source.parameters()).dtype)}
        found.layouts = partial(live_layouts, source.state_dict(), found.config, source)
        if generation := getattr(source, "generation_config", None):
            found.generation_config = generation.to_diff_dict()
        return found
    raise RequestError(
        f"a {type(source).__name__} cannot be loaded. Give a path, a hub id, a transformers model or a state dict."
    )


def _stored_source(place: str | os.PathLike[str], revision: str | None, code: bool, weights: bool = True) -> Source:
    """`weights` is false where only the config will be used."""
    if (wanted := wanted_gguf(place)) and (gguf := _gguf_source(wanted, revision)):
        return gguf
    checkpoint = Checkpoint(place, revision, code)
    unnamed = checkpoint.on_hub and not wanted and not (checkpoint.folder / "config.json").exists()
    if unnamed and (gguf := _gguf_source(Wanted(checkpoint.name, None, None), revision)):
        return gguf
    if weights:
        refuse_adapter(checkpoint)
    return Source(
        checkpoint.config(),
        os.path.join(checkpoint.name, checkpoint.config_name),
        checkpoint.folder,
        lambda: iter([checkpoint.open()]),
        checkpoint.optional_json("generation_config.json"),
        checkpoint,
    )


def _gguf_source(wanted: Wanted, revision: str | None) -> Source | None:
    from specloom.engine.gguf.checkpoint import find_checkpoint
    from specloom.engine.load.gguf_source import GgufSource

    checkpoint = find_checkpoint(wanted, revision)
    return GgufSource(checkpoint) if checkpoint else None


def config_source(config: Any) -> Source:
    """From a dict, a transformers config, or the path of a config file or its folder."""
    if isinstance(config, str | os.PathLike):
        path = user_path(config)
        if os.path.isdir(path) or has_suffix(path.name):
            return _stored_source(path, None, False, weights=False)
        return Source(read_config(path), str(path), path.parent)
    if hasattr(config, "to_dict"):
        config = config.to_dict()
    if not isinstance(config, Mapping):
        raise RequestError(f"a config is a dict or a path, not a {type(config).__name__}.")
    return Source(copy.deepcopy(dict(config)), "the config")
