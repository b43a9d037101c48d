"""Every way in which the same weights can arrive gives the same model."""

import json
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file

import specloom
from specloom import SpecloomError
from specloom.weights import transfer
from support import tiny

IDS = tiny.tokens(11)


def assert_loads_as(source, reference, **options):
    tiny.assert_same(tiny.logits(specloom.load(source, device="cpu", **options), IDS), tiny.logits(reference, IDS))


def wrapped(tensors):
    return {re.sub(r"^model\.", "model.language_model.", name): tensor for name, tensor in tensors.items()}


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_shards_read_in_small_slices(tmp_path, family, backend, monkeypatch):
    monkeypatch.setattr(transfer, "SLICE", 250)
    reference = tiny.reference(family)
    reference.save_pretrained(tmp_path, max_shard_size="60KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_loads_as(tmp_path, reference, backend=backend)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_live_models_and_state_dicts_are_copied_and_left_unchanged(family, tied):
    reference = tiny.reference(family, tie_word_embeddings=tied)
    before, settings = {k: v.clone() for k, v in reference.state_dict().items()}, reference.config.to_dict()
    expected = tiny.logits(reference, IDS)
    models = [specloom.load(reference), specloom.load(reference.state_dict(), config=reference.config)]
    torch.testing.assert_close(dict(reference.state_dict()), before, rtol=0, atol=0)
    assert reference.config.to_dict() == settings
    for parameter in reference.parameters():
        parameter.zero_()
    for model in models:
        tiny.assert_same(tiny.logits(model, IDS).cpu(), expected)
        assert model.num_parameters == reference.num_parameters() and model.tokenizer is None


def test_a_live_model_with_a_vision_tower():
    vision = {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 8, "out_hidden_size": 36}
    config = transformers.AutoConfig.for_model("qwen3_5", text_config=tiny.config("qwen3_5_text"), vision_config=vision)
    wrapper, text = transformers.AutoModelForImageTextToText.from_config(config), tiny.reference("qwen3_5_text")
    assert not wrapper.load_state_dict(wrapped(text.state_dict()), strict=False).unexpected_keys
    assert_loads_as(wrapper, text)


def test_sources_that_cannot_be_loaded(llama_reference):
    state = llama_reference.state_dict()
    for source, config, words in [
        (state, None, "needs its config"),
        ({}, tiny.config(), "the state dict lacks"),
        ({**state, "step": 3}, tiny.config(), "not a tensor"),
        ({k: v.to("meta") for k, v in state.items()}, tiny.config(), "meta device"),
        (llama_reference, tiny.config(), "config_overrides"),
        (None, None, "NoneType cannot be loaded"),
    ]:
        with pytest.raises(SpecloomError, match=words):
            specloom.load(source, config=config)


@pytest.mark.parametrize("zipped", [True, False])
def test_pickled_weights(llama_folder, llama_reference, zipped):
    (llama_folder / "model.safetensors").unlink()
    state = llama_reference.state_dict()
    names = {name: f"pytorch_model-{index % 2}.bin" for index, name in enumerate(state)}
    for file in set(names.values()):
        shard = {name: state[name] for name in state if names[name] == file}
        torch.save(shard, llama_folder / file, _use_new_zipfile_serialization=zipped)
    tiny.write_json(llama_folder / "pytorch_model.bin.index.json", {"weight_map": names})
    assert_loads_as(llama_folder, llama_reference)


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_pickle_runs_no_code(llama_folder):
    (llama_folder / "model.safetensors").unlink()
    torch.save({"a": Touch(llama_folder / "touched")}, llama_folder / "pytorch_model.bin")
    with pytest.raises(SpecloomError, match="more than plain tensors"):
        specloom.load(llama_folder)
    assert not (llama_folder / "touched").exists()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_auto_follows_the_config_and_failing_that_the_tensors(llama_folder, dtype):
    tiny.edit_tensors(llama_folder, lambda tensors: {name: x.to(dtype) for name, x in tensors.items()})
    assert specloom.load(llama_folder).dtype == dtype
    tiny.edit_json(llama_folder / "config.json", torch_dtype="float16")
    assert specloom.load(llama_folder).dtype == torch.float16
    assert specloom.load(llama_folder, torch.bfloat16).dtype == torch.bfloat16


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe_text", "qwen3_next"])
def test_experts_one_by_one_and_stacked(tmp_path, family):
    reference, results = tiny.reference(family), []
    for stacked in (False, True):
        folder = tmp_path / str(stacked)
        reference.save_pretrained(folder, save_original_format=not stacked)
        assert any("gate_up_proj" in name for name in load_file(folder / "model.safetensors")) == stacked
        results.append(tiny.logits(specloom.load(folder, device="cpu"), IDS))
    assert torch.equal(*results)
    tiny.assert_same(results[0], tiny.logits(reference, IDS))
    tiny.edit_tensors(tmp_path / "False", lambda t: {k: v for k, v in t.items() if "1.mlp.experts.3.up" not in k})
    with pytest.raises(SpecloomError, match=r"layers\.1\.mlp\.experts\.3\.up_proj"):
        specloom.load(tmp_path / "False")


def test_the_shared_expert_counts(backend):
    reference = tiny.reference("qwen3_5_moe_text")
    before = tiny.logits(reference, IDS)
    reference.model.layers[0].mlp.shared_expert.down_proj.weight.mul_(2)
    assert tiny.distance(tiny.logits(reference, IDS), before) > 0.01
    assert_loads_as(reference, reference, backend=backend)


@pytest.mark.parametrize("extras", [False, True], ids=["bare", "with vision and draft tensors"])
@pytest.mark.parametrize("nested", [False, True], ids=["flat config", "text_config"])
@pytest.mark.parametrize("prefixed", [False, True], ids=["model", "model.language_model"])
def test_layouts_of_one_hybrid_agree(tmp_path, prefixed, nested, extras):
    reference = tiny.saved(tmp_path, "qwen3_5_text")
    unused = {"mtp.norm.weight": torch.ones(36), "model.visual.pos_embed.weight": torch.ones(3, 2)} if extras else {}
    tiny.edit_tensors(tmp_path, lambda _: {**(wrapped if prefixed else dict)(reference.state_dict()), **unused})
    if nested:
        tiny.write_json(tmp_path / "config.json", {"model_type": "qwen3_5", "text_config": tiny.config("qwen3_5_text")})
    assert_loads_as(tmp_path, reference)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_ordinary_configs(llama_folder, llama_reference, encoding):
    ignored = {"limit": float("inf"), "wrapped": {"__float__": "Infinity"}, "sliding_window": 2, "note": "café"}
    text = json.dumps(tiny.config(**ignored), indent=2, ensure_ascii=False).replace("0.01", "1e-2")
    (llama_folder / "config.json").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert_loads_as(llama_folder, llama_reference)
    assert specloom.load(llama_folder).tokenizer.encode("Hi") == list(b"Hi")
