"""What is fetched from the hub, with a loopback server standing in for it."""

import shutil

import pytest

import specloom
from support import tiny


@pytest.fixture
def repository(hub, llama_folder):
    return shutil.copytree(llama_folder, hub.folder, dirs_exist_ok=True)


@pytest.mark.parametrize("shard_size", ["1GB", "60KB"])
def test_only_what_is_needed_is_fetched(repository, llama_reference, hub, shard_size):
    (repository / "model.safetensors").unlink()
    llama_reference.save_pretrained(repository, max_shard_size=shard_size)
    unwanted = {"pytorch_model.bin", "consolidated.safetensors", "modeling.py"}
    for name in unwanted:
        (repository / name).write_text(name)
    model = specloom.load("org/model", device="cpu")
    tiny.assert_same(tiny.logits(model, [1, 2, 3]), tiny.logits(llama_reference, [1, 2, 3]))
    assert not unwanted & set(hub.downloads)


@pytest.mark.parametrize(
    ("changes", "words"), [({"model_type": "lama"}, "no spec"), ({"hidden_size": 6 * 2**28}, "too large")]
)
def test_a_refusal_comes_before_the_download(repository, hub, refused, changes, words):
    tiny.edit_json(repository / "config.json", **changes)
    assert words in refused("generate", "org/model", "Hi")
    assert "config.json" in hub.downloads
    assert "model.safetensors" not in hub.downloads
