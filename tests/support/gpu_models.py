"""Published models on the meta device, and the launches that their steps would make on a GPU."""

from functools import cache

import torch

import specloom
from specloom.kernels.batch import Shape
from specloom.weights.quantize.precision import roles_of
from support.packed import SCHEMES

PROCESSORS = 132
_QWEN3 = {"vocab_size": 151_936, "num_attention_heads": 32, "head_dim": 128, "max_position_embeddings": 40_960}
MODELS = {
    "Qwen3-8B": _QWEN3
    | {"model_type": "qwen3", "hidden_size": 4096, "intermediate_size": 12_288, "num_key_value_heads": 8},
    "Qwen3-30B-A3B": _QWEN3
    | {
        "model_type": "qwen3_moe",
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    },
    "Qwen3.6-35B-A3B": {
        "model_type": "qwen3_5_moe_text",
        "vocab_size": 248_320,
        "hidden_size": 2048,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "max_position_embeddings": 262_144,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    },
}
QUANTISED = "Qwen3.6-35B-A3B, quantised"
STORED = {
    "embedding": SCHEMES["q4_k"],
    "head": SCHEMES["q6_k"],
    "attention": SCHEMES["fp8_blocks"],
    "experts": SCHEMES["nvfp4"],
    "shared_experts": SCHEMES["awq"],  # with its columns in an order of their own
    "router": torch.float32,
}
DECODE = Shape(tokens=1, sequences=1, outputs=1, table_width=64)
SHAPES = [
    DECODE,
    DECODE.padded(16),
    Shape(tokens=64, sequences=64, outputs=64, table_width=2048),
    Shape(tokens=32, sequences=8, outputs=32, table_width=128),
    Shape(tokens=37, sequences=1, outputs=1, table_width=64),
    Shape(tokens=2048, sequences=3, outputs=2, table_width=512),
]


@cache
def meta_runner(name):
    """Four layers hold every kind of layer that these models have."""
    config = MODELS[name.partition(",")[0]] | {"num_hidden_layers": 4}
    model = specloom.from_config(config, "meta", dtype=torch.bfloat16, backend="triton")
    _, engine = model._open  # `engine_of` refuses a model with no weights
    runner = engine.runner
    runner.backend.processors = PROCESSORS
    if name == QUANTISED:
        for band, (role, *_) in roles_of(runner.decoder).items():
            band.storage, band.reordered = STORED.get(role), role == "shared_experts"
        runner.decoder.weights.allocate(runner.backend, torch.bfloat16, torch.device("meta"))
    return runner


def calls(runner, shape):
    listed = runner.trace(shape)[0].ops
    assert {op.name: reason for op in listed if (reason := runner.backend.declines(op))} == {}
    return runner.backend.lower(listed).calls
