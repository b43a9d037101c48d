"""What a quantised checkpoint may not be, and how its lists of modules are read."""

import json
import shutil

import pytest
import torch

from specloom.errors import ConfigError
from specloom.weights.readers.quantized import patterns
from specloom.weights.readers.quantized.config import read_quantization
from specloom.weights.readers.quantized.patterns import Patterns
from support import quantized, tiny
from support.quantized import FORMATS

UP = "model.layers.1.mlp.up_proj"


@pytest.fixture(scope="module")
def _written(tmp_path_factory):
    return tmp_path_factory.mktemp("formats")


@pytest.fixture
def folder(_written, tmp_path, name):
    """In the format `name`."""
    if not (_written / name / "done").exists():
        quantized.saved(_written / name, FORMATS[name][0])
        tiny.tokenizer().save_pretrained(_written / name)
        (_written / name / "done").touch()
    return shutil.copytree(_written / name, tmp_path / "model")


@pytest.mark.parametrize(
    ("name", "suffix", "change", "words"),
    [
        ("fp8 blocks", "weight_scale_inv", None, "is missing"),
        ("fp8 blocks", "weight", None, "is missing"),
        ("fp8 blocks", "weight_scale_inv", lambda x: x[:1], "is [1, 1], but [160, 64] in FP8 needs [2, 1]"),
        ("fp8 blocks", "weight_scale_inv", lambda x: x.T, "is [1, 2]"),
        ("fp8 blocks", "weight_scale_inv", lambda x: x.int(), "is of type I32"),
        ("fp8 blocks", "weight", lambda x: x.float(), "is of type F32, but FP8 needs F8_E4M3"),
        ("fp8 blocks", "weight", lambda x: x.view(torch.float8_e5m2), "is of type F8_E5M2"),
        ("fp8 blocks", "weight", lambda x: x.flatten(), "is [10240], which is not the shape of any matrix"),
        ("fp8 blocks", "weight", lambda x: x[:150], "intermediate_size = 160 in config.json needs [160, 64]"),
        ("fp8 blocks", "weight_zero_point", lambda _: torch.ones(1), "has no place"),
        ("modelopt nvfp4", "weight_scale_2", None, "is missing"),
        ("modelopt nvfp4", "weight_scale_2", lambda x: x.repeat(2), "is [2]"),
        ("modelopt nvfp4", "weight_scale", lambda x: x.view(torch.uint8), "is of type U8, but NVFP4 needs F8_E4M3"),
        ("modelopt nvfp4", "weight_global_scale", lambda _: torch.ones(1), "has no place"),
        ("modelopt nvfp4", "pre_quant_scale", lambda _: torch.ones(64), "no part of the model uses"),
        ("ct nvfp4", "weight_global_scale", None, "is missing"),
        ("awq", "qzeros", None, "is missing"),
        ("awq", "scales", None, "is missing"),
        ("awq", "qweight", None, "is missing"),
        ("awq", "scales", lambda x: x.T, "is [160, 2]"),
        ("awq", "qzeros", lambda x: x[:1], "is [1, 20]"),
        ("gptq g_idx", "g_idx", None, "is missing"),
        ("gptq g_idx", "g_idx", lambda x: x + 1, "names groups outside the 2"),
        ("gptq g_idx", "g_idx", lambda x: x[1:], "is [63]"),
        ("ct int4 actorder", "weight_g_idx", None, "is missing"),
        ("ct int4 actorder", "weight_zero_point", None, "is missing"),
        ("ct int4 actorder", "weight_zero_point", lambda x: x[1:], "is [19, 2]"),
        ("ct int4 actorder", "weight_shape", lambda x: x * 2**40, "which is not int4 of"),
    ],
)
def test_a_tensor_that_is_missing_or_misshapen(folder, refused, suffix, change, words):
    quantized.edit_tensor(folder, f"{UP}.{suffix}", change)
    message = refused("generate", folder, "Hi")
    assert f"{UP}.{suffix}" in message and words in message, message


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("fp8 blocks", None, "is of type F8_E4M3, but the config names no quantisation"),
        ("modelopt nvfp4", None, "is of type U8, but the config names no quantisation"),
        ("awq", None, "qweight holds packed weights, but the config names no quantisation"),
        ("ct nvfp4", None, "weight_packed holds packed weights"),
        ("fp8 blocks", {"weight_block_size": [32, 32]}, "weight_scale_inv is [1, 1]"),
        ("fp8 blocks", {"modules_to_not_convert": ["layers.1.mlp"]}, "leaves model.layers.1.mlp.gate_proj unquantised"),
        ("modelopt nvfp4", {"ignore": ["*.1.mlp.up*"]}, f"leaves {UP} unquantised"),
        ("ct nvfp4", {"ignore": ["re:.*1.mlp.up"]}, f"leaves {UP} unquantised"),
        ("modelopt nvfp4", {"quant_algo": "FP8"}, "weight_scale_2 has no place"),
        ("awq", {"quant_method": "gptq"}, "scales is [2, 96]"),
        ("awq", {"group_size": 64}, "scales is [2, 96]"),
        ("gptq g_idx", {"bits": 8}, "scales is [2, 96]"),
    ],
)
def test_a_config_that_does_not_fit_its_tensors(folder, refused, name, changes, words):
    tiny.edit_json(folder / "config.json", quantization_config=changes and FORMATS[name][0].settings | changes)
    assert words in refused("generate", folder, "Hi")


