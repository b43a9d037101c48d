"""Fetching from the hub, with a folder standing in for it."""

import shutil
from fnmatch import fnmatch

import huggingface_hub
import pytest

import specloom
from support import tiny


@pytest.fixture
def fetched(llama_folder, tmp_path, monkeypatch):
    """The folder into which `org/model` is downloaded."""
    snapshot = tmp_path / "0123abcd"
    snapshot.mkdir()

    def download(name, revision, allow_patterns, ignore_patterns):
        assert (name, revision) in (("org/model", None), ("org/model", snapshot.name))
        for path in llama_folder.iterdir():
            if any(fnmatch(path.name, pattern) for pattern in allow_patterns):
                shutil.copy(path, snapshot)
        return str(snapshot)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return snapshot


@pytest.mark.parametrize("shard_size", ["1GB", "60KB"])
def test_only_what_is_needed_is_fetched(llama_folder, llama_reference, fetched, shard_size):
    (llama_folder / "model.safetensors").unlink()
    llama_reference.save_pretrained(llama_folder, max_shard_size=shard_size)
    unwanted = {"pytorch_model.bin", "consolidated.safetensors", "modeling.py"}
    for name in unwanted:
        (llama_folder / name).touch()
    model = specloom.load("org/model", device="cpu")
    tiny.assert_same(tiny.logits(model, [1, 2, 3]), tiny.logits(llama_reference, [1, 2, 3]))
    assert not unwanted & {path.name for path in fetched.iterdir()}


@pytest.mark.parametrize(
    ("changes", "words"), [({"model_type": "lama"}, "no spec"), ({"hidden_size": 6 * 2**28}, "too large")]
)
def test_a_refusal_comes_before_the_download(llama_folder, fetched, refused, changes, words):
    tiny.edit_json(llama_folder / "config.json", **changes)
    assert words in refused("generate", "org/model", "Hi")
    assert not (fetched / "model.safetensors").exists()
