"""`specloom convert SOURCE out.gguf`. The file is read by the gguf package, and run by llama.cpp if it is installed."""

import errno
import os

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

import specloom
from specloom import SpecloomError
from specloom.tools.convert import gguf_file
from specloom.tools.convert.conversion import convert
from specloom.tools.convert.gguf_file import convert_to_gguf
from specloom.tools.convert.gguf_types import encode
from specloom.tools.convert.journal import locked
from support import tiny

IDS = tiny.tokens(12)
SIZES = {"hidden_size": 256, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
SIZES |= {"head_dim": 10, "num_hidden_layers": 1, "tie_word_embeddings": False}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    model = tiny.reference(**SIZES, eos_token_id=[tiny.END, tiny.OTHER_END])
    model.generation_config.update(do_sample=True, temperature=0.5, top_k=7)
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder, model


def error(values, data, kind):
    decoded = torch.from_numpy(gguf.dequantize(np.asarray(data), kind)).view(values.shape)
    return float((decoded - values).norm() / values.norm())


@pytest.mark.parametrize(
    ("kind", "most"),
    [(Type.BF16, 0.002), (Type.Q8_0, 0.006), (Type.Q6_K, 0.019), (Type.Q4_0, 0.083), (Type.Q4_K, 0.073)],
)
def test_the_gguf_package_decodes_each_type(kind, most):
    values = torch.randn(300, 512, generator=torch.Generator().manual_seed(0)) * 0.02
    values[0] = 0
    values[1] = 0.01
    values[2].abs_()
    values[3, :32] = -0.03
    assert 0 < error(values, encode(values, kind, "w"), kind) < most


@pytest.mark.parametrize(
    ("kind", "value"), [(Type.F16, 1e6), (Type.Q8_0, torch.nan), (Type.Q4_K, torch.nan), (Type.Q4_K, 1e9)]
)
def test_values_that_a_type_cannot_hold(kind, value):
    values = torch.ones(2, 256)
    values[1, 3] = value
    with pytest.raises(SpecloomError, match=r"^blk\.0 "):
        encode(values, kind, "blk.0")


@pytest.mark.parametrize(
    ("plan", "types", "most"),
    [
        ("fp32", "F32 F32 F32 F32 F32", 1e-5),
        ("exact", "F16 F16 F16 F16 F16", 0.003),
        ("int8", "Q8_0 Q8_0 Q8_0 Q8_0 F16", 0.04),
        ("int4", "Q4_K Q6_K Q4_K Q4_0 F16", 0.4),
        ("mlp=int8,default=bf16", "BF16 BF16 BF16 Q8_0 BF16", 0.04),
    ],
)
def test_each_plan(source, tmp_path, cli, plan, types, most):
    folder, reference = source
    outcome = cli("convert", folder, tmp_path / "out.gguf", "--quantize", plan)
    assert outcome.status == 0, outcome.err
    assert os.listdir(tmp_path) == ["out.gguf"]
    stored = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(tmp_path / "out.gguf").tensors}
    names = ["token_embd", "output", "blk.0.attn_q", "blk.0.ffn_down", "blk.0.attn_output", "output_norm"]
    assert [stored[f"{name}.weight"] for name in names] == [*types.split(), "F32"]
    theirs = tiny.logits(reference, IDS)
    ours = tiny.logits(specloom.load(tmp_path / "out.gguf", "float32", "cpu", "reference"), IDS)
    assert (ours - theirs).norm() / theirs.norm() < most


def test_the_text_settings_travel(source, tmp_path, force):
    convert_to_gguf(source[0], tmp_path / "out.gguf")
    fields = gguf.GGUFReader(tmp_path / "out.gguf").fields
    keys = ["tokenizer.ggml.pre", "tokenizer.chat_template", "general.sampling.temp", "general.sampling.top_k"]
    assert [fields[key].contents() for key in keys] == ["gpt-2", tiny.TEMPLATE, 0.5, 7]
    model = specloom.load(tmp_path / "out.gguf", device="cpu")
    force([65, tiny.OTHER_END, 66])
    assert model.generate([{"role": "user", "content": "Hi"}], max_new_tokens=3).text == "A"


def test_a_model_with_no_tokenizer_or_a_given_one(source, tmp_path):
    source[1].save_pretrained(tmp_path / "bare")
    convert_to_gguf(tmp_path / "bare", tmp_path / "bare.gguf")
    assert specloom.load(tmp_path / "bare.gguf", device="cpu").tokenizer is None
    convert_to_gguf(tmp_path / "bare.gguf", tmp_path / "given.gguf", tokenizer=source[0])
    convert(tmp_path / "bare", tmp_path / "given", tokenizer=source[0])
    for name in ("given.gguf", "given"):
        assert specloom.load(tmp_path / name, device="cpu").tokenizer.encode("A<end>") == [65, tiny.END]


