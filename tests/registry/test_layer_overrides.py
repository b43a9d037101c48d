"""`per_layer_config` is obeyed for the keys that a spec lists, and refused for all others."""

import pytest

import specloom
from specloom import SpecloomError
from support import tiny

CONFIG = tiny.config() | {"model_type": "gemma4_unified_text", "global_head_dim": 40}


def size(**changes):
    return specloom.from_config(CONFIG | changes, device="meta").num_parameters


@pytest.mark.parametrize("index", ["1", "01", 1])
def test_a_layer_takes_its_own_value(index):
    assert size(per_layer_config={index: {"head_dim": 24}}) == size(global_head_dim=24) != size()


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ({"1": {"skip": ["mlp"]}}, "own skip is not implemented"),
        ({"2": {"head_dim": 8}}, "no layer 2"),
        ({"last": {"head_dim": 8}}, "no layer last"),
        ({"1": 8}, "an object is needed"),
        ([{"head_dim": 8}], "an object is needed"),
        ({"1": {"head_dim": -8}}, "per_layer_config"),
    ],
)
def test_bad_overrides_are_named(overrides, words):
    with pytest.raises(SpecloomError, match=words):
        size(per_layer_config=overrides)


def test_a_spec_that_lists_no_keys_refuses_them():
    with pytest.raises(SpecloomError, match="per_layer_config"):
        size(model_type="llama", per_layer_config={"1": {"head_dim": 8}})
