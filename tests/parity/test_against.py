"""Fuzzing other engines, and tiny checkpoints for their tests."""

import json
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import transformers
from safetensors.numpy import load_file as load_arrays
from safetensors.torch import load_file

from specloom.parity.against import folders
from specloom.parity.against.command import Command
from specloom.parity.against.engines import NoLogits, OtherEngine
from specloom.parity.against.search import Search
from specloom.parity.fuzz.fuzzing import Fuzzer
from support import tiny

EXAMPLE = Path(__file__).parents[2] / "examples/numpy_llama/engine.py"


class Port(OtherEngine):
    """The shipped example in this process, with its refusals, and with what `alter` does to its logits."""

    name = "a port"

    def __init__(self, alter):
        self._alter = alter
        self._forward = runpy.run_path(EXAMPLE)["forward"]

    def hints(self, model_type):
        return {"always": {"hidden_act": "silu"}}

    def logits(self, folder, tokens):
        config = json.loads((folder / "config.json").read_text())
        try:
            logits = self._forward(config, load_arrays(folder / "model.safetensors"), tokens)
        except SystemExit:
            raise NoLogits("is refused", "") from None
        return self._alter(config, torch.from_numpy(logits).float())


def search(alter, examples=3):
    return Search(Fuzzer.of("llama").space, Port(alter)).run(examples)


def faults(report):
    return [(found.verdict, found.keys) for found in report.findings if found.verdict != "is refused"]


def test_a_fault_is_shrunk_to_its_key_and_reproduced(cli, tmp_path):
    faulty = tmp_path / "faulty.py"
    faulty.write_text(EXAMPLE.read_text().replace("np.sqrt(head_dim)", "4"))  # right for the usual heads of 16
    command = shlex.join([sys.executable, str(faulty)])
    outcome = cli("fuzz", "llama", "--against", command, "--examples", 2, "--save", tmp_path / "found", "--json")
    (report,) = json.loads(outcome.out)["reports"]
    wrong = [found for found in report["findings"] if found["verdict"] != "is refused"]
    assert outcome.status == 1 and report["agreed"] == 2
    assert wrong and all(set(found["keys"]) < {"head_dim", "hidden_size", "num_attention_heads"} for found in wrong)

    folder = Path(wrong[0]["folder"])
    (folder / "logits.bin").unlink()
    subprocess.run([sys.executable, faulty, folder], check=True)
    expected = load_file(folder / "expected.safetensors")["logits"]
    assert tiny.distance(torch.from_numpy(np.fromfile(folder / "logits.bin", "<f4")).view_as(expected), expected) > 1e-3
    case = (folder / "case.json").read_text()
    again = cli("fuzz", "llama", "--against", command, "--replay", case, "--save", tmp_path / "again")
    assert again.status == 1 and wrong[0]["message"] in again.out


def test_an_engine_that_only_refuses_passes():
    report = search(lambda config, logits: logits)
    assert report.passed and report.findings and (report.agreed, report.rounded) == (3, 0)


def test_a_fault_that_needs_two_keys_names_both():
    def alter(config, logits):
        return logits * 1.1 if config["hidden_size"] != 64 and config["vocab_size"] != 48 else logits

    ((verdict, keys),) = faults(search(alter))
    assert verdict == "differs" and keys.keys() == {"hidden_size", "vocab_size"}


@pytest.mark.parametrize("verdict", ["crashes", "hangs"])
def test_the_run_goes_on_after_a_crash_or_a_hang(verdict):
    def alter(config, logits):
        if config["vocab_size"] != 48:
            raise NoLogits(verdict, "")
        return logits

    report = search(alter)
    ((found, keys),) = faults(report)
    assert (found, list(keys)) == (verdict, ["vocab_size"]) and report.agreed == 3 and not report.passed
    assert f'"vocab_size": {keys["vocab_size"]}' in str(report)


def test_an_engine_that_assumes_a_switch_is_found_out():
    report = search(lambda config, logits: logits if config["tie_word_embeddings"] else -logits, examples=1)
    assert faults(report) == [("differs", {"tie_word_embeddings": "left out"})]


def test_lower_precision_is_told_from_a_small_fault():
    report = search(lambda config, logits: logits.half().float(), examples=1)
    assert report.passed and report.rounded == 1
    for alter in (lambda config, logits: logits * 1.015, lambda config, logits: logits * torch.nan):
        report = Search(Fuzzer.of("llama").space, Port(alter)).run(1, tries=1)
        assert faults(report) == [("differs", {})] and not report.passed


