"""Each quantised format against its makers' own code. `make test-makers` installs those that are not dependencies."""

import copy
import importlib.util
from pathlib import Path

import pytest
import torch
import transformers

from support import quantized, tiny
from support.makers import IDS, assert_near_the_source, assert_proved, installed, our_logits
from support.quantized import Format

SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 4}
SIZES |= {"head_dim": 32, "num_hidden_layers": 1}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    model = tiny.reference(**SIZES, eos_token_id=tiny.END, pad_token_id=tiny.OTHER_END)
    model.model.layers[0].mlp.up_proj.weight[::7, :32].abs_()  # groups whose zero point is 0
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder, model


def test_fp8_as_transformers_writes_and_loads_it(tmp_path):
    from transformers.integrations.finegrained_fp8 import Fp8Quantize
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    settings = transformers.FineGrainedFP8Config(weight_block_size=(32, 64))
    writer = Fp8Quantize(FineGrainedFP8HfQuantizer(settings))

    def write(weight):
        parts = writer.convert({"any.weight": [weight]})
        return {name.removeprefix("any.weight"): part for name, part in parts.items()}, weight

    plain = quantized.saved(tmp_path, Format(settings.to_dict(), write), **SIZES)
    decoding = transformers.FineGrainedFP8Config(dequantize=True)
    theirs = type(plain).from_pretrained(tmp_path, quantization_config=decoding, dtype=torch.float32)
    tiny.assert_same(our_logits(tmp_path), tiny.logits(theirs.requires_grad_(False), IDS))
    assert_near_the_source(tmp_path, plain, 0.12)
    assert_proved(tmp_path, "transformers")


def test_mxfp4_as_transformers_loads_it(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 4}
    sizes |= {"num_key_value_heads": 2, "head_dim": 16, "num_local_experts": 3, "num_experts_per_tok": 2}
    torch.manual_seed(0)
    model = transformers.GptOssForCausalLM(transformers.GptOssConfig(vocab_size=tiny.VOCABULARY, **sizes))
    model.save_pretrained(tmp_path)
    settings = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
    quantized.quantize_folder(tmp_path, model, settings, quantized.mxfp4_blocks, r".*experts\.\w+_proj$")
    options = {"quantization_config": transformers.Mxfp4Config(dequantize=True), "experts_implementation": "eager"}
    theirs = type(model).from_pretrained(tmp_path, dtype=torch.float32, **options).float().requires_grad_(False)
    tiny.assert_same(our_logits(tmp_path), tiny.logits(theirs, IDS))
    assert_proved(tmp_path, "transformers")


@pytest.mark.parametrize(
    ("recipe", "most"),
    [
        ("FP8_DEFAULT", 0.12),
        ("FP8_PER_CHANNEL_PER_TOKEN", 0.12),
        ("FP8_2D_BLOCKWISE_WEIGHT_ONLY", 0.12),
        ("INT8_WEIGHT_ONLY", 0.03),
        ("MXFP8_DEFAULT", 0.12),
        ("MXFP4_DEFAULT", 0.4),
        ("W4A8_MXFP4_FP8", 0.4),
        ("NVFP4_DEFAULT", 0.4),
        ("W4A16_NVFP4", 0.4),
        ("W4A8_NVFP4_FP8", 0.4),
        ("mixed", 0.4),
    ],
)
def test_what_modelopt_exports(source, tmp_path, recipe, most):
    installed("modelopt")
    from modelopt.torch import export, quantization

    settings = copy.deepcopy(getattr(quantization, "FP8_DEFAULT_CFG" if recipe == "mixed" else f"{recipe}_CFG"))
    if recipe == "mixed":
        narrower = [rule for rule in quantization.NVFP4_MLP_ONLY_CFG["quant_cfg"] if "cfg" in rule]
        settings["quant_cfg"] += copy.deepcopy(narrower)
    model = transformers.AutoModelForCausalLM.from_pretrained(source[0])
    quantization.quantize(model, settings, lambda model: model(torch.tensor([IDS])))
    export.export_hf_checkpoint(model, export_dir=tmp_path)
    assert ("MIXED_PRECISION" in (tmp_path / "hf_quant_config.json").read_text()) == (recipe == "mixed")
    assert_near_the_source(tmp_path, source[1], most)
    assert_proved(tmp_path, "nvidia-modelopt")


_WIDER_DOWN = {r"+:.*\.mlp\.down_proj": {"bits": 8}, r"+:.*\.mlp\..*": {"group_size": 64}, r"-:.*\.gate_proj": {}}


