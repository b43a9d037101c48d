"""A pass means that every branch was exercised, and that nothing was set aside in silence."""

import json
import os
import subprocess
import sys

import pytest

import specloom
from specloom.parity.fuzz import campaign, trial
from support.specs import relative

LOUD_CONV = "layer: {mixer: {cases: {conv: {branch_scale: 100.0}}}}\n"


def fuzz(folder, base, body, **options):
    return specloom.fuzz(relative(folder, base, body), **{"examples": 2, "backend": "reference"} | options)


@pytest.mark.parametrize(
    "condition",
    [
        "$num_hidden_layers == 5 and $layer == 4 and $attention_bias",
        "$hidden_act == tanh and $mlp_bias and not $attention_bias and $tie_word_embeddings",
        "$layer == 11",  # deeper than any random model
        "$vocab_size > 1000",
        "$rope_parameters.rope_type == llama3 and $mlp_bias",
        "$hidden_act == sigmoid",  # never drawn
    ],
)
@pytest.mark.parametrize(
    "form",
    [
        "layer:\n  ffn:\n    match: {}\n    cases: {{true: {{branch_scale: 2}}}}",
        "layer:\n  ffn:\n    branch_scale: 2 if {} else 1",
    ],
)
def test_two_examples_catch_a_fault_in_a_rare_branch(tmp_path, monkeypatch, form, condition):
    monkeypatch.setattr("specloom.parity.fuzz.fuzzing.shrink", lambda space, case, fails: case)
    assert fuzz(tmp_path, "llama", form.format(condition)).failure.part == "output"


@pytest.mark.parametrize(
    ("base", "body"),
    [
        ("lfm2", LOUD_CONV + "fuzz: {assume: {conv not in $layer_types: it is slow}}"),
        ("lfm2", LOUD_CONV + "fuzz: {values: {layer_types: [full_attention]}, always: [layer_types]}"),
        ("llama", "layer: {mixer: {window: 600}}"),  # longer than any random sequence
        ("mistral", "layer: {mixer: {window: $sliding_window and $sliding_window + 1}}"),
    ],
)
def test_a_fault_cannot_hide_from_the_draws(tmp_path, monkeypatch, base, body):
    monkeypatch.setattr("specloom.parity.fuzz.fuzzing.shrink", lambda space, case, fails: case)
    assert fuzz(tmp_path, base, body).failure.message.startswith("logits differ")


def test_the_report_counts_what_was_reached(tmp_path, cli):
    (report,) = json.loads(cli("fuzz", "lfm2", "--examples", 1, "--backend", "reference", "--json").out)["reports"]
    reached = report["reached"]
    assert report["passed"] and report["compared"] == 1 + report["steered"] > 1
    for name in ("layer.mixer[conv]", "layer.mixer block short_convolution", "layer.mixer[conv].bias on"):
        assert 2 <= reached[name] <= report["compared"]
    assert reached["layer.mixer[conv].bias on"] + reached["layer.mixer[conv].bias off"] == reached["layer.mixer[conv]"]


def test_what_cannot_be_reached_is_named_and_may_be_declared(tmp_path, caplog):
    body = "layer: {ffn: {match: $hidden_size < 0, cases: {true: {branch_scale: 2}}}}\n"
    report = fuzz(tmp_path, "llama", body)
    branch = report.unreached["layer.ffn[true]"]
    assert (branch.where, branch.declared) == (f"{tmp_path / 'mine.yaml'}:4", False)
    assert "hidden_size" in branch.reason and "not reached: layer.ffn[true]" in str(report)

    report = fuzz(tmp_path, "llama", body + "fuzz: {unreachable: {'layer.ffn[true]': no size is negative, ffn: x}}")
    report.assert_passed()
    assert "unreachable: layer.ffn[true]" in str(report)
    assert report.unreached["layer.ffn[true]"].reason == "no size is negative"
    assert 'mine.yaml:5: the spec has no branch "ffn"' in caplog.text


def test_a_declaration_does_not_excuse_a_branch_that_can_be_drawn(tmp_path):
    report = fuzz(tmp_path, "lfm2", LOUD_CONV + "fuzz: {unreachable: {'layer.mixer[conv]': nobody uses it}}")
    assert report.failure.message.startswith("logits differ")


