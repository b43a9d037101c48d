"""Writing a module as a checkpoint, so that an earlier one in the folder is whole until the new one is."""

import copy
import json
import logging
import math
import os
import re
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_torch_state_dict_into_shards
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from specloom.engine.execute.placement import dtype_name
from specloom.engine.load.source import Source
from specloom.errors import CheckpointError, SpecloomError
from specloom.registry.discovery import SHIPPED
from specloom.registry.spec import LOCAL_SPEC, Spec, spec_for
from specloom.training.architecture import layer_path
from specloom.training.skeleton import skeleton_of
from specloom.weights.mapping.plan import LoadPlan
from specloom.weights.readers.checkpoint import Checkpoint
from specloom.weights.readers.live import as_saved
from specloom.weights.tensors import FLOAT_TYPES, Tensors
from specloom.weights.text_files import user_path

WEIGHTS = "model.safetensors"
INDEX = f"{WEIGHTS}.index.json"
_SHARD = re.compile(r"model(-v[0-9]+)?-[0-9]+-of-[0-9]+\.safetensors")

_log = logging.getLogger("specloom.loading")


@dataclass(frozen=True)
class Carried:
    """Tensors of the source that the module does not hold, such as a tower or a draft head. They are saved with it."""

    folder: Path
    names: list[str]

    @staticmethod
    def of(source: Source, plan: LoadPlan, tensors: Tensors) -> "Carried | None":
        layers = {layer_path(fill.name) for fill in plan.fills} - {""}  # what is skipped in one is a mask or a copy
        names = [name for name in plan.skipped if layer_path(name) not in layers]
        if not (names and source.checkpoint) or source.format != "safetensors":
            return None
        return Carried(source.checkpoint.folder.absolute(), names)

    def read(self) -> dict[str, Tensor]:
        with suppress(SpecloomError, KeyError):
            files = Checkpoint(self.folder).open()
            shapes = {name: files.stored[name].shape for name in self.names}
            if all(files.stored[name].dtype in (*FLOAT_TYPES, "I64") for name in shapes):
                return {name: files.read(name, 0, math.prod(shape)).view(shape) for name, shape in shapes.items()}
        _log.warning(
            "%s and %d more tensors of %s are not saved, since they are quantised or no longer there.",
            *(self.names[0], len(self.names) - 1, self.folder),
        )
        return {}


@dataclass
class Provenance:
    config: dict[str, Any]  # the module's at the start, to tell what has been changed since
    carried: Carried | None = None


def save(
    module: Any, state: Mapping[str, Tensor], directory: str | os.PathLike[str], shard: int | str, as_files: bool
) -> None:
    """With `as_files`, tensors get the names that transformers would save them under."""
    skeleton = skeleton_of(module.config)
    tensors = _own_tensors(module, state)
    if as_files and skeleton is not None and tensors.keys() <= skeleton.state_dict().keys():
        tensors = as_saved(skeleton, tensors)
    if module.provenance.carried:
        tensors = module.provenance.carried.read() | tensors
    config = _config(module, skeleton)
    files = {"config.json": json.dumps(config, indent=2), "generation_config.json": _generation(module)}
    spec = module.architecture.blueprint.spec
    if not _is_found_by(config, spec):
        files[LOCAL_SPEC] = spec.to_yaml()

    folder = user_path(directory)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as staging:
            for name, text in files.items():
                Path(staging, name).write_text(text.rstrip() + "\n", encoding="utf-8")
            _write_weights(tensors, Path(staging), folder, shard)
            _commit(Path(staging), folder)
    except (OSError, SafetensorError) as cause:
        raise CheckpointError(f"{folder} cannot be written: {getattr(cause, 'strerror', None) or cause}.") from None


