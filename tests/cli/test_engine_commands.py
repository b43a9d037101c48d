"""The engine's options and reports on the command line."""

import inspect
import json
import re

import pytest

import specloom
from specloom.cli.bench import _levels
from specloom.engine.execute.placement import in_units
from support import tiny


@pytest.mark.parametrize("command", ["generate", "bench", "check"])
def test_every_option_of_load_is_a_flag(cli, command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    names = inspect.signature(specloom.load).parameters.keys() - {"source", "config", "config_overrides"}
    out = cli(command, "--help").out.replace("--no-", "--")
    assert [name for name in names if f"--{name.replace('_', '-')}" not in out] == []


def test_generate_takes_biases_and_end_tokens(cli, llama_folder):
    flags = ["--raw", "--logit-bias", '{"97": 100, "98": 70}', "--stop-token-ids", 97, "--min-tokens", 2, "--json"]
    assert json.loads(cli("generate", llama_folder, "Hey", *flags).out)["token_ids"] == [98, 98, 97]


def test_generate_takes_the_engines_options_and_reports_log_probabilities(cli, llama_folder, llama):
    flags = ["--raw", "--max-new-tokens", 4, "--memory", "8MiB", "--speculate", 2, "--no-prefix-cache"]
    flags += ["--logprobs", 2, "--prompt-logprobs", 0]
    report, done = (
        json.loads(cli("generate", llama_folder, "Hey", *flags, "--json").out),
        llama.generate("Hey", 4, logprobs=2),
    )
    assert (report["text"], report["token_ids"], len(report["prompt_logprobs"])) == (done.text, done.token_ids, 3)
    assert report["logprobs"][0]["logprob"] == pytest.approx(done.logprobs[0].logprob, abs=1e-4)
    plain = cli("generate", llama_folder, "Hey", *flags)
    assert plain.err.startswith("'e' -") and plain.err.count("\n") == 2 + 4 + 1


def test_check_plans_the_memory_of_a_model_that_has_no_weights_yet(cli, tmp_path):
    tiny.write_json(tmp_path / "config.json", tiny.config("qwen3_5_text"))
    index = {"metadata": {"total_size": 3 * 2**20}, "weight_map": {"a": "model-00001-of-00001.safetensors"}}
    tiny.write_json(tmp_path / "model.safetensors.index.json", index)
    plan = json.loads(cli("check", tmp_path, "--max-context", 96, "--memory", "9MiB", "--json").out)
    token, state = 2 * 3 * 16 * 4, 4 * (4 * 10 * 14 + 4 * (2 * 20 + 56))
    assert (plan["bytes_per_token"], plan["bytes_per_sequence"]) == (token, state)
    assert (plan["bytes_at_context"], plan["download_bytes"], plan["memory"]) == (
        96 * token + state,
        3 * 2**20,
        9 * 2**20,
    )
    assert 0 < plan["workspace_bytes"] < plan["memory"] and plan["longest_sequence"] == 96
    assert json.loads(cli("check", tmp_path, "--kv-dtype", "int8", "--json").out)["bytes_per_token"] == 2 * 3 * (16 + 4)
    text = cli("check", tmp_path, "--memory", "9KiB").out
    assert all(word in text for word in ("download", "3.0 MiB", "workspace", "memory is 9.0 KiB, but"))


@pytest.mark.parametrize("model_type", ["llama", "qwen3_5_text"])
def test_check_separates_the_weights_from_what_is_reserved(cli, tmp_path, model_type):
    tiny.write_json(tmp_path / "config.json", tiny.config(model_type))
    small, large = (json.loads(cli("check", tmp_path, "--memory", size, "--json").out) for size in ("6MiB", "9MiB"))
    assert small["weight_bytes"] == large["weight_bytes"] == 4 * large["parameters"]
    assert 0 < small["kv_cache_bytes"] < large["kv_cache_bytes"]
    assert (large["state_bytes"] > 0) == (model_type != "llama")
    reserved = sum(large[f"{part}_bytes"] for part in ("kv_cache", "state", "workspace", "process"))
    assert 0.99 * large["memory"] < large["weight_bytes"] + reserved <= large["memory"]

    lines = cli("check", tmp_path, "--memory", "9MiB").out.splitlines()
    rows = dict(re.split(" {2,}", line.strip(), maxsplit=1) for line in lines)
    sizes = {"weights": large["weight_bytes"], "reserved": reserved, "KV cache": large["kv_cache_bytes"]}
    for label, size in sizes.items():
        assert rows[label].startswith(in_units(size))
    assert ("recurrent state" in rows) == (model_type != "llama")


def test_check_parity(cli, llama_folder, tmp_path):
    passed = cli("check", llama_folder, "--parity", "--json")
    assert passed.status == 0 and {"parity", "weight_bytes"} <= json.loads(passed.out).keys()
    spec = tmp_path / "wrong.yaml"
    spec.write_text("spec_version: 1\nmodel_type: wrong\nextends: llama\nlayer: {mixer: {rope: {layout: interleaved}}}")
    flags = ["--parity", "--spec", spec, "--reference", "transformers:LlamaForCausalLM"]
    assert cli("check", llama_folder, *flags).status == 1


def test_check_refuses_parity_where_it_would_mean_nothing(refused, llama_folder):
    assert "specloom fuzz" in refused("check", "llama", "--parity")
    assert "--set" in refused("check", llama_folder, "--parity", "--set", "rope_theta=5")
    assert "--parity" in refused("check", llama_folder, "--reference", llama_folder)


def test_bench_has_a_row_for_each_concurrency(cli, llama_folder):
    flags = ["--concurrency", "1,...,4", "--input-len", 20, "--output-len", 5, "--repeats", 1]
    levels = json.loads(cli("bench", llama_folder, *flags, "--json").out)["levels"]
    assert [level["concurrency"] for level in levels] == [1, 2, 4]
    for level in levels:
        assert level["total_tokens_per_second"] == pytest.approx(5 * level["output_tokens_per_second"])
        assert 0 < level["first_token_ms"] < level["request_ms"]
    assert [line.split()[0] for line in cli("bench", llama_folder, *flags).out.splitlines()[-3:]] == ["1", "2", "4"]


def test_an_ellipsis_doubles():
    assert _levels("1,2,...,256") == [2**n for n in range(9)]
    assert _levels("3, ..., 20, 7") == [3, 6, 12, 20, 7]


@pytest.mark.parametrize("levels", ["", "0", "1,,2", "x", "...,4", "1,...", "1.5", "99999"])
def test_bad_concurrency(refused, llama_folder, levels):
    assert "--concurrency takes" in refused("bench", llama_folder, "--concurrency", levels)
