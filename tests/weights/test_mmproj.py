"""Towers from the mmproj files that llama.cpp's converter writes."""

import shutil
from contextlib import closing

import pytest
from safetensors.torch import load_file, save_file

import specloom
from specloom.engine.gguf.mmproj import _chosen
from specloom.errors import RequestError
from specloom.parity.against.llama_cpp import Converter
from support import llama_cpp, tiny, vision

CHAT = [vision.user("Look: ", vision.picture(), " there")]


@pytest.fixture(scope="module")
def converter():
    with closing(Converter(llama_cpp.source())) as started:
        yield started


@pytest.mark.parametrize("model_type", [name for name in vision.FAMILIES if name != "llava"])
def test_a_tower_beside_a_gguf_file_is_that_of_the_checkpoint(tmp_path, cli, converter, model_type):
    source = tmp_path / "source"
    vision.saved(source, model_type)
    outcome = cli("convert", source, tmp_path / "tiny-F32.gguf", "--quantize", "fp32")
    assert outcome.status == 0, outcome.err
    whole = specloom.load(source, "float32")
    model = specloom.load(tmp_path / "tiny-F32.gguf", "float32")
    with pytest.raises(RequestError, match="there is no mmproj file beside"):
        model.generate(CHAT, 1)
    if model_type == "gemma3":  # the converter knows only the published names
        tensors = load_file(source / "model.safetensors")
        renamed = {name.replace("vision_tower.", "vision_tower.vision_model."): own for name, own in tensors.items()}
        save_file(renamed, tmp_path / "renamed")
        (tmp_path / "renamed").replace(source / "model.safetensors")
    converter.convert(source, tmp_path / "mmproj-F32.gguf", ["--mmproj"], own_vocabulary=True)
    inputs = vision.processed(whole, CHAT)
    # The converter keeps Gemma 3's projection in float16.
    assert tiny.distance(model(**inputs).logits, whole(**inputs).logits) < (2e-3 if model_type == "gemma3" else 2e-4)
    if model_type in ("idefics3", "gemma3", "mistral3"):  # the others' files do not record the size of an image
        assert vision.answer(model, CHAT).token_ids == vision.answer(whole, CHAT).token_ids
    else:
        own = vision.processed(model, [vision.user(vision.picture(0, 8, 8))])
        assert own["pixel_values"].shape[-1] == inputs["pixel_values"].shape[-1]
    shutil.move(tmp_path / "mmproj-F32.gguf", source / "elsewhere.gguf")
    named = specloom.load(tmp_path / "tiny-F32.gguf", "float32", mmproj=source / "elsewhere.gguf")
    tiny.assert_same(named(**inputs).logits, model(**inputs).logits)


@pytest.mark.parametrize(
    ("model", "names", "chosen"),
    [
        ("Qwen3.5-4B-UD-Q4_K_XL.gguf", ["mmproj-F32.gguf", "mmproj-F16.gguf", "README.md"], "mmproj-F16.gguf"),
        ("gemma-3-4b-it-Q4_K_M.gguf", ["mmproj-model-f16.gguf"], "mmproj-model-f16.gguf"),
        (
            "a-4B-Q8_0.gguf",
            ["mmproj-a-2B-f16.gguf", "mmproj-a-4B-Q8_0.gguf", "mmproj-F16.gguf"],
            "mmproj-a-4B-Q8_0.gguf",
        ),
        ("a-4B.Q8_0.gguf", ["a-4B.mmproj-f16.gguf"], "a-4B.mmproj-f16.gguf"),
    ],
)
def test_the_models_own_file_is_chosen_by_its_name(model, names, chosen):
    assert _chosen(names, model, "here") == chosen


def test_another_models_file_is_not_taken():
    with pytest.raises(RequestError, match="Name one with --mmproj"):
        _chosen(["mmproj-b-4B-f16.gguf"], "a-4B-Q8_0.gguf", "here")
