"""A spec's GGUF map, run backwards. test_gguf_converter.py compares the results with llama.cpp's own files."""

import math
from pathlib import Path

import pytest
import torch

import specloom
from specloom import SpecloomError
from specloom.engine.gguf.config import gguf_spec
from specloom.engine.gguf.export import Layout
from specloom.registry.factory import build
from specloom.registry.spec import spec_for
from specloom.tools.convert.gguf_file import convert_to_gguf
from specloom.weights.text_files import read_json
from support import gguf_files, tiny

CHECKPOINTS = Path(__file__).resolve().parents[3] / "shared" / "checkpoints"
IDS = tiny.tokens(24)
STRETCHED = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 16}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 500.0,
    "short_factor": [1.0, 1.5, 2.0],
    "long_factor": [2.0, 3.0, 5.0],
}
WINDOWS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}


def layout(config):
    return Layout(build(spec_for(config, "config.json", None, None), config, "config.json"))


def tiny_layout(model_type, **changes):
    return layout(tiny.config(**changes) | {"model_type": model_type})


def exported(folder, model_type, **changes):
    """The reference, and the metadata and tensors of its file, which must give its logits."""
    theirs = gguf_files.reference(model_type, **changes)
    theirs.save_pretrained(folder)
    convert_to_gguf(folder, folder / "m.gguf", quantize="fp32")
    with specloom.load(folder / "m.gguf", device="cpu", backend="reference") as model:
        tiny.assert_same(tiny.logits(model, IDS), tiny.logits(theirs, IDS))
    return theirs, *gguf_files.contents(folder / "m.gguf")


def test_an_architecture_that_needs_a_head_gets_a_copy_of_a_tied_one(tmp_path):
    theirs, _, tensors = exported(tmp_path, "olmo2", tie_word_embeddings=True)
    assert torch.equal(tensors["output.weight"], theirs.model.embed_tokens.weight)
    assert "output.weight" not in tiny_layout("llama", tie_word_embeddings=True).stored


def test_learned_numbers_go_into_the_metadata(tmp_path):
    theirs, metadata, tensors = exported(tmp_path, "apertus")
    assert metadata["xielu.alpha_p"] == [layer.mlp.act_fn.alpha_p.item() for layer in theirs.model.layers]
    path = gguf_files.write(tmp_path / "short.gguf", "apertus", metadata | {"xielu.beta": [0.5]}, tensors)
    with pytest.raises(SpecloomError, match=r"xielu\.beta must hold a number for each of its 2 layers"):
        specloom.load(path, device="cpu")


def test_rotary_factors_go_into_tensors(tmp_path):
    changes = {"head_dim": 6, "pad_token_id": None, "original_max_position_embeddings": 16}
    _, metadata, tensors = exported(tmp_path, "phi3", rope_parameters=LONGROPE, **changes)
    assert tensors["rope_factors_long.weight"].tolist() == LONGROPE["long_factor"]
    assert metadata["phi3.rope.scaling.attn_factor"] == pytest.approx(math.sqrt(1 + math.log(200 / 16, 16)))


def test_tensors_that_only_llama_cpp_wants_are_added(tmp_path):
    changes = {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": 2 * WINDOWS["layer_types"],
        "sliding_window": 5,
        "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0],
        "vocab_size_per_layer_input": 256,
        "hidden_size_per_layer_input": 10,
        "laurel_rank": 7,
    }
    _, metadata, tensors = exported(tmp_path, "gemma3n_text", **changes)
    assert torch.equal(tensors["blk.3.attn_k.weight"], torch.zeros(48, 36))
    assert tensors["per_layer_token_embd.weight"].shape == (tiny.VOCABULARY, 40)
    assert metadata["gemma3n.activation_sparsity_scale"] == pytest.approx([1.644854, *3 * [-math.inf]])


def test_a_key_that_the_spec_only_writes_must_agree_with_the_others(tmp_path, refused):
    _, metadata, tensors = exported(tmp_path, "llama")
    path = gguf_files.write(tmp_path / "other.gguf", "llama", metadata | {".rope.freq_base_swa": 5.0}, tensors)
    assert "llama.rope.freq_base_swa = 5.0 is not implemented" in refused("check", path)
    rules = "{architecture: llama, metadata: {rope.freq_base_swa: $hidden_size / 4}}"
    (tmp_path / "specloom.yaml").write_text(
        f"{{spec_version: 1, model_type: mine, extends: llama, weights: {{gguf: {rules}}}}}"
    )
    assert "llama.rope.freq_base_swa = 5.0: with its other keys, only 9.0 is implemented" in refused("check", path)


