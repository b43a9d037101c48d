"""Converting what is quantised already, or has names and transforms of its own."""

import pytest
import torch

import specloom
from specloom.tools.convert.conversion import convert
from support import gguf_files, plans, quantized, tiny

IDS = tiny.tokens(9)


def assert_converts(source, target, plan):
    convert(source, target, plan)
    ours = specloom.load(target, "float32", "cpu")
    assert torch.equal(plans.held(ours), plans.held(specloom.load(source, "float32", "cpu", quantize=plan)))
    return ours


@pytest.mark.parametrize(("form", "family"), [("gptq g_idx", "qwen3_moe"), ("modelopt nvfp4", "llama")])
def test_packed_weights_keep_their_scales_and_their_order_of_columns(tmp_path, form, family):
    reference = quantized.saved(tmp_path / "source", quantized.FORMATS[form][0], family)
    model = assert_converts(tmp_path / "source", tmp_path / "target", "exact")
    tiny.assert_same(tiny.logits(model, IDS), tiny.logits(reference, IDS))
    assert quantized.schemes(model) == quantized.schemes(specloom.load(tmp_path / "source"))
    decoded = specloom.load(tmp_path / "target", "float32", "cpu", quantize="fp32")
    streamed = specloom.load(tmp_path / "target", "float32", "cpu", expert_cache=1 if "moe" in family else None)
    for other in (decoded, streamed):
        tiny.assert_same(tiny.logits(other, IDS), tiny.logits(reference, IDS))


def test_a_gguf_file_has_its_transforms_undone_once(tmp_path):
    reference = gguf_files.reference("qwen3_5_text")
    path = gguf_files.saved(tmp_path / "model.gguf", reference, gguf_files.vocabulary())
    model = assert_converts(path, tmp_path / "exact", "exact")
    tiny.assert_same(tiny.logits(model, IDS), tiny.logits(reference, IDS))
    chat = [{"role": "user", "content": "Grüße, 1234!"}]
    assert model.generate(chat, 4) == specloom.load(path, "float32", "cpu").generate(chat, 4)
    model = assert_converts(path, tmp_path / "int8", "int8")
    tiny.assert_same(tiny.logits(model, IDS), tiny.logits(plans.rounded(reference, **plans.everywhere("int8")), IDS))
