"""From what the caller names, such as a folder, a hub id or a live model, to a `Source`."""

import copy
import os
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from specloom.arguments import owing_to
from specloom.engine.gguf.choosing import Wanted, has_suffix, wanted_gguf
from specloom.engine.load.source import Source
from specloom.errors import CheckpointError, RequestError
from specloom.weights.adapters.files import CONFIG, Adapter
from specloom.weights.readers.checkpoint import HUB_ID, Checkpoint, read_config
from specloom.weights.readers.live import live_layouts
from specloom.weights.text_files import user_path


def open_source(
    source: Any, config: Any = None, revision: str | None = None, code: bool = False, adapter: Any = None
) -> Source:
    """`adapter` is a folder, a hub id or an `Adapter`."""
    if isinstance(adapter, str | os.PathLike):
        with owing_to("adapter"):
            adapter = Adapter(Checkpoint(adapter, None, code))
    if not isinstance(adapter, Adapter | None):
        raise RequestError(f"adapter must be a folder or a hub id, not a {type(adapter).__name__}.")
    found = _open(source, config, revision, code)
    if adapter and found.adapter and not adapter.checkpoint.folder.samefile(found.adapter.checkpoint.folder):
        raise RequestError(f"{source} brings an adapter of its own. Merge that first, with specloom convert.")
    found.adapter = adapter or found.adapter
    if found.adapter:
        own = found.adapter.checkpoint.optional_json("generation_config.json")
        found.generation_config = own or found.generation_config
    return found


def _open(source: Any, config: Any, revision: str | None, code: bool) -> Source:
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


def _stored_source(
    place: str | os.PathLike[str], revision: str | None, code: bool, weights: bool = True, within: Adapter | None = None
) -> Source:
    """`weights` is false where only the config will be used. `within` is the adapter whose base this is."""
    if (wanted := wanted_gguf(place)) and (gguf := _gguf_source(wanted, revision)):
        return gguf
    checkpoint = Checkpoint(place, revision, code)
    has_model = checkpoint.has("config.json") and (not weights or checkpoint.weight_files())
    adapter = Adapter.within(checkpoint) if weights or not has_model else None
    if adapter and within:
        raise CheckpointError("that has an adapter too.")
    if adapter and not has_model:
        return _base_of(adapter, code)
    unnamed = checkpoint.on_hub and not wanted and not (checkpoint.folder / "config.json").exists()
    if unnamed and (gguf := _gguf_source(Wanted(checkpoint.name, None, None), revision)):
        return gguf
    return Source(
        checkpoint.config(),
        os.path.join(checkpoint.name, checkpoint.config_name),
        checkpoint.folder,
        lambda: iter([checkpoint.open()]),
        checkpoint.optional_json("generation_config.json"),
        checkpoint,
        adapter=adapter,
    )


def _base_of(adapter: Adapter, code: bool) -> Source:
    base = adapter.settings.base_model_name_or_path
    remedy = f"Load the base yourself, with --adapter {adapter.name}."
    if not base:
        raise CheckpointError(f"{adapter.name} is an adapter, and its {CONFIG} names no base. {remedy}")
    try:
        found = _stored_source(base, adapter.settings.revision, code, within=adapter)
    except CheckpointError as error:
        raise CheckpointError(f"{adapter.name} is an adapter for {base!r:.200}: {error}\n{remedy}") from None
    found.adapter = adapter
    found.base_named = base
    return found


def _gguf_source(wanted: Wanted, revision: str | None) -> Source | None:
    from specloom.engine.gguf.checkpoint import find_checkpoint
    from specloom.engine.load.gguf_source import GgufSource

    checkpoint = find_checkpoint(wanted, revision)
    return GgufSource(checkpoint) if checkpoint else None


def config_source(config: Any, revision: str | None = None, code: bool = False) -> Source:
    """From a dict, a transformers config, a hub id, or the path of a config file or its folder."""
    if isinstance(config, str) and _names_hub_model(config):
        return _stored_source(config, revision, code, weights=False)
    if revision is not None:
        raise RequestError("revision is for a hub id, and config is not one. Leave it out.")
    if isinstance(config, str | os.PathLike):
        path = user_path(config)
        if os.path.isdir(path) or has_suffix(path.name):
            return _stored_source(path, None, False, weights=False)
        return Source(read_config(path), str(path), path.parent)
    if hasattr(config, "to_dict"):
        config = config.to_dict()
    if not isinstance(config, Mapping):
        raise RequestError(f"a config is a dict, a path or a hub id, not a {type(config).__name__}.")
    return Source(copy.deepcopy(dict(config)), "the config")


def _names_hub_model(name: str) -> bool:
    """A name that ends in .json is a file's, even if the file is missing."""
    if os.path.lexists(user_path(name)) or name.endswith(".json"):
        return False
    wanted = wanted_gguf(name)
    return bool(HUB_ID.fullmatch(name)) or bool(wanted and not has_suffix(name))
