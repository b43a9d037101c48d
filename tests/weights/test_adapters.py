"""Adapters that PEFT wrote, merged at load, against PEFT's own forward."""

import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import specloom
from support import tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
IDS = tiny.tokens(20)
ATTENTION = ["q_proj", "v_proj"]
WIDE = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}


def trained(model, folder, vocabulary=None, **options):
    """An adapter with every tensor random, saved by PEFT. Returns PEFT's model."""
    torch.manual_seed(0)
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    settings = {"r": 3, "lora_alpha": 5, "target_modules": ATTENTION, "task_type": "CAUSAL_LM"} | options
    adapted = peft.get_peft_model(model, peft.LoraConfig(**settings)).eval()
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    adapted.save_pretrained(folder)
    return adapted.requires_grad_(False)


def opened(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager", **options)


def assert_same(ours, theirs, ids=IDS):
    tiny.assert_same(tiny.logits(ours, ids), tiny.logits(theirs, ids))


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": "all-linear", "use_rslora": True},
        {"target_modules": ["embed_tokens", "k_proj", "down_proj"], "use_dora": True},
        {"rank_pattern": {"^model.layers.1.self_attn.q_proj": 5}, "alpha_pattern": {"v_proj": 11}},
        {"modules_to_save": ["lm_head", "norm"], "layers_to_transform": [1]},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"bias": "all", "lora_bias": True},
        {"vocabulary": 270},
        {"vocabulary": 270, "modules_to_save": ["embed_tokens"]},
        {"vocabulary": 250, "target_modules": ["embed_tokens", "lm_head"]},
    ],
    ids=str,
)
def test_each_kind_of_lora(tmp_path, tied, options):
    tiny.saved(tmp_path / "base", tie_word_embeddings=tied, attention_bias=True)
    theirs = trained(opened(tmp_path / "base"), tmp_path / "adapter", **options)
    ids = [token % 250 for token in IDS] + [options.get("vocabulary", 1) - 1]
    assert_same(specloom.load(tmp_path / "base", adapter=tmp_path / "adapter"), theirs, ids)


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("qwen3_next", {"target_modules": ["in_proj_qkvz", "in_proj_ba", "q_proj"], "use_dora": True}),
        ("qwen3_moe", {"target_parameters": ["experts.gate_up_proj", "experts.down_proj", "mlp.gate.weight"]}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj"], "use_dora": True, "fan_in_fan_out": True}),
    ],
)
def test_fused_stacked_and_transposed_bases_in_shards(tmp_path, model_type, options):
    if model_type == "gpt2":
        base = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=263, n_embd=24, n_layer=2, n_head=3))
    else:
        base = tiny.reference(model_type)
    base.save_pretrained(tmp_path / "base", max_shard_size=40_000)
    theirs = trained(opened(tmp_path / "base"), tmp_path / "adapter", **options)
    assert_same(specloom.load(tmp_path / "adapter"), theirs)
    assert_same(specloom.module(tmp_path / "adapter"), theirs)


@pytest.mark.parametrize(("target", "plan"), [("base.gguf", "int8"), ("packed", "int4")])
def test_gguf_and_quantised_bases(tmp_path, cli, caplog, target, plan):
    tiny.saved(tmp_path / "base", tie_word_embeddings=True, **WIDE)
    assert cli("convert", tmp_path / "base", tmp_path / target, "--quantize", plan).status == 0
    specloom.module(tmp_path / target, dtype="float32").save_pretrained(tmp_path / "decoded")
    options = {"target_modules": [*ATTENTION, "lm_head"], "use_dora": True}
    theirs = trained(opened(tmp_path / "decoded"), tmp_path / "adapter", **options)
    ours = specloom.load(tmp_path / target, "float32", backend="reference", adapter=tmp_path / "adapter")
    assert_same(ours, theirs)
    assert "quantised tensors, so they are decoded" in caplog.text


def test_two_ranks(tmp_path):
    tiny.saved(tmp_path / "base", tie_word_embeddings=True, **WIDE)
    theirs = trained(opened(tmp_path / "base"), tmp_path / "adapter", target_modules=["o_proj", "lm_head", "q_proj"])
    with specloom.load(tmp_path / "adapter", tensor_parallel=2) as ours:
        assert_same(ours, theirs)


def test_convert_writes_the_merged_model_with_the_adapters_tokenizer(llama_folder, tmp_path, cli):
    theirs = trained(opened(llama_folder), tmp_path / "adapter", modules_to_save=["lm_head"])
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(tmp_path / "adapter")
    assert cli("convert", llama_folder, tmp_path / "merged", "--adapter", tmp_path / "adapter").status == 0
    merged = specloom.load(tmp_path / "merged")
    assert_same(merged, theirs)
    assert merged.tokenizer.encode("<new>") == [259]
    assert cli("convert", llama_folder, tmp_path / "merged").status == 2
    assert cli("convert", tmp_path / "adapter", tmp_path / "merged.gguf").status == 0
    assert tiny.distance(tiny.logits(specloom.load(tmp_path / "merged.gguf"), IDS), tiny.logits(theirs, IDS)) < 0.02