@pytest.mark.parametrize(
    ("flags", "words"),
    [(["--quantize", "nvfp4"], "nvfp4 is not written"), (["--set", "hidden_act=relu"], "hidden_act")],
)
def test_what_gguf_cannot_express_is_refused_before_anything_is_written(source, tmp_path, refused, flags, words):
    assert words in refused("convert", source[0], tmp_path / "new" / "out.gguf", *flags)
    assert os.listdir(tmp_path) == []


def test_an_existing_file_is_kept(source, tmp_path, refused, monkeypatch):
    target = tmp_path / "out.gguf"
    target.write_text("mine")
    assert "exists already" in refused("convert", source[0], target)
    target.unlink()
    monkeypatch.setattr(gguf_file, "encode", lambda *arguments: target.write_text("mine") and encode(*arguments))
    assert "exists already" in refused("convert", source[0], target)
    assert (os.listdir(tmp_path), target.read_text()) == (["out.gguf"], "mine")


@pytest.mark.parametrize(
    ("cause", "raised"), [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(errno.ENOSPC, "full"), SpecloomError)]
)
def test_an_interrupted_export_leaves_no_file(source, tmp_path, monkeypatch, cause, raised):
    def interrupted(rows, kind, name):
        assert not (tmp_path / "out.gguf").exists()
        if "ffn_down" in name:
            raise cause
        return encode(rows, kind, name)

    monkeypatch.setattr(gguf_file, "encode", interrupted)
    with pytest.raises(raised):
        convert_to_gguf(source[0], tmp_path / "out.gguf")
    assert os.listdir(tmp_path) == []


def test_an_unfinished_file_is_replaced_unless_it_is_being_written(source, tmp_path):
    unfinished = tmp_path / "out.gguf.unfinished"
    unfinished.write_bytes(bytes(2**21))
    with locked(unfinished), pytest.raises(SpecloomError, match="another conversion"):
        convert_to_gguf(source[0], tmp_path / "out.gguf")
    assert unfinished.stat().st_size == 2**21
    assert convert_to_gguf(source[0], tmp_path / "out.gguf").file_bytes < 2**20
    assert os.listdir(tmp_path) == ["out.gguf"]


def test_a_converted_folder_of_that_name_is_still_a_folder(source, tmp_path, cli):
    convert(source[0], tmp_path / "out.gguf", "exact")
    assert "was already converted" in cli("convert", source[0], tmp_path / "out.gguf").err
    ours = tiny.logits(specloom.load(tmp_path / "out.gguf", device="cpu"), IDS)
    tiny.assert_same(ours, tiny.logits(source[1], IDS))


@pytest.mark.parametrize("plan", ["exact", "int8", "int4"])
def test_llama_cpp_runs_it(source, tmp_path, plan):
    compiled = pytest.importorskip("llama_cpp", reason="llama-cpp-python is not installed")
    convert_to_gguf(source[0], tmp_path / "out.gguf", quantize=plan)
    peer = compiled.Llama(
        str(tmp_path / "out.gguf"), n_ctx=64, n_threads=1, n_threads_batch=1, logits_all=True, verbose=False
    )
    peer.eval(IDS)
    ours = tiny.logits(specloom.load(tmp_path / "out.gguf", "float32", "cpu", "reference"), IDS)
    assert (torch.from_numpy(peer.scores[: len(IDS)]) - ours).norm() / ours.norm() < 0.04  # it rounds activations
    assert peer.tokenize("hé<end>".encode(), special=True) == tiny.tokenizer().encode("hé<end>")


def test_smollm2_at_8_bits_answers_in_llama_cpp_and_ends_its_turn(tmp_path, cli):
    compiled = pytest.importorskip("llama_cpp", reason="llama-cpp-python is not installed")
    outcome = cli("convert", "HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "out.gguf", "--quantize", "int8")
    assert outcome.status == 0, outcome.err
    peer = compiled.Llama(str(tmp_path / "out.gguf"), n_ctx=256, n_threads=1, n_threads_batch=1, verbose=False)
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    (choice,) = peer.create_chat_completion(messages, temperature=0, max_tokens=100)["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("The capital of France is Paris.", "stop")
