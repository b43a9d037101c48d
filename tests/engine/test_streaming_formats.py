"""Every kind of checkpoint streams its experts, and gives the resident model's answers bit for bit."""

import os
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import save_file

from specloom import SpecloomError
from specloom.engine.expert_streaming import files as expert_files
from specloom.engine.expert_streaming import streaming
from specloom.engine.model import engine_of, loaded_of
from specloom.engine.speculate.proposers import MtpProposer
from specloom.tools.convert.conversion import convert
from specloom.weights import thread_pool
from specloom.weights.readers.converted_folder import WEIGHTS
from support import gguf_files, quantized, tiny
from support.streaming import PROMPT, answers, assert_streams, load, stats


def saved_with_biases(folder, **sizes):
    config = tiny.config(num_local_experts=6, num_experts_per_tok=3, **sizes) | {"model_type": "gpt_oss"}
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config))
    torch.manual_seed(0)
    for parameter in model.requires_grad_(False).parameters():
        parameter.normal_(std=0.3)
    model.save_pretrained(folder)
    return model


def test_stacked_experts_beside_a_shared_one_in_bfloat16(tmp_path, backend):
    model = tiny.saved(tmp_path, "qwen3_5_moe_text", num_experts_per_tok=3)
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    assert_streams(tmp_path, 1, backend=backend, dtype="bfloat16")


@pytest.mark.parametrize("behind", [(), ("cpu",)])
def test_transposed_and_interleaved_experts_with_biases(tmp_path, monkeypatch, behind):
    monkeypatch.setattr(streaming, "BACKED_BY_HOST", behind)
    saved_with_biases(tmp_path)
    assert_streams(tmp_path, 1)


def test_the_same_in_mxfp4(tmp_path):
    model = saved_with_biases(tmp_path, hidden_size=64, intermediate_size=96)
    settings = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
    quantized.quantize_folder(tmp_path, model, settings, quantized.mxfp4_blocks, r".*experts\.\w+_proj$")
    assert_streams(tmp_path, 1)


@pytest.mark.parametrize(("name", "stacked"), [("awq", False), ("fp8 blocks", True), ("modelopt nvfp4", True)])
def test_quantised_safetensors(tmp_path, name, stacked):
    quantized.saved(tmp_path, quantized.FORMATS[name][0], "qwen3_moe", stacked=stacked, num_experts_per_tok=3)
    assert_streams(tmp_path, 1)


@pytest.mark.parametrize("behind", [(), ("cpu",)])
def test_an_expert_does_not_inherit_the_order_of_columns_of_its_slot(tmp_path, monkeypatch, behind):
    monkeypatch.setattr(streaming, "BACKED_BY_HOST", behind)
    quantized.saved(tmp_path, quantized.FORMATS["gptq g_idx"][0], "qwen3_moe", num_hidden_layers=1)
    tiny.edit_tensors(
        tmp_path, lambda all: {n: t.sort().values if ".3." in n and "g_idx" in n else t for n, t in all.items()}
    )
    assert_streams(tmp_path, 1)


def test_a_gguf_whose_layers_differ_in_type(tmp_path):
    model = tiny.reference("qwen3_moe", hidden_size=64, moe_intermediate_size=32, num_experts_per_tok=3)
    tensors, kinds = gguf_files.tensors_of(model), iter(["Q4_0", "Q4_0", "Q8_0", "Q5_0", "Q8_0", "Q4_1"])
    for seed, name in enumerate(name for name in tensors if "_exps" in name):
        tensors[name] = gguf_files.random_blocks(next(kinds), tuple(tensors[name].shape), seed)
    path = gguf_files.write(tmp_path / "model.gguf", "qwen3moe", gguf_files.metadata_of(model.config), tensors)
    assert_streams(path, 1, 4)
    assert loaded_of(load(path, expert_cache=2)).stacks[0].weights.mixtures[0].source.up.count == 2


def test_a_converted_checkpoint_with_its_draft_head(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(expert_files, "PIECE", 64 * 40)
    monkeypatch.setattr(expert_files, "WORTH_SHARING", 0)
    monkeypatch.setattr(thread_pool, "thread_count", lambda: 2)
    state = tiny.saved(tmp_path / "source", "qwen3_5_moe_text", moe_intermediate_size=70).state_dict()
    head = {name.replace("model.layers.1", "mtp.layers.0"): -state[name] for name in state if ".layers.1." in name}
    head |= {f"mtp.{name}.weight": torch.zeros(36) for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")}
    tiny.edit_tensors(tmp_path / "source", lambda tensors: tensors | head | {"mtp.fc.weight": torch.eye(36, 72)})
    convert(str(tmp_path / "source"), str(tmp_path / "converted"), "int4")
    resident, model = (load(tmp_path / "converted", speculate=3, expert_cache=cache) for cache in (None, 1))
    assert (
        isinstance(engine_of(model).stepper.proposer, MtpProposer)
        and loaded_of(model).stacks[1].weights.mixtures[0].source
    )
    assert answers(model) == answers(resident)
    assert replace(engine_of(model).stepper.counts, experts_after_prefill=None) == engine_of(resident).stepper.counts
    assert stats(model).misses and not caplog.text
    # A second engine reads the head that the first skipped, and keeps that one's experts in memory.
    late = load(load(tmp_path / "converted", expert_cache=1), speculate=3)
    assert late.generate(PROMPT, 6).token_ids == resident.generate(PROMPT, 6).token_ids
    os.truncate(tmp_path / "converted" / WEIGHTS, 20_000)
    with pytest.raises(SpecloomError, match="was cut short after the model was loaded"):
        tiny.logits(model, PROMPT)
