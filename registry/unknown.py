"""Why a model type has no spec."""

from collections.abc import Mapping
from typing import Any

from specloom.errors import SpecError
from specloom.registry.discovery import find, unknown_type


def generating_classes(model_type: str) -> list[str]:
    """The names of transformers' classes that generate text for a type, the plainest first."""
    from transformers.models.auto import modeling_auto

    tasks = ("CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "MULTIMODAL_LM", "SEQ_TO_SEQ_CAUSAL_LM")
    tables = [getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES", {}) for task in tasks]
    return [table[model_type] for table in tables if model_type in table]


def is_known_not_to_generate(model_type: str) -> bool:
    from transformers.models.auto import configuration_auto

    return model_type in configuration_auto.CONFIG_MAPPING and not generating_classes(model_type)


def out_of_scope(model_type: str, config: Mapping[str, Any]) -> str | None:
    """A sentence that says why, if the type is known not to be a decoder-only language model."""
    from transformers.models.auto import configuration_auto, modeling_auto

    known = configuration_auto.CONFIG_MAPPING
    if config.get("is_encoder_decoder") is True or (model_type in known and known[model_type].is_encoder_decoder):
        kind = "an encoder-decoder"
    elif model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        return f'"{model_type}" is an encoder that has no spec. To add one, start from that of a similar encoder.'
    elif is_known_not_to_generate(model_type) and "text" not in f"{model_type}{list(config)}":
        kind = "no causal language model"
    else:
        return None
    return f'"{model_type}" is {kind}, which is out of scope: specloom runs decoders and text encoders.'


def no_spec_for(model_type: str, config: Mapping[str, Any], origin: str) -> SpecError:
    message = out_of_scope(model_type, config) or str(unknown_type(model_type))
    text = config.get("text_config")
    if isinstance(text, Mapping) and isinstance(text.get("model_type"), str) and not find(text["model_type"]):
        message += f"\nIts text model is a {text['model_type']}. A spec for that would serve both."
    return SpecError(f"{origin}: {message}")
