"""Files that llama.cpp's own converter and quantiser wrote.

SPECLOOM_LLAMA_CPP names its source. SPECLOOM_SMOLLM2_GGUF names a folder with SmolLM2-135M-Instruct in F16, Q8_0 and
Q4_K_M, the last of which only the compiled quantiser can make.
"""

import os

import gguf
import pytest
import torch
import transformers

import specloom
from specloom.engine.gguf.checkpoint import find_checkpoint
from specloom.engine.gguf.choosing import wanted_gguf
from specloom.weights.readers.checkpoint import Checkpoint
from support import gguf_files, llama_cpp, quantized, tiny

IDS = tiny.tokens(40)
FUSED = ["--fuse-qkv", "--fuse-gate-up-exps"]
STRETCHED = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 50}
LLAMA3 = STRETCHED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
CASES = {  # the family, its changes, and the converter's flags
    "llama3": ("llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": True}, []),
    "llama-fused": ("llama", {"attention_bias": True}, FUSED),
    "mistral-split": ("mistral", {}, ["--split-max-tensors", 8]),
    "mixtral": ("mixtral", {}, []),
    "qwen2-fused": ("qwen2", {}, FUSED),
    "qwen2_moe": ("qwen2_moe", {}, []),
    "qwen3-yarn": ("qwen3", {"rope_parameters": STRETCHED | {"rope_type": "yarn", "beta_fast": 3.0}}, []),
    "qwen3_moe": ("qwen3_moe", {}, ["--fuse-qkv"]),
    "qwen3_5-4": ("qwen3_5_text", {}, ["--no-mtp"]),
    "qwen3_5-6": ("qwen3_5_text", {"linear_num_value_heads": 6}, FUSED),
    "qwen3_5_moe-4": ("qwen3_5_moe_text", {}, FUSED),
    "qwen3_5_moe-6": ("qwen3_5_moe_text", {"linear_num_value_heads": 6}, []),
    "qwen3_next": ("qwen3_next", {"linear_num_value_heads": 6}, []),
    "qwen3_next-fused": ("qwen3_next", {}, FUSED),
}
DRAFTED = [name for name in CASES if name.startswith(("qwen3_5", "qwen3_next")) and "--no-mtp" not in CASES[name][2]]


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    llama_cpp.source()
    root, models, jobs = tmp_path_factory.mktemp("converted"), {}, []
    for name, (family, changes, flags) in CASES.items():
        models[name] = gguf_files.reference(family, **changes)
        models[name].save_pretrained(root / name)
        tiny.tokenizer().save_pretrained(root / name)
        if name in DRAFTED:
            head, _ = gguf_files.draft_head(models[name])
            tiny.edit_tensors(root / name, lambda tensors, head=head: tensors | head)
        jobs.append([root / name, "--outtype", "f32", "--outfile", root / f"{name}.gguf", *flags])
    llama_cpp.convert(jobs)
    return root, models


@pytest.mark.parametrize(
    ("family", "changes"), [("llama", {}), ("qwen3_moe", {"moe_intermediate_size": 64, "norm_topk_prob": True})]
)
@pytest.mark.parametrize(("form", "scheme"), [("modelopt nvfp4", "e2m1/16"), ("fp8 tensor", "e4m3/row")])
def test_quantised_checkpoints_keep_their_scales(tmp_path, family, changes, form, scheme):
    llama_cpp.source()
    sizes = {"intermediate_size": 128, "head_dim": 32} | changes
    theirs = quantized.saved(tmp_path, quantized.FORMATS[form][0], family, **sizes)
    tiny.tokenizer().save_pretrained(tmp_path)
    ends = {name: each for name, each in theirs.state_dict().items() if "embed" in name or "lm_head" in name}
    for each in ends.values():  # beside FP8 weights, the converter gives these 16 bits
        each.copy_(each.bfloat16())
    tiny.edit_tensors(tmp_path, lambda tensors: tensors | ends)
    tiny.edit_json(tmp_path / "config.json", architectures=[type(theirs).__name__])
    llama_cpp.convert([[tmp_path, "--outtype", "auto" if "fp8" in form else "f32"]])
    model = specloom.load(tmp_path / "model.gguf", "float32", "cpu")
    assert quantized.schemes(model)["down"] == {scheme}
    tiny.assert_same(tiny.logits(model, IDS), tiny.logits(theirs, IDS))


@pytest.mark.parametrize("name", CASES)
def test_tiny_models(converted, name):
    root, models = converted
    model = specloom.load(f"{root}:{name}", device="cpu", speculate=2)
    tiny.assert_same(tiny.logits(model, IDS), tiny.logits(models[name], IDS))
    assert model.tokenizer.encode("<s>hé<end>") == tiny.tokenizer().encode("<s>hé<end>")
    if name in DRAFTED:
        original = specloom.load(root / name, device="cpu", speculate=2)
        tiny.assert_same(gguf_files.first_draft(model, IDS), gguf_files.first_draft(original, IDS))


TEXT = "The naïve café sold 12,345 crêpes 🥞 in 2024.\n\n    def f(x):\treturn x  # 你好<|im_end|>  "


@pytest.mark.parametrize("kind", ["F16", "Q8_0", "Q4_K_M"])
def test_smollm2(kind):
    if not (files := os.environ.get("SPECLOOM_SMOLLM2_GGUF")):
        pytest.skip("SPECLOOM_SMOLLM2_GGUF does not name a folder of GGUF files")
    folder = Checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct").folder
    model = specloom.load(f"{files}:{kind}", "float32", "cpu", max_context=256)
    tokenizer, messages = transformers.AutoTokenizer.from_pretrained(folder), [{"role": "user", "content": TEXT}]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert model.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"] == ids
    assert model.tokenizer.encode(TEXT) == tokenizer.encode(TEXT)
    assert model.tokenizer.decode(ids) == tokenizer.decode(ids)

    # The package's reader, decoders and table of names stand in for all of ours.
    (path,) = find_checkpoint(wanted_gguf(f"{files}:{kind}"), None).weight_files()
    decoded = {
        tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in gguf.GGUFReader(path).tensors
    }
    config, names, state = (
        transformers.AutoConfig.from_pretrained(folder),
        gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 30),
        {},
    )
    with torch.device("meta"):
        wanted = dict(transformers.LlamaForCausalLM(config).named_parameters())
    for name in wanted:
        state[name] = torch.tensor(decoded.pop(names.get_name(name, try_suffixes=(".weight",))))
        if "q_proj" in name or "k_proj" in name:
            state[name] = state[name].unflatten(0, (-1, 32, 2)).transpose(1, 2).flatten(0, 2)
    assert not decoded
    theirs = transformers.LlamaForCausalLM.from_pretrained(None, config=config, state_dict=state, dtype=torch.float32)
    with torch.no_grad():
        tiny.assert_same(tiny.logits(model, ids), tiny.logits(theirs, ids))
