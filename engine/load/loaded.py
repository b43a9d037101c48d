"""What is known of a model once its weights are matched. A second engine over the same weights starts from it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from specloom.blocks.stack.decoder import Decoder
from specloom.engine.execute.placement import Placement
from specloom.engine.load.options import LoadOptions
from specloom.engine.load.source import Source
from specloom.engine.load.tokenizers import choose_tokenizer, tokenizer_refusal
from specloom.engine.load.towers import LazyTower
from specloom.engine.sampling.sampler import SamplingOptions, checkpoint_defaults
from specloom.engine.text.prompts import end_tokens
from specloom.errors import SpecloomError
from specloom.registry.factory import Blueprint
from specloom.weights.quantize.precision import Precision
from specloom.weights.readers.checkpoint import Checkpoint
from specloom.weights.readers.sentence_files import MODULES, SentenceSettings, default_settings, read_settings
from specloom.weights.tensors import Tensors


@dataclass(frozen=True)
class TextSettings:
    tokenizer: Any
    end_tokens: frozenset[int]
    defaults: SamplingOptions
    embedding: SentenceSettings | str  # or why its files cannot be used, which matters only to `embed`
    refusal: str | None = None  # why there is no tokenizer, where the checkpoint holds one

    @staticmethod
    def of(source: Source, blueprint: Blueprint, options: LoadOptions) -> "TextSettings":
        tokenizer = choose_tokenizer(source, options.tokenizer, options.trust_remote_code)
        refusal = tokenizer_refusal(source) if tokenizer is None else None
        scope = blueprint.scope
        ends = end_tokens(tokenizer, scope.outer, scope.inner, source.generation_config)
        return TextSettings(
            tokenizer, ends, checkpoint_defaults(source.generation_config), _embedding(source, blueprint), refusal
        )


def _embedding(source: Source, blueprint: Blueprint) -> SentenceSettings | str:
    if not (source.checkpoint and source.format == "safetensors" and source.checkpoint.has(MODULES)):
        return default_settings(blueprint.scope.outer)
    try:
        return read_settings(source.checkpoint, blueprint.builder.hidden.size)
    except SpecloomError as error:
        return str(error)


@dataclass(frozen=True)
class Loaded:
    blueprint: Blueprint
    stacks: Sequence[Decoder]  # the main one, and the MTP stack if that is loaded
    placement: Placement
    precision: Precision
    text: TextSettings
    # Where the weights come from, for the other ranks and for an MTP stack that is wanted later.
    path: str | None = None  # or a hub id
    revision: str | None = None
    adapter: Checkpoint | None = None
    reopen: Callable[[], Tensors] | None = None
    seed: int | None = None  # of random weights
    tower: LazyTower | None = None
