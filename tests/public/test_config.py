"""`model.config`, and the configs that `from_config` takes."""

import copy
import json
import shutil

import pytest

import specloom
from support import tiny


def test_it_has_the_checkpoints_keys_and_the_overrides(llama_folder):
    stored = json.loads((llama_folder / "config.json").read_text())
    config = specloom.load(llama_folder, config_overrides={"rms_norm_eps": 0.25}).config
    assert config.rms_norm_eps == config["rms_norm_eps"] == 0.25
    assert config.model_type == "llama"
    assert config.hidden_size == stored["hidden_size"]
    assert stored.keys() <= config.keys()
    with pytest.raises(AttributeError, match="no key 'hidden_sise'"):
        _ = config.hidden_sise


def test_it_has_the_specs_defaults():
    given = tiny.config()
    del given["rms_norm_eps"]
    assert specloom.from_config(given).config.rms_norm_eps == 1e-6


def test_it_cannot_be_changed():
    config = specloom.from_config(tiny.config("qwen3_5_text")).config
    before = copy.deepcopy(config).to_dict()
    with pytest.raises(AttributeError, match="config_overrides"):
        config.hidden_size = 1
    with pytest.raises(TypeError):
        config["hidden_size"] = 1
    config.layer_types.clear()
    config.to_dict().clear()
    assert config.to_dict() == before
    assert config.layer_types


@pytest.mark.parametrize("model_type", tiny.FAMILIES)
def test_it_builds_the_same_model_again(model_type):
    first = specloom.from_config(tiny.config(model_type), "cpu")
    again = specloom.from_config(first.config, "cpu")
    assert again.config == first.config
    assert again([tiny.tokens(5)]).logits.equal(first([tiny.tokens(5)]).logits)


def test_from_config_takes_a_hub_id_and_fetches_no_weights(hub, llama_folder, llama):
    shutil.copytree(llama_folder, hub.folder, dirs_exist_ok=True)
    model = specloom.from_config("org/model", revision="main")
    assert model.num_parameters == llama.num_parameters
    assert "config.json" in hub.downloads
    assert "model.safetensors" not in hub.downloads
