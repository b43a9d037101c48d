"""Forms of published configs and files that the fuzzer does not draw."""

import pytest
import torch
import transformers

import specloom
from specloom.parity.reference import Reference, logits_of
from specloom.weights import transfer
from support import tiny

BASE = {
    "vocab_size": 50,
    "hidden_size": 24,
    "intermediate_size": 20,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "pad_token_id": 0,
}
LATENT = {"kv_lora_rank": 14, "q_lora_rank": 9, "qk_nope_head_dim": 10, "qk_rope_head_dim": 8, "v_head_dim": 6}
DELTA = {"model_type": "olmo_hybrid", "linear_key_head_dim": 5, "linear_value_head_dim": 11}
YARN = {"factor": 8, "mscale": 1.0, "mscale_all_dim": 1.0, "original_max_position_embeddings": 16}
TOKENS = list(range(3, 40))


def saved(folder, config, model_class):
    config = BASE | config
    module = Reference(model_class, transformers.CONFIG_MAPPING[config["model_type"]]).build(config, seed=0)
    module.save_pretrained(folder)
    tiny.write_json(folder / "config.json", config)
    return module


def assert_agrees(folder, module, backend):
    with specloom.load(folder, "float32", "cpu", backend) as model:
        tiny.assert_same(model(torch.tensor([TOKENS])).logits[0], logits_of(module, TOKENS))


def test_per_head_weights_load_a_head_at_a_time(tmp_path, monkeypatch, backend):
    module = saved(tmp_path, LATENT | {"model_type": "youtu"}, transformers.YoutuForCausalLM)
    monkeypatch.setattr(transfer, "SLICE", 1)
    assert_agrees(tmp_path, module, backend)


def test_yarn_under_its_old_name_still_scales_the_scores(tmp_path, backend):
    old = {"head_dim": 22, "first_k_dense_replace": 2, "rope_scaling": YARN | {"type": "deepseek_yarn"}}
    module = saved(tmp_path, LATENT | old | {"model_type": "sarvam_mla"}, transformers.DeepseekV3ForCausalLM)
    assert_agrees(tmp_path, module, backend)


@pytest.mark.parametrize("base", [None, 100.0])
def test_a_null_base_means_no_positions(tmp_path, base, backend):
    module = saved(tmp_path, DELTA | {"rope_parameters": {"rope_theta": base}}, transformers.OlmoHybridForCausalLM)
    assert_agrees(tmp_path, module, backend)


def test_a_convolution_loads_from_pieces_of_unequal_height(tmp_path, backend):
    module = saved(tmp_path, DELTA, transformers.OlmoHybridForCausalLM)
    names = [f"model.layers.0.linear_attn.{role}_conv1d.weight" for role in "qkv"]

    def recut(tensors):
        pieces = torch.cat([tensors[name] for name in names]).split([4 * 5, 4 * 5, 4 * 11])
        tensors.update({name: piece.clone() for name, piece in zip(names, pieces, strict=True)})

    tiny.edit_tensors(tmp_path, recut)
    assert_agrees(tmp_path, module, backend)


def test_a_kind_with_null_settings_has_no_positions(tmp_path, backend):
    kinds = {"sliding_attention": {"rope_type": "default", "rope_theta": 100.0}, "full_attention": None}
    config = {"model_type": "beam", "head_dim": 8, "sliding_window": 5, "rope_parameters": kinds}
    assert_agrees(tmp_path, saved(tmp_path, config, transformers.BeamForCausalLM), backend)
