"""GGUF models, against transformers on the same weights."""

import json
import math
from itertools import cycle

import pytest
import torch

import specloom
from specloom.engine.model import loaded_of
from specloom.errors import CheckpointError
from specloom.kernels.schemes import Scheme
from support import gguf_files, tiny
from support.gguf_files import ARCHITECTURES, fuse, metadata_of, reference, tensors_of, write

IDS = tiny.tokens(24)
WIDE = {  # rows of whole blocks
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 32,
}
WIDE_HYBRID = WIDE | {"linear_value_head_dim": 64, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 64}


def assert_matches(path, theirs, ids=IDS, **options):
    model = specloom.load(path, device="cpu", **options)
    tiny.assert_same(tiny.logits(model, ids), tiny.logits(theirs, ids))
    return model


@pytest.mark.parametrize("family", ARCHITECTURES)
def test_every_architecture(tmp_path, family):
    theirs = reference(family)
    model = assert_matches(gguf_files.saved(tmp_path / "m.gguf", theirs), theirs)
    assert model.model_type == {"mistral": "llama"}.get(family, family.removesuffix("_text"))
    assert (model.dtype, model.tokenizer) == (torch.float32, None)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 300.0}}),
        ("qwen3_5_text", {"tie_word_embeddings": True, "linear_num_value_heads": 6}),
        ("qwen3_5_moe_text", {"linear_num_key_heads": 3, "linear_num_value_heads": 6}),
        ("qwen3_5_text", {"linear_num_value_heads": 2, "layer_types": ["full_attention", "linear_attention"]}),
        ("qwen3_next", {"linear_num_value_heads": 6}),
    ],
)
def test_settings(tmp_path, family, changes):
    theirs = reference(family, **changes)
    assert_matches(gguf_files.saved(tmp_path / "m.gguf", theirs), theirs)


@pytest.mark.parametrize(
    ("family", "rope"),
    [
        ("llama", {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}),
        ("qwen3", {"rope_type": "yarn"}),
        ("qwen3", {"rope_type": "yarn", "beta_fast": 3.0, "truncate": False}),
        ("qwen3_5_text", {"rope_type": "yarn", "partial_rotary_factor": 0.5}),
    ],
)
def test_stretched_rotary_up_to_the_end_of_the_context(tmp_path, family, rope):
    rope = rope | {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 32}
    theirs = reference(family, rope_parameters=rope, max_position_embeddings=128)
    assert_matches(gguf_files.saved(tmp_path / "m.gguf", theirs), theirs, tiny.tokens(128))


@pytest.mark.parametrize("key", ["attn_factor", "attention_factor"])
def test_the_ambiguous_yarn_factor_is_ignored_with_a_notice(tmp_path, caplog, key):
    rope = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 32}
    theirs = reference("qwen3", rope_parameters=rope | {key: 0.875}, max_position_embeddings=128)
    path = gguf_files.saved(tmp_path / "m.gguf", theirs, {".rope.scaling.yarn_attn_factor": 0.875})
    advice = {"rope_parameters.attention_factor": 0.875} if key == "attention_factor" else None
    ids = tiny.tokens(40)
    tiny.assert_same(tiny.logits(specloom.load(path, config_overrides=advice), ids), tiny.logits(theirs, ids))
    assert ("--set rope_parameters.attention_factor=0.875" in caplog.text) == (advice is None)


def test_a_window_is_taken_from_the_file_or_from_the_user(tmp_path):
    theirs = reference("mistral", sliding_window=5)
    recorded = gguf_files.saved(tmp_path / "a.gguf", theirs, {".attention.sliding_window": 5})
    assert assert_matches(recorded, theirs).model_type == "mistral"
    bare = gguf_files.saved(tmp_path / "b.gguf", theirs)
    assert_matches(bare, theirs, spec="mistral", config_overrides={"sliding_window": 5})


def test_older_files_give_only_the_interval_of_full_attention(tmp_path):
    theirs = reference("qwen3_5_text")
    metadata = {".attention.recurrent_layers": None, ".full_attention_interval": 2}
    assert_matches(gguf_files.saved(tmp_path / "m.gguf", theirs, metadata), theirs)


QKV, EXPERTS = ("attn_qkv", "attn_q", "attn_k", "attn_v"), ("ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps")
MERGED = [("attn_qkv_gate", "attn_qkv", "attn_gate"), ("ssm_beta_alpha", "ssm_beta", "ssm_alpha")]


@pytest.mark.parametrize(
    ("family", "fusions"),
    [
        ("llama", [QKV]),
        ("qwen2", [QKV]),
        ("qwen3_moe", [QKV, EXPERTS]),
        ("qwen3_5_text", MERGED),
        ("qwen3_5_moe_text", [*MERGED, QKV, EXPERTS]),
        ("qwen3_next", [QKV, EXPERTS]),
    ],
)
def test_fused_tensors(tmp_path, family, fusions):
    theirs = reference(family)
    tensors = tensors_of(theirs)
    for fusion in fusions:
        fuse(tensors, *fusion)
    assert_matches(write(tmp_path / "m.gguf", ARCHITECTURES[family], metadata_of(theirs.config), tensors), theirs)


