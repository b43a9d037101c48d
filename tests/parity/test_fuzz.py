"""The fuzzer finds what is wrong with a spec, and says where."""

import json
import multiprocessing
import shlex
import sys

import pytest
import transformers

import specloom
from specloom.parity.fuzz import trial
from support import tiny
from support.specs import own_model, relative


def test_a_failure_is_minimal_and_located(tmp_path):
    spec = relative(tmp_path, "qwen3", "layer:\n  mixer:\n    rope: {layout: interleaved}")
    report = specloom.fuzz(spec, examples=20)
    failure = report.failure
    assert not report.passed
    assert (failure.layer, failure.part) == (0, "mixer")
    assert failure.config["num_hidden_layers"] == 1
    assert not failure.config.keys() & {"rope_parameters", "rope_scaling", "attention_bias", "use_cache"}
    assert failure.errors["embedding"] == 0 and failure.errors["layer 0"] > 2e-4
    assert f"{spec}:6: rope: {{layout: interleaved}}" in failure.spec_lines
    with pytest.raises(AssertionError, match="first divergence: layer 0, mixer"):
        report.assert_passed()


@pytest.mark.parametrize(
    ("body", "layer", "part"),
    [
        ("norm: {zero_centered: true}", 0, "mixer.norm"),
        ("layer: {ffn: {activation: tanh}}", 0, "ffn"),
        ("layer: {ffn: {branch_scale: 2}}", 0, "output"),
        ("layer: {ffn: {activation: tanh if $layer == 1 else $hidden_act}}", 1, "ffn"),
        ("embedding: {scale: 2}", None, "embedding"),
        ("final_norm: {eps: 0.5}", None, "final_norm"),
        ("head: {scale: 1.01}", None, "head"),
    ],
)
def test_each_part_is_told_apart(tmp_path, body, layer, part):
    failure = specloom.fuzz(relative(tmp_path, "llama", body), examples=20, backend="reference").failure
    assert (failure.layer, failure.part) == (layer, part)


def test_a_forgotten_field_is_named(tmp_path):
    failure = specloom.fuzz(relative(tmp_path, "mistral", "layer: {mixer: {window: null}}"), examples=60).failure
    assert failure.unread == ["sliding_window"]


def test_a_forgotten_field_may_be_refused_instead(tmp_path):
    spec = relative(tmp_path, "llama", "layer: {ffn: {bias: false}}\nconfig: {fixed: {mlp_bias: false}}")
    report = specloom.fuzz(spec, examples=15)
    report.assert_passed()
    fields = report.fields
    assert (fields["mlp_bias"], fields["attention_bias"], fields["attention_dropout"]) == (
        "refused",
        "exercised",
        "inert",
    )


def test_an_invisible_default_is_compared_as_a_value(tmp_path):
    spec = relative(tmp_path, "llama", "config: {defaults: {rms_norm_eps: 1e-5}}")
    failure = specloom.fuzz(spec, examples=1).failure
    assert failure.message == "rms_norm_eps defaults to 1e-06 in the reference, but to 1e-05 in the spec"
    assert failure.spec_lines[0].startswith(f"{spec}:4:")


def test_a_computed_default_shows_when_its_key_is_left_out(tmp_path):
    spec = relative(tmp_path, "llama", "config: {if_null: {num_key_value_heads: 1}}")
    failure = specloom.fuzz(spec, examples=40).failure
    assert failure.config.get("num_key_value_heads") is None
    assert "k_proj.weight is [" in failure.message


def test_a_run_that_compared_nothing_fails(tmp_path):
    report = specloom.fuzz(relative(tmp_path, "llama", "config: {constraints: {$hidden_size < 0: never}}"), examples=5)
    assert not report.passed and report.compared == 0
    assert sum(report.set_aside.values()) > 0 and "nothing was compared" in report.failure.message


def test_the_same_seed_gives_the_same_run(monkeypatch):
    def cases(seed):
        seen, check = [], trial.Trial.check
        with monkeypatch.context() as patch:
            patch.setattr(trial.Trial, "check", lambda self, spec: seen.append(self.case) or check(self, spec))
            return specloom.fuzz("qwen3_moe", examples=6, seed=seed).to_dict(), seen

    assert cases(3) == cases(3)
    assert cases(3)[1] != cases(4)[1]