@pytest.mark.parametrize(
    ("script", "verdict", "message"),
    [
        ("echo no biases; exit 3", "is refused", "no biases"),
        ("echo Error: oops >&2; echo bye; exit 1", "crashes", "exit status 1: Error: oops"),
        ("kill -SEGV $$", "crashes", "signal 11"),
        ("true", "crashes", "logits.bin has 0 bytes"),
        ('printf 123456 > "$0/logits.bin"', "crashes", "6 bytes, which are not 2 rows"),
    ],
)
def test_how_a_command_fails(tmp_path, script, verdict, message):
    with pytest.raises(NoLogits, match=message) as raised:
        Command(shlex.join(["sh", "-c", script])).logits(tmp_path, [1, 2])
    assert raised.value.verdict == verdict


def test_a_command_that_hangs_is_ended_with_its_children(tmp_path):
    script = 'sleep 600 & echo $! > "$0/child"; wait'
    with pytest.raises(NoLogits, match="no result in 1 seconds"):
        Command(shlex.join(["sh", "-c", script]), seconds=1).logits(tmp_path, [1])
    try:
        assert psutil.Process(int((tmp_path / "child").read_text())).status() != psutil.STATUS_SLEEPING
    except psutil.NoSuchProcess:
        return


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["fuzz", "llama", "--against", "no-such-engine --flag"], "starts with no program"),
        (["fuzz", "llama", "--against", ""], "starts with no program"),
        (["fuzz", "llama", "--against", "sh 'open"], "cannot be split"),
        (["fuzz", "llama", "--against", "sh", "--mutate"], "takes none of"),
        (["fuzz", "llama", "--against", "sh", "--converter", "."], "only with --against llama.cpp"),
        (["fuzz", "llama", "--against", "sh", "--timeout", "nan"], "--timeout"),
        (["fuzz", "llama", "--timeout", "5"], "only with --against"),
        (["tiny", "lama", "-o", "new"], "llama"),
        (["tiny", "llama", "-o", "new", "--set", "hiden_size=8"], "hidden_size"),
        (["tiny", "llama", "-o", "new", "--set", "hidden_act=nothing"], "hidden_act"),
        (["tiny", "llama", "-o", "."], "already exists"),
        (["tiny", "llama", "-o", "kept/new"], "cannot be written"),
    ],
)
def test_bad_input(refused, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    Path("kept").write_text("mine")
    assert message in refused(*arguments)
    assert [path.name for path in tmp_path.iterdir()] == ["kept"]


@pytest.mark.parametrize("model_type", ["gemma2", "qwen3_next"])
def test_tiny_has_transformers_values_after_every_layer(cli, tmp_path, model_type):
    assert cli("tiny", model_type, "-o", tmp_path / "tiny", "--set", "rms_norm_eps=0.02").status == 0
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tiny", **options)
    expected = load_file(tmp_path / "tiny/expected.safetensors")
    tokens = json.loads((tmp_path / "tiny/input.json").read_text())
    assert model.config.rms_norm_eps == 0.02 and len(set(model.config.layer_types)) == 2
    assert expected["input_ids"].tolist() == tokens
    theirs = {}
    modules = {f"layers.{index}": layer for index, layer in enumerate(model.model.layers)}
    for name, module in (modules | {"embedding": model.model.embed_tokens, "final_norm": model.model.norm}).items():
        module.register_forward_hook(lambda _, __, output, name=name: theirs.update({name: output[0]}))
    with torch.no_grad():
        theirs["logits"] = tiny.logits(model, tokens)
    assert len(theirs) == model.config.num_hidden_layers + 3
    for name, values in theirs.items():
        tiny.assert_same(expected[name], values)


def test_tiny_follows_its_seed_and_leaves_nothing_if_interrupted(tmp_path, monkeypatch):
    space = Fuzzer.of("llama").space
    monkeypatch.setattr(folders, "CANDIDATES", 1)
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        folders.write_tiny(space, tmp_path / name, seed, {})
    a, b, c = ((tmp_path / name / "model.safetensors").read_bytes() for name in "abc")
    assert a == b != c

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(folders, "save_file", interrupt)
    with pytest.raises(KeyboardInterrupt):
        folders.write_tiny(space, tmp_path / "d", 0, {})
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b", "c"]