@pytest.mark.parametrize("with_base", [False, True])
def test_an_adapter_on_the_hub(hub, llama_folder, tmp_path, with_base):
    theirs = trained(opened(llama_folder), tmp_path / "adapter")
    shutil.copytree(tmp_path / "adapter", hub.folder, dirs_exist_ok=True)
    if with_base:
        shutil.copytree(llama_folder, hub.folder, dirs_exist_ok=True)
        tiny.edit_json(hub.folder / "adapter_config.json", base_model_name_or_path="org/gone")
    assert_same(specloom.load("org/model"), theirs)


@pytest.fixture(scope="module")
def _adapter(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    trained(tiny.reference(), folder)
    return folder


@pytest.fixture
def adapter(_adapter, tmp_path):
    return shutil.copytree(_adapter, tmp_path / "adapter")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"peft_type": "IA3"}, 'peft_type = "IA3"'),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({"a_later_option": True}, "a_later_option"),
        ({"r": 4}, "lora_A.weight is [3, 36], but this model with r = 4 needs [4, 36]"),
        ({"lora_alpha": "much"}, "lora_alpha cannot be"),
        ({"rank_pattern": {"(": 2}}, "cannot be matched"),
    ],
)
def test_settings_that_are_refused(llama_folder, adapter, refused, changes, words):
    tiny.edit_json(adapter / "adapter_config.json", **changes)
    assert words in refused("generate", llama_folder, "Hi", "--adapter", adapter)


Q = "base_model.model.model.layers.1.self_attn.q_proj"


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({f"{Q}.lora_B.weight": None}, "has no lora_B beside it"),
        ({f"{Q}.lora_B.weight": torch.full((96, 3), torch.nan)}, "not finite"),
        ({f"{Q}.lora_E": torch.ones(3, 1)}, f"no part of the model fits {Q}.lora_E"),
        ({"base_model.model.score.weight": torch.ones(2, 36)}, "score.weight"),
    ],
)
def test_tensors_that_are_refused(llama_folder, adapter, refused, changes, words):
    tensors = load_file(adapter / "adapter_model.safetensors") | changes
    save_file({k: v.clone() for k, v in tensors.items() if v is not None}, adapter / "adapter_model.safetensors")
    assert words in refused("check", llama_folder, "--adapter", adapter)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"hidden_size": 48}, "needs [3, 48]"),
        ({"num_hidden_layers": 1}, f"no part of the model fits {Q}"),
        ({"num_hidden_layers": 3}, "take in model.layers.2.self_attn.q_proj.weight, but it has nothing"),
    ],
)
def test_an_adapter_for_another_base(adapter, tmp_path, refused, changes, words):
    tiny.saved(tmp_path / "other", **changes)
    assert words in refused("convert", tmp_path / "other", tmp_path / "out", "--adapter", adapter)
    assert not (tmp_path / "out").exists()


def test_an_adapter_whose_base_is_not_to_be_had(adapter, tmp_path, refused):
    assert "names no base" in refused("check", adapter)
    tiny.edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(tmp_path / "gone"))
    assert f"Load the base yourself, with --adapter {adapter}" in refused("check", adapter)
    tiny.edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(adapter))
    assert "has an adapter too" in refused("check", adapter)


def test_tensors_for_a_part_that_is_not_loaded_are_mentioned(tmp_path, caplog):
    theirs = trained(tiny.saved(tmp_path / "base", "qwen3_5_text"), tmp_path / "adapter")
    path = tmp_path / "adapter" / "adapter_model.safetensors"
    tower = {f"base_model.model.model.visual.qkv.lora_{half}.weight": torch.ones(3, 3) for half in "AB"}
    save_file({name: own.clone() for name, own in load_file(path).items()} | tower, path)
    assert_same(specloom.load(tmp_path / "base", adapter=tmp_path / "adapter"), theirs)
    assert "2 tensors of" in caplog.text and "visual.qkv" in caplog.text


def test_random_weights_need_only_the_config(llama_folder, adapter):
    shutil.copytree(adapter, llama_folder, dirs_exist_ok=True)
    assert specloom.from_config(llama_folder).model_type == "llama"


def test_a_config_that_a_merge_left_behind_is_only_mentioned(llama_folder, llama_reference, caplog):
    tiny.write_json(llama_folder / "adapter_config.json", {"peft_type": "LORA"})
    assert_same(specloom.load(llama_folder), llama_reference)
    assert "runs with no adapter" in caplog.text


def test_an_adapter_among_the_weights(llama_folder):
    model = tiny.reference()
    attention = model.model.layers[0].self_attn
    low_rank = torch.nn.ModuleDict({"default": torch.nn.Linear(36, 2)})
    attention.v_proj = torch.nn.ModuleDict({"base_layer": attention.v_proj, "lora_A": low_rank})
    tiny.edit_tensors(llama_folder, lambda _: model.state_dict())
    for source in (model, llama_folder):
        with pytest.raises(specloom.SpecloomError, match=r"an adapter's tensors, such as .*v_proj.*merge_and_unload"):
            specloom.load(source)
