"""Llama in NumPy, as an engine for `specloom fuzz --against`. It refuses the options that it lacks.

specloom fuzz llama --against 'python examples/numpy_llama/engine.py'
"""

import json
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

REFUSED = 3


def refuse(reason):
    print(reason)
    sys.exit(REFUSED)


def forward(config, weights, tokens):
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    theta = rope.get("rope_theta", config.get("rope_theta", 10000.0))
    heads = config["num_attention_heads"]
    head_dim = config.get("head_dim") or config["hidden_size"] // heads
    if rope.get("rope_type", rope.get("type", "default")) != "default":
        refuse("rotary scaling is not implemented")
    if config.get("hidden_act", "silu") not in ("silu", "swish"):
        refuse("only SiLU is implemented")

    def linear(name, x):
        return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

    def norm(name, x):
        mean_square = (x * x).mean(-1, keepdims=True)
        return x / np.sqrt(mean_square + config.get("rms_norm_eps", 1e-6)) * weights[f"{name}.weight"]

    def by_head(x):
        x = x.reshape(len(tokens), -1, head_dim).swapaxes(0, 1)
        return x.repeat(heads // len(x), 0)

    def rotate(x):
        angles = np.outer(np.arange(len(tokens)), theta ** -(np.arange(0, head_dim, 2) / head_dim))
        first, second = np.split(x, 2, -1)
        turned = (first + 1j * second) * np.exp(1j * angles)
        return np.concatenate([turned.real, turned.imag], -1)

    def attention(name, x):
        q, k, v = (by_head(linear(f"{name}.{role}_proj", x)) for role in "qkv")
        scores = rotate(q) @ rotate(k).swapaxes(1, 2) / np.sqrt(head_dim)
        shares = np.tril(np.exp(scores - scores.max(-1, keepdims=True)))
        mixed = shares / shares.sum(-1, keepdims=True) @ v
        return linear(f"{name}.o_proj", mixed.swapaxes(0, 1).reshape(len(tokens), -1))

    def mlp(name, x):
        gate = linear(f"{name}.gate_proj", x)
        return linear(f"{name}.down_proj", gate / (1 + np.exp(-gate)) * linear(f"{name}.up_proj", x))

    x = weights["model.embed_tokens.weight"][tokens]
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        x = x + attention(f"{layer}.self_attn", norm(f"{layer}.input_layernorm", x))
        x = x + mlp(f"{layer}.mlp", norm(f"{layer}.post_attention_layernorm", x))
    return linear("model.embed_tokens" if config.get("tie_word_embeddings") else "lm_head", norm("model.norm", x))


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    config = json.loads((folder / "config.json").read_text())
    tokens = json.loads((folder / "input.json").read_text())
    forward(config, load_file(folder / "model.safetensors"), tokens).astype("<f4").tofile(folder / "logits.bin")
