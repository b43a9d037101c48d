"""What each kind of mixer keeps for a token and for a sequence."""

import json

import pytest

from support import tiny

LAYERS, HIDDEN = 3, 24
ITEM_SIZES = {"float32": 4, "bfloat16": 2}
BASE = {
    "vocab_size": 50,
    "hidden_size": HIDDEN,
    "intermediate_size": 20,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 6,
}
ATTENTION_ITEMS = 2 * 2 * 6  # keys and values, of two heads

LATENT = {"model_type": "deepseek_v3", "kv_lora_rank": 14, "qk_rope_head_dim": 8, "qk_nope_head_dim": 10}

SCAN = {
    "model_type": "bamba",
    "mamba_expand": 2,
    "mamba_n_heads": 6,
    "mamba_d_head": 8,
    "mamba_n_groups": 2,
    "mamba_d_state": 7,
    "mamba_d_conv": 5,
}
SCAN_ITEMS = 6 * 7 * 8 + (5 - 1) * (6 * 8 + 2 * 2 * 7)  # the state, and the window over x, b and c

CONVOLUTION = {"model_type": "lfm2", "conv_L_cache": 4}
CONVOLUTION_ITEMS = (4 - 1) * HIDDEN


@pytest.fixture
def check(cli, tmp_path):
    def report(config, *flags):
        tiny.write_json(tmp_path / "config.json", BASE | config)
        return json.loads(cli("check", tmp_path / "config.json", "--json", *flags).out)

    return report


@pytest.mark.parametrize("dtype", ITEM_SIZES)
@pytest.mark.parametrize("heads", [2, 12])
def test_latent_attention_keeps_only_the_latent_and_the_rotary_key(check, dtype, heads):
    report = check(LATENT | {"num_attention_heads": heads, "num_key_value_heads": heads}, "--dtype", dtype)
    assert report["blocks"]["latent_attention"] == LAYERS
    assert report["bytes_per_token"] == (14 + 8) * LAYERS * ITEM_SIZES[dtype]
    assert report["bytes_per_sequence"] == 0


@pytest.mark.parametrize("dtype", ITEM_SIZES)
@pytest.mark.parametrize("attending", [[], [1]], ids=["alone", "hybrid"])
@pytest.mark.parametrize(
    ("config", "key", "items"),
    [(SCAN, "attn_layer_indices", SCAN_ITEMS), (CONVOLUTION, "full_attn_idxs", CONVOLUTION_ITEMS)],
    ids=["state_space", "short_convolution"],
)
def test_recurrent_layers_keep_a_float32_slot_and_nothing_a_token(check, dtype, attending, config, key, items):
    report = check(config | {key: attending}, "--dtype", dtype)
    assert report["bytes_per_token"] == len(attending) * ATTENTION_ITEMS * ITEM_SIZES[dtype]
    assert report["bytes_per_sequence"] == (LAYERS - len(attending)) * items * 4


@pytest.mark.parametrize(("context", "growing", "pages"), [(200, 1, 2 * 3), (30, 3, 0)])
def test_a_window_shorter_than_the_context_costs_nothing_a_token(check, cli, tmp_path, context, growing, pages):
    kinds = ["sliding_attention", "full_attention", "sliding_attention"]
    config = {"model_type": "gemma2", "num_hidden_layers": 3, "layer_types": kinds, "sliding_window": 32}
    report = check(config | {"num_key_value_heads": 2, "head_dim": 10}, "--dtype", "float32", "--max-context", context)
    token = 2 * 2 * 10 * 4
    assert (report["bytes_per_token"], report["window_bytes"]) == (growing * token, pages * 16 * token)
    text = cli("check", tmp_path / "config.json", "--dtype", "float32", "--max-context", context).out
    assert ("160 bytes a token and 15.0 KiB a sequence for full windows" in text) == bool(pages)


@pytest.mark.parametrize(
    "config",
    [LATENT, LATENT | {"q_lora_rank": None}, SCAN, CONVOLUTION | {"full_attn_idxs": []}],
    ids=["latent", "latent_keys_only", "state_space", "short_convolution"],
)
def test_no_operation_falls_back(check, backend, config):
    assert list(check(config, "--backend", backend)["operations"]) == [backend]
