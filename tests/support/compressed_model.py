"""A tiny model with every kind of compressed attention, under the keys of DeepSeek-V4's published configs."""

from specloom.parity.reference import save, stock_reference
from support import tiny

CONFIG = {
    "model_type": "deepseek_v4",
    "vocab_size": tiny.VOCABULARY,
    "hidden_size": 24,
    "num_hidden_layers": 3,
    "compress_ratios": [0, 4, 128, 0],  # the last is the draft head's
    "compress_rate_hca": 40,
    "num_attention_heads": 4,
    "head_dim": 16,
    "qk_rope_head_dim": 6,
    "q_lora_rank": 18,
    "o_groups": 2,
    "o_lora_rank": 10,
    "sliding_window": 7,
    "index_n_heads": 23,
    "index_head_dim": 12,
    "index_topk": 3,
    "n_routed_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 20,
    "num_hash_layers": 1,
    "hc_mult": 2,
    "rms_norm_eps": 0.01,
    "max_position_embeddings": 256,
    "rope_scaling": {"type": "yarn", "factor": 4, "original_max_position_embeddings": 64},
    "bos_token_id": None,
    "eos_token_id": None,
}


def saved(folder, **changes):
    config = CONFIG | changes
    module = stock_reference(config["model_type"]).build(config, seed=0)
    save(module, folder)
    tiny.write_json(folder / "config.json", config)
    return module.requires_grad_(False)
