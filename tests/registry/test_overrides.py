import copy

import pytest
import torch

import specloom
from specloom.cli.options import assignments
from support import tiny

NEW_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}
OLD_ROPE = {"rope_theta": 500.0, "rope_scaling": {"rope_type": "linear", "factor": 2.0}}


def nested(config, **outer):
    return {"model_type": "qwen3_5", "text_config": config, **outer}


def hybrid(**changes):
    return tiny.config("qwen3_5_text", **changes)


@pytest.mark.parametrize(
    ("config", "overrides", "edited"),
    [
        (tiny.config(), {"num_hidden_layers": 1}, tiny.config(num_hidden_layers=1)),
        (tiny.config(), {"mlp_bias": True}, tiny.config(mlp_bias=True)),
        (tiny.config(), {"model_type": "qwen3"}, tiny.config("qwen3")),
        (tiny.config(quantization_config={"quant_method": "fp8"}), {"quantization_config": None}, tiny.config()),
        (tiny.config(**NEW_ROPE), {"rope_parameters.rope_theta": 9.0}, tiny.config(rope_theta=9.0)),
        (tiny.config(**NEW_ROPE), {"rope_theta": 9.0}, tiny.config(rope_theta=9.0)),
        (tiny.config(**NEW_ROPE), {"rope_scaling": OLD_ROPE["rope_scaling"]}, tiny.config(**OLD_ROPE)),
        (tiny.config(**OLD_ROPE), {"rope_scaling": None}, tiny.config(**NEW_ROPE)),
        (tiny.config(**OLD_ROPE), NEW_ROPE, tiny.config(**NEW_ROPE)),
        (tiny.config(**OLD_ROPE), {"rope_parameters.rope_theta": 9.0}, tiny.config(**OLD_ROPE | {"rope_theta": 9.0})),
        (tiny.config(rope_parameters=OLD_ROPE["rope_scaling"]), {"rope_scaling": None}, tiny.config()),
        (tiny.config("qwen3_moe"), {"num_local_experts": 3}, tiny.config("qwen3_moe", num_experts=3)),
        (nested(hybrid()), {"intermediate_size": 8}, hybrid(intermediate_size=8)),
        (nested(hybrid()), {"text_config.intermediate_size": 8}, hybrid(intermediate_size=8)),
        (nested(hybrid(**NEW_ROPE)), {"text_config.rope_theta": 9.0}, hybrid(rope_theta=9.0)),
        (nested(hybrid(), tie_word_embeddings=True), {"tie_word_embeddings": False}, hybrid()),
        (nested(hybrid(), torch_dtype="bfloat16"), {"dtype": "float32"}, hybrid()),
    ],
)
def test_an_override_equals_an_edit(config, overrides, edited):
    before = copy.deepcopy((config, overrides))
    found = specloom.from_config(config, "cpu", config_overrides=overrides)
    expected = specloom.from_config(edited, "cpu")
    assert torch.equal(tiny.logits(found, tiny.tokens(9)), tiny.logits(expected, tiny.tokens(9)))
    assert (config, overrides) == before


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ({"hiden_size": 8}, 'Did you mean "hidden_size"'),
        ({"text_config.hiden_size": 8}, 'Did you mean "hidden_size"'),
        ({"hidden_size.inner": 8}, "not an object"),
        ({3: 8}, "cannot set"),
        (["hidden_size=8"], "must be a dict"),
    ],
)
def test_an_override_that_would_do_nothing_is_refused(overrides, words):
    with pytest.raises(specloom.SpecloomError, match=words):
        specloom.from_config(nested(hybrid()), config_overrides=overrides)


def test_values_on_the_command_line():
    pairs = ["a=1e-6", "b = 3", "c=False", "d=null", "e=silu", 'f={"x": [1]}', "g=x=y", "h=None"]
    expected = {"a": 1e-6, "b": 3, "c": False, "d": None, "e": "silu", "f": {"x": [1]}, "g": "x=y", "h": None}
    assert assignments(pairs) == expected
