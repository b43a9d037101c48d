"""A GGUF model as a source: its header stands in for the config, the tokenizer and the generation config."""

import logging
from collections.abc import Mapping
from typing import Any

from specloom.engine.gguf.checkpoint import GgufCheckpoint
from specloom.engine.gguf.config import gguf_config, gguf_notices, gguf_spec
from specloom.engine.gguf.mmproj import find_mmproj, read_mmproj
from specloom.engine.gguf.multipliers import with_multipliers
from specloom.engine.gguf.tensors import GgufTensors
from specloom.engine.gguf.vocabulary import GgufVocabulary
from specloom.engine.load.source import Source
from specloom.engine.load.towers import FoundTower, LazyTower
from specloom.errors import CheckpointError
from specloom.registry.factory import Blueprint
from specloom.registry.spec import SpecLike
from specloom.weights.mapping.plan import LoadPlan
from specloom.weights.tensors import Tensors
from specloom.weights.text_files import user_path

_log = logging.getLogger("specloom.loading")


class GgufSource(Source):
    """Its `config` is empty until `blueprint` has found the spec that says how to read the metadata."""

    def __init__(self, checkpoint: GgufCheckpoint) -> None:
        self._checkpoint = checkpoint
        self._header = checkpoint.header
        self._vocabulary = GgufVocabulary(self._header.metadata, self._header.origin)
        generation = self._vocabulary.generation_config()
        super().__init__(
            {}, self._header.origin, None, lambda: iter([checkpoint.open()]), generation, checkpoint, "gguf"
        )

    @property
    def quantized(self) -> bool:
        return any(stored.quantized for stored in self._header.stored.values())

    def preview(self, blueprint: Blueprint) -> tuple[Tensors, LoadPlan]:
        return self._planned(_logical(self._header, blueprint), blueprint)

    def match(self, blueprint: Blueprint) -> tuple[Tensors, LoadPlan]:
        return self._planned(_logical(self._checkpoint.open(), blueprint), blueprint)

    def _own_tokenizer(self, trust_remote_code: bool) -> Any:
        return self._vocabulary.tokenizer()

    def tower(self, blueprint: Blueprint, tensors: Tensors, plan: LoadPlan, mmproj: Any) -> LazyTower:
        named = None if mmproj is None else user_path(mmproj).absolute()
        if named and not named.is_file():
            raise CheckpointError(f"mmproj: {mmproj} is not a file.")
        checkpoint = self._checkpoint

        def find() -> FoundTower:
            return FoundTower(*read_mmproj(named or find_mmproj(checkpoint), checkpoint.header, blueprint))

        return LazyTower(find)

    def blueprint(self, spec: SpecLike | None, overrides: Mapping[str, Any] | None) -> Blueprint:
        found = gguf_spec(self._header, spec, self._checkpoint.folder)
        self.config = gguf_config(found, self._header)
        blueprint = super().blueprint(found, overrides)
        if (tokens := len(self._vocabulary.tokens)) > (rows := blueprint.scope.size("vocab_size")):
            raise CheckpointError(f"{self.origin} has {tokens:,} tokens, but an embedding of only {rows:,} rows.")
        if not self.has_weights():
            self.preview(blueprint)  # so that tensors that do not fit are refused before the download
        for notice in gguf_notices(self._header, blueprint.scope.inner):
            _log.warning("%s", notice)
        return blueprint


def _logical(file: GgufTensors, blueprint: Blueprint) -> Tensors:
    rules = blueprint.spec.schema.weights.gguf
    numbered = file.with_numbers(rules.in_metadata if rules else (), len(blueprint.layers))
    return with_multipliers(numbered.with_integers(rules.integers if rules else ()), blueprint.planner)