@pytest.mark.skipif(sys.platform != "linux", reason="workers are forked only on Linux")
@pytest.mark.parametrize("body", ["", "layer: {ffn: {bias: false}}"])
def test_workers_change_nothing(tmp_path, monkeypatch, body):
    def run(workers):
        monkeypatch.setattr("specloom.parity.fuzz.campaign.worker_count", lambda examples: workers)
        return specloom.fuzz(relative(tmp_path, "llama", body), examples=12).to_dict()

    alone = run(1)
    assert alone["passed"] == (not body) and alone["compared"] > 0
    assert run(2) == alone
    assert multiprocessing.active_children() == []


def test_examples_cover_every_way_of_running(monkeypatch):
    seen = []
    monkeypatch.setattr("specloom.parity.fuzz.campaign.worker_count", lambda examples: 1)
    monkeypatch.setattr("specloom.parity.fuzz.campaign.run_case", lambda spec, reference, case, _: seen.append(case))
    specloom.fuzz("qwen3_moe", examples=100)
    assert {case.dtype for case in seen} == {"float32", "bfloat16", "float16"}
    assert {case.layout for case in seen} == {"saved", "sharded", "in_memory"}
    assert {16, 17, 64, 65} <= {length for case in seen for length in case.lengths}
    assert any(len(set(case.lengths)) > 1 and case.decoded for case in seen)
    assert any(case.served for case in seen)
    keys = {key for case in seen for key in case.config}
    assert {"rope_scaling", "rope_theta", "rope_parameters", "num_experts", "num_local_experts"} <= keys


def test_the_printed_command_replays_and_saves_the_case(tmp_path, cli):
    spec = relative(tmp_path, "llama", "layer: {ffn: {activation: tanh}}")
    found = cli("fuzz", spec, "--json")
    (report,) = json.loads(found.out)["reports"]
    assert found.status == 1
    again = cli(*shlex.split(report["failure"]["replay"])[1:], "--json", "--save", tmp_path / "case")
    assert again.status == 1
    assert json.loads(again.out)["reports"][0]["failure"] == report["failure"]

    theirs = tiny.logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "case"), [1, 2, 3]).detach()
    tiny.assert_same(tiny.logits(specloom.load(tmp_path / "case"), [1, 2, 3]), theirs)
    assert tiny.distance(tiny.logits(specloom.load(tmp_path / "case", spec=spec), [1, 2, 3]), theirs) > 2e-4
    spec.write_text("spec_version: 1\nmodel_type: llama\nextends: llama\n")
    assert cli(*shlex.split(report["failure"]["replay"])[1:]).status == 0


class Louder(transformers.LlamaForCausalLM):
    def forward(self, *arguments, **options):
        out = super().forward(*arguments, **options)
        out.logits = out.logits * 1.5
        return out


def test_a_class_or_a_module_is_the_reference(tmp_path):
    for reference in (Louder, Louder(tiny.reference().config)):
        assert specloom.fuzz("llama", reference, examples=3).failure.part == "head"
    specloom.fuzz(relative(tmp_path, "llama", "head: {scale: 1.5}"), Louder, examples=5).assert_passed()


def test_no_reference_is_never_a_pass(tmp_path, refused):
    assert 'has no model type "qwen"' in refused("fuzz", "qwen")
    assert "out of scope" in refused("fuzz", "llama", "--reference", "t5")
    assert "--trust-remote-code" in refused("fuzz", "llama", "--reference", own_model(tmp_path))

    class Broken(transformers.LlamaForCausalLM):
        def __init__(self, config):
            raise RuntimeError("needs a kernel that is missing")

    with pytest.raises(specloom.SpecloomError, match=r"cannot be built.*needs a kernel that is missing"):
        specloom.fuzz("llama", Broken, examples=3)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((), "or else pass --all"),
        (("llama", "--all"), "or else pass --all"),
        (("lama",), 'Did you mean "llama"'),
        (("llama", "--replay", "{"), "--replay takes a case"),
        (("llama", "--save", "."), "already exists"),
        (("llama", "--backend", "gpu"), "backend must be"),
        (("llama", "--reference", "no_such_module:Model"), "cannot be imported"),
    ],
)
def test_bad_arguments(refused, arguments, words):
    assert words in refused("fuzz", *arguments)
