"""What transformers has for a config, if it knows the type: a config class, and a model's names and leaves.

The model is built on the meta device and never runs.
"""

import copy
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig

from specloom.registry.unknown import generating_classes
from specloom.weights.readers.live import as_saved


class SpecConfig(PreTrainedConfig):
    """The config of a type that transformers lacks. It holds the keys as they are given."""

    def __init__(self, **values: Any) -> None:
        super().__init__()
        for key, value in values.items():
            setattr(self, "dtype" if key == "torch_dtype" else key, value)

    def to_dict(self) -> dict[str, Any]:
        return {**super().to_dict(), "model_type": self.model_type}


def config_object(values: Mapping[str, Any]) -> Any:
    with suppress(Exception), _quietly():  # a spec of the user's may take what the stock class refuses
        return transformers.CONFIG_MAPPING[values["model_type"]].from_dict(copy.deepcopy(dict(values)))
    return SpecConfig(**copy.deepcopy(dict(values)))


def skeleton_of(config: Any) -> Any:
    """None if there is no such model. For a wrapper it is the class that has the towers too."""
    if isinstance(config, SpecConfig):
        return None
    for name in generating_classes(config.model_type):
        with suppress(Exception), _quietly(), torch.device("meta"):
            model_class = getattr(transformers, name)
            own = model_class.config_class
            if own is type(config) or not config.sub_configs or "text_config" in own.sub_configs:
                settings = copy.deepcopy(config)
                settings._attn_implementation = "eager"
                settings._experts_implementation = "eager"
                return model_class(settings)
    return None


def states_of(skeleton: Any) -> Iterator[Mapping[str, torch.Tensor]]:
    """Its tensors under their names in memory, and then under those of its files."""
    if skeleton is not None:
        yield skeleton.state_dict()
        with suppress(Exception):
            yield as_saved(skeleton, skeleton.state_dict())


@contextmanager
def _quietly() -> Iterator[None]:
    """Its remarks on kernels and caches are about a model that is not the one being loaded."""
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        transformers.logging.set_verbosity(level)
