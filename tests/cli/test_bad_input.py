"""Bad input ends with status 2 and a message that names the cause, before any weight is read."""

import io
import json
import os
import socket
import subprocess
import sys

import pytest
import torch

from specloom.engine.load import memory as budget
from support import tiny

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 269060552\n"
UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def refusal(refused, llama_folder):
    return lambda *options, prompt="Hi": refused("generate", llama_folder, prompt, *options)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "lama"}, ['"lama"', 'Did you mean "llama"', "--spec", "SPECLOOM_SPECS"]),
        ({"model_type": 7}, ["model_type must be text"]),
        ({"model_type": None}, ["has no model_type"]),
        ({"num_key_value_heads": 4}, ["num_key_value_heads = 4", "do not divide"]),
        ({"num_attention_heads": 15}, ["num_attention_heads = 15", "divide"]),
        ({"num_attention_heads": 0}, ["num_attention_heads = 0"]),
        ({"hidden_size": "36"}, ["hidden_size", "without quotes"]),
        ({"hidden_size": None}, ["hidden_size = null"]),
        ({"hidden_size": 36.5}, ["hidden_size = 36.5"]),
        ({"vocab_size": -1}, ["vocab_size = -1"]),
        ({"num_hidden_layers": 10**9}, ["num_hidden_layers", "4,096"]),
        ({"rms_norm_eps": float("nan")}, ["rms_norm_eps = NaN"]),
        ({"hidden_act": "swoosh"}, ['hidden_act = "swoosh"', "not implemented"]),
        ({"rope_scaling": {"rope_type": "spiral", "factor": 2}}, ["spiral", "not implemented"]),
        ({"rope_parameters": {"rope_type": "spiral"}}, ["spiral", "not implemented"]),
        ({"rope_scaling": {"rope_type": "linear"}}, ["rope_scaling", "factor"]),
        ({"rope_scaling": "yarn"}, ["rope_scaling"]),
        ({"quantization_config": {"quant_method": "hqq"}}, ["quantised (hqq)"]),
        ({"quantization_config": {"quant_method": "awq"}}, ["is of type F32", "quantised (AWQ int4)"]),
        ({"quantization": {"bits": 4, "group_size": 64}}, ["is of type F32", "quantised (MLX int4)"]),
        ({"quantization_config": {"load_in_8bit": True}}, ["is of type F32", "quantised (bitsandbytes int8)"]),
        ({"is_causal": False}, ["is_causal = false"]),
        ({"intermediate_size": 60}, [" is [52, 36]", "intermediate_size = 60", "needs [60, 36]"]),
        ({"num_hidden_layers": 3}, ["lacks model.layers.2."]),
        ({"num_hidden_layers": 1}, ["model.layers.1."]),
        ({"vocab_size": 2**31 - 1, "hidden_size": 6 * 2**20}, ["too large for this machine's memory", "TiB"]),
    ],
    ids=str,
)
def test_config_values(refusal, llama_folder, changes, words):
    tiny.edit_json(llama_folder / "config.json", **changes)
    message = refusal()
    assert [word for word in words if word not in message] == [], message


@pytest.mark.parametrize("key", ["vocab_size", "hidden_size", "num_hidden_layers", "intermediate_size"])
def test_config_lacks_a_key(refusal, llama_folder, key):
    tiny.write_json(llama_folder / "config.json", {k: v for k, v in tiny.config().items() if k != key})
    assert f"config.json lacks {key}" in refusal()


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("config.json", b"", "config.json:1:1: this is not JSON: the file is empty"),
        ("config.json", b'{"a": 1,\n}', "trailing comma"),
        ("config.json", b'{"a": 1 // one\n}', "no comments"),
        ("config.json", b"```json\n{}\n```", "Markdown fence"),
        ("config.json", b'{\n"a": 1\n"b": 2}', "config.json:3:1: this is not JSON"),
        ("config.json", b"[1]", "must hold a JSON object"),
        ("config.json", b'{"a": 1, "a": 2}', '"a" is given twice'),
        ("config.json", b'{"a": "caf\xe9"}', "not UTF-8"),
        ("config.json", b"[" * 100_000, "nested deeper"),
        ("config.json", POINTER.encode(), "Git LFS pointer"),
        ("generation_config.json", b"{", "generation_config.json:1:2"),
        ("generation_config.json", b'{"top_p": 7}', "generation_config.json: top_p"),
        ("generation_config.json", b'{"eos_token_id": "<end>"}', "eos_token_id"),
        ("hf_quant_config.json", b'{"quantization": {"quant_algo": "NVFP4"}}', "quantised (ModelOpt NVFP4)"),
        ("tokenizer.json", b"{}", "the tokenizer of"),
        ("tokenizer.json", b"{", "tokenizer.json:1:2"),
        ("tokenizer.json", POINTER.encode(), "tokenizer.json is a Git LFS pointer"),
        ("model.safetensors", POINTER.encode(), "git lfs pull"),
        ("model.safetensors", b"", "truncated"),
        ("model.safetensors", b"<!DOCTYPE html><html>Not found</html>", "not a safetensors file"),
        ("model.safetensors", b"\x03\0\0\0\0\0\0\0{x}", "header is not JSON"),
        ("model.safetensors", b'\x07\0\0\0\0\0\0\0{"a":1}', "entry for a"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_damaged_files(refusal, llama_folder, name, content, words):
    (llama_folder / name).write_bytes(content)
    assert words in refusal()


@pytest.mark.parametrize(
    ("name", "words"),
    [("config.json", "no config.json"), ("model.safetensors", "no weights"), ("tokenizer.json", "no tokenizer")],
)
def test_missing_files(refusal, llama_folder, name, words):
    (llama_folder / name).unlink()
    assert words in refusal()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda t: t.pop(UP), f"lacks {UP}"),
        (lambda t: t.pop("lm_head.weight"), "lacks lm_head.weight"),
        (lambda t: t.update({"model.stray.weight": torch.ones(2)}), "model.stray.weight"),
        (lambda t: t.update({UP.replace("weight", "bias"): torch.ones(52)}), "up_proj.bias"),
        (lambda t: t.update({UP: t[UP].T.contiguous()}), f"{UP} is [36, 52]"),
        (lambda t: t.update({UP: t[UP].to(torch.int8)}), f"{UP} is of type I8"),
    ],
)
def test_tensors_that_do_not_fit(refusal, llama_folder, change, words):
    tiny.edit_tensors(llama_folder, change)
    assert words in refusal()


