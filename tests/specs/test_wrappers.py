"""Multimodal checkpoints load as their text model, and refuse what only their towers could read."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

import specloom
from specloom.errors import CheckpointError, ConfigError, RequestError, SpecError
from specloom.parity.reference import quietly, save, stock_reference
from specloom.registry.wrappers.table import table
from specloom.registry.wrappers.wrapping import named, wrapper_types
from support import quantized, tiny, wrappers
from support.depth import DEEP
from support.hub import downloaded

IDS = tiny.tokens(9)
TEXT = {key: value for key, value in tiny.config().items() if key != "model_type"} | {"pad_token_id": 0}
_LATENT = {"kv_lora_rank": 10, "q_lora_rank": 14, "qk_nope_head_dim": 6, "qk_rope_head_dim": 16, "v_head_dim": 8}
_EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 22, "n_group": 1, "topk_group": 1}
_INDEXER = {"index_n_heads": 8, "index_head_dim": 24, "index_topk": 4}
_MAMBA = {"mamba_num_heads": 4, "mamba_head_dim": 8, "ssm_state_size": 6, "n_groups": 2}
_SECTIONS = {"rope_theta": 100.0, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
BY_TEXT_TYPE = {
    "deepseek_v3": _LATENT | _EXPERTS | {"first_k_dense_replace": 1, "num_key_value_heads": 6},
    "aria_text": {"moe_num_experts": 3},
    "glm4v": {"hidden_size": 96, "vocab_size": 256, "intermediate_size": 40, "rope_parameters": _SECTIONS},
    "granite": {"logits_scaling": 3.0},
    "hy_v4": _LATENT
    | _EXPERTS
    | _INDEXER
    | {"num_key_value_heads": 6, "rope_parameters": {"mrope_section": [4, 2, 2]}},
    "minimax_m3_vl_text": {"num_local_experts": 4, "dense_intermediate_size": 20, "shared_intermediate_size": 24},
    "hyperclovax": {"logits_scaling": 3.0},
    "nemotron_h": _MAMBA | {"hybrid_override_pattern": "M*"},
    "opt": {"ffn_dim": 52, "word_embed_proj_dim": 36},
    "persimmon": {"head_dim": 8, "hidden_size": 48},
    "qwen3_5_text": tiny.config("qwen3_5_text"),
}
# What a wrapper's own config needs beside so small a text model.
BY_WRAPPER = {
    "apertus1p5": {
        "image_token_offset": 247,
        "audio_token_offset": 255,
        "image_token_id": 240,
        "audio_token_id": 241,
        "vision_config": {"codebook_size": 8},
        "audio_config": {"model_type": "wavtokenizer_encoder", "codebook_size": 8},
    },
    "kimi_k25": {"vision_config": {"hidden_size": 32, "intermediate_size": 8, "num_attention_heads": 2}},
    "aya_vision": {"vision_config": {"num_attention_heads": 16}},
    "fun_asr_nano": {"adaptor_config": {"hidden_size": 36, "intermediate_size": 9, "num_attention_heads": 2}},
    "llava_onevision1_5": {"vision_config": {"out_hidden_size": 36}},
}
NEED_TIMM = ("fast_vlm", "gemma3n", "perception_lm")
# One of each layout on disk. The deep profile takes every wrapper.
SAMPLE = ("mistral3", "idefics3", "kimi_k25", "lfm2_vl", "nemotron_h_omni", "ovis2_5", "minicpmv4_6", "qwen2_audio")


def loads_as(source, module, **options):
    model = specloom.load(source, "float32", "cpu", "reference", **options)
    tiny.assert_same(tiny.logits(model, IDS), wrappers.text_logits(module, IDS))
    return model


def saved(folder, model_type, text=(), **outer):
    text_type = dict(text).get("model_type") or named(model_type).text_type
    text = TEXT | BY_TEXT_TYPE.get(text_type, {}) | dict(text)
    module = wrappers.wrapper(model_type, text, **BY_WRAPPER.get(model_type, {}) | outer)
    with quietly():
        save(module, folder)
    return module


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    tiny.write_json(folder / "config.json", config)


@pytest.mark.parametrize("model_type", [name for name in wrapper_types() if name not in NEED_TIMM] if DEEP else SAMPLE)
def test_a_wrapper_loads_from_its_files_and_from_its_names_in_memory(tmp_path, model_type):
    module = saved(tmp_path, model_type)
    assert loads_as(tmp_path, module).model_type == model_type
    loads_as(module, module)


def test_a_wrapper_can_be_fuzzed():
    report = specloom.fuzz("llava", examples=2, backend="reference")
    report.assert_passed()
    assert report.compared >= 2


@pytest.mark.parametrize(
    ("model_type", "text"),
    [
        ("llava", {"model_type": "qwen3"}),
        ("llava", {"model_type": "granite"}),  # its plain head does not scale the logits
        ("llava_next", {"model_type": "granite"}),  # this one does
        ("mistral3", {"model_type": "ministral3"}),
    ],
)
def test_the_config_chooses_the_text_model(tmp_path, model_type, text):
    loads_as(tmp_path, saved(tmp_path, model_type, text))


@pytest.mark.parametrize(
    ("model_type", "outer", "inner", "tied"),
    [("mistral3", None, False, True), ("mistral3", False, True, False), ("llava", False, True, True)],
)
def test_tying_follows_the_wrappers_own_rule(tmp_path, model_type, outer, inner, tied):
    flag = {} if outer is None else {"tie_word_embeddings": outer}
    module = saved(tmp_path, model_type, {"tie_word_embeddings": inner}, **flag)
    assert any("lm_head" in name for name in load_file(tmp_path / "model.safetensors")) != tied
    text = json.loads((tmp_path / "config.json").read_text())["text_config"]
    tiny.write_json(tmp_path / "config.json", {"model_type": model_type, "text_config": text, **flag})
    loads_as(tmp_path, module)


@pytest.mark.parametrize("text_type", list(table().omitted))
def test_sizes_that_a_text_config_omits_are_transformers_defaults(text_type):
    theirs = transformers.AutoConfig.for_model(text_type)
    omitted = table().omitted[text_type]
    assert omitted == {key: getattr(theirs, key) for key in omitted}


def test_a_text_config_with_no_sizes_as_llava_was_published():
    config = {"model_type": "llava", "text_config": {"model_type": "llama", "vocab_size": 32064}, "vocab_size": 1}
    assert specloom.from_config(config, device="meta").num_parameters == 6_738_415_616 + 2 * 64 * 4096


@pytest.mark.parametrize("model_type", ["qwen2_vl", "qwen2_5_vl"])
def test_a_flat_config_as_qwen_was_published(tmp_path, model_type):
    flat = TEXT | {"hidden_size": 96, "vocab_size": 256, "tie_word_embeddings": True, "rope_theta": 50.0}
    flat |= {"model_type": model_type, "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}}
    flat["vision_config"] = {"depth": 1, "embed_dim": 32, "hidden_size": 32, "intermediate_size": 8, "num_heads": 2}
    module = stock_reference(model_type).build(flat, 0)
    save(module, tmp_path)
    tiny.write_json(tmp_path / "config.json", flat)
    loads_as(tmp_path, module)


def test_stacked_experts_are_turned_if_their_shapes_say_so(tmp_path):
    text = {"model_type": "qwen3_vl_moe_text", "num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 22}
    module = saved(tmp_path, "qwen3_vl_moe", text)
    tiny.edit_tensors(tmp_path, lambda t: {n: t[n].mT.contiguous() if ".experts." in n else t[n] for n in t})
    loads_as(tmp_path, module)


@pytest.mark.parametrize("stray", ["language_model.model.layers.0.vision_gate", "language_model.audio", "unheard_of"])
def test_a_tensor_that_belongs_to_no_tower_must_be_used(tmp_path, stray):
    saved(tmp_path, "llava")
    tiny.edit_tensors(tmp_path, lambda tensors: tensors.update({stray: torch.ones(3)}))
    with pytest.raises(CheckpointError, match=f"no part of the model uses {stray}"):
        specloom.load(tmp_path)


def test_a_wrapper_that_is_not_listed_gets_the_general_rule_and_a_warning(tmp_path, caplog):
    module = saved(tmp_path, "llava")
    edit_config(tmp_path, lambda config: config.update(model_type="mine", llm_config=config.pop("text_config")))
    assert loads_as(tmp_path, module).model_type == "mine"
    assert '"mine" is not a known wrapper' in caplog.text


def test_a_text_spec_of_the_callers_is_wrapped_too(tmp_path):
    module = saved(tmp_path, "llava")
    edit_config(tmp_path, lambda config: config["text_config"].update(model_type="weft"))
    with pytest.raises(SpecError, match=r'"llava" wraps a text model, and no spec has the model_type "weft"'):
        specloom.load(tmp_path)
    loads_as(tmp_path, module, spec="llama")


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"model_type": "paligemma", "text_config": {"model_type": "gemma"}}, "prompt in both directions"),
        ({"model_type": "mllama", "text_config": {"model_type": "llama"}}, "cross-attention"),
        ({"model_type": "blip-2", "is_encoder_decoder": True, "text_config": {"model_type": "t5"}}, "encoder-decoder"),
        ({"model_type": "llava"}, "lacks text_config"),
        ({"model_type": "llava", "text_config": {"model_type": 3}}, "text_config.model_type must be text"),
    ],
)
def test_a_wrapper_that_cannot_load_is_told_why(config, words):
    with pytest.raises((SpecError, ConfigError), match=words):
        specloom.from_config(config, device="meta")


def test_the_commands_take_a_wrapper(tmp_path, cli):
    source = tmp_path / "source"
    tower = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2, "patch_size": 4, "image_size": 8}
    module = saved(source, "llava", vision_config=tower)
    checked = cli("check", source, "--parity", "--backend", "reference")
    assert checked.status == 0, checked.err
    assert "LlavaForConditionalGeneration" in checked.out
    assert cli("convert", source, tmp_path / "converted").status == 0
    assert loads_as(tmp_path / "converted", module).model_type == "llava"
    assert "llava" in cli("list", "--wrappers").out.split()
    assert "language_model.model" in cli("show", "llava").out


@pytest.mark.parametrize("listed", ["language_model.model.", "model.language_model."])
def test_a_quantised_wrapper_leaves_out_what_its_list_names(tmp_path, listed):
    form = quantized.fp8({"quant_method": "fp8", "weight_block_size": [16, 16]}, (16, 16), "_scale_inv")
    reference = quantized.saved(tmp_path, form, "llama", r".*(mlp|1\.self_attn)\.\w+_proj")
    tower = {"vision_tower.fc.weight": torch.zeros(4, 4, dtype=torch.int8)}  # unreadable, but skipped
    tiny.edit_tensors(tmp_path, lambda t: {f"language_model.{name}": t[name] for name in t} | tower)
    text = json.loads((tmp_path / "config.json").read_text())
    settings = text.pop("quantization_config")
    config = {"model_type": "llava", "text_config": text, "quantization_config": settings}
    tiny.write_json(tmp_path / "config.json", config)
    with pytest.raises(CheckpointError, match="does not list it as ignored"):
        specloom.load(tmp_path)
    settings["modules_to_not_convert"] = [f"{listed}layers.0.self_attn", "vision_tower"]
    tiny.write_json(tmp_path / "config.json", config)
    assert quantized.schemes(loads_as(tmp_path, reference))["q"] > {None}


def user(content, **more):
    return [{"role": "user", "content": content, **more}]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda model: model([[1]], pixel_values=torch.zeros(1, 3, 2, 2)), "pixel_values: image input"),
        (lambda model: model([[1]], token_type_ids=[[0]], pixel_values_videos=[0]), "videos: video input"),
        (lambda model: model([[1]], input_features=torch.zeros(2)), "input_features: audio input"),
        (lambda model: model([[1]], colour=1), "colour is not an input"),
        (lambda model: model.generate("a", images=[object()]), "images: image input"),
        (lambda model: model.generate(user([{"type": "image", "image": object()}])), "content.0: image input"),
        (lambda model: model.generate(user([{"type": "text", "text": "a", "video": "b"}])), "0.video: video input"),
        (lambda model: model.generate(user([{"type": "input_audio"}])), "content.0: audio input"),
        (lambda model: model.generate(user("a", images=["b"])), "messages.0.images: image input"),
    ],
)
def test_media_are_refused_and_never_dropped(llama, call, words):
    with pytest.raises(RequestError, match=words):
        call(llama)


def test_media_that_are_none_are_no_input(llama):
    assert torch.equal(llama([[1, 2]], pixel_values=None).logits, llama([[1, 2]]).logits)


def test_a_published_wrapper_answers_as_in_transformers():
    folder = downloaded("HuggingFaceTB/SmolVLM-256M-Instruct")
    chat = user([{"type": "text", "text": "What is the capital of France?"}])
    inputs = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
        chat, add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    reference = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    expected = reference.generate(**inputs, max_new_tokens=8, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    with specloom.load(folder, "float32", "cpu") as model:
        answer = model.generate(chat, len(expected), 0, ignore_eos=True)
    assert answer.token_ids == expected.tolist()
    assert "Paris" in answer.text
