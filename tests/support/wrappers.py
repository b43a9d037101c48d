"""Tiny multimodal models, built and saved by transformers."""

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers.initialization import no_init_weights

from specloom.parity.reference import logits_of, quietly, stock_reference

_LARGEST = 30_000  # elements: more than any tensor of these text models has


def shrunk(_module, _name, parameter):
    """A tower is never run, so its tensors need their names but not their shapes."""
    if parameter is not None and parameter.numel() > _LARGEST:
        return torch.nn.Parameter(torch.zeros([min(size, 12) for size in parameter.shape]), parameter.requires_grad)
    return None


def with_one_layer(config):
    for name in config.sub_configs.keys() - {"text_config"}:
        if tower := getattr(config, name):
            for key in ("num_hidden_layers", "depth", "encoder_layers", "num_layers"):
                if type(vars(tower).get(key)) is int:
                    setattr(tower, key, 1)
            with_one_layer(tower)
    return config


def wrapper(model_type, text, **outer):
    """Every parameter of its text model is random."""
    reference = stock_reference(model_type)
    with quietly(), register_module_parameter_registration_hook(shrunk):
        config = with_one_layer(reference.config({"text_config": text, **outer}))
        config._attn_implementation = "eager"
        config._experts_implementation = "eager"
        with no_init_weights():
            module = reference.model_class(config).float().eval().requires_grad_(False)
        module.tie_weights()
    generator = torch.Generator().manual_seed(0)
    for parameter in module.parameters():
        scale = parameter.shape[-1] ** -0.5 if parameter.dim() > 1 else 0.7
        parameter.copy_(torch.randn(parameter.shape, generator=generator) * scale)
    return module


def text_logits(module, ids):
    """Some wrappers cannot be called without an image. They hold a whole causal model, which can."""
    whole = getattr(module, "language_model", None)
    return logits_of(whole if hasattr(whole, "lm_head") else module, ids)
