"""A geometry's random checkpoint as GGUF files: bfloat16 written here, and the others by llama.cpp's quantiser."""

import ctypes
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np
import torch
from geometries import save_random
from safetensors import safe_open
from transformers import AutoConfig

FORMATS = ("BF16", "Q8_0", "Q4_K_M")
# llama.cpp's own MXFP4_MOE gives that type to experts alone. MXFP4 gives it to every matrix.
SMALL_FORMATS = ("Q2_K", "Q3_K_M", "IQ4_XS", "IQ3_XXS", "MXFP4", "MXFP4_MOE")
_ARCHITECTURES = {"qwen3": "qwen3", "qwen3_moe": "qwen3moe", "qwen3_5_text": "qwen35"}
_LAYER = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
}


def prepared(geometry: str, layers: int | None, kind: str, root: Path) -> tuple[Path, Path]:
    """The folder of the bfloat16 checkpoint, and its GGUF file of this kind. What `root` has already is kept."""
    folder = root / f"{geometry}-{layers or 'all'}"
    if not folder.exists():
        save_random(geometry, layers, partial := root / "partial")
        partial.rename(folder)
    plain, wanted = (root / f"{folder.name}-{each}.gguf" for each in ("BF16", kind))
    for path in (plain, wanted):
        if not path.exists():
            partial = root / "partial.gguf"
            _write(folder, partial) if path == plain else quantize(plain, partial, kind)
            partial.rename(path)
    return folder, wanted


def quantize(source: Path, target: Path, kind: str) -> None:
    import llama_cpp

    settings = llama_cpp.llama_model_quantize_default_params()
    settings.pure = kind == "MXFP4"
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{'MXFP4_MOE' if settings.pure else kind}")
    if kind == "IQ3_XXS":  # it needs an importance matrix, and all columns of random weights matter alike
        shapes = {tensor.name: tensor.shape for tensor in gguf.GGUFReader(source).tensors}
        ones = {name: np.ones(int(shape[0] * shape[2:].prod()), np.float32) for name, shape in shapes.items()}
        entries = [(name.encode(), np.ctypeslib.as_ctypes(each), len(each)) for name, each in ones.items()]
        settings.imatrix = (llama_cpp.llama_model_imatrix_data * (len(entries) + 1))(*entries)
    settings.nthread = torch.get_num_threads()
    if llama_cpp.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(settings)):
        raise RuntimeError(f"llama.cpp could not quantise {source}")


def _write(folder: Path, path: Path) -> None:
    config = AutoConfig.from_pretrained(folder)
    writer = gguf.GGUFWriter(path, _ARCHITECTURES[config.model_type], use_temp_file=True)
    writer.add_tokenizer_model("none")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_BF16)
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    if config.model_type == "qwen3_moe":
        writer.add_expert_count(config.num_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)
    if config.model_type == "qwen3_5_text":
        assert config.linear_num_key_heads == config.linear_num_value_heads, "value heads would need reordering"
        writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
        writer.add_ssm_state_size(config.linear_key_head_dim)
        writer.add_ssm_group_count(config.linear_num_key_heads)
        writer.add_ssm_time_step_rank(config.linear_num_value_heads)
        writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)
        writer.add_rope_dimension_count(config.head_dim // 4)
        writer.add_rope_dimension_sections([11, 11, 10, 0])
    for name, tensor in _tensors(folder, config):
        if tensor.dim() == 1 or "gate_inp" in name or "conv1d" in name:
            writer.add_tensor(name, tensor.float().numpy())
        else:
            writer.add_tensor(name, tensor.view(torch.uint8).numpy(), raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _tensors(folder: Path, config: AutoConfig) -> Iterator[tuple[str, torch.Tensor]]:
    files = [safe_open(path, "pt") for path in folder.glob("*.safetensors")]
    stored = {name.replace("language_model.", ""): (file, name) for file in files for name in file.keys()}  # noqa: SIM118
    hybrid = config.model_type == "qwen3_5_text"

    def get(name: str) -> torch.Tensor:
        file, key = stored[name]
        tensor = file.get_tensor(key)
        zero_centered = hybrid and name.endswith("norm.weight") and "linear_attn" not in name
        return tensor.float() + 1 if zero_centered else tensor

    yield "token_embd.weight", get("model.embed_tokens.weight")
    yield "output_norm.weight", get("model.norm.weight")
    if not config.tie_word_embeddings:
        yield "output.weight", get("lm_head.weight")
    names = _LAYER | {"post_attention_layernorm": "post_attention_norm" if hybrid else "ffn_norm"}
    for index in range(config.num_hidden_layers):
        layer = f"model.layers.{index}"
        block = f"blk.{index}"
        for source, target in names.items():
            if f"{layer}.{source}.weight" in stored:
                yield f"{block}.{target}.weight", get(f"{layer}.{source}.weight")
        for part in ("gate", "up", "down") if config.model_type == "qwen3_moe" else ():
            experts = [get(f"{layer}.mlp.experts.{i}.{part}_proj.weight") for i in range(config.num_experts)]
            yield f"{block}.ffn_{part}_exps.weight", torch.stack(experts)
        if f"{(mixer := f'{layer}.linear_attn')}.A_log" in stored:
            for target, parts in {"attn_qkv_gate": ("qkv", "z"), "ssm_beta_alpha": ("b", "a")}.items():
                yield f"{block}.{target}.weight", torch.cat([get(f"{mixer}.in_proj_{part}.weight") for part in parts])
            yield f"{block}.ssm_conv1d.weight", get(f"{mixer}.conv1d.weight").squeeze(1)
            yield f"{block}.ssm_dt.bias", get(f"{mixer}.dt_bias")
            yield f"{block}.ssm_a", -get(f"{mixer}.A_log").float().exp()
