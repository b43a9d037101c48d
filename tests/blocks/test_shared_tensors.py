"""Layers that name the same tensors hold them once, and keep memory of their own."""

import pytest
import torch
from safetensors.torch import load_file, save_file

import specloom
from specloom.engine.model import loaded_of
from specloom.errors import SpecError
from specloom.tools.convert.conversion import convert
from support import tiny
from support.specs import relative

LOOPED = """\
config: {derived: {num_hidden_layers: 2 * $num_hidden_layers, layer_types: null}}
weights: {safetensors: {layer: {layer_number: $layer % 2}}}"""
SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}


def unrolled(folder, model_type):
    """A checkpoint of two layers, and transformers' model with those twice over."""
    short = tiny.saved(folder, model_type, **SIZES)
    changes = {"layer_types": short.config.layer_types * 2} if "3_5" in model_type else {}
    long = tiny.reference(model_type, **SIZES, num_hidden_layers=4, **changes)
    long.load_state_dict(short.state_dict(), strict=False)
    for index in (2, 3):
        long.model.layers[index].load_state_dict(short.model.layers[index - 2].state_dict())
    return short, long


def looped(folder, model_type):
    kinds = "[linear_attention, full_attention, linear_attention, full_attention]"
    return relative(folder, model_type, LOOPED.replace("null", kinds))


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe", "qwen3_5_text"])
def test_a_looped_model_is_the_unrolled_one_with_the_weights_of_one_pass(tmp_path, model_type):
    short, long = unrolled(tmp_path, model_type)
    ids = tiny.tokens(20)
    with specloom.load(tmp_path, spec=looped(tmp_path, model_type), max_batch_tokens=8) as model:
        tiny.assert_same(tiny.logits(model, ids), tiny.logits(long, ids))
        weights = loaded_of(model).blueprint.decoder.weights
    with specloom.load(tmp_path) as model:
        once = loaded_of(model).blueprint.decoder.weights
    assert weights.num_parameters == sum(parameter.numel() for parameter in short.parameters())
    assert weights.nbytes(torch.float32) == once.nbytes(torch.float32)


def test_shared_experts_can_be_streamed(tmp_path):
    _, long = unrolled(tmp_path, "qwen3_moe")
    ids = tiny.tokens(9)
    with specloom.load(tmp_path, spec=looped(tmp_path, "qwen3_moe"), expert_cache=3) as model:
        tiny.assert_same(tiny.logits(model, ids), tiny.logits(long, ids))


def test_it_is_quantised_and_converted_once(tmp_path):
    _, long = unrolled(tmp_path / "source", "llama")
    spec = looped(tmp_path, "llama")
    convert(tmp_path / "source", tmp_path / "out", quantize="int8", spec=str(spec))
    (file,) = (tmp_path / "out").glob("*.safetensors")
    assert {name.split(".")[1] for name in load_file(file) if name.startswith("layers.")} == {"0", "1"}
    ids = tiny.tokens(9)
    with specloom.load(tmp_path / "out") as converted:
        logits = tiny.logits(converted, ids)
    with specloom.load(tmp_path / "source", spec=spec, quantize="int8") as direct:
        tiny.assert_same(logits, tiny.logits(direct, ids))
    assert tiny.distance(logits, tiny.logits(long, ids)) < 0.1


def test_ranks_sum_the_outputs_of_a_repeated_layer(tmp_path):
    _, long = unrolled(tmp_path, "llama")
    ids = tiny.tokens(9)
    with specloom.load(tmp_path, spec=looped(tmp_path, "llama"), tensor_parallel=2) as model:
        tiny.assert_same(tiny.logits(model, ids), tiny.logits(long, ids))


def test_one_sublayer_may_be_shared_alone(tmp_path):
    theirs = tiny.saved(tmp_path)
    first, second = theirs.model.layers
    second.mlp = first.mlp
    tensors = load_file(tmp_path / "model.safetensors")
    save_file({name: x for name, x in tensors.items() if ".1.mlp" not in name}, tmp_path / "model.safetensors")
    names = ", ".join(f"{role}: /model.layers.0.mlp.{role}_proj" for role in ("gate", "up", "down"))
    spec = relative(tmp_path, "llama", f"weights: {{safetensors: {{layer: {{ffn: {{{names}}}}}}}}}")
    ids = tiny.tokens(9)
    with specloom.load(tmp_path, spec=spec) as model:
        tiny.assert_same(tiny.logits(model, ids), tiny.logits(theirs, ids))
        assert model.num_parameters == sum(parameter.numel() for parameter in theirs.parameters())


def test_a_number_that_is_no_layer_is_refused(tmp_path):
    spec = relative(tmp_path, "llama", "weights: {safetensors: {layer: {layer_number: $layer - 1}}}")
    with pytest.raises(SpecError, match=r"mine\.yaml:4: layer_number must be a whole number, not -1"):
        specloom.from_config(tiny.config(), spec=spec)
