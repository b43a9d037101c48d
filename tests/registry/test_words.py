"""A forgotten `$` is refused, and a word that a key never has gets a warning."""

import pytest

import specloom
from specloom.registry.factory import build
from specloom.registry.spec import load_spec
from specloom.registry.towers import tower_spec
from specloom.registry.validate.validation import validate
from support.specs import relative

SIZES = {"vocab_size": 9, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.mark.parametrize(
    "body",
    [
        "layer: {mixer: {bias: true if attention_bias else $mlp_bias}}",
        "layer: {mixer: {bias: not attention_bias or $mlp_bias}}",
        "layer: {mixer: {bias: attention_bias and $mlp_bias}}",
        "layer: {mixer: {bias: $mlp_bias and attention_bias}}",
        "layer: {mixer: {bias: $mlp_bias or attention_bias}}",
        "layer: {mixer: {bias: true if ($mlp_bias or attention_bias) else false}}",
        "layer: {mixer: {bias: true if (attention_bias if $mlp_bias else false) else false}}",
        "layer: {mixer: {bias: true if attention_bias else false}}",
        "layer: {mixer: {bias: $layer in attention_bias}}",
        "layer: {mixer: {bias: $layer < attention_bias}}",
        "layer: {mixer: {bias: len(attention_bias) > $layer}}",
        "layer: {mixer: {match: attention_bias, cases: {true: {bias: true}}}}",
        "layer: {mixer: {match: attention_bias if $mlp_bias else false, cases: {true: {bias: true}}}}",
        "config: {constraints: {attention_bias: it is needed}}",
        "config: {constraints: {$mlp_bias or attention_bias: one is needed}}",
        "config: {derived: {plain: not attention_bias}}",
        "config: {derived: {biased: attention_bias}}\nlayer: {mixer: {bias: true if $biased else false}}",
        "fuzz: {assume: {attention_bias: it is needed}}",
        "weights: {safetensors: {final_norm: norm if attention_bias else ln_f}}",
    ],
)
def test_a_forgotten_dollar_is_refused(tmp_path, refused, body):
    message = refused("check", relative(tmp_path, "llama", body))
    assert "mine.yaml:4: " in message and "write $attention_bias" in message


def test_a_last_operand_that_its_option_cannot_take_is_refused(tmp_path, refused):
    assert "write $use_bias" in refused("check", relative(tmp_path, "llama", "head: {bias: $mlp_bias or use_bias}"))


def test_a_word_may_be_what_an_expression_falls_back_on(tmp_path):
    body = "layer: {ffn: {activation: $hidden_act or relu}, mixer: {qk_norm: $attention_bias and per_head}}"
    spec = load_spec(relative(tmp_path, "qwen3", body))
    (layer,) = build(spec, {**SIZES, "num_key_value_heads": 1, "hidden_act": None, "attention_bias": True}).layers
    assert (layer["ffn"]["activation"], layer["mixer"]["qk_norm"]) == ("relu", "per_head")


@pytest.mark.parametrize(
    ("test", "warning"),
    [
        ("$hidden_act == sliu", '$hidden_act can never be sliu. Did you mean "silu"?'),
        ("'sliu' != $hidden_act", "$hidden_act can never be sliu"),
        ("$hidden_act in [gelu, sliu]", "$hidden_act can never be sliu"),
        ("$layer_types[$layer] == sliding", "$layer_types can never be sliding"),
        ("$rope_parameters.rope_type == yran", 'Did you mean "yarn"?'),
        ("$num_attention_heads == num_key_value_heads", "write $num_key_value_heads"),
        ("$tie_word_embeddings == yes", "$tie_word_embeddings can never be yes"),
        ("$layer == first", "$layer can never be first"),
        ("$hidden_act == gelu_fast", None),
        ("$layer_types[$layer] == sliding_attention", None),
    ],
)
def test_a_word_that_a_key_never_has_gets_a_warning(tmp_path, caplog, test, warning):
    validate(load_spec(relative(tmp_path, "mistral", f'layer: {{ffn: {{branch_scale: "2 if {test} else 1"}}}}')))
    if warning:
        (message,) = caplog.messages
        assert "mine.yaml:4: " in message and warning in message
    else:
        assert caplog.messages == []


def test_no_shipped_spec_gets_a_warning(caplog):
    for model_type in specloom.architectures():
        spec = load_spec(model_type)
        validate(spec)
        if spec.vision:
            tower_spec(spec)
    assert caplog.messages == []
