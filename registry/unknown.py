"""Why a model type has no spec."""

from collections.abc import Mapping
from typing import Any

from specloom.errors import SpecError
from specloom.registry.discovery import unknown_type


def out_of_scope(model_type: str, config: Mapping[str, Any]) -> str | None:
    """A sentence that says why, if the type is known not to be a decoder-only language model."""
    from transformers.models.auto import configuration_auto, modeling_auto

    generates = {
        *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    }
    known = configuration_auto.CONFIG_MAPPING
    if config.get("is_encoder_decoder") is True or (model_type in known and known[model_type].is_encoder_decoder):
        kind = "an encoder-decoder"
    elif model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        kind = "an encoder"
    elif model_type in known and model_type not in generates and "text" not in f"{model_type}{list(config)}":
        kind = "no causal language model"
    else:
        return None
    return f'"{model_type}" is {kind}, which is out of scope: specloom runs decoder-only language models.'


def no_spec_for(model_type: str, config: Mapping[str, Any], origin: str) -> SpecError:
    message = out_of_scope(model_type, config) or str(unknown_type(model_type))
    text = config.get("text_config")
    if isinstance(text, Mapping) and isinstance(text.get("model_type"), str):
        message += f"\nIts text model is a {text['model_type']}: a spec can extend that, with `section: text_config`."
    return SpecError(f"{origin}: {message}")
