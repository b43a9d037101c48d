"""Checkpoints that mlx-lm converts, against its own logits. `make test-makers` installs it."""

import shutil

import numpy as np
import pytest
import torch
import transformers

import specloom
from specloom.errors import CheckpointError, SpecloomError
from support import quantized, tiny
from support.makers import IDS, assert_near_the_source, assert_proved, installed, our_logits

SIZES = {"vocab_size": 288, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "rope_theta": 10000.0}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
HYBRID = {"num_experts": 4, "shared_expert_intermediate_size": 96, "full_attention_interval": 2} | EXPERTS
HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 32}
HYBRID |= {"linear_value_head_dim": 16, "partial_rotary_factor": 0.25}
LATENT = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "q_lora_rank": 96} | EXPERTS
LATENT |= {"kv_lora_rank": 64, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 48, "head_dim": 16}
LATENT |= {"num_key_value_heads": 4}
UP = "model.layers.0.mlp.up_proj"


def source(folder, model_type="llama", **changes):
    installed("mlx_lm")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SIZES | changes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    model.set_experts_implementation("eager")
    for parameter in model.parameters():
        parameter.add_(torch.randn_like(parameter) * (parameter.shape[-1] ** -0.5 if parameter.dim() > 1 else 0.2))
    model.save_pretrained(folder)
    older = {key: value for key, value in (SIZES | changes).items() if key != "head_dim"}  # as mlx-lm reads them
    tiny.edit_json(folder / "config.json", **older)
    tiny.tokenizer().save_pretrained(folder)
    return model


def converted(folder, target, **options):
    import mlx_lm

    mlx_lm.convert(str(folder), str(target), **{"quantize": True, "q_group_size": 32} | options)
    return target


def assert_as_they_run_it(folder, model=None):
    import mlx.core as mx
    from mlx_lm.utils import load_model

    mx.disable_compile()  # it would run a C++ compiler
    model = model or load_model(folder)[0]
    model.set_dtype(mx.float32)
    tiny.assert_same(our_logits(folder), torch.from_numpy(np.array(model(mx.array([IDS]))[0])))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return folder, source(folder)


@pytest.mark.parametrize(
    ("options", "down", "most"),
    [
        ({"q_bits": 2}, {"int2/32"}, 1.3),
        ({"q_bits": 3, "dtype": "float16"}, {"int3/32"}, 0.85),
        ({"q_bits": 4, "q_group_size": 64, "dtype": "bfloat16"}, {"int4/64"}, 0.4),
        ({"q_bits": 5, "q_group_size": 128}, {"int5/128"}, 0.25),
        ({"q_bits": 6, "dtype": "bfloat16"}, {"int6/32"}, 0.12),
        ({"q_bits": 8, "q_group_size": 64, "dtype": "float16"}, {"int8/64"}, 0.03),
        ({"quant_predicate": "mixed_3_6"}, {"int3/32", "int6/32"}, 0.85),
        ({"q_mode": "mxfp4"}, {"e2m1/32"}, 0.6),
        ({"q_mode": "nvfp4", "q_group_size": 16}, {"e2m1/16"}, 0.5),
        ({"q_mode": "mxfp8"}, {"e4m3/32"}, 0.3),
    ],
    ids=lambda value: str(sorted(value) if isinstance(value, set) else value),  # every worker needs the same id
)
def test_each_format(llama, tmp_path, options, down, most):
    folder = converted(llama[0], tmp_path / "mlx", **options)
    assert quantized.schemes(specloom.load(folder, "float32", "cpu"))["down"] == down
    assert_as_they_run_it(folder)
    assert_near_the_source(folder, llama[1], most)


