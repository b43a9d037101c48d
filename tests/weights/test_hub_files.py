"""A hub model has the files that transformers would use, with a connection and without."""

import json
import re
import shutil
from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformers
from huggingface_hub import constants

import specloom
from specloom.tools.convert.conversion import convert
from support import tiny
from support.hub import COMMIT

IDS = tiny.tokens(5)


@pytest.fixture
def repository(hub, llama_folder):
    return shutil.copytree(llama_folder, hub.folder, dirs_exist_ok=True)


@pytest.fixture
def sharded(repository, llama_reference):
    (repository / "model.safetensors").unlink()
    llama_reference.save_pretrained(repository, max_shard_size="60KB")
    return repository


def assert_loads(source, reference, **options):
    model = specloom.load(source, device="cpu", **options)
    tiny.assert_same(tiny.logits(model, IDS), tiny.logits(reference.requires_grad_(False), IDS))
    return model


@pytest.mark.parametrize("revision", [None, COMMIT])
def test_what_transformers_cached_loads_offline(sharded, monkeypatch, caplog, revision):
    (sharded / "trainer_state.json").write_text("{}")
    theirs = transformers.AutoModelForCausalLM.from_pretrained("org/model", cache_dir=constants.HF_HUB_CACHE)
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        assert assert_loads("org/model", theirs, revision=revision).tokenizer is None
        assert "its cache lacks chat_template.jinja, tokenizer.json" in caplog.text
    transformers.AutoTokenizer.from_pretrained("org/model", cache_dir=constants.HF_HUB_CACHE)
    caplog.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert assert_loads("org/model", theirs, revision=revision).tokenizer.chat_template == tiny.TEMPLATE
    assert "lacks" not in caplog.text


@pytest.mark.parametrize("name", ["hf_quant_config.json", "specloom.yaml"])
def test_offline_a_file_that_says_what_the_weights_mean_must_be_cached(repository, monkeypatch, refused, name):
    (repository / name).write_text("{}")
    huggingface_hub.snapshot_download("org/model", ignore_patterns=[name])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert f"its cache lacks {name}" in refused("generate", "org/model", "Hi")


def test_a_mirror_whose_summary_names_another_commit(repository, hub, llama_reference):
    hub.summary_commit = "f" * 40
    huggingface_hub.hf_hub_download("org/model", "tokenizer.json")
    assert assert_loads("org/model", llama_reference).tokenizer.chat_template == tiny.TEMPLATE


def test_offline_a_cache_with_no_list_of_files_says_what_it_may_lack(repository, llama_reference, monkeypatch, caplog):
    for name in ("config.json", "tokenizer.json", "model.safetensors"):
        huggingface_hub.hf_hub_download("org/model", name)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_loads("org/model", llama_reference)
    assert "lacks tokenizer_config.json and generation_config.json of org/model" in caplog.text


def test_every_file_of_a_tokenizer_is_fetched_and_converted(repository, hub, tmp_path):
    (repository / "additional_chat_templates").mkdir()
    (repository / "onnx").mkdir()
    (repository / "onnx" / "tokenizer.json").write_text("another")
    files = dict.fromkeys(["tekken.json", "emoji.json", "processor_config.json"], "{}")
    files |= dict.fromkeys(["tokenizer.model", "tokenizer.model.v3", "qwen.tiktoken", "merges.txt", "LICENSE"], "text")
    files["chat_template.json"] = json.dumps({"chat_template": tiny.TEMPLATE})
    files["additional_chat_templates/tool_use.jinja"] = "with tools"
    for name, text in files.items():
        (repository / name).write_text(text)
    tiny.edit_json(repository / "generation_config.json", eos_token_id=[5, 6])
    assert specloom.load("org/model").tokenizer.chat_template["tool_use"] == "with tools"
    convert("org/model", tmp_path / "out")
    assert {name: (tmp_path / "out" / name).read_text() for name in files} == files
    assert json.loads((tmp_path / "out" / "generation_config.json").read_text())["eos_token_id"] == [5, 6]
    assert "onnx/tokenizer.json" not in hub.downloads