@pytest.mark.parametrize(
    ("model_type", "changes", "architecture", "reader"),
    [
        ("olmo2", {}, "olmo2", "olmo2"),
        ("olmo3", WINDOWS, "olmo2", "olmo3"),
        ("glm4", {}, "glm4", "glm4"),
        ("internlm3", {}, "llama", "llama"),
        ("ministral3", {}, "mistral3", "ministral3"),
        ("gemma4_unified_text", WINDOWS, "gemma4", "gemma4_text"),
    ],
)
def test_the_keys_of_a_file_choose_among_the_specs_of_its_architecture(model_type, changes, architecture, reader):
    file = tiny_layout(model_type, **changes)
    assert (file.architecture, gguf_spec(file, None, None).model_type) == (architecture, reader)


def test_a_wrapper_is_written_as_its_text_model():
    text = tiny.config(sliding_window=None) | {"model_type": "mistral"}
    wrapped = layout({"model_type": "mistral3", "tie_word_embeddings": False, "text_config": text})
    assert wrapped.metadata == layout(text).metadata
    assert wrapped.stored == layout(text).stored


@pytest.mark.parametrize(
    ("model_type", "changes", "words"),
    [
        ("helium", {"head_dim": 6}, 'GGUF has no architecture for "helium"'),
        ("llama", {"hidden_act": "gelu"}, 'cannot hold hidden_act = "gelu": .* would mean hidden_act = "silu"'),
        ("mistral", {"sliding_window": 5}, "cannot hold sliding_window = 5: mixer.window in layer 0"),
        (
            "gemma2",
            {"query_pre_attn_scalar": 9, "tie_word_embeddings": True},
            "hold query_pre_attn_scalar = 9: .* = 16",
        ),
        ("gemma", {}, "cannot hold tie_word_embeddings = false"),
        (
            "qwen3",
            {"rope_parameters": STRETCHED | {"rope_type": "yarn", "attention_factor": 0.9}},
            "hold rope_parameters.attention_factor = 0.9:",
        ),
        ("gpt_neox", {"hidden_act": "relu", "head_dim": 6}, '"relu": GGUF cannot hold this: its activation is always'),
    ],
)
def test_an_option_that_the_file_would_lose_is_refused_by_name(model_type, changes, words):
    with pytest.raises(SpecloomError, match=words):
        tiny_layout(model_type, **changes)


def test_a_window_that_no_layer_has_is_left_out():
    unused = {"sliding_window": 5, "layer_types": 2 * ["full_attention"]}
    assert "gemma3.attention.sliding_window" not in tiny_layout("gemma3_text", **unused, head_dim=256).metadata


def test_an_option_with_no_effect_is_no_loss():
    beyond_the_context = tiny_layout("mistral", sliding_window=200)
    assert beyond_the_context.metadata == tiny_layout("mistral", sliding_window=None).metadata


def test_an_option_that_only_llama_cpp_lacks_is_written_with_a_warning(tmp_path, caplog):
    assert tiny_layout("qwen3").cautions == []
    exported(tmp_path, "qwen3", attention_bias=True)
    assert "attention_bias = true: llama.cpp has no bias on attention's output" in caplog.text


@pytest.mark.parametrize(("sections", "warned"), [([11, 11, 10], False), ([3, 3, 2], False), ([4, 2, 2], True)])
def test_sections_that_would_turn_an_image_otherwise_are_warned_of(sections, warned):
    rope = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 1.0, "mrope_section": sections}
    cautions = tiny_layout("qwen3_5_text", head_dim=16, rope_parameters=rope).cautions
    assert any("mrope_section does not" in caution for caution in cautions) == warned


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("google--gemma-3-27b-it", "gemma3.rope.scaling.factor", 8.0),
        ("meta-llama--Llama-3.2-1B-Instruct", "llama.rope.freq_base", 500000.0),
        ("microsoft--Phi-3-mini-128k-instruct", "phi3.rope.scaling.original_context_length", 4096),
        ("microsoft--phi-2", "phi2.rope.dimension_count", 32),
        ("Qwen--Qwen-7B", "qwen.feed_forward_length", 22016),
        ("tiiuae--falcon-7b-instruct", "falcon.attention.head_count_kv", 1),
    ],
)
def test_published_models_lose_nothing(name, key, value):
    if not CHECKPOINTS.is_dir():
        pytest.skip("../shared/checkpoints is absent")
    file = layout(read_json(CHECKPOINTS / name / "config.json", SpecloomError))
    assert (file.metadata[key], file.cautions) == (value, [])