def test_a_spec_may_close_its_own_branches(tmp_path):
    report = fuzz(tmp_path, "qwen3_moe", "config: {fixed: {norm_topk_prob: false}}")
    branch = report.unreached["layer.ffn[true].router.renormalize on"]
    assert branch.declared and "config.fixed" in branch.reason
    report = specloom.fuzz("flex_olmo", examples=1, backend="reference")
    assert report.unreached["layer.ffn block gated_mlp"].reason == "it lies within a branch that no config reaches"


def test_a_case_that_cannot_be_built_fails(tmp_path):
    report = fuzz(tmp_path, "lfm2", "layer: {mixer: {cases: {conv: {conv_taps: -$conv_L_cache}}}}")
    assert report.failure.message.startswith("no example exercised layer.mixer[conv]")
    assert "the reference runs it, but the spec cannot build it" in report.unreached["layer.mixer[conv]"].reason


def test_an_arm_that_cannot_be_built_fails(tmp_path):
    report = fuzz(tmp_path, "llama", "layer: {mixer: {window: -$hidden_size if $mlp_bias else null}}")
    assert report.failure.message.startswith("no example exercised layer.mixer.window if $mlp_bias")


@pytest.mark.parametrize(
    "rule",
    [
        "fuzz: {assume: {'$layer_types[$layer] != conv or $layer_types[99]': a reason}}",
        "fuzz: {assume: {'$hidden_size / 0 > 1': a reason}}",
        "config: {constraints: {'conv not in $layer_types or $layer_types[99]': a reason}}",
        "fuzz: {values: {conv_L_cache: [2, 3, 4, 5, 2, 3, 4, 5, $hidden_size // 0]}}",
    ],
)
def test_a_rule_that_has_no_value_is_an_error_with_its_line(tmp_path, cli, rule):
    spec = relative(tmp_path, "lfm2", rule)
    outcome = cli("fuzz", spec, "--examples", 2, "--backend", "reference")
    assert outcome.status == 2
    assert f"{spec}:4" in outcome.err and "cannot be evaluated" in outcome.err


@pytest.mark.parametrize("scale", [1.0, 100.0])
def test_rotary_settings_by_kind_leave_convolutions_in_the_run(tmp_path, scale):
    spec = tmp_path / "mine.yaml"
    spec.write_text(
        "spec_version: 1\nmodel_type: lfm2\nextends: [lfm2, parts/rope_by_kind]\n"
        "config: {constraints: {full_attention not in $layer_types: lfm2 has one rotary setting}}\n"
        f"layer: {{mixer: {{cases: {{conv: {{branch_scale: {scale}}}}}}}}}\n"
        "fuzz: {values: {layer_types: [conv]}, always: [layer_types]}\n"
    )
    report = specloom.fuzz(spec, examples=2, backend="reference")
    assert report.passed == (scale == 1), report
    assert report.reached["layer.mixer[conv]"] >= 2 if report.passed else report.failure.part == "output"


@pytest.mark.parametrize(
    ("reason", "passes"),
    [(trial.ROUTER_NEAR_TIE, False), (trial.NOISY, False), (trial.ARGMAX_TIE, False), (trial.CANNOT_RUN, True)],
)
def test_only_a_few_differences_are_put_down_to_rounding(monkeypatch, reason, passes):
    seen = []

    def every_other(spec, reference, case, allowed):
        seen.append(case)
        if len(seen) % 2:
            raise trial.Inconclusive(reason)

    monkeypatch.setattr(campaign, "run_case", every_other)
    report = specloom.fuzz("gpt2", examples=10)
    assert report.passed == passes and report.set_aside[reason] >= 10
    assert passes or "were put down to rounding" in report.failure.message


def test_fewer_examples_than_were_asked_for_is_no_pass(monkeypatch):
    seen = []

    def first_alone(spec, reference, case, allowed):
        seen.append(case)
        if len(seen) > 1:
            raise trial.Inconclusive(trial.CANNOT_RUN)

    monkeypatch.setattr(campaign, "run_case", first_alone)
    assert specloom.fuzz("gpt2", examples=2).failure.message.startswith("only 1 of 2 examples were compared")


def test_a_head_that_is_wrongly_tied_fails_though_loading_mends_it(tmp_path):
    assert "ties the head" in fuzz(tmp_path, "llama", "head: {tied: true}", examples=5).failure.message


def test_steering_is_the_same_in_every_process():
    command = [sys.executable, "-m", "specloom", "fuzz", "qwen3_moe", "--examples=1", "--backend=reference", "--json"]
    runs = [subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": seed}) for seed in "12"]
    assert runs[0] == runs[1]
