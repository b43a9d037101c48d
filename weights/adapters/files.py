"""An adapter in a folder or on the hub."""

import logging
import math
import os
import re
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from specloom.errors import CheckpointError
from specloom.weights.adapters.settings import Settings
from specloom.weights.readers import hub
from specloom.weights.readers.checkpoint import Checkpoint

if TYPE_CHECKING:
    from torch import Tensor

    from specloom.weights.tensors import Tensors

CONFIG = "adapter_config.json"
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_TENSOR = re.compile(r"\.(lora_\w+|base_layer|modules_to_save)\.|^(base_model\.model|prompt_encoder)\.")

_log = logging.getLogger("specloom.loading")


class Adapter:
    def __init__(self, checkpoint: Checkpoint) -> None:
        if not checkpoint.has(CONFIG):
            raise CheckpointError(f"{checkpoint.name} has no {CONFIG}, so it is not a PEFT adapter.")
        self.checkpoint = checkpoint
        self.name = checkpoint.name
        self.settings = Settings.of(checkpoint.optional_json(CONFIG), os.path.join(self.name, CONFIG))

    @staticmethod
    def within(checkpoint: Checkpoint) -> "Adapter | None":
        """The adapter that a checkpoint is, or holds beside its own weights."""
        if not checkpoint.has(CONFIG):
            return None
        if checkpoint.has("config.json") and all(map(checkpoint.lacks, _WEIGHTS)):
            _log.warning("%s has %s but no %s, so it runs with no adapter.", checkpoint.name, CONFIG, _WEIGHTS[0])
            return None
        return Adapter(checkpoint)

    @cached_property
    def path(self) -> Path:
        """Of its tensors, which this downloads."""
        own = self.checkpoint
        for name in _WEIGHTS:
            if own.on_hub and not own.lacks(name) and not (own.folder / name).exists():
                hub.download(own.name, own.revision, [name], quiet=False)
            if (own.folder / name).exists():
                return own.folder / name
        raise CheckpointError(f"{self.name} has no {' or '.join(_WEIGHTS)}.")

    @cached_property
    def tensors(self) -> "Tensors":
        from specloom.weights.readers.pickle_files import read_pickles
        from specloom.weights.readers.safetensors_files import SafetensorsFiles

        reader = read_pickles if self.path.suffix == ".bin" else SafetensorsFiles
        return reader([self.path], self.name)

    @property
    def has_tokenizer(self) -> bool:
        return any((self.checkpoint.folder / name).exists() for name in ("tokenizer.json", "tokenizer_config.json"))

    def read(self, key: str) -> "Tensor":
        shape = self.tensors.stored[key].shape
        values = self.tensors.read(key, 0, math.prod(shape)).view(shape)
        if not values.isfinite().all():
            raise self.fault(f"{key} holds values that are not finite. Its training has diverged.")
        return values

    def fault(self, message: str) -> CheckpointError:
        return CheckpointError(f"{self.path}: {message}")


def refuse_adapter_tensors(names: Iterable[str], origin: str) -> None:
    """For tensors that did not fit a model. Some families have low-rank parts of their own, with such names."""
    if found := next(filter(_TENSOR.search, names), None):
        raise CheckpointError(
            f"{origin} has an adapter's tensors, such as {found}. Save the adapter with PEFT and pass its folder as "
            "the adapter, or merge it with merge_and_unload() and load the result."
        )
