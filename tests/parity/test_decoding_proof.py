"""What a comparison proves of a quantised checkpoint's decoding, and what it says that it does not."""

import json
import shutil

import pytest
import torch
import transformers

import specloom
from specloom.parity.compare.makers import Maker
from specloom.weights.readers.quantized.matrix import QuantizedMatrix
from support import quantized, tiny
from support.hub import downloaded
from support.quantized import FORMATS, Format

DECODED_BY_DEPENDENCIES = [
    *("fp8 blocks", "fp8 blocks, powers of two", "fp8 tensor, scale_inv"),
    *(name for name in FORMATS if name.startswith("ct ") and "actorder" not in name),
]


@pytest.fixture
def no_makers(monkeypatch):
    monkeypatch.setattr(Maker, "installed", False)


@pytest.mark.parametrize("name", DECODED_BY_DEPENDENCIES)
def test_a_makers_decoder_confirms_ours_and_catches_a_fault_in_it(tmp_path, monkeypatch, name):
    quantized.saved(tmp_path, FORMATS[name][0], num_hidden_layers=1)
    report = specloom.compare(tmp_path)
    assert report.passed and "NOT" not in str(report)
    assert any("decodes 7 of the 7" in claim for claim in report.to_dict()["proved"])

    parts = QuantizedMatrix._parts

    def misread(self, first, count):
        found = parts(self, first, count)
        return found | {"codes": found["codes"].flip(1)}

    monkeypatch.setattr(QuantizedMatrix, "_parts", misread)
    assert "_proj otherwise, by" in specloom.compare(tmp_path).failure.message


def test_stacked_experts_are_decoded_by_the_maker_too(tmp_path):
    quantized.saved(tmp_path, FORMATS["fp8 blocks"][0], "qwen3_moe", stacked=True, num_hidden_layers=1)
    report = specloom.compare(tmp_path)
    assert report.passed and report.decoding.confirmed == report.decoding.tensors == 6


@pytest.mark.parametrize(
    ("name", "why"),
    [
        ("awq", "gptqmodel is not installed"),
        ("modelopt nvfp4", "nvidia-modelopt is not installed"),
        ("fp8 rows that divide", "gptqmodel is not installed"),
        ("fbgemm", "no other decoder"),
    ],
)
def test_with_no_makers_decoder_a_random_model_passes_but_not_plainly(tmp_path, no_makers, cli, name, why):
    quantized.saved(tmp_path, FORMATS[name][0], num_hidden_layers=1)
    tiny.tokenizer().save_pretrained(tmp_path)
    outcome = cli("check", tmp_path, "--parity")
    assert outcome.status == 0 and "LlamaForCausalLM, but the decoding of its" in outcome.out
    report = json.loads(cli("check", tmp_path, "--parity", "--json").out)["parity"]
    assert report["decoding"]["confirmed"] == 0 and not report["prediction"]["trained"]
    assert any(why in claim for claim in report["not_proved"])


def test_a_maker_that_cannot_read_the_checkpoint_proves_nothing(tmp_path):
    quantized.saved(tmp_path, FORMATS["fp8 tensor"][0], num_hidden_layers=1)
    report = specloom.compare(tmp_path)
    assert report.passed and "NOT proved" in str(report) and "transformers cannot decode" in report.decoding.obstacle


@pytest.mark.parametrize("makers", [True, False])
def test_scales_applied_the_wrong_way_fail_even_if_both_sides_do_so(tmp_path, monkeypatch, makers):
    monkeypatch.setattr(Maker, "installed", makers)
    mislabelled = Format(
        {"quant_method": "fp8", "weight_block_size": [16, 32]}, FORMATS["fp8 blocks that divide"][0].write
    )
    quantized.saved(tmp_path, mislabelled, num_hidden_layers=1)
    assert "which no model has" in specloom.compare(tmp_path).failure.message


def test_a_trained_model_that_makes_no_sense_fails(tmp_path, no_makers):
    published = downloaded("distilbert/distilgpt2")
    model = transformers.AutoModelForCausalLM.from_pretrained(published)
    model.save_pretrained(tmp_path)
    shutil.copy(published / "tokenizer.json", tmp_path)

    def write(weight):
        scales = (weight.abs().amax(0, keepdim=True) / 127).half()
        codes = (weight / scales).round().clamp(-127, 127).add(128).to(torch.uint8)
        zeros = torch.full(scales.shape, 128, dtype=torch.uint8).view(torch.int32)
        return {".qweight": codes.T.contiguous().view(torch.int32).T, ".qzeros": zeros, ".scales": scales}, weight

    settings = {"quant_method": "gptq", "bits": 8, "group_size": -1, "checkpoint_format": "gptq_v2"}
    quantized.quantize_folder(tmp_path, model, settings, write, r".*\.c_\w+\.weight", vary=False)
    report = specloom.compare(tmp_path)
    assert report.passed and any("predicts English" in claim for claim in report.proved)

    def in_another_order(tensors):
        return {name: x.flip(0) if name.endswith(".qweight") else x for name, x in tensors.items()}

    tiny.edit_tensors(tmp_path, in_another_order)
    assert "probably decoded wrongly" in specloom.compare(tmp_path).failure.message
