"""The two stages of loading that depend on where the weights come from: files, a random seed, or a loaded model."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch

from specloom.blocks.stack.decoder import Decoder
from specloom.engine.execute.placement import Placement, choose_backend, choose_device, choose_dtype
from specloom.engine.load import tying
from specloom.engine.load.dtypes import declared_dtype, stored_dtype
from specloom.engine.load.early_check import check_before_download
from specloom.engine.load.filling import draw_weights, read_weights
from specloom.engine.load.loaded import Loaded, TextSettings
from specloom.engine.load.opening import config_source, open_source
from specloom.engine.load.options import LoadOptions
from specloom.engine.load.sharding import first_shard
from specloom.engine.load.source import Source
from specloom.engine.load.towers import declared_tower
from specloom.errors import RequestError
from specloom.registry.factory import Blueprint
from specloom.registry.mtp import build_mtp
from specloom.registry.untying import untied
from specloom.weights.quantize.precision import choose_storage


@dataclass(frozen=True)
class Resolved:
    """The model's blocks, and where they will run. No weight has been looked at."""

    blueprint: Blueprint
    placement: Placement
    dtype_known: bool = True  # if not, the placement's is a guess


@dataclass(frozen=True)
class Matched:
    """Every parameter has a source and a storage format. Nothing has been allocated."""

    loaded: Loaded
    options: LoadOptions  # without expert streaming, if these weights cannot be streamed
    fill: Callable[[], None]  # writes this rank's weights, once they are allocated
    notices: Sequence[str] = ()  # for the user
    shared: Sequence[Decoder] = ()  # loaded stacks, whose weights the first of its own stacks take


class Origin(ABC):
    """Its constructor refuses the options that cannot work with such weights."""

    options: LoadOptions

    @abstractmethod
    def resolve(self) -> Resolved: ...

    @abstractmethod
    def match(self, resolved: Resolved) -> Matched: ...


class _FromSource(Origin):
    @cached_property
    def source(self) -> Source:
        return self._open()

    @abstractmethod
    def _open(self) -> Source: ...

    def _resolve(self, default_dtype: torch.dtype) -> Resolved:
        options = self.options
        dtype = choose_dtype(options.dtype)
        device = choose_device(options.device, options.backend)
        backend = choose_backend(options.backend, device)
        whole = self.source.blueprint(options.spec, options.config_overrides)
        blueprint = first_shard(whole, options.tensor_parallel)
        dtype = dtype or declared_dtype(blueprint)
        placement = options.placed(Placement(dtype or default_dtype, device, backend), blueprint.decoder)
        return Resolved(blueprint, placement, dtype is not None)


class StoredWeights(_FromSource):
    """Those of a checkpoint, a transformers model or a state dict."""

    def __init__(self, given: Any, options: LoadOptions) -> None:
        self.options = options
        self._given = given
        self._path = os.fspath(given) if isinstance(given, str | os.PathLike) else None
        if options.tensor_parallel > 1 and self._path is None:
            raise RequestError(
                f"with tensor_parallel each rank reads its shard from files, so a {type(given).__name__} cannot be "
                "loaded. Save it with save_pretrained, and give the folder."
            )
        if options.on_meta:
            raise RequestError("weights cannot be loaded onto the meta device. Use from_config.")

    def _open(self) -> Source:
        options = self.options
        return open_source(self._given, options.config, options.revision, options.trust_remote_code, options.adapter)

    def resolve(self) -> Resolved:
        resolved = self._resolve(torch.bfloat16)
        check_before_download(self.source, resolved.blueprint, resolved.placement, self.options, resolved.dtype_known)
        return resolved

    def match(self, resolved: Resolved) -> Matched:
        """This is what downloads a hub model's weights."""
        source = self.source
        options = self.options
        blueprint = resolved.blueprint
        notices = []
        blueprint, tensors, plan = tying.matched(source, blueprint)
        if tying.head_differs(blueprint, tensors, plan):
            notices.append(tying.notice(source))
            blueprint = untied(blueprint)
            plan = blueprint.plan(tensors)
        stacks = [blueprint.decoder]
        plans = [replace(plan, copies=[])]  # the copies of tied tensors have just been compared
        mtp = build_mtp(blueprint) if options.speculate else None
        if mtp and (mtp_plan := mtp.plan(tensors)):
            stacks.append(mtp.decoder)
            plans.append(mtp_plan)
        notices += choose_storage(options.precision, stacks, plans, tensors)
        tower = source.tower(blueprint, tensors, plan, options.mmproj)
        if not tower and (
            blueprint.scope.inner is not blueprint.scope.outer or blueprint.scope.outer.get("vision_config")
        ):
            notices.append(f"{source.name} is multimodal: only its text model is loaded.")
        placement = resolved.placement
        if not resolved.dtype_known:
            placement = replace(placement, dtype=stored_dtype(tensors, plan))
        options = options.for_tensors(plans, tensors)
        loaded = Loaded(
            blueprint,
            stacks,
            placement,
            options.precision,
            TextSettings.of(source, blueprint, options),
            path=source.base_named or self._path,
            adapter=source.adapter.checkpoint if source.adapter else None,
            revision=source.checkpoint.revision if source.checkpoint else None,
            reopen=source.reopener(blueprint),
            tower=tower,
        )
        return Matched(loaded, options, partial(read_weights, stacks, plans, tensors), notices)


