"""The first Qwen has no class in transformers. Its mathematics is qwen2's, so that stands in for it."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import save_file

import specloom
from support import tiny

PUBLISHED = Path(__file__).resolve().parents[3] / "shared" / "checkpoints" / "Qwen--Qwen-7B" / "config.json"
CONFIG = {
    "model_type": "qwen",
    "vocab_size": tiny.VOCABULARY,
    "hidden_size": 36,
    "intermediate_size": 104,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "kv_channels": 12,
    "layer_norm_epsilon": 0.01,
    "rotary_emb_base": 300,
    "seq_length": 40,
    "max_position_embeddings": 90,
}
UNSTRETCHED = {"use_dynamic_ntk": False, "use_logn_attn": False}
LAYER_NAMES = {
    "ln_1": "input_layernorm",
    "ln_2": "post_attention_layernorm",
    "attn.c_proj": "self_attn.o_proj",
    "mlp.w1": "mlp.up_proj",
    "mlp.w2": "mlp.gate_proj",
    "mlp.c_proj": "mlp.down_proj",
}


def as_qwen2(config):
    same = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads")
    settings = transformers.Qwen2Config(
        **{key: config[key] for key in same},
        num_key_value_heads=config["num_attention_heads"],
        intermediate_size=config["intermediate_size"] // 2,  # Qwen counts both halves of the gated unit
        rms_norm_eps=config["layer_norm_epsilon"],
        rope_theta=float(config["rotary_emb_base"]),
    )
    return transformers.AutoModelForCausalLM.from_config(settings, attn_implementation="eager").eval()


def in_qwen_layout(reference):
    model = reference.model
    tensors = {
        "transformer.wte.weight": model.embed_tokens.weight,
        "transformer.ln_f.weight": model.norm.weight,
        "lm_head.weight": reference.lm_head.weight,
    }
    for index, layer in enumerate(model.layers):
        prefix, state = f"transformer.h.{index}", layer.state_dict()
        tensors |= {f"{prefix}.{old}.weight": state[f"{new}.weight"] for old, new in LAYER_NAMES.items()}
        for kind in ("weight", "bias"):
            tensors[f"{prefix}.attn.c_attn.{kind}"] = torch.cat([state[f"self_attn.{x}_proj.{kind}"] for x in "qkv"])
    return tensors


@pytest.fixture(scope="module")
def reference():
    model, generator = as_qwen2(CONFIG).requires_grad_(False), torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        scale = parameter.shape[-1] ** -0.5 if parameter.dim() > 1 else 0.7
        parameter.copy_(torch.randn(parameter.shape, generator=generator) * scale)
    return model


@pytest.fixture
def load(reference, tmp_path):
    def load(backend="auto", **changes):
        save_file(in_qwen_layout(reference), tmp_path / "model.safetensors")
        tiny.write_json(tmp_path / "config.json", CONFIG | changes)
        return specloom.load(tmp_path, "float32", "cpu", backend)

    return load


@pytest.mark.parametrize(("changes", "length"), [({}, 40), (UNSTRETCHED, 90)])
def test_it_equals_qwen2_to_the_end_of_its_context(load, reference, backend, changes, length):
    model, ids = load(backend, **changes), tiny.tokens(length)
    tiny.assert_same(tiny.logits(model, ids), tiny.logits(reference, ids))
    assert model.generate(ids[:-8], 8).token_ids == tiny.greedy(reference, ids[:-8], 8)


@pytest.mark.parametrize("option", UNSTRETCHED)
def test_a_long_context_option_ends_the_context_where_it_would_begin_to_act(load, option):
    with pytest.raises(specloom.SpecloomError, match=r"\b40\b"):
        load(**UNSTRETCHED | {option: True}).generate(tiny.tokens(41), 1)


@pytest.mark.parametrize("changes", [{"use_cache_quantization": True}, {"kv_channels": 16}])
def test_what_is_not_implemented_is_refused_by_name(changes):
    with pytest.raises(specloom.SpecloomError, match=next(iter(changes))):
        specloom.from_config(CONFIG | changes)


@pytest.mark.skipif(not PUBLISHED.exists(), reason="../shared/checkpoints is absent")
def test_the_published_config_has_the_parameters_of_qwen2():
    with torch.device("meta"):
        expected = as_qwen2(json.loads(PUBLISHED.read_text())).num_parameters()
    assert specloom.from_config(PUBLISHED).num_parameters == expected
