"""A failure names the first value within a step that differs."""

import pytest

import specloom
from support import tiny
from support.specs import relative

NAMES = "weights: {safetensors: {layer: %s}}"


@pytest.mark.parametrize(
    ("base", "body", "part", "inner"),
    [
        ("qwen3", "layer: {mixer: {qk_norm: {eps: 0.5}}}", "mixer", "k_norm"),
        ("qwen3_moe", "layer: {mixer: {rope: {layout: interleaved}}}", "mixer", "rope"),
        ("llama", "layer: {mixer: {scores: {scale: 1}}}", "mixer", "scores"),
        ("llama", "layer: {mixer: {branch_scale: 2}}", "output", None),
        ("llama", "layer: {ffn: {activation: tanh}}", "ffn", "activation"),
        ("llama", NAMES % "{mixer: {k: self_attn.v_proj, v: self_attn.k_proj}}", "mixer", "k"),
        ("qwen3_moe", "layer: {ffn: {cases: {true: {router: {scoring: sigmoid}}}}}", "ffn", "router"),
        ("qwen3_moe", "layer: {ffn: {cases: {true: {activation: tanh}}}}", "ffn", "experts"),
        ("afmoe", "layer: {mixer: {output_gate: {function: softplus}}}", "mixer", "output_gate"),
    ],
)
def test_the_value_is_named(tmp_path, base, body, part, inner):
    report = specloom.fuzz(relative(tmp_path, base, body), examples=2, backend="reference")
    assert (report.failure.part, report.failure.inner) == (part, inner)
    assert inner is None or f"{part}, {inner}" in str(report)


def test_exchanged_tensors_are_both_named(tmp_path, backend):
    spec = relative(tmp_path, "llama", NAMES % "{ffn: {gate: mlp.up_proj, up: mlp.gate_proj}}")
    assert "agrees once gate and up are exchanged" in str(specloom.fuzz(spec, examples=2, backend=backend))


def test_a_checkpoint_is_pinpointed_too(tmp_path):
    spec = relative(tmp_path, "llama", "layer: {mixer: {rope: {layout: interleaved}}}")
    failure = specloom.compare(tiny.reference("llama"), spec).failure
    assert (failure.layer, failure.part, failure.inner) == (0, "mixer", "rope")
