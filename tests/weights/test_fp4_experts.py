"""FP8 checkpoints whose experts are FP4, in the names and types that DeepSeek-V4 is published with."""

import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

import specloom
from support import compressed_model, quantized, tiny

SETTINGS = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
IN_FP8 = r".*(attn\.w(q_a|q_b|kv|o_a|o_b)|indexer\.wq_b|shared_experts\.w\d)\.weight"


def published_name(name):
    name = name.removeprefix("model.").replace("embed_tokens", "embed").replace("hc_head.hc_", "hc_head_")
    return name.replace("attn.norm.", "attn.kv_norm.")


def in_fp4(weight):
    rows, columns = weight.shape
    codes = torch.randint(-128, 128, (rows, columns // 2), dtype=torch.int8)
    scales = torch.randint(-6, -3, (rows, columns // 32)).exp2()
    return {"": codes, ".scale": scales}, Fp8Dequantize(None)._dequantize_one(codes, scales).float()


@pytest.mark.parametrize("beside", [True, False])
def test_they_load_as_their_decoded_weights_and_stay_packed(tmp_path, beside):
    sizes = {"hidden_size": 64, "moe_intermediate_size": 96, "q_lora_rank": 32, "o_lora_rank": 16}
    compressed_model.saved(tmp_path / "decoded", **sizes)
    decoded = load_file(tmp_path / "decoded/model.safetensors")
    in_fp8 = quantized.fp8(SETTINGS, (128, 128), ".scale").write
    stored = {}
    torch.manual_seed(0)
    for name, weight in decoded.items():
        write = in_fp4 if ".experts." in name else in_fp8 if re.match(IN_FP8, name) else None
        if not write:
            stored[published_name(name)] = weight.clone()
            continue
        parts, values = write(weight)
        weight.copy_(values)
        stored[published_name(name)] = parts[""].contiguous()
        stored[published_name(name).replace(".weight", ".scale")] = parts[".scale"].to(torch.float8_e8m0fnu)
    save_file(decoded, tmp_path / "decoded/model.safetensors")
    save_file(stored, tmp_path / "model.safetensors")
    fp4 = {"expert_dtype": "fp4"}
    keys = fp4 | {"quantization_config": SETTINGS} if beside else {"quantization_config": SETTINGS | fp4}
    tiny.write_json(tmp_path / "config.json", compressed_model.CONFIG | sizes | keys)

    ids = tiny.tokens(40)
    with specloom.load(tmp_path, "float32") as model, specloom.load(tmp_path / "decoded", "float32") as plain:
        tiny.assert_same(tiny.logits(model, ids), tiny.logits(plain, ids))
        schemes = quantized.schemes(model)
    assert None not in schemes["q"] | schemes["down"]
    assert len(schemes["down"]) == 2
