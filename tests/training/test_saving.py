"""Checkpoints that the module writes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import specloom
from support import tiny

IDS = tiny.tokens(9)


def changed(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(1.1)
    return model


@pytest.mark.parametrize(("model_type", "shard"), [("qwen3_moe", "50GB"), ("llama", 30_000)])
def test_both_libraries_open_it(tmp_path, model_type, shard):
    tiny.saved(tmp_path / "base", model_type, tie_word_embeddings=True)
    model = changed(specloom.module(tmp_path / "base"))
    model.resize_token_embeddings(270, mean_resizing=False)
    model.config.eos_token_id = 7
    model.save_pretrained(tmp_path / "out", max_shard_size=shard)
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "out", output_loading_info=True, experts_implementation="eager"
    )
    assert not any(report.values()) and theirs.config.eos_token_id == 7
    assert theirs.lm_head.weight is theirs.get_input_embeddings().weight and not list(tmp_path.glob("out/*.yaml"))
    for other in (theirs, specloom.load(tmp_path / "out"), specloom.module(tmp_path / "out")):
        tiny.assert_same(tiny.logits(other, [*IDS, 269]), tiny.logits(model, [*IDS, 269]))


def test_a_saved_file_can_be_loaded_as_a_state_dict(tmp_path):
    model = specloom.module(tiny.config("qwen3_moe"))
    model.save_pretrained(tmp_path)
    saved = load_file(tmp_path / "model.safetensors")
    assert "model.layers.0.mlp.experts.3.up_proj.weight" in saved
    other = specloom.module(tiny.config("qwen3_moe"), seed=1)
    other.load_state_dict(saved)
    assert torch.equal(tiny.logits(other, IDS), tiny.logits(model, IDS))


def test_what_the_module_does_not_hold_is_kept(tmp_path):
    tiny.saved(tmp_path, "qwen3_5_text")
    tiny.edit_tensors(tmp_path, lambda tensors: tensors.update({"mtp.fc.weight": torch.arange(6.0).view(2, 3)}))
    model = specloom.module(tmp_path)
    for _ in range(2):
        model.save_pretrained(tmp_path)
        assert load_file(tmp_path / "model.safetensors")["mtp.fc.weight"].tolist() == [[0, 1, 2], [3, 4, 5]]


@pytest.mark.parametrize("shards", [("50GB", "50GB"), (60_000, 60_000), ("50GB", 60_000), (60_000, "50GB")])
def test_an_interrupted_save_leaves_the_earlier_checkpoint(tmp_path, monkeypatch, shards):
    specloom.module(tiny.config()).save_pretrained(tmp_path, max_shard_size=shards[0])
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    model = specloom.module(tiny.config(hidden_size=48))
    rename = os.replace
    for allowed in range(20):
        left = iter(range(allowed))

        def interrupted(source, target, left=left):
            if next(left, None) is None:
                raise KeyboardInterrupt
            rename(source, target)

        monkeypatch.setattr(os, "replace", interrupted)
        try:
            model.save_pretrained(tmp_path, max_shard_size=shards[1])
            break
        except KeyboardInterrupt:
            assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before
    assert allowed >= 3
    tiny.assert_same(tiny.logits(specloom.module(tmp_path), IDS), tiny.logits(model, IDS))


def test_two_processes_train_as_one_does(tmp_path):
    script = Path(__file__).parents[1] / "support" / "two_trainers.py"
    tiny.saved(tmp_path / "base", "qwen3_5_moe_text")
    subprocess.run([sys.executable, "-P", script, tmp_path], check=True, timeout=600)
    model = specloom.module(tmp_path / "base")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(2):
        ids = torch.arange(step, 40 + step).view(2, 20)
        optimizer.zero_grad()
        model(ids, labels=ids).loss.backward()
        optimizer.step()
    for kind in ("ddp", "fsdp"):
        torch.testing.assert_close(specloom.module(tmp_path / kind).state_dict(), model.state_dict())
