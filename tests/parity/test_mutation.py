"""Planted faults are caught, and only a difference counts as a catch."""

import pytest

from specloom.parity.fuzz.fuzzing import Fuzzer
from specloom.parity.fuzz.trial import NOISY, Inconclusive, KeptTrials, Trial
from specloom.parity.mutate.mutation import run_mutants
from specloom.parity.mutate.programs import program_of
from specloom.registry.factory import build
from specloom.registry.language.editing import edited
from specloom.registry.spec import Spec, load_spec
from support.specs import relative


def test_planted_faults_are_caught():
    report = run_mutants(Fuzzer.of("qwen3", backend="reference"), examples=20, seed=0)
    assert report.survived == []
    assert report.caught.keys() == {"swap", "option", "number", "bias", "default", "placement", "window"}
    assert sum(report.caught.values()) >= 0.95 * report.valid
    assert report.invalid > 0


def test_a_fuzzer_that_sees_nothing_catches_no_mutant(monkeypatch):
    monkeypatch.setattr(Trial, "check", lambda *_: None)
    report = run_mutants(Fuzzer.of("gpt_neox_japanese"), examples=1, seed=0)
    assert not report.passed and report.caught.keys() == {"default"}
    assert any("swapped" in mutant for mutant in report.survived)
    assert not any("swapped" in mutant for mutant in report.equivalent)


def test_a_run_that_proves_too_little_is_no_catch(monkeypatch):
    def set_aside(*_):
        raise Inconclusive(NOISY)

    monkeypatch.setattr(KeptTrials, "run_case", set_aside)
    report = run_mutants(Fuzzer.of("gpt_neox_japanese", backend="reference"), examples=1, seed=0)
    assert report.caught.keys() == {"default"} and report.survived


def test_a_formula_is_the_same_only_with_the_same_options():
    def program(endpoint):
        spec = load_spec("xglm")
        changed = Spec.of(spec.path, edited(spec.tree, ("embedding", "sinusoidal_positions", "endpoint"), endpoint))
        return program_of(
            build(changed, {"vocab_size": 9, "d_model": 8, "num_layers": 1, "attention_heads": 2, "ffn_dim": 8})
        )

    assert program(True) == program(True) != program(False)


@pytest.mark.parametrize(
    ("model_type", "fault", "examples"),
    [
        ("lfm2", "head: {tied: not $tie_embedding}", 2),  # a key whose type the reference does not declare
        ("mimo_v2_flash", "layer:\n  mixer:\n    rope: {partial: false}", 100),
        ("mpt", "layer:\n  mixer:\n    scores: {alibi: {bfloat16: true}}", 100),
    ],
    ids=["undeclared flag", "rotary share by kind of layer", "rounded slopes"],
)
def test_a_fault_that_few_configs_show_is_caught(tmp_path, model_type, fault, examples):
    fuzzer = Fuzzer.of(relative(tmp_path, model_type, fault), backend="reference")
    fuzzer.run(examples, 0, explain=False)
    assert fuzzer.failing