@pytest.mark.parametrize(
    ("kind", "options", "most"),
    [
        ("FP8Config", {}, 0.12),
        ("FP8Config", {"weight_scale_method": "tensor"}, 0.12),
        ("FP8Config", {"weight_scale_method": "block", "weight_block_size": [32, 64]}, 0.12),
        ("FP8Config", {"dynamic": {"+:.*up_proj": {"weight_scale_method": "tensor"}, "-:.*k_proj": {}}}, 0.12),
        ("RTNConfig", {"bits": 2, "group_size": 32, "sym": False}, 1.0),
        ("RTNConfig", {"bits": 3, "group_size": 32, "sym": False}, 0.6),
        ("RTNConfig", {"bits": 4, "group_size": 32, "sym": False}, 0.4),
        ("RTNConfig", {"bits": 8, "group_size": 32, "sym": False}, 0.03),
        ("RTNConfig", {"bits": 4, "group_size": -1}, 0.4),
        ("RTNConfig", {"bits": 4, "group_size": 32, "sym": False, "format": "gptq_v2"}, 0.4),
        ("GPTQConfig", {"bits": 4, "group_size": 32, "sym": False, "desc_act": True}, 0.4),
        ("GPTQConfig", {"bits": 4, "group_size": 32, "dynamic": _WIDER_DOWN}, 0.4),
        ("AWQConfig", {"group_size": 32}, 0.4),
        ("AWQConfig", {"group_size": 32, "sym": False}, 0.4),
    ],
    ids=str,
)
def test_what_gptqmodel_saves(source, tmp_path, monkeypatch, kind, options, most):
    installed("gptqmodel")
    monkeypatch.chdir(tmp_path)  # it leaves logs there
    from gptqmodel import GPTQModel
    from gptqmodel.quantization import config

    settings = getattr(config, kind)(**copy.deepcopy(options), offload_to_disk=False, device="cpu")
    model = GPTQModel.load(str(source[0]), settings)
    samples = [{"input_ids": tiny.tokens(150, seed), "attention_mask": [1] * 150} for seed in range(4)]
    model.quantize(samples if kind in ("GPTQConfig", "AWQConfig") else None)
    model.save(str(tmp_path / "saved"))
    assert_near_the_source(tmp_path / "saved", source[1], most)
    assert_proved(tmp_path / "saved", "gptqmodel")


def on_a_grid(weight, bits, group, order):
    """A linear module whose weights a packer can store exactly; and its scales and zero points, [rows, groups]."""
    rows, columns = weight.shape
    scales = (2.0 ** torch.randint(-bits - 3, -bits - 1, (rows, columns // group))).half()
    zeros = torch.randint(1, 2**bits, scales.shape).half()  # AutoGPTQ cannot store a 0
    linear = torch.nn.Linear(columns, rows, bias=False).requires_grad_(False)
    linear.weight.copy_((torch.randint(2**bits, weight.shape) - zeros[:, order]) * scales[:, order])
    return linear, scales, zeros


def test_what_autoawq_packs(tmp_path):
    installed("awq")
    from awq.models._config import AwqConfig
    from awq.modules.linear.gemm import WQLinear_GEMM

    def write(weight):
        linear, scales, zeros = on_a_grid(weight, 4, 32, torch.arange(weight.shape[1]) // 32)
        packed = WQLinear_GEMM.from_linear(linear, 4, 32, scales=scales.T.contiguous(), zeros=zeros.T.contiguous())
        return {f".{name}": part for name, part in packed.state_dict().items()}, linear.weight.data

    reference = quantized.saved(tmp_path, Format(AwqConfig(q_group_size=32).to_transformers_dict(), write), **SIZES)
    tiny.assert_same(our_logits(tmp_path), tiny.logits(reference, IDS))


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_what_autogptq_packs(tmp_path, bits):
    # The package as a whole needs an older transformers, but this file of it does not.
    path = Path(installed("auto_gptq").origin).parent / "nn_modules" / "qlinear" / "qlinear_cuda.py"
    found = importlib.util.spec_from_file_location("autogptq_linear", path)
    packer = importlib.util.module_from_spec(found)
    found.loader.exec_module(packer)

    def write(weight):
        order = torch.randperm(weight.shape[1], dtype=torch.int32) // 32
        linear, scales, zeros = on_a_grid(weight, bits, 32, order)
        packed = packer.QuantLinear(bits, 32, *reversed(weight.shape), bias=True)
        packed.pack(linear, scales.float(), zeros.float(), order)
        return {f".{name}": part for name, part in packed.state_dict().items()}, linear.weight.data

    settings = {"quant_method": "gptq", "bits": bits, "group_size": 32, "desc_act": True, "sym": False}
    reference = quantized.saved(tmp_path, Format(settings, write), **SIZES)
    tiny.assert_same(our_logits(tmp_path), tiny.logits(reference, IDS))
