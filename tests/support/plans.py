"""What a precision plan should do, worked out on transformers' own names."""

import copy
import re

import torch

from specloom.engine.model import loaded_of
from specloom.weights.quantize.rounding import FORMATS, quantize
from support import tiny

ROLES = {
    "embedding": r"embed_tokens",
    "head": r"lm_head",
    "attention": r"self_attn\.._proj|linear_attn\.(in_proj_(qkv|z|qkvz)\b|out_proj)",
    "mlp": r"mlp\.(gate|up|down)_proj",
    "experts": r"mlp\.experts\.",
    "shared_experts": r"shared_expert\.",
    "router": r"mlp\.gate\.",
    "gates": r"in_proj_(a|b|ba)\b|shared_expert_gate",
}
FLOATS = {"bf16": torch.bfloat16, "fp16": torch.float16}


def rounded(reference, **formats):
    """A copy of transformers' model, with each role's weights as its format holds them."""
    model = copy.deepcopy(reference)
    for name, weight in model.named_parameters():
        for chosen in (formats[role] for role in formats if re.search(ROLES[role], name)):
            rows = weight.flatten(0, -2)
            scheme = FORMATS.get(chosen)
            rows.copy_(scheme.decode(quantize(rows, scheme), rows.shape[1]) if scheme else rows.to(FLOATS[chosen]))
    return model


def everywhere(name, **others):
    return dict.fromkeys(("embedding", "head", "attention", "mlp", "experts", "shared_experts"), name) | others


def add_draft(folder):
    """A draft head under Qwen's names, made of the checkpoint's last layer."""

    def change(tensors):
        last, size = "model.layers.1.", len(tensors["model.norm.weight"])
        layer = {name.replace(last, "mtp.layers.0."): -w for name, w in tensors.items() if name.startswith(last)}
        generator = torch.Generator().manual_seed(1)
        norms = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
        tensors |= layer | {f"mtp.{name}.weight": torch.randn(size, generator=generator) for name in norms}
        tensors["mtp.fc.weight"] = torch.randn(size, 2 * size, generator=generator) / size**0.5

    tiny.edit_tensors(folder, change)


def held(model, stack=0):
    """Every weight of one of a loaded model's stacks, as float32."""
    weights = loaded_of(model).stacks[stack].weights
    matrices = [m.layout.matrix(index).float() for m in weights.matrices for index in range(m.count)]
    return torch.cat([tensor.flatten() for tensor in (*matrices, *(vector.data for vector in weights.vectors))])