def _own_tensors(module: Any, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    layout = module.architecture.layout
    for name in sorted(state.keys() - layout.stored.keys()):
        raise CheckpointError(
            f"{name} is no tensor of the spec. Save an adapter through its PEFT model, or merge it first."
        )
    for name in sorted(layout.stored.keys() - layout.tied.keys() - state.keys()):
        raise CheckpointError(f"the state dict lacks {name}.")
    # A head that has parted from its table, as a merged adapter may leave it, is saved and then used.
    same = [name for name, table in layout.tied.items() if name in state and torch.equal(state[name], state[table])]
    return {name: tensor.detach() for name, tensor in state.items() if name not in same}


def _config(module: Any, skeleton: Any) -> dict[str, Any]:
    """As it was given, since transformers' defaults need not be the spec's, with what has been changed since."""
    blueprint = module.architecture.blueprint
    config = _updated(copy.deepcopy(blueprint.scope.outer), module.provenance.config, module.config.to_dict())
    for own in (config, config.get(blueprint.scope.rules.section) or {}):
        if own.pop("torch_dtype", None) or own is config or "dtype" in own:
            own["dtype"] = dtype_name(module.dtype)
    classes = blueprint.spec.schema.architectures[:1] if skeleton is None else [type(skeleton).__name__]
    return config | ({"architectures": classes} if classes and not config.get("architectures") else {})


def _updated(given: dict[str, Any], before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    for key, value in now.items():
        if key.startswith("_") or (key in before and before[key] == value):
            continue
        nested = all(isinstance(own.get(key), dict) for own in (given, before, now))
        given[key] = _updated(given[key], before[key], value) if nested else value
    return given


def _generation(module: Any) -> str:
    return json.dumps(module.generation_config.to_diff_dict(), indent=2)


def _is_found_by(config: Mapping[str, Any], spec: Spec) -> bool:
    """Whether any installation finds this spec from the config alone."""
    with suppress(SpecloomError):
        return spec.path.is_relative_to(SHIPPED) and spec_for(config, "", None, None).to_yaml() == spec.to_yaml()
    return False


def _write_weights(tensors: dict[str, Tensor], staging: Path, folder: Path, shard: int | str) -> None:
    """Shards get names that no earlier one has, so that the earlier index stays true until it is replaced."""
    stems = ("model" if version == 1 else f"model-v{version}" for version in count(1))
    stem = next(stem for stem in stems if not any(folder.glob(f"{stem}-[0-9]*-of-*.safetensors")))
    sizes = {name: torch.empty_like(tensor, device="meta") for name, tensor in tensors.items()}
    split = split_torch_state_dict_into_shards(
        sizes, filename_pattern=stem + "{suffix}.safetensors", max_shard_size=shard
    )
    for file, names in split.filename_to_tensors.items():
        own = {name: _by_itself(tensors[name]) for name in names}
        save_file(own, staging / (file if split.is_sharded else WEIGHTS), {"format": "pt"})
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (staging / INDEX).write_text(json.dumps(index, indent=2) + "\n")


def _by_itself(tensor: Tensor) -> Tensor:
    """safetensors refuses tensors that share a storage."""
    tensor = tensor.cpu().contiguous()
    return tensor if tensor.untyped_storage().nbytes() == tensor.nbytes else tensor.clone()


def _commit(staging: Path, folder: Path) -> None:
    """The rename of the weights, or of their index, is the moment at which the new checkpoint replaces the old."""
    new = {path.name for path in staging.iterdir()}
    for name in new:
        with (staging / name).open("rb") as file:
            os.fsync(file.fileno())
        shutil.copymode(staging / "config.json", staging / name)
    last = WEIGHTS if WEIGHTS in new else INDEX
    earlier = staging / "earlier"
    earlier.mkdir()
    small = [name for name in {*new, LOCAL_SPEC} - {last} if not _SHARD.fullmatch(name)]
    for name in small:
        if (folder / name).exists():
            shutil.copy2(folder / name, earlier / name)
    try:
        if LOCAL_SPEC not in new:
            (folder / LOCAL_SPEC).unlink(missing_ok=True)
        for name in (*sorted(new - {last}), last):
            os.replace(staging / name, folder / name)
    except BaseException:
        for name in {*new, *small} - {last} if (staging / last).exists() else ():
            (folder / name).unlink(missing_ok=True)
            if (earlier / name).exists():
                shutil.move(earlier / name, folder / name)
        raise
    for path in folder.iterdir():
        if path.name not in new and (path.name in (WEIGHTS, INDEX) or _SHARD.fullmatch(path.name)):
            path.unlink()
