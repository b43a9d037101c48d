"""A small spec or config cannot cause much work."""

import pytest

import specloom
from specloom.registry.config import scope
from support.specs import relative

SIZES = {"vocab_size": 9, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"model_type": "llama", "num_key_value_heads": 2}


def tripling(form):
    values = ", ".join(f"a{i + 1}: {form.replace('@', f'$a{i}')}" for i in range(29))
    return f"config: {{derived: {{a0: $hidden_size, {values}}}}}\nnorm: {{eps: $a29}}"


def cases_within_cases():
    cases = ", ".join(f"{i}: {{}}" for i in range(1500))
    names = f"match: $hidden_size, cases: {{{cases}}}"
    return f"weights: {{safetensors: {{{names}, layer: {{{names}}}}}}}"


STEPS = "layer: {" + ", ".join(f"s{i}: {{block: mlp, width: 4, activation: relu}}" for i in range(300)) + "}"
CONSTRAINTS = "config: {constraints: {" + ", ".join(f"$layer != -{i + 1}: why" for i in range(500)) + "}}"
PREFIXES = "weights: {safetensors: {prefix: &p [a, b, c, d, e, f, g], layer: {prefix: *p, mixer: {prefix: *p}}}}"
DEEP = {"num_hidden_layers": 4096}
CASES = {
    "lists in expressions": ("llama", tripling('"[@, @, @]"'), {}, "100,000 values"),
    "lists": ("llama", tripling("[@, @, @]"), {}, "100,000 values"),
    "maps": ("llama", tripling("{x: @, y: @, z: @}"), {}, "100,000 values"),
    "a config's list": ("mistral", "", {"layer_types": ["full_attention"] * 100_001}, "100,000 values"),
    "a size that is a list": ("llama", "", {"hidden_size": [1] * 100_001}, "100,000 values"),
    "steps": ("llama", STEPS, DEEP, "600,000 values"),
    "constraints": ("llama", CONSTRAINTS, DEEP, "600,000 values"),
    "cases": ("llama", cases_within_cases(), {}, "cases written out.* 100,000 values"),
    "names": ("llama", PREFIXES, {}, "256 names"),
    "experts": ("qwen3_moe", "", {"num_hidden_layers": 99, "num_experts": 65536}, "524,288 tensors"),
    "heads": ("qwen3", "layer: {mixer: {scores: {alibi: true}}}", {"num_attention_heads": 2**30}, "65536"),
    "tables": (
        "llama",
        "layer: {mixer: {rope: {base: 100 + $layer}}}",
        {"num_hidden_layers": 999, "head_dim": 65536},
        "16,777,216 values",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_what_passes_a_limit_is_refused_by_it(tmp_path, name):
    base, body, config, words = CASES[name]
    with pytest.raises(specloom.SpecloomError, match=words):
        specloom.from_config(SIZES | config, spec=relative(tmp_path, base, body))


def test_work_that_spares_the_first_layer_is_counted_too(tmp_path, monkeypatch):
    monkeypatch.setattr(scope, "MAX_WORK", 5000)
    spec = relative(tmp_path, "llama", STEPS.replace("layer: {", "layer: {match: $layer > 0, cases: {true: {") + "}}")
    with pytest.raises(specloom.SpecloomError, match="5,000 values"):
        specloom.from_config(SIZES | {"num_hidden_layers": 3}, spec=spec)
