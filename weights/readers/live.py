"""The tensors of a model that is already in memory.

transformers renames and fuses the tensors of some families as it loads them. Specs follow the
files, so where the names in memory do not fit, transformers is asked for those it would save.
"""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from specloom.weights.tensors import TensorDict, Tensors


def live_layouts(state: Mapping[str, Tensor], config: Mapping[str, Any], module: Any) -> Iterator[Tensors]:
    origin = "the state dict" if module is None else type(module).__name__
    yield TensorDict(state, origin)
    try:
        saved = as_saved(module or _skeleton(config, state), state)
    except Exception:  # transformers does not know this model, so there is no other layout
        return
    yield TensorDict(saved, origin)


def as_saved(module: Any, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(module, dict(state))


def _skeleton(config: Mapping[str, Any], state: Mapping[str, Tensor]) -> Any:
    """The transformers model that has these names, without weights."""
    import transformers

    settings = transformers.AutoConfig.for_model(**copy.deepcopy(dict(config)))
    for auto in (transformers.AutoModelForCausalLM, transformers.AutoModelForImageTextToText):
        if type(settings) in auto._model_mapping:
            with torch.device("meta"):
                module = auto.from_config(settings)
            if module.state_dict().keys() >= state.keys():
                return module
    raise LookupError(config.get("model_type"))