@pytest.mark.parametrize("kept", [4, 100, -1000, -1])
def test_truncated_weights(refusal, llama_folder, kept):
    path = llama_folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:kept])
    assert "model.safetensors is truncated" in refusal()


def test_damaged_shards(refusal, llama_folder, llama_reference):
    (llama_folder / "model.safetensors").unlink()
    llama_reference.save_pretrained(llama_folder, max_shard_size="60KB")
    shard = sorted(llama_folder.glob("model-*"))[1]
    shard.write_bytes(shard.read_bytes()[:-8])
    assert f"{shard.name} is truncated" in refusal()
    shard.unlink()
    assert f"shards that its index lists, first {shard.name}" in refusal()
    index = llama_folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {UP: "../elsewhere.safetensors"}}))
    assert "not a file of its own folder" in refusal()
    index.unlink()
    assert "has shards but no model.safetensors.index.json" in refusal()


def test_too_little_memory(refusal, monkeypatch):
    monkeypatch.setattr(budget, "available_memory", lambda device: 150_000)
    message = refusal()
    assert "too large" in message and "146.5 KiB free" in message and "--dtype bfloat16" in message


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--dtype", "bflaot16"], 'Did you mean "bfloat16"'),
        (["--device", "tpu"], "device must be"),
        (["--device", "cuda:99"], "no device cuda:99"),
        (["--backend", "fast"], "backend must be"),
        (["--temperature", "-1"], "temperature"),
        (["--temperature", "nan"], "temperature"),
        (["--top-p", "1.5"], "top_p"),
        (["--max-new-tokens", "-1"], "max_new_tokens"),
        (["--stop", ""], "stop"),
        (["--max-context", "201"], "allows 200"),
        (["--max-context", "5"], "the context is 5"),
        (["--max-batch-tokens", "0"], "max_batch_tokens"),
        (["--set", "hidden_size"], "KEY=VALUE"),
        (["--set", "hiden_size=3"], 'Did you mean "hidden_size"'),
        (["--set", "rope_scaling={yarn"], "not JSON"),
        (["--chat-template-kwargs", "[1]"], "chat_template_kwargs"),
        (["--spec", "absent.yaml"], "absent.yaml cannot be read"),
        (["--spec", "~nobody-at-all/a.yaml"], "a.yaml cannot be read"),
        (["--revision", "main"], "no revision"),
    ],
    ids=str,
)
def test_options(refusal, options, words):
    assert words in refusal(*options)


def test_prompts(refusal, monkeypatch):
    assert "the prompt is empty" in refusal(prompt="")
    assert "has 200 tokens, but the context is 200" in refusal("--raw", prompt="x" * 200)
    assert "not valid Unicode" in refusal(prompt="caf\udce9")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"caf\xe9"), "utf-8"))
    assert "standard input is not utf-8" in refusal(prompt="-")


def test_sources_that_are_not_folders(refused, llama_folder):
    assert "is a file" in refused("generate", llama_folder / "model.safetensors", "Hi")
    for name in (llama_folder / "absent", "~nobody-at-all/model", ""):
        assert "there is no folder" in refused("generate", name, "Hi")


def test_bench_past_the_context(refused, llama_folder):
    assert "the context is 200" in refused("bench", llama_folder)


def test_unreachable_hub(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # it never listens, so connections are refused
        environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}", "HF_HOME": str(tmp_path)}
        command = [sys.executable, "-m", "specloom", "generate", "some/model", "Hi"]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 2
    assert "some/model is not a folder, and cannot be fetched from the hub" in done.stderr
    assert "Traceback" not in done.stderr