def test_so_is_each_file_that_any_of_transformers_tokenizers_names(repository, tmp_path):
    sources = (path.read_text() for path in Path(transformers.__file__).parent.rglob("tokenization_*.py"))
    tables = "".join(table for text in sources for table in re.findall(r"(?m)^VOCAB_FILES_NAMES = \{[^}]*", text))
    names = set(re.findall(r'"([\w-]+\.[\w.]+)"', tables))
    assert {"spiece.model", "merges.txt"} < names
    for name in names - {"tokenizer.json", "tokenizer_config.json"}:
        (repository / name).write_text("{}")
    convert("org/model", tmp_path / "out")
    assert not names - {path.name for path in (tmp_path / "out").iterdir()}


def test_a_conversion_keeps_the_file_that_a_checkpoints_own_tokenizer_reads(llama_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    (llama_folder / "pieces.txt").write_text("a b")
    (llama_folder / "own.py").write_text(
        "import transformers\n"
        "class Own(transformers.TokenizersBackend):\n"
        "    vocab_files_names = {'tokenizer_file': 'tokenizer.json', 'pieces_file': 'pieces.txt'}\n"
    )
    auto_map = {"AutoTokenizer": [None, "own.Own"]}
    tiny.edit_json(llama_folder / "tokenizer_config.json", tokenizer_class="Own", auto_map=auto_map)
    convert(llama_folder, tmp_path / "out", trust_remote_code=True)
    assert (tmp_path / "out" / "pieces.txt").read_text() == "a b"


def test_the_config_that_the_config_names(repository, tmp_path, refused):
    names = ["config.4.0.0.json", "config.999.json"]
    tiny.edit_json(repository / "config.json", configuration_files=names)
    assert "names config.4.0.0.json, which is missing" in refused("generate", repository, "Hi")
    for name, eps in zip(names, (0.5, 2.0), strict=True):
        tiny.edit_json(shutil.copy(repository / "config.json", repository / name), rms_norm_eps=eps)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(repository)
    assert theirs.config.rms_norm_eps == 0.5
    convert("org/model", tmp_path / "out")
    for source in (repository, "org/model", tmp_path / "out"):
        assert_loads(source, theirs)
    for wrong in (3, [3], ["config.new.json"]):
        tiny.edit_json(repository / "config.json", configuration_files=wrong)
        assert "must list names like" in refused("generate", repository, "Hi")


@pytest.mark.parametrize("stale", ["index alone", "index and shards", "pickle"])
def test_a_lone_safetensors_file_comes_before_what_lies_beside_it(repository, hub, llama_reference, tmp_path, stale):
    other = tiny.reference()
    other.lm_head.weight.neg_()
    if stale == "pickle":
        torch.save(other.state_dict(), repository / "pytorch_model.bin")
        huggingface_hub.hf_hub_download("org/model", "pytorch_model.bin")
    else:
        other.save_pretrained(tmp_path / "old", max_shard_size="60KB")
        for path in (tmp_path / "old").glob("*.index.json" if stale == "index alone" else "model*"):
            shutil.copy(path, repository)
    convert("org/model", tmp_path / "out")
    for source in (repository, "org/model", tmp_path / "out"):
        assert_loads(source, llama_reference)
    assert not [name for name in hub.downloads if name.startswith("model-")]


@pytest.mark.parametrize("name", ["tuned.safetensors", "runs/tuned[2].safetensors", "tuned.safetensors.index.json"])
def test_the_weights_that_the_config_names(repository, tmp_path, name):
    tuned = tiny.reference()
    tuned.lm_head.weight.neg_()
    tuned.save_pretrained(tmp_path / "tuned", max_shard_size="60KB" if name.endswith(".json") else "1GB")
    (repository / "runs").mkdir()
    for path in (tmp_path / "tuned").glob("model*"):
        shutil.copy(path, repository / (path.name if path.name.startswith("model-") else name))
    tiny.edit_json(repository / "config.json", transformers_weights=name)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(repository)
    assert torch.equal(theirs.lm_head.weight, tuned.lm_head.weight)
    convert("org/model", tmp_path / "out")
    for source in (repository, "org/model", tmp_path / "out"):
        assert_loads(source, theirs)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("absent.safetensors", "is missing"),
        ("../a.safetensors", "lies outside"),
        ("a.bin", "is neither"),
        (3, "is nei"),
    ],
)
def test_named_weights_that_cannot_be_used(repository, refused, name, words):
    tiny.edit_json(repository / "config.json", transformers_weights=name)
    for source in (repository, "org/model"):
        assert f"transformers_weights in config.json names {name!r}, which {words}" in refused("generate", source, "Hi")