@pytest.mark.parametrize(
    ("model_type", "changes", "options"),
    [
        ("qwen3_next", HYBRID, {}),  # its norms are stored as 1 + w, and its routers have 8 bits
        ("deepseek_v3", LATENT, {}),  # the keys' matrices are transposed before they are quantised
        ("gemma3_text", {"query_pre_attn_scalar": 32, "sliding_window_pattern": 2}, {}),  # its norms stay w
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_quantised_family(tmp_path, model_type, changes, options):
    source(tmp_path / "source", model_type, **changes)
    assert_as_they_run_it(converted(tmp_path / "source", tmp_path / "mlx", **options))


def test_experts_that_were_published_in_mxfp4_keep_it_beside_integers(tmp_path):
    folder = tmp_path / "source"
    rotary = {"rope_type": "default", "rope_theta": SIZES["rope_theta"]}  # mlx-lm reads only the older keys
    model = source(folder, "gpt_oss", num_local_experts=4, num_experts_per_tok=2, rope_parameters=rotary)
    quantized.quantize_folder(folder, model, {"quant_method": "mxfp4"}, quantized.mxfp4_blocks, r".*experts.*_proj$")
    folder = converted(folder, tmp_path / "mlx", q_bits=8)
    schemes = quantized.schemes(specloom.load(folder, "float32", "cpu"))
    assert (schemes["down"], schemes["q"]) == ({"e2m1/32"}, {"int8/32"})
    assert_as_they_run_it(folder)


def test_a_comparison_is_refused_where_mlx_has_moved_the_tensors(tmp_path):
    source(tmp_path / "source", "mixtral", num_local_experts=2, num_experts_per_tok=2)
    with pytest.raises(SpecloomError, match="mlx-lm has rearranged the tensors"):
        specloom.compare(converted(tmp_path / "source", tmp_path / "mlx"))


def test_experts_with_a_global_scale(tmp_path):
    """MLX multiplies by these only on a GPU, so it decodes them first."""
    model = source(tmp_path / "source", "mixtral", num_local_experts=2, num_experts_per_tok=2)
    import mlx.core as mx
    from mlx_lm import utils
    from mlx_lm.models.switch_layers import SwitchLinear

    theirs, config = utils.load_model(tmp_path / "source")
    theirs, config = utils.quantize_model(theirs, config, 16, 4, "nvfp4", global_scale=True)
    utils.save_model(tmp_path, theirs)
    utils.save_config(config, tmp_path / "config.json")
    assert_near_the_source(tmp_path, model, 0.5)
    for _, stack in theirs.named_modules():
        if "global_scale" in stack:
            experts = zip(stack.weight, stack.scales, stack.global_scale, strict=True)
            decoded = [mx.dequantize(w, s, mode="nvfp4", global_scale=g, dtype=mx.float32) for w, s, g in experts]
            stack.weight = mx.stack(decoded)
            stack.__class__ = SwitchLinear
    assert_as_they_run_it(tmp_path, theirs)


def test_an_unquantised_file_of_a_family_that_is_transposed(tmp_path):
    model = source(tmp_path / "source", "gpt2", n_ctx=1024, n_embd=128, n_head=4, n_layer=2, num_key_value_heads=4)
    tiny.edit_tensors(  # mlx-lm takes only the names of the first release
        tmp_path / "source", lambda tensors: {name.removeprefix("transformer."): own for name, own in tensors.items()}
    )
    folder = converted(tmp_path / "source", tmp_path / "mlx", quantize=False)
    tiny.assert_same(our_logits(folder), tiny.logits(model, IDS))


@pytest.fixture(scope="module")
def four_bits(llama, tmp_path_factory):
    return converted(llama[0], tmp_path_factory.mktemp("four") / "mlx")


def test_a_comparison_has_mlx_decode_the_weights(four_bits):
    assert_proved(four_bits, "mlx")


def test_a_conversion_keeps_the_weights(four_bits, tmp_path, cli):
    assert cli("convert", four_bits, tmp_path / "ours").status == 0
    assert torch.equal(our_logits(tmp_path / "ours"), our_logits(four_bits))


@pytest.mark.parametrize(
    ("suffix", "change", "words"),
    [
        ("biases", None, "biases is missing"),
        ("scales", None, "scales is missing"),
        ("scales", lambda x: x[:, :2], "scales is [256, 2], but [256, 128] in int4 needs [256, 4]"),
        ("biases", lambda x: x.half(), "biases is of type F16"),
        ("weight", lambda x: x.view(torch.int32)[:, :3].contiguous().view(x.dtype), "not int4 in groups of 32"),
    ],
)
def test_a_damaged_weight_is_named(four_bits, tmp_path, suffix, change, words):
    folder = shutil.copytree(four_bits, tmp_path / "model")
    quantized.edit_tensor(folder, f"{UP}.{suffix}", change)
    with pytest.raises(CheckpointError) as raised:
        specloom.load(folder, device="cpu")
    assert UP in str(raised.value) and words in str(raised.value)
