"""Adapters, such as LoRA, which transformers applies as it loads. Nothing here does, so they are refused."""

import logging
import re
from collections.abc import Iterable

from specloom.errors import CheckpointError
from specloom.weights.readers.checkpoint import Checkpoint

_CONFIG = "adapter_config.json"
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_TENSOR = re.compile(r"\.(lora_\w+|base_layer|modules_to_save)\.|^(base_model\.model|prompt_encoder)\.")
_MERGE = "Adapters are not applied. Merge it into its base model with PEFT's merge_and_unload()"

_log = logging.getLogger("specloom.loading")


def refuse_adapter(checkpoint: Checkpoint) -> None:
    if not checkpoint.has(_CONFIG):
        return
    weights = [name for name in _WEIGHTS if not checkpoint.lacks(name)]
    remedy = f"{_MERGE}, save the result in a new folder, and load that."
    if not checkpoint.has("config.json"):
        base = checkpoint.optional_json(_CONFIG).get("base_model_name_or_path")
        of_what = f" for {base!r:.200}" if base else ""
        raise CheckpointError(f"{checkpoint.name} is an adapter{of_what} ({_CONFIG}), and not a model. {remedy}")
    if weights:
        alone = "download the other files into a folder" if checkpoint.on_hub else "move these two files away"
        raise CheckpointError(
            f"{checkpoint.name} holds an adapter ({_CONFIG} and {weights[0]}), which changes the model. {remedy} "
            f"To run the model without it, {alone}."
        )
    _log.warning("%s has %s but no %s, so it runs with no adapter.", checkpoint.name, _CONFIG, _WEIGHTS[0])


def refuse_adapter_tensors(names: Iterable[str], origin: str) -> None:
    """For tensors that did not fit a model. Some families have low-rank parts of their own, with such names."""
    if found := next(filter(_TENSOR.search, names), None):
        raise CheckpointError(f"{origin} has an adapter's tensors, such as {found}. {_MERGE}, and load the result.")
