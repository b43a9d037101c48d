"""Quantised safetensors stay packed, and give the logits of transformers on the decoded weights."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import specloom
from specloom.engine.load.opening import open_source
from specloom.engine.model import loaded_of
from specloom.weights import transfer
from specloom.weights.readers.quantized import raw
from support import gguf_files, quantized, tiny
from support.quantized import FORMATS, Format

IDS = tiny.tokens(11)


def loads_as(folder, reference, **options):
    model = specloom.load(folder, "float32", "cpu", **options)
    tiny.assert_same(tiny.logits(model, IDS), tiny.logits(reference, IDS))
    return model


def assert_packed(model, unpacked=()):
    assert {role for role, found in quantized.schemes(model).items() if None in found} == set(unpacked)


@pytest.fixture(scope="module", params=FORMATS)
def llama_in(request, tmp_path_factory):
    folder, (form, scheme) = tmp_path_factory.mktemp("quantized"), FORMATS[request.param]
    return folder, quantized.saved(folder, form, num_hidden_layers=1), scheme


def test_every_format(llama_in, backend, caplog):
    folder, reference, scheme = llama_in
    model = loads_as(folder, reference, backend=backend)
    assert quantized.schemes(model)["down"] == {scheme}
    assert ("cannot stay packed" in caplog.text) == (scheme is None)
    if scheme:
        assert_packed(model)


def test_any_slice_is_read_exactly_by_any_thread(llama_in, monkeypatch):
    monkeypatch.setattr(raw, "PANEL", 700)
    source, state = open_source(llama_in[0]), llama_in[1].state_dict()
    tensors, _ = source.match(source.blueprint(None, None))

    def check(name, first, count):
        stored, rows = tensors.stored[name], state[name][first : first + count]
        columns = rows.shape[1]
        values = tensors.read(name, first * columns + 1, count * columns - 2)
        torch.testing.assert_close(values, rows.flatten()[1:-1], rtol=3e-7, atol=0)
        if stored.scheme:
            order = tensors.column_order(name) if stored.reordered else slice(None)
            values = stored.scheme.decode(tensors.read_packed(name, first, count), columns)
            torch.testing.assert_close(values, rows[:, order], rtol=3e-7, atol=0)

    up, down = (f"model.layers.0.mlp.{role}_proj.weight" for role in ("up", "down"))
    slices = [(up, 0, 3), (up, 3, 2), (up, 5, 40), (up, 121, 39), (up, 159, 1), (down, 7, 26), (down, 0, 64)]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(check, *zip(*slices, strict=True)))


@pytest.mark.parametrize(
    ("family", "name", "stacked"),
    [
        ("qwen3_moe", "gptq g_idx", False),
        ("qwen3_moe", "modelopt nvfp4", True),
        ("qwen3_5_moe_text", "fp8 blocks", True),
        ("qwen3_moe", "fp8 tensor", True),
        ("qwen3_next", "fp8 blocks", False),
        ("qwen3_next", "awq", False),
    ],
)
def test_experts_and_rows_that_are_regrouped(tmp_path, family, name, stacked, backend, monkeypatch):
    monkeypatch.setattr(transfer, "SLICE", 5000)
    layers = {"num_hidden_layers": 1, "layer_types": ["linear_attention"]} if family == "qwen3_next" else {}
    layers = {"num_hidden_layers": 1} if family == "qwen3_moe" else layers
    reference = quantized.saved(tmp_path, FORMATS[name][0], family, stacked=stacked, **layers)
    assert any("gate_up_proj" in name for name in load_file(tmp_path / "model.safetensors")) == stacked
    exact = ["router"] + ["shared_gate", "beta", "decay"] * (family != "qwen3_moe")
    assert_packed(loads_as(tmp_path, reference, backend=backend), exact)
    if family == "qwen3_moe":
        loads_as(tmp_path, reference, backend=backend, expert_cache=2)


@pytest.mark.parametrize("name", ["modelopt nvfp4", "ct nvfp4"])
def test_fused_weights_keep_their_own_global_scales(tmp_path, name, backend):
    reference = quantized.saved(tmp_path, FORMATS[name][0], num_hidden_layers=1)
    suffix, factor = ("weight_scale_2", 2) if "modelopt" in name else ("weight_global_scale", 0.5)
    for module, times in (("mlp.up_proj", 1), ("self_attn.k_proj", -1), ("self_attn.v_proj", 2)):
        tiny.edit_tensors(tmp_path, lambda t, m=module, n=times: t[f"model.layers.0.{m}.{suffix}"].mul_(factor**n))
        reference.model.layers[0].get_submodule(module).weight.mul_(2**times)
    model = loads_as(tmp_path, reference, backend=backend)
    assert_packed(model)
    assert {len(matrix.segments) for matrix in loaded_of(model).stacks[0].weights.matrices} == {1}


def saved_as(folder, model_type, **values):
    config = transformers.AutoConfig.for_model(model_type, vocab_size=tiny.VOCABULARY, **values)
    model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.normal_(std=0.15 if parameter.dim() > 1 else 0.7)
    model.save_pretrained(folder)
    return model


def test_mxfp4_experts_that_the_spec_names_as_transposed_and_interleaved(tmp_path, backend):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 6}
    experts = {"num_local_experts": 5, "num_experts_per_tok": 2}
    model = saved_as(tmp_path, "gpt_oss", **sizes, **experts, num_key_value_heads=3, head_dim=16)
    settings = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
    reference = quantized.quantize_folder(tmp_path, model, settings, quantized.mxfp4_blocks, r".*experts\.\w+_proj$")
    found = quantized.schemes(loads_as(tmp_path, reference, backend=backend))
    assert found["gate"] == found["up"] == found["down"] == {"e2m1/32"} and found["q"] == {None}


def test_gptq_of_a_family_that_stores_its_matrices_transposed(tmp_path, backend):
    model, form = saved_as(tmp_path, "gpt2", n_embd=64, n_head=4, n_layer=1, n_positions=128), quantized.gptq()

    def write(weight):
        parts, decoded = form.write(weight.T)
        return parts, decoded.T.contiguous()

    reference = quantized.quantize_folder(tmp_path, model, form.settings, write, r".*\.c_\w+\.weight")
    assert_packed(loads_as(tmp_path, reference, backend=backend))
    assert specloom.compare(tmp_path, backend=backend).passed


def test_latent_attention_decodes_only_what_it_splits_by_head(tmp_path, caplog):
    sizes = {"hidden_size": 64, "intermediate_size": 160, "num_attention_heads": 3, "num_key_value_heads": 3}
    latent = {"q_lora_rank": 48, "kv_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 24, "v_head_dim": 32}
    model = saved_as(tmp_path, "deepseek_v3", **sizes, **latent, num_hidden_layers=1)
    form = quantized.fp8({"quant_method": "fp8", "weight_block_size": [128, 128]}, (128, 128), "_scale_inv")
    reference = quantized.quantize_folder(tmp_path, model, form.settings, form.write, ".*_proj")
    assert_packed(loads_as(tmp_path, reference))
    assert "1 tensors (FP8) cannot stay packed" in caplog.text


def test_several_groups_as_compressed_tensors_saves_a_whole_model(tmp_path, backend):
    ct = pytest.importorskip("compressed_tensors")
    groups = {
        "rest": {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 32, "symmetric": False}},
        "some": {"targets": ["re:.*[kv]_proj", "lm_head"], "weights": {"strategy": "channel"}},
        "one": {"targets": ["model.layers.1.self_attn.v_proj"], "weights": {"type": "float"}},
        "table": {"targets": ["Embedding"], "weights": {"group_size": 16}},
    }
    config = ct.QuantizationConfig(config_groups=groups, ignore=["re:.*0.mlp.up", "model.layers.1.mlp"])
    model = tiny.saved(tmp_path, **quantized.SIZES)
    ct.quantization.apply_quantization_config(model, config)
    for module in (module for module in model.modules() if hasattr(module, "quantization_scheme")):
        for name, values in quantized.calibrated(module.weight, module.quantization_scheme.weights).items():
            getattr(module, name).data.copy_(values)
    compressor = ct.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    save_file({name: x.contiguous() for name, x in model.state_dict().items()}, tmp_path / "model.safetensors")
    compressor.update_config(tmp_path)
    compressor.decompress_model(model)
    reference = tiny.reference(**quantized.SIZES)
    assert not reference.load_state_dict(model.state_dict(), strict=False).missing_keys
    loaded = loads_as(tmp_path, reference, backend=backend)
    found, ends = quantized.schemes(loaded), loaded_of(loaded).stacks[0]
    assert (found["q"], found["v"], found["up"]) == ({"int4/32"}, {"int8/row", "e4m3/row"}, {None, "int4/32"})
    assert [str(matrix.layout.scheme) for matrix in (ends.embedding.table, ends.head.weight)] == ["int8/16", "int8/row"]


def test_gptq_with_settings_by_module_and_biases_of_zero(tmp_path):
    dynamic = {"-:.*k_proj": {}, r"+:.*\.down_proj": {"bits": 8, "group_size": -1}}

    def write(weight):
        parts, decoded = (quantized.gptq(8, -1) if weight.shape[1] == 160 else quantized.gptq()).write(weight)
        return parts | {".bias": torch.zeros(len(weight))}, decoded

    form = Format(quantized.gptq().settings | {"dynamic": dynamic}, write)
    found = quantized.schemes(loads_as(tmp_path, quantized.saved(tmp_path, form, chosen=".*[^k]_proj")))
    assert (found["q"], found["k"], found["down"]) == ({"int4/32"}, {None}, {"int8/row"})
    tiny.edit_tensors(tmp_path, lambda tensors: tensors["model.layers.1.mlp.up_proj.bias"][3:4].fill_(1))
    with pytest.raises(specloom.SpecloomError, match=r"uses model\.layers\.1\.mlp\.up_proj\.bias\."):
        specloom.load(tmp_path)


def test_exclusions_come_first_and_other_rules_in_the_order_that_they_were_given(tmp_path):
    dynamic = {r"+:model.*\.down_proj": {"bits": 8}, "+:.*mlp": {"bits": 2}, r"-:.*\.0\.": {}}

    def write(weight):
        return quantized.gptq({(64, 160): 8, (160, 64): 2}.get(weight.shape, 4)).write(weight)

    settings = quantized.gptq().settings | {"dynamic": dict(sorted(dynamic.items()))}
    reference = quantized.saved(tmp_path, Format(settings, write), chosen=r".*\.1\..*_proj")
    tiny.write_json(tmp_path / "quantize_config.json", {"dynamic": dynamic})
    assert quantized.schemes(loads_as(tmp_path, reference))["down"] == {None, "int8/32"}


def test_fp8_in_blocks_beside_a_table_with_one_scale(tmp_path):
    blocks, whole = quantized.FORMATS["fp8 blocks"][0], quantized.FORMATS["fp8 tensor"][0]

    def write(weight):
        return (whole if len(weight) == tiny.VOCABULARY else blocks).write(weight)

    form = Format(blocks.settings | {"modules_to_convert": ["model.embed_tokens"]}, write)
    reference = quantized.saved(tmp_path, form, chosen=r".*(_proj|embed_tokens)", num_hidden_layers=1)
    loads_as(tmp_path, reference)


def test_awq_that_is_symmetric_and_has_the_older_names_for_its_settings(tmp_path):
    settings = {"quant_method": "awq", "zero_point": False, "w_bit": 4, "q_group_size": 32}
    loads_as(tmp_path, quantized.saved(tmp_path, Format(settings, quantized.awq().write), num_hidden_layers=1))


@pytest.mark.parametrize("in_config", [None, {"quant_method": "modelopt"}], ids=["alone", "completing the config"])
def test_mixed_precision_from_hf_quant_config(tmp_path, in_config):
    def write(weight):
        return quantized.modelopt_nvfp4(weight) if 160 in weight.shape else FORMATS["modelopt fp8"][0].write(weight)

    reference = quantized.saved(tmp_path, Format(in_config, write), num_hidden_layers=1)
    layers = {f"model.layers.0.self_attn.{role}_proj": {"quant_algo": "FP8"} for role in "qkvo"}
    layers["model.layers.0.mlp"] = {"quant_algo": "NVFP4", "group_size": 16}
    settings = {"quant_algo": "MIXED_PRECISION", "kv_cache_quant_algo": "FP8", "quantized_layers": layers}
    tiny.write_json(tmp_path / "hf_quant_config.json", {"producer": {"name": "modelopt"}, "quantization": settings})
    found = quantized.schemes(loads_as(tmp_path, reference))
    assert (found["q"], found["up"]) == ({"e4m3/row"}, {"e2m1/16"})


@pytest.mark.parametrize("listed", ["model.", "model.language_model.", "language_model.model."])
def test_a_multimodal_wrapper_whatever_prefix_its_list_has(tmp_path, listed):
    form = FORMATS["fp8 blocks"][0]
    reference = quantized.saved(tmp_path, form, "qwen3_5_text", r".*(mlp|1\.self_attn)\.\w+_proj")
    vision = {"model.visual.qkv.weight": torch.zeros(4, 4, dtype=torch.int8)}  # unreadable, but skipped
    tiny.edit_tensors(tmp_path, lambda t: {re.sub("^model.", "model.language_model.", k): t[k] for k in t} | vision)
    text = json.loads((tmp_path / "config.json").read_text())
    settings = text.pop("quantization_config") | {"modules_to_not_convert": [f"{listed}layers.0.linear_attn"]}
    config = {"model_type": "qwen3_5", "text_config": text, "quantization_config": settings}
    tiny.write_json(tmp_path / "config.json", config)
    assert quantized.schemes(loads_as(tmp_path, reference))["q"] == {None, "e4m3/row"}


@pytest.mark.parametrize("head_is", ["listed", "unlisted", "quantised"])
def test_every_tensor_of_a_draft_head_is_loaded(tmp_path, head_is, cli):
    form, plain = FORMATS["fp8 blocks"][0], tmp_path / "plain"
    reference = quantized.saved(tmp_path, form, "qwen3_5_text")
    head = {f"mtp.{name}.weight": torch.randn(64) for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")}
    head["mtp.fc.weight"] = torch.randn(64, 128) / 11
    head |= {f"mtp.layers.0.{name}": -x for name, x in reference.model.layers[1].state_dict().items()}
    stored, modules = dict(head), [name.removesuffix(".weight") for name in head if head[name].dim() == 2]
    for name in (f"{module}.weight" for module in modules if head_is == "quantised"):
        parts, head[name] = form.write(head[name])
        stored |= {name + suffix: part.contiguous() for suffix, part in parts.items()}
    tiny.edit_tensors(tmp_path, lambda tensors: tensors | stored)
    ignored = [*form.settings["modules_to_not_convert"], *modules * (head_is == "listed")]
    tiny.edit_json(tmp_path / "config.json", quantization_config=form.settings | {"modules_to_not_convert": ignored})
    reference.save_pretrained(plain)
    tiny.edit_tensors(plain, lambda tensors: tensors | {name: x.contiguous() for name, x in head.items()})

    def weights(model):
        weights = loaded_of(model).stacks[1].weights
        return [matrix.layout.matrix() for matrix in weights.matrices] + [x.data for x in weights.vectors]

    expected = weights(specloom.load(plain, device="cpu", speculate=1))
    torch.testing.assert_close(weights(loads_as(tmp_path, reference, speculate=1)), expected, rtol=0, atol=0)
    later = specloom.load(loads_as(tmp_path, reference), speculate=1)
    torch.testing.assert_close(weights(later), expected, rtol=0, atol=0)
    assert f"{len(head)} skipped by the spec" in cli("check", tmp_path).out


@pytest.mark.parametrize("name", ["awq", "fp8 blocks, powers of two"])
def test_a_state_dict(tmp_path, name):
    reference = quantized.saved(tmp_path, FORMATS[name][0], num_hidden_layers=1)
    assert_packed(loads_as(load_file(tmp_path / "model.safetensors"), reference, config=tmp_path / "config.json"))


@pytest.mark.parametrize("name", ["fp8 blocks", "modelopt nvfp4", "awq", "gptq g_idx", "ct int4"])
def test_a_config_alone_plans_the_memory_that_the_weights_take(tmp_path, name, cli):
    settings = FORMATS[name][0].settings
    quantized.saved(tmp_path, FORMATS[name][0], "qwen3_moe", num_hidden_layers=1)
    loaded = loaded_of(specloom.load(tmp_path, "bfloat16", "cpu")).stacks[0].weights.nbytes(torch.bfloat16)
    for target in (tmp_path, tmp_path / "config.json"):
        report = json.loads(cli("check", target, "--dtype", "bfloat16", "--json").out)
        assert report["weight_bytes"] == loaded
        assert settings["quant_method"] in report["quantization"].lower()


def test_parity_is_with_transformers_on_the_decoded_weights(tmp_path, cli):
    quantized.saved(tmp_path, FORMATS["awq"][0], "qwen3_moe", num_hidden_layers=1)
    assert cli("check", tmp_path, "--parity").status == 0
    spec = tmp_path / "wrong.yaml"
    spec.write_text("spec_version: 1\nmodel_type: qwen3_moe\nextends: qwen3_moe\nnorm: {eps: 0.5}\n")
    assert "logits differ" in str(specloom.compare(tmp_path, spec))


def test_parity_of_a_converted_checkpoint_is_refused(tmp_path, cli):
    reference = quantized.saved(tmp_path / "source", FORMATS["gptq g_idx"][0], num_hidden_layers=1)
    assert cli("convert", tmp_path / "source", tmp_path / "target", "--quantize", "exact").status == 0
    assert_packed(loads_as(tmp_path / "target", reference))
    with pytest.raises(specloom.SpecloomError, match="is a converted checkpoint, so transformers cannot be run"):
        specloom.compare(tmp_path / "target")


def test_parity_of_a_gguf_file_is_refused_with_advice_that_works(tmp_path, cli, llama_folder, llama_reference):
    path = gguf_files.saved(tmp_path / "model.gguf", llama_reference, gguf_files.vocabulary())
    outcome = cli("check", path, "--parity")
    assert outcome.status == 2 and "is a GGUF file" in outcome.err
    assert "--parity --quantize exact --reference SOURCE" in outcome.err
    assert "100.0%" in cli("check", path, "--parity", "--quantize", "exact", "--reference", llama_folder).out
