"""GGUF models on the hub, with a loopback server standing in for it."""

import json

import pytest
from huggingface_hub import constants

import specloom
from support import gguf_files, tiny


def assert_loads(source, reference):
    tiny.assert_same(tiny.logits(specloom.load(source, device="cpu"), [1, 2, 3]), tiny.logits(reference, [1, 2, 3]))


def test_a_tag_picks_the_files_and_they_load_again_offline(hub, llama_reference, monkeypatch, refused):
    (hub.folder / "F32").mkdir()
    gguf_files.saved(hub.folder / "F32" / "m[1]-F32.gguf", llama_reference, split_max_tensors=12)
    (hub.folder / "m-Q4_K_M.gguf").write_bytes(b"another")
    (hub.folder / "config.json").write_text("{}")
    assert "The choices are F32, Q4_K_M." in refused("generate", "org/model-GGUF", "Hi")
    assert_loads("org/model-GGUF:f32", llama_reference)
    assert sorted(hub.downloads) == [f"F32/m[1]-F32-0000{part}-of-00002.gguf" for part in (1, 2)]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_loads("org/model-GGUF:F32", llama_reference)
    assert "cannot be fetched" in refused("generate", "org/other:F32", "Hi")


def test_a_repository_with_one_model_needs_no_tag(hub, llama_reference, refused):
    gguf_files.saved(hub.folder / "m.gguf", llama_reference)
    assert_loads("org/model", llama_reference)
    assert "nor a model on the hub" in refused("generate", "org/absent:Q4_K_M", "Hi")


@pytest.mark.parametrize("ranges", [True, False])
def test_checks_and_refusals_need_only_the_header(hub, cli, refused, ranges):
    rope = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 500.0}
    theirs, hub.ranges = gguf_files.reference("llama", rope_parameters=rope), ranges
    size = gguf_files.saved(hub.folder / "m-A.gguf", theirs).stat().st_size
    gguf_files.saved(hub.folder / "m-B.gguf", theirs, {".block_count": 3})
    assert "lacks blk.2." in refused("generate", "org/model:B", "Hi")
    assert json.loads(cli("check", "org/model:A", "--json").out)["download_bytes"] == size
    assert hub.downloads == []
    assert_loads("org/model:A", theirs)  # its frequencies were read by a range