def test_the_first_layout_of_qwen3_next(tmp_path):
    theirs = reference("qwen3_next")
    tensors = tensors_of(theirs)
    del tensors["blk.0.attn_qkv.weight"], tensors["blk.0.attn_gate.weight"]
    tensors["blk.0.ssm_in.weight"] = theirs.model.layers[0].linear_attn.in_proj_qkvz.weight
    assert_matches(write(tmp_path / "m.gguf", "qwen3next", metadata_of(theirs.config), tensors), theirs)


def quantized(path, theirs, kinds, fusions=()):
    """Fills the matrices of a file with random blocks, and gives `theirs` what the `gguf` package decodes them to."""
    parameters = [parameter for parameter in theirs.parameters() if parameter.dim() > 1]
    flat = torch.cat([parameter.flatten() for parameter in parameters])
    tensors = tensors_of(theirs)
    # Converting weights that are their own indices shows where each one goes.
    torch.nn.utils.vector_to_parameters(torch.arange(len(flat), dtype=torch.float32), parameters)
    places, kinds = tensors_of(theirs), cycle(kinds)
    for fusion in fusions:
        fuse(tensors, *fusion)
        fuse(places, *fusion)
    for seed, (name, tensor) in enumerate(tensors.items()):
        if tensor.dim() > 1 and "conv1d" not in name and "gate_inp" not in name:
            kind = next(kinds) if tensor.shape[-1] % 256 == 0 else "Q5_0"
            tensors[name] = gguf_files.random_blocks(kind, tensor.shape, seed)
            flat[places[name].long()] = tensors[name].decoded()
    torch.nn.utils.vector_to_parameters(flat, parameters)
    return write(path, ARCHITECTURES[theirs.config.model_type], metadata_of(theirs.config), tensors)


def storage(model):
    return {(p.place.path, p.role): p.band for p in loaded_of(model).stacks[0].weights.parameters if p.band}


@pytest.mark.parametrize(
    ("family", "sizes", "fusions"),
    [
        ("llama", WIDE, []),
        ("qwen3_5_moe_text", WIDE_HYBRID, []),
        ("qwen3_5_moe_text", WIDE_HYBRID, [*MERGED, QKV, EXPERTS]),
    ],
)
def test_six_types_stay_packed_however_they_are_mixed(tmp_path, backend, caplog, family, sizes, fusions):
    theirs = reference(family, **sizes)
    path = quantized(tmp_path / "m.gguf", theirs, ["Q4_K", "Q6_K", "Q8_0", "Q5_K", "Q4_0", "Q5_0"], fusions)
    bands = storage(assert_matches(path, theirs, dtype="float32", backend=backend))
    plain = {role for (_, role), band in bands.items() if not isinstance(band.storage, Scheme)}
    assert plain <= {"router", "shared_gate"}
    assert "cannot stay packed" not in caplog.text


def test_sixteen_bits_by_default_but_routers_stay_exact(tmp_path):
    theirs = reference("qwen3_5_moe_text", **WIDE_HYBRID, num_experts_per_tok=5)
    model = specloom.load(quantized(tmp_path / "m.gguf", theirs, ["Q8_0"]), device="cpu")
    assert model.dtype == torch.bfloat16
    assert storage(model)[("ffn",), "router"].storage == torch.float32
    exact, rounded = tiny.logits(theirs, IDS), tiny.logits(theirs.bfloat16(), IDS).float()
    assert (tiny.logits(model, IDS) - exact).norm() < 3 * (rounded - exact).norm()  # activations have only 8 bits


def test_the_small_types_stay_packed_and_can_be_converted(tmp_path, cli, caplog):
    theirs = reference("qwen3_5_moe_text", **WIDE_HYBRID)
    path = quantized(tmp_path / "m.gguf", theirs, ["Q2_K", "Q3_K", "IQ4_XS", "IQ3_XXS", "IQ2_S", "MXFP4", "TQ1_0"])
    assert cli("convert", path, tmp_path / "again", "--quantize", "exact").status == 0
    for source in (path, tmp_path / "again"):
        bands = storage(assert_matches(source, theirs, dtype="float32"))
        plain = {role for (_, role), band in bands.items() if not isinstance(band.storage, Scheme)}
        assert plain <= {"router", "shared_gate"}
    assert "cannot stay packed" not in caplog.text


