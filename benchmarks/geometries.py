"""Published sizes with random weights. Speed depends on the values only through routing."""

import argparse
from pathlib import Path
from typing import Any

GEOMETRIES: dict[str, dict[str, Any]] = {
    "qwen3-0.6b": {
        "model_type": "qwen3",
        "vocab_size": 151_936,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "tie_word_embeddings": True,
    },
    "qwen3.5-0.8b": {
        "model_type": "qwen3_5_text",
        "vocab_size": 248_320,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "tie_word_embeddings": True,
    },
    "qwen3-30b-a3b-4-layers": {
        "model_type": "qwen3_moe",
        "vocab_size": 151_936,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 4,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    },
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--geometry", nargs="+", choices=GEOMETRIES, default=list(GEOMETRIES))
    parser.add_argument(
        "--layers", type=int, help="cut each model to this many layers (a hybrid needs 4), for a quick look"
    )


def save_random(name: str, layers: int | None, folder: Path) -> None:
    save_sizes(GEOMETRIES[name] | ({"num_hidden_layers": layers} if layers else {}), folder)


def save_sizes(sizes: dict[str, Any], folder: Path) -> None:
    """Writes a bfloat16 checkpoint, from which every engine then loads the same weights."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(**sizes)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu").requires_grad_(False).tie_weights()
    torch.manual_seed(0)
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.uniform_(0.5, 1)
        else:
            parameter.uniform_(-0.035, 0.035)  # the spread of transformers' own initialisation
    for name, buffer in model.named_buffers():
        if name in model.state_dict():  # such as a router's bias
            buffer.zero_()
    # A large table keeps tokens distinct through the layers, so that they spread over the experts.
    model.get_input_embeddings().weight.mul_(50)
    model.save_pretrained(folder)
