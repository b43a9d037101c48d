"""What a model is loaded from, whatever its format: a config, a tokenizer, and perhaps tensors."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from specloom.engine.load import adapting
from specloom.engine.load.towers import LazyTower, declared_tower
from specloom.engine.text.tokenizer_files import load_tokenizer
from specloom.errors import CheckpointError, RequestError
from specloom.registry.config.overrides import overridden
from specloom.registry.config.refusals import refuse_quantized
from specloom.registry.factory import Blueprint, build
from specloom.registry.spec import SpecLike, spec_for
from specloom.weights.adapters.files import Adapter, refuse_adapter_tensors
from specloom.weights.mapping.plan import LoadPlan
from specloom.weights.readers.checkpoint import Checkpoint
from specloom.weights.readers.converted_folder import RECORD, WEIGHTS
from specloom.weights.readers.mlx_layout import is_from_mlx
from specloom.weights.readers.quantized.checkpoint import logical_tensors
from specloom.weights.readers.quantized.config import quantization_settings
from specloom.weights.tensors import TensorDict, Tensors

_PICK_THE_SPEC = ("model_type", "architectures")


@dataclass(eq=False)
class Source:
    config: Mapping[str, Any]
    origin: str  # names the config in messages
    folder: Path | None = None
    layouts: Callable[[], Iterator[Tensors]] = lambda: iter(())  # the same weights, named in each known way
    generation_config: Mapping[str, Any] = field(default_factory=dict)
    checkpoint: Checkpoint | None = None
    format: str = "safetensors"  # the map of names that a spec needs for it
    adapter: Adapter | None = None  # to merge into the weights
    base_named: str | None = None  # by that adapter, where the caller gave only the adapter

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
        """An adapter that brings one may have added tokens, or a chat template."""
        if self.adapter and self.adapter.has_tokenizer:
            return load_tokenizer(self.adapter.checkpoint.folder, self.adapter.name, trust_remote_code)
        return self._own_tokenizer(trust_remote_code)

    def _own_tokenizer(self, trust_remote_code: bool) -> Any:
        return load_tokenizer(self.checkpoint.folder, self.name, trust_remote_code) if self.checkpoint else None

    def reopener(self, blueprint: Blueprint) -> Callable[[], Tensors] | None:
        """What gives the tensors again, for a draft that is wanted later. A live model is not kept alive for that."""
        return (lambda: self.match(blueprint)[0]) if self.checkpoint else None

    def tower(self, blueprint: Blueprint, tensors: Tensors, plan: LoadPlan, mmproj: Any) -> LazyTower | None:
        """What loads its vision tower when the first image comes. `plan` is that of the text model."""
        if mmproj is not None:
            raise RequestError("mmproj is for a GGUF model. Leave it out.")
        if not blueprint.spec.vision or is_from_mlx(tensors):
            return None
        if reopen := self.reopener(blueprint):
            return declared_tower(blueprint, self.folder, reopen)
        # Of a live model, only the tensors that the text model skips are kept alive.
        shapes = {name: tensors.stored[name].shape for name in plan.skipped}
        kept = {name: tensors.read(name, 0, math.prod(shape)).view(shape) for name, shape in shapes.items()}
        rest = TensorDict(kept, tensors.origin)
        return declared_tower(blueprint, None, lambda: rest)

    def blueprint(self, spec: SpecLike | None, overrides: Mapping[str, Any] | None) -> Blueprint:
        if not isinstance(overrides, Mapping | None):
            raise RequestError("config_overrides must be a dict of keys and values.")
        config = {**self.config, **{k: v for k, v in (overrides or {}).items() if k in _PICK_THE_SPEC}}
        if not overrides:
            refuse_quantized(config, self.origin)
        found = spec_for(config, self.origin, spec, self.folder)
        config = overridden(config, overrides, found) if overrides else config
        blueprint = build(found, config, self.origin, self.format)
        if self.adapter:
            if changes := adapting.config_changes(self.adapter, blueprint):
                blueprint = build(found, overridden(config, changes, found), self.origin, self.format)
            adapting.check(self.adapter, blueprint)
        return blueprint

    def match(self, blueprint: Blueprint) -> tuple[Tensors, LoadPlan]:
        errors = []
        for files in self.layouts():
            try:
                tensors = logical_tensors(files, blueprint.quantization, blueprint.planner)
                return self._planned(tensors, blueprint)
            except CheckpointError as error:
                errors.append(error)
        refuse_adapter_tensors(files.stored, files.origin)
        raise errors[-1]

    def _planned(self, tensors: Tensors, blueprint: Blueprint) -> tuple[Tensors, LoadPlan]:
        return adapting.merged(self.adapter, tensors, blueprint) if self.adapter else (tensors, blueprint.plan(tensors))