class RandomWeights(_FromSource):
    """For a config alone. On the meta device there are none at all."""

    def __init__(self, config: Any, seed: int, options: LoadOptions) -> None:
        if type(seed) is not int or not 0 <= seed < 2**63:
            raise RequestError(f"seed must be a whole number from 0, not {seed!r}.")
        if options.adapter is not None:
            raise RequestError("an adapter needs its base's weights. Use load.")
        self._config = config
        self._seed = seed
        self.options = options
        if not options.on_meta:
            self.options = options.resident("random weights are in no file. Load a checkpoint")

    def _open(self) -> Source:
        return config_source(self._config, self.options.revision, self.options.trust_remote_code)

    def resolve(self) -> Resolved:
        return self._resolve(torch.float32)

    def match(self, resolved: Resolved) -> Matched:
        options = self.options
        blueprint = resolved.blueprint
        stacks = [blueprint.decoder]
        if options.speculate and (mtp := build_mtp(blueprint)):
            stacks.append(mtp.decoder)
        notices = choose_storage(options.precision, stacks)
        text = TextSettings.of(self.source, blueprint, options)
        tower = declared_tower(blueprint, self.source.folder, self._seed)
        loaded = Loaded(blueprint, stacks, resolved.placement, options.precision, text, seed=self._seed, tower=tower)
        return Matched(loaded, options, partial(draw_weights, stacks, self._seed), notices)


class SharedWeights(Origin):
    """Those of a model that is loaded already, for a second engine."""

    def __init__(self, first: Loaded, given: Mapping[str, Any]) -> None:
        ranks = given.get("tensor_parallel")
        options = LoadOptions.of({**given, "tensor_parallel": first.blueprint.ranks if ranks is None else ranks})
        _require_same_weights(first, options)
        options = options.resident("a second engine shares the model's weights and their cache. Load it again")
        self.options = replace(options, device=first.placement.device)
        self._first = first

    def resolve(self) -> Resolved:
        """Blocks hold the handles of their KV cache, so each engine needs blocks of its own."""
        first = self._first
        placement = self.options.placed(first.placement, first.stacks[0])
        if placement.host_embedding != first.placement.host_embedding:
            raise _cannot_change("embedding_device")
        return Resolved(first.blueprint.again(), placement)

    def match(self, resolved: Resolved) -> Matched:
        """An MTP stack that the first engine did without is the only thing that it reads."""
        first = self._first
        stacks = [resolved.blueprint.decoder]
        fill: Callable[[], None] = _nothing_to_fill
        mtp = build_mtp(resolved.blueprint) if self.options.speculate else None
        if mtp and len(first.stacks) > 1:
            stacks.append(mtp.decoder)
        elif mtp and first.seed is not None and not self.options.on_meta:
            stacks.append(mtp.decoder)
            choose_storage(first.precision, [mtp.decoder])
            fill = partial(draw_weights, [mtp.decoder], first.seed + 1)
        elif mtp and first.reopen:
            tensors = first.reopen()
            if plan := mtp.plan(tensors):
                stacks.append(mtp.decoder)
                choose_storage(first.precision, [mtp.decoder], [plan], tensors)
                fill = partial(read_weights, [mtp.decoder], [plan], tensors)
        shared = first.stacks[: len(stacks)]
        for stack, twin in zip(stacks, shared, strict=False):
            stack.weights.store_like(twin.weights)
        loaded = replace(first, blueprint=resolved.blueprint, stacks=stacks, placement=resolved.placement)
        return Matched(loaded, self.options, fill, shared=shared)


def _nothing_to_fill() -> None:
    pass


def _require_same_weights(first: Loaded, options: LoadOptions) -> None:
    own = first.placement
    device = own.device if options.device == "auto" else choose_device(options.device, options.backend)
    changes = {
        "spec": options.spec is not None,
        "config": options.config is not None,
        "adapter": options.adapter is not None,
        "tokenizer": options.tokenizer is not None,
        "mmproj": options.mmproj is not None,
        "revision": options.revision is not None,
        "config_overrides": bool(options.config_overrides),
        "quantize": options.quantize is not None and options.precision != first.precision,
        "dtype": choose_dtype(options.dtype) not in (None, own.dtype),
        "device": (device.type, device.index or 0) != (own.device.type, own.device.index or 0),
        "backend": options.backend not in ("auto", own.backend.name),
        "tensor_parallel": options.tensor_parallel != first.blueprint.ranks,
    }
    for option, changed in changes.items():
        if changed:
            raise _cannot_change(option)


def _cannot_change(option: str) -> RequestError:
    return RequestError(
        f"a second engine shares the model's weights, so it cannot have another {option}. Load the checkpoint again."
    )
