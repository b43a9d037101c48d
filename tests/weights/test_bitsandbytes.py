"""Checkpoints that transformers quantises and saves with bitsandbytes, which `make test-makers` installs."""

import json
import shutil

import pytest
import torch
import transformers

import specloom
from specloom.errors import CheckpointError
from support import quantized, tiny
from support.makers import IDS, assert_near_the_source, assert_proved, installed, our_logits

SIZES = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 4, "num_key_value_heads": 2}
SIZES |= {"head_dim": 16, "num_hidden_layers": 1}
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
NESTED = NF4 | {"bnb_4bit_use_double_quant": True}
INT8 = {"load_in_8bit": True}
UP = "model.layers.0.mlp.up_proj"
STATE = "weight.quant_state.bitsandbytes__nf4"


@pytest.fixture(autouse=True, scope="module")
def eager():
    with torch.compiler.set_stance("force_eager"):  # bitsandbytes would run a C++ compiler
        yield


def saved(folder, model, settings):
    """Returns the quantised model."""
    installed("bitsandbytes")
    model.save_pretrained(folder / "source")
    settings = transformers.BitsAndBytesConfig(**settings)
    theirs = type(model).from_pretrained(folder / "source", quantization_config=settings, device_map="cpu")
    theirs.save_pretrained(folder)
    return theirs


def assert_as_they_decode_it(folder, theirs):
    expected = tiny.logits(theirs.dequantize(torch.float32).requires_grad_(False), IDS)
    tiny.assert_same(our_logits(folder), expected)


@pytest.mark.parametrize(
    ("settings", "sizes", "down", "most"),
    [
        (NF4, {}, "nf4/64", 0.4),
        (NESTED, {}, "nf4/64", 0.4),
        ({"load_in_4bit": True}, {}, "fp4/64", 0.5),
        (NESTED | {"bnb_4bit_quant_storage": "bfloat16"}, {}, "nf4/64", 0.4),
        (NESTED, {"intermediate_size": 160}, "nf4/32", 0.4),  # blocks run on into the next row
        (NF4, {"intermediate_size": 75}, None, 0.4),  # and so do bytes
        (NF4 | {"llm_int8_skip_modules": ["down_proj"]}, {}, None, 0.4),  # the head is then quantised
        (INT8, {}, "int8/row", 0.03),
    ],
    ids=str,
)
def test_what_transformers_saves(tmp_path, settings, sizes, down, most):
    model = tiny.reference(**SIZES | sizes)
    theirs = saved(tmp_path, model, settings)
    assert quantized.schemes(specloom.load(tmp_path, "float32", "cpu"))["down"] == {down}
    assert_near_the_source(tmp_path, model, most)
    assert_as_they_decode_it(tmp_path, theirs)


@pytest.mark.parametrize("settings", [NESTED, INT8], ids=["nf4", "int8"])
def test_a_family_that_stores_its_matrices_transposed(tmp_path, settings):
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=tiny.VOCABULARY, n_embd=64, n_layer=1, n_head=4, initializer_range=0.1)
    model = transformers.GPT2LMHeadModel(config).eval().requires_grad_(False)
    saved(tmp_path, model, settings)
    assert_near_the_source(tmp_path, model, 0.3)
    assert_proved(tmp_path, "bitsandbytes")


def test_a_model_in_memory(tmp_path):
    theirs = saved(tmp_path, tiny.reference(**SIZES), NESTED)
    assert torch.equal(tiny.logits(specloom.load(theirs, "float32", "cpu"), IDS), our_logits(tmp_path))


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp(name) for name in ("nf4", "int8")}
    for folder, settings in zip(folders.values(), (NESTED, INT8), strict=True):
        saved(folder, tiny.reference(**SIZES), settings)
    return folders


def with_state(**changes):
    def change(state):
        text = json.dumps(json.loads(state.numpy().tobytes()) | changes)
        return torch.tensor(list(text.encode()), dtype=torch.uint8)

    return change


@pytest.mark.parametrize(
    ("name", "suffix", "change", "words"),
    [
        ("nf4", STATE, None, f"{STATE} is missing"),
        ("nf4", "weight.nested_absmax", None, "nested_absmax is missing"),
        ("nf4", "weight.absmax", lambda x: x[:-1], "absmax is [383], but [192, 128] in NF4 needs [384]"),
        ("nf4", "weight.absmax", lambda x: x.float(), "absmax is of type F32"),
        ("nf4", STATE, lambda x: x[:-1], "does not give the type, shape and block sizes"),
        ("nf4", STATE, with_state(blocksize=0), "does not give"),
        ("nf4", STATE, with_state(quant_type="fp4"), "does not give"),
        ("nf4", STATE, with_state(shape=[192, 64]), "weight is [12288, 1], but [192, 64] in NF4 needs [6144, 1]"),
        ("int8", "SCB", None, "SCB is missing"),
        ("int8", "weight_format", lambda x: x + 2, "only rows are read"),
    ],
)
def test_a_damaged_weight_is_named(written, tmp_path, name, suffix, change, words):
    folder = shutil.copytree(written[name], tmp_path / "model")
    quantized.edit_tensor(folder, f"{UP}.{suffix}", change)
    with pytest.raises(CheckpointError) as raised:
        specloom.load(folder, device="cpu")
    assert UP in str(raised.value) and words in str(raised.value)