@pytest.mark.parametrize("name", ["fp8 blocks", "awq", "ct nvfp4"])
def test_a_plain_projection_that_is_not_listed_as_ignored(folder, refused):
    plain = {f"{UP}.weight": torch.ones(160, 64)}
    tiny.edit_tensors(folder, lambda tensors: {k: v for k, v in tensors.items() if UP not in k} | plain)
    assert f"{UP}.weight is of type F32, but the config says that it is quantised" in refused("generate", folder, "Hi")


@pytest.mark.parametrize("name", ["ct int4 unpacked"])
def test_codes_wider_than_the_config_says(folder, cli):
    tiny.edit_tensors(folder, lambda tensors: tensors[f"{UP}.weight"][5].fill_(8))
    outcome = cli("generate", folder, "Hi")
    assert outcome.status == 2 and f"{UP}.weight has values of more than the 4 bits" in outcome.err


def group(**changes):
    weights = {"num_bits": 4, "strategy": "group", "group_size": 32} | changes
    return FORMATS["ct int4"][0].settings | {"config_groups": {"a": {"targets": ["Linear"], "weights": weights}}}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"quant_method": "bitsandbytes"}, "quantised (bitsandbytes, with load_in_4bit and load_in_8bit both false)"),
        ({"load_in_4bit": True, "bnb_4bit_quant_type": "af4"}, 'bitsandbytes, bnb_4bit_quant_type = "af4"'),
        ({"quant_method": "mlx", "bits": 7}, "bits = 7"),
        ({"quant_method": "mlx", "mode": "mxfp4", "group_size": 64}, "group_size = 64"),
        ({"quant_method": "mlx", "lm_head": {"mode": "ternary"}}, 'mode = "ternary"'),
        ({"quant_method": "mlx", "hadamard_size": 128}, "with hadamard_size"),
        ({"quant_method": "exl3"}, "quantised (exl3)"),
        ({"bits": 4}, "quantised (of an unknown kind)"),
        ("int4", "quantised (int4)"),
        ({"quant_method": "awq", "version": "gemv"}, 'quantised (awq, version = "gemv")'),
        ({"quant_method": "awq", "w_bit": 8}, "w_bit = 8"),
        ({"quant_method": "awq", "pack_dtype": "int16"}, 'pack_dtype = "int16"'),
        ({"quant_method": "awq", "method": "paroquant"}, 'method = "paroquant"'),
        ({"quant_method": "gptq", "bits": 3, "meta": {"quantizer": "gptqmodel:5.8.0"}}, "GPTQModel before 7.0"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"a": {"format": "gptq_p"}}}, 'format = "gptq_p"'),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"a": {"adapter": {"rank": 4}}}}, "with adapter"),
        ({"quant_method": "fp8", "weight_scale_semantics": "log"}, 'weight_scale_semantics = "log"'),
        ({"quant_method": "fp8", "weight_scale_method": "column"}, 'weight_scale_method = "column"'),
        ({"quant_method": "fp8", "weight_scale_method": "row", "format": "float8_e5m2"}, 'format = "float8_e5m2"'),
        ({"quant_method": "fp8", "rotation": "hadamard"}, "quantised (fp8, with rotation)"),
        ({"quant_algo": "NVFP4", "transform_config": {"config_groups": {"u": {}}}}, "rotations"),
        (group(sub_block_structure=[1, 32]), "sub_block_structure = [1, 32]"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, 'checkpoint_format = "marlin"'),
        ({"quant_method": "gptq", "bits": 4, "is_marlin_format": True}, "is_marlin_format = true"),
        ({"quant_method": "gptq", "bits": 4, "rotation": "hadamard"}, "quantised (gptq, with rotation)"),
        ({"quant_method": "gptq", "bits": 5}, "quantised (gptq, bits = 5)"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 0}, "group_size must be"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": [1]}, "dynamic must be an object"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, 'quantised (fp8, fmt = "e5m2")'),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "weight_block_size must be two sizes"),
        ({"quant_method": "fp8", "ignored_layers": "lm_head"}, "ignored_layers must be a list"),
        ({"quant_algo": "NVFP4_AWQ"}, "quantised (ModelOpt, NVFP4_AWQ)"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "W4A8_AWQ"}}}, "W4A8_AWQ"),
        (group() | {"format": "marlin-24"}, 'quantised (compressed-tensors, format = "marlin-24")'),
        (group() | {"format": "dense"}, 'format = "dense"'),
        (group() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (group() | {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}}, "rotations"),
        (group(type="codebook"), 'type = "codebook"'),
        (group(type="float"), "4-bit float weights as pack-quantized"),
        (group(strategy="attn_head"), 'strategy = "attn_head"'),
        (group() | {"ignore": ["re:("]}, "is not a regular expression"),
        (group() | {"ignore": ["re:(a{999}){999}"]}, "repeats more than"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_settings_that_are_refused_by_name(settings, words):
    with pytest.raises(ConfigError, match=r"^config\.json: quantization_config") as caught:
        read_quantization({"text_config": {"quantization_config": settings}}, "config.json")
    assert words in str(caught.value)


def test_no_value_of_any_setting_gives_a_traceback():
    def changed(node):
        for key, value in node.items():
            others = [None, True, -3, 2.5, "", "x", [], [[]], {"a": 1}, 10**30]
            yield from (node | {key: other} for other in [*others, *(changed(value) if type(value) is dict else ())])

    refusals = 0
    for name in ("fp8 blocks", "modelopt nvfp4", "awq", "gptq", "ct nvfp4", "ct fp8 blocks", "ct int4 actorder"):
        for settings in changed(json.loads(json.dumps(FORMATS[name][0].settings))):
            try:
                assert read_quantization({"quantization_config": settings}, "config.json").name
            except ConfigError:
                refusals += 1
    assert refusals > 300


@pytest.mark.parametrize(
    ("dialect", "pattern", "matched", "unmatched"),
    [
        ("exact", "model.layers.1.mlp", "model.language_model.layers.1.mlp", "model.layers.1.mlp.up_proj"),
        ("exact", "lm_head", "language_model.lm_head", "mtp.lm_head"),
        ("exact", "re:model.language_model.layers.1.*gate$", "model.layers.1.mlp.gate", "model.layers.1.mlp.gate_proj"),
        ("glob", "model.layers.1.*", "model.layers.1.mlp.up_proj", "model.layers.10.mlp.up_proj"),
        (
            "glob",
            "*.mlp.shared_expert.*",
            "model.layers.1.mlp.shared_expert.up",
            "model.layers.1.mlp.shared_expert_gate",
        ),
        ("free", "mlp.gate", "model.layers.1.mlp.gate", "model.layers.1.mlp.gate_proj"),
        ("free", "model.layers.0.", "language_model.model.layers.0.mlp.up_proj", "mtp.layers.0.mlp.up_proj"),
        ("free", "model.layers.1", "model.layers.1.mlp.up_proj", "model.layers.10.mlp.up_proj"),
        ("free", "model.layers.*.self_attn", "model.layers.3.self_attn.q_proj", "model.layers.3.mlp.up_proj"),
        ("free", r"model\.layers\.(1|2)", "model.layers.2.mlp.up_proj", "model.layers.20.mlp.up_proj"),
        ("free", ".*attn", "model.layers.2.self_attn.q_proj", "model.layers.2.attn_out"),
    ],
)
def test_lists_of_modules(dialect, pattern, matched, unmatched):
    found = Patterns([pattern], dialect, "config.json")
    assert found.match(matched) and not found.match(unmatched)


def test_an_expression_that_never_ends(monkeypatch):
    monkeypatch.setattr(patterns, "MAX_SECONDS", 0.01)
    with pytest.raises(ConfigError, match="takes more than"):
        Patterns([r"re:(.|..|.?.)*(.|..)*\1\2!"], "exact", "config.json").match(
            "model.layers.0.self_attn.q_proj" * 3 + "!x"
        )
