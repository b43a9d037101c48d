import io
import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import specloom
from specloom.registry.discovery import SHIPPED
from support import tiny


def test_the_version_is_that_of_the_project(cli):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert specloom.__version__ == project["version"]
    assert "__version__" in dir(specloom)
    outcome = cli("--version")
    assert (outcome.status, outcome.out) == (0, f"specloom {project['version']}\n")


def test_generate_applies_the_template_unless_raw(cli, llama_folder, llama):
    chat = llama.generate([{"role": "user", "content": "Hi"}], 12).text
    raw = llama.generate("Hi", 12).text
    assert chat != raw
    outcome = cli("generate", llama_folder, "Hi", "--max-new-tokens", 12)
    assert (outcome.status, outcome.out) == (0, chat + "\n")
    assert outcome.err.startswith("12 tokens")
    assert cli("generate", llama_folder, "Hi", "--max-new-tokens", 12, "--raw").out == raw + "\n"


def test_generate_passes_sampling_options_and_reads_standard_input(cli, llama_folder, llama, monkeypatch):
    options = {"max_new_tokens": 20, "temperature": 0.9, "top_k": 40, "top_p": 0.9, "min_p": 0.05, "seed": 3}
    options |= {"repetition_penalty": 1.3, "presence_penalty": 0.2, "frequency_penalty": 0.1}
    monkeypatch.setattr(sys, "stdin", io.StringIO("\ufeffHi"))
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    assert cli("generate", llama_folder, "-", "--raw", *flags).out == llama.generate("Hi", **options).text + "\n"


def test_generate_stops_at_any_stop_string(cli, llama_folder, force):
    force(b"one, two. three")
    assert cli("generate", llama_folder, "Hi", "--stop", "three", "--stop", ".").out == "one, two\n"


def test_check_reports_without_reading_weights(cli, llama_folder, llama_reference):
    report = json.loads(cli("check", llama_folder, "--json", "--set", "max_position_embeddings=4096").out)
    assert report["parameters"] == llama_reference.num_parameters()
    assert report["tensors"] == {"used": len(llama_reference.state_dict()), "skipped": 0}
    assert (report["context"], report["bytes_per_token"]) == (4096, 2 * 2 * 3 * 16 * 4)
    assert "not checked" in cli("check", llama_folder / "config.json").out
    assert "valid spec for qwen3" in cli("check", "qwen3").out


def test_bench_reports_both_rates(cli, llama_folder):
    report = json.loads(cli("bench", llama_folder, "--input-len", 20, "--output-len", 3, "--repeats", 1, "--json").out)
    assert report["model_type"] == "llama"
    assert report["prefill_tokens_per_second"] > 0 and report["decode_tokens_per_second"] > 0


def test_list_warns_of_a_broken_spec_and_goes_on(cli, tmp_path, monkeypatch):
    shipped = specloom.architectures()
    assert {"llama", *tiny.FAMILIES} <= set(shipped) and shipped == sorted(shipped)
    (tmp_path / "broken.yaml").write_text("spec_version: [")
    monkeypatch.setenv("SPECLOOM_SPECS", str(tmp_path))
    outcome = cli("list")
    assert (outcome.status, outcome.out.split()) == (0, shipped)
    assert "broken.yaml" in outcome.err
    assert json.loads(cli("list", "--json").out) == shipped


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["-c", "import specloom; print(specloom.architectures())"], "copy99"),
        (["-m", "specloom", "--help"], "generate"),
        (["-m", "specloom", "generate", "--help"], "PROMPT"),
        (["-m", "specloom", "list"], "copy99"),
    ],
    ids=str,
)
def test_light_commands_import_nothing_heavy(tmp_path, arguments, words):
    text = (SHIPPED / "llama.yaml").read_text()
    for index in range(100):
        (tmp_path / f"{index}.yaml").write_text(text.replace("model_type: llama", f"model_type: copy{index}"))
    environment = os.environ | {"SPECLOOM_SPECS": str(tmp_path)}
    command = [sys.executable, "-X", "importtime", *arguments]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert words in done.stdout and "specloom" in imported
    assert not imported & {"torch", "transformers", "numpy", "huggingface_hub"}