def scaled_down(path, theirs, kind, shape=None):
    """A file in which every matrix of the layers has a scale beside it, and a file of the products."""
    tensors = tensors_of(theirs)
    scales = {}
    for seed, (name, weight) in enumerate(list(tensors.items())):
        if name.startswith("blk") and weight.dim() > 1 and "gate_inp" not in name:
            tensors[name] = gguf_files.random_blocks(kind, weight.shape, seed)
            decoded = tensors[name].decoded()
            scale = torch.linspace(0.5, 1, math.prod(weight.shape[:-2])) / decoded.std() / 16
            scales[name] = decoded * scale.view(*weight.shape[:-2], 1, 1)
            tensors[name.replace("weight", "scale")] = scale if shape is None else torch.ones(shape)
            tensors[name.replace("weight", "input_scale")] = torch.full_like(scale, 3)
    metadata = metadata_of(theirs.config)
    plain = write(path.with_name("plain.gguf"), "qwen3moe", metadata, tensors_of(theirs) | scales)
    return write(path, "qwen3moe", metadata, tensors | {"blk.0.attn_k.k_scale": torch.ones(1)}), plain


@pytest.mark.parametrize(("kind", "packed"), [("NVFP4", True), ("Q4_K", False)])
def test_a_scale_beside_a_weight_multiplies_it(tmp_path, caplog, kind, packed):
    theirs = reference("qwen3_moe", **WIDE, moe_intermediate_size=256)
    ours, plain = (specloom.load(each, "float32", "cpu") for each in scaled_down(tmp_path / "m.gguf", theirs, kind))
    tiny.assert_same(tiny.logits(ours, IDS), tiny.logits(plain, IDS))
    assert ("cannot stay packed" not in caplog.text) == packed
    with pytest.raises(CheckpointError, match=r"scale is \[7\], but blk.* takes one number"):
        specloom.load(scaled_down(tmp_path / "bad.gguf", theirs, kind, 7)[0])


def test_reordered_columns_are_put_back_before_they_are_rounded_again(tmp_path):
    theirs = reference("qwen3_5_text", **WIDE, linear_value_head_dim=64)
    path = quantized(tmp_path / "m.gguf", theirs, ["Q8_0"])
    from_file, from_floats = (specloom.load(each, "float32", "cpu", quantize="default=int4") for each in (path, theirs))
    tiny.assert_same(tiny.logits(from_file, IDS), tiny.logits(from_floats, IDS))


def test_a_file_of_halves_runs_in_them(tmp_path):
    theirs = reference("llama")
    tensors = {name: tensor.half() if tensor.dim() > 1 else tensor for name, tensor in tensors_of(theirs).items()}
    path = write(tmp_path / "m.gguf", "llama", metadata_of(theirs.config), tensors)
    assert specloom.load(path, device="cpu").dtype == torch.float16
    for parameter in theirs.parameters():
        parameter.copy_(parameter.half() if parameter.dim() > 1 else parameter)
    assert_matches(path, theirs, dtype="float32")


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"])
def test_original_or_converted_with_or_without_a_draft_head(tmp_path, cli, family):
    """The 1 that a converter adds to the norms is taken off once, whatever else the file holds."""
    theirs = reference(family)
    qwen, after = gguf_files.draft_head(theirs)
    tensors = tensors_of(theirs, theirs.state_dict() | after)
    path = write(tmp_path / "m.gguf", ARCHITECTURES[family], metadata_of(theirs.config, drafts=1), tensors)
    plain = assert_matches(path, theirs)
    assert_matches(gguf_files.saved(tmp_path / "headless.gguf", theirs), theirs, speculate=2)

    original = specloom.load(theirs.state_dict() | qwen, config=theirs.config, device="cpu", speculate=2)
    assert cli("convert", path, tmp_path / "again", "--quantize", "exact").status == 0
    for source in (path, plain, tmp_path / "again"):
        model = specloom.load(source, device="cpu", speculate=2)
        tiny.assert_same(gguf_files.first_draft(model, IDS), gguf_files.first_draft(original, IDS))
        assert model.generate(IDS, max_new_tokens=6).token_ids == tiny.greedy(theirs, IDS, 6)


def test_commands(tmp_path, cli, llama_reference):
    path = gguf_files.saved(tmp_path / "m.gguf", llama_reference, gguf_files.vocabulary())
    prompt = tiny.tokenizer().apply_chat_template([{"role": "user", "content": "Hi"}], add_generation_prompt=True)
    expected = tiny.greedy(llama_reference, prompt["input_ids"], 5)
    assert json.loads(cli("generate", path, "Hi", "--max-new-tokens", 5, "--json").out)["token_ids"] == expected
    assert "output tokens/s" in cli("bench", path, "--input-len", 4, "--output-len", 2, "--repeats", 1).out
    report = json.loads(cli("check", path, "--json").out)
    assert (report["tensors"], report["download_bytes"]) == ({"used": 21, "skipped": 0}, 0)
    assert report["parameters"] == specloom.from_config(path).num_parameters == llama_reference.num_parameters()
