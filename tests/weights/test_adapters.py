"""An adapter changes the model, so it is refused by name wherever it is found."""

import shutil

import pytest
import torch

import specloom
from support import tiny


def add_adapter(folder, weights):
    tiny.write_json(folder / "adapter_config.json", {"peft_type": "LORA", "base_model_name_or_path": "org/base"})
    (folder / weights).write_bytes(b"never read")


@pytest.mark.parametrize("on_hub", [False, True])
@pytest.mark.parametrize("weights", ["adapter_model.safetensors", "adapter_model.bin", "alone"])
def test_every_command_refuses_it(hub, llama_folder, tmp_path, refused, on_hub, weights):
    words = "is an adapter for 'org/base'"
    if weights != "alone":
        shutil.copytree(llama_folder, hub.folder, dirs_exist_ok=True)
        words = f"holds an adapter (adapter_config.json and {weights})"
    add_adapter(hub.folder, "adapter_model.bin" if weights == "alone" else weights)
    source = "org/model" if on_hub else hub.folder
    for command, *rest in (["generate", "Hi"], ["check"], ["check", "--parity"], ["convert", tmp_path / "out"]):
        message = refused(command, source, *rest)
        assert words in message and "merge_and_unload()" in message
    assert not (tmp_path / "out").exists() and "model.safetensors" not in hub.downloads


def test_random_weights_need_only_the_config(llama_folder):
    add_adapter(llama_folder, "adapter_model.safetensors")
    assert specloom.from_config(llama_folder).model_type == "llama"


def test_a_config_that_a_merge_left_behind_is_only_mentioned(llama_folder, llama_reference, caplog):
    tiny.write_json(llama_folder / "adapter_config.json", {"peft_type": "LORA"})
    tiny.assert_same(tiny.logits(specloom.load(llama_folder), [1, 2]), tiny.logits(llama_reference, [1, 2]))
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
