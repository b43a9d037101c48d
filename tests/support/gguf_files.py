"""Tiny GGUF files, written by the `gguf` package in the layouts of llama.cpp's converter.

Names come from the package's own table. test_gguf_converter.py checks these layouts against the converter itself.
"""

from dataclasses import dataclass
from unittest import mock

import gguf
import numpy as np
import torch
import transformers
from transformers.modeling_layers import MtpModel

from specloom.engine.execute.runner import Runner
from support import tiny

ARCHITECTURES = {
    "llama": "llama",
    "mistral": "llama",
    "mixtral": "llama",
    "qwen2": "qwen2",
    "qwen2_moe": "qwen2moe",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3moe",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "qwen3_next": "qwen3next",
}


@dataclass
class Blocks:
    kind: str
    raw: np.ndarray

    def decoded(self):
        return torch.from_numpy(gguf.dequantize(self.raw, gguf.GGMLQuantizationType[self.kind]))


def random_blocks(kind, shape, seed=0):
    """Random bytes, but for scales that make weights of about the size 1 / sqrt(columns)."""
    width, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    generator = np.random.default_rng(seed)
    raw = generator.integers(0, 256, (*shape[:-1], shape[-1] // width, size), dtype=np.uint8)
    starts = {"Q4_1": [0, 2], "Q5_1": [0, 2], "Q2_K": [80, 82], "Q3_K": [108], "Q4_K": [0, 2], "Q5_K": [0, 2]}
    starts = starts | {"Q6_K": [208], "TQ1_0": [52], "TQ2_0": [64], "MXFP4": [], "NVFP4": [], "IQ1_M": []}
    starts = starts.get(kind, [0])
    if kind == "MXFP4":
        raw[..., 0] = 118 + raw[..., 0] % 3
    if kind == "NVFP4":
        raw[..., :4] &= 0x7F  # its scales have seven bits
    if kind == "IQ1_M":  # the top of the last byte is the top of its scale
        raw[..., -1] = raw[..., -1] & 0x0F | 0x10
    blocks, scales = Blocks(kind, raw.reshape(*shape[:-1], -1)), generator.uniform(0.5, 1, (*raw.shape[:-1], 1))
    for _ in range(2):
        for start, share in zip(starts, (1, {"Q4_K": 7.5, "Q5_K": 15.5}.get(kind, 1)), strict=False):
            raw[..., start : start + 2] = (scales * share).astype(np.float16).view(np.uint8)
        scales *= shape[-1] ** -0.5 / float(blocks.decoded().square().mean().sqrt())
    return blocks


def write(path, architecture, metadata, tensors, **options):
    """Keys of `metadata` that start with a dot lie under the architecture. None leaves a key out."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in metadata.items():
        if value is not None:
            key, kind = architecture * key.startswith(".") + key, gguf.GGUFValueType.get_type(value)
            unsigned = kind == gguf.GGUFValueType.INT32 and value >= 0
            writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if unsigned else kind)
    for name, tensor in tensors.items():
        if isinstance(tensor, Blocks):
            writer.add_tensor(name, tensor.raw, raw_dtype=gguf.GGMLQuantizationType[tensor.kind])
        else:
            writer.add_tensor(name, tensor.contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def contents(path):
    """A float32 file's metadata, but for what `write` adds, and its tensors, as the `gguf` package reads them."""
    reader = gguf.GGUFReader(path)
    fields = {key: field for key, field in reader.fields.items() if not key.startswith(("GGUF.", "general."))}
    tensors = {tensor.name: torch.tensor(tensor.data) for tensor in reader.tensors}
    return {key: field.contents() for key, field in fields.items()}, tensors


def vocabulary():
    """That of `tiny.tokenizer`, padded as the converter pads."""
    tokens = tiny.tokenizer().convert_ids_to_tokens(range(tiny.OTHER_END + 1))
    padding = [f"[PAD{token}]" for token in range(len(tokens), tiny.VOCABULARY)]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens + padding,
        "tokenizer.ggml.token_type": [1] * 256 + [3] * 3 + [5] * len(padding),
        "tokenizer.ggml.eos_token_id": tiny.END,
        "tokenizer.chat_template": tiny.TEMPLATE,
    }


def metadata_of(config, drafts=0):
    def get(key):
        return getattr(config, key, None)

    rope = config.rope_parameters
    metadata = {
        ".block_count": config.num_hidden_layers + drafts,
        ".nextn_predict_layers": drafts or None,
        ".context_length": config.max_position_embeddings,
        ".embedding_length": config.hidden_size,
        ".feed_forward_length": get("intermediate_size"),
        ".attention.head_count": config.num_attention_heads,
        ".attention.head_count_kv": config.num_key_value_heads,
        ".attention.key_length": get("head_dim"),
        ".attention.value_length": get("head_dim"),
        ".attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        ".rope.freq_base": float(rope["rope_theta"]),
        ".expert_count": get("num_local_experts") or get("num_experts"),
        ".expert_used_count": get("num_experts_per_tok"),
        ".expert_feed_forward_length": get("moe_intermediate_size"),
        ".expert_shared_feed_forward_length": get("shared_expert_intermediate_size"),
    }
    if rope["rope_type"] in ("linear", "yarn"):
        metadata |= {
            ".rope.scaling.type": rope["rope_type"],
            ".rope.scaling.factor": rope["factor"],
            ".rope.scaling.original_context_length": rope.get("original_max_position_embeddings"),
            ".rope.scaling.yarn_attn_factor": rope.get("attention_factor"),
            ".rope.scaling.yarn_beta_fast": rope.get("beta_fast"),
            ".rope.scaling.yarn_truncate": rope.get("truncate"),
        }
    if get("linear_num_key_heads"):
        metadata |= {
            ".ssm.conv_kernel": config.linear_conv_kernel_dim,
            ".ssm.state_size": config.linear_key_head_dim,
            ".ssm.group_count": config.linear_num_key_heads,
            ".ssm.time_step_rank": config.linear_num_value_heads,
            ".ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
            ".attention.recurrent_layers": [kind == "linear_attention" for kind in config.layer_types]
            + [False] * drafts,
            ".full_attention_interval": 4,
            ".rope.dimension_count": int(config.head_dim * rope["partial_rotary_factor"]),
            ".rope.dimension_sections": [11, 11, 10, 0],
        }
    return metadata


def tensors_of(model, state=None):
    """In float32 and unfused. `state` stands in for the model's own, with any draft layer after the last."""
    config, architecture = model.config, ARCHITECTURES[model.config.model_type]
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, tensors = gguf.get_tensor_name_map(kind, config.num_hidden_layers + 1), {}
    for name, tensor in (state or model.state_dict()).items():
        if not (name == "lm_head.weight" and config.tie_word_embeddings):
            for piece, values in _converted(name, tensor, config, architecture).items():
                known = names.get_name(piece, try_suffixes=(".weight", ".bias"))
                own = piece.split(".", 3)[-1].replace("head.norm", "head_norm")  # older tables lack the draft's
                tensors[known or f"blk.{config.num_hidden_layers}.nextn.{own}"] = values
    if config.rope_parameters["rope_type"] == "llama3":
        plain = config.rope_parameters["rope_theta"] ** -(torch.arange(0, config.head_dim, 2) / config.head_dim)
        tensors["rope_freqs.weight"] = plain / model.model.rotary_emb.inv_freq
    return tensors


def saved(path, model, metadata=None, **options):
    metadata = metadata_of(model.config) | (metadata or {})
    return write(path, ARCHITECTURES[model.config.model_type], metadata, tensors_of(model), **options)


def fuse(tensors, whole, *parts):
    """In every layer that has all the parts."""
    for name in [name for name in tensors if f".{parts[0]}." in name]:
        pieces = [name.replace(parts[0], part) for part in parts]
        if all(piece in tensors for piece in pieces):
            tensors[name.replace(parts[0], whole)] = torch.cat([*map(tensors.pop, pieces)], int("exps" in whole))
    assert any(whole in name for name in tensors)


def _converted(name, tensor, config, architecture):
    if name.endswith("experts.gate_up_proj"):
        halves = zip(("gate", "up"), tensor.chunk(2, 1), strict=True)
        return {f"{name.replace('gate_up', role)}.weight": half for role, half in halves}
    if name.endswith("experts.down_proj"):
        return {f"{name}.weight": tensor}
    if architecture == "llama" and (".q_proj" in name or ".k_proj" in name):
        return {name: tensor.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)}
    if not hasattr(config, "linear_num_key_heads") or name.endswith("linear_attn.norm.weight"):
        return {name: tensor}
    if ".linear_attn." not in name:
        return {name: tensor + name.endswith("norm.weight")}

    heads, keys = config.linear_num_key_heads, 2 * config.linear_num_key_heads * config.linear_key_head_dim
    if "qkvz" in name:
        shares = [config.linear_key_head_dim] * 2 + [(len(tensor) - keys) // heads // 2] * 2
        *qkv, z = (part.flatten(0, 1) for part in tensor.unflatten(0, (heads, -1)).split(shares, 1))
        return {
            name.replace("linear_attn.in_proj_qkvz", "self_attn.qkv_proj"): torch.cat(qkv),
            name.replace("qkvz", "z"): z,
        }
    tensor = -tensor.exp() if "A_log" in name else tensor.squeeze(1) if "conv1d" in name else tensor
    if architecture != "qwen3next":
        axis, first = int("out_proj" in name), keys * ("qkv" in name or "conv1d" in name)
        still, moved = tensor.movedim(axis, 0).tensor_split([first])
        each, share = moved.chunk(config.linear_num_value_heads), config.linear_num_value_heads // heads
        tiled = [each[g * share + j] for j in range(share) for g in range(heads)]
        tensor = torch.cat([still, *tiled]).movedim(0, axis)
    return {name.replace("dt_bias", "dt_proj.bias"): tensor}


_RELATIVES = {  # by the entry of `tiny.FAMILIES` whose sizes they take
    "mistral": ("llama", {"sliding_window": None}),
    "mixtral": ("llama", {"num_local_experts": 5, "num_experts_per_tok": 2}),
    "qwen2_moe": ("qwen3_moe", {"shared_expert_intermediate_size": 26}),
    "qwen3_moe": ("qwen3_moe", {"norm_topk_prob": True}),
}


def reference(model_type, **changes):
    """A tiny model of any type that has a GGUF map, with only the settings that GGUF can express."""
    sizes, own = _RELATIVES.get(model_type, (model_type if model_type in tiny.FAMILIES else "llama", {}))
    settings = transformers.AutoConfig.for_model(**tiny.config(sizes, **own | changes) | {"model_type": model_type})
    model = transformers.AutoModelForCausalLM.from_config(settings, attn_implementation="eager").eval()
    model.set_experts_implementation("eager")
    return randomized(model)


def randomized(module, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for parameter in module.requires_grad_(False).parameters():
        scale = parameter.shape[-1] ** -0.5 if parameter.dim() > 1 else 0.7
        parameter.copy_(torch.randn(parameter.shape, generator=generator) * scale)
    return module


def draft_head(main):
    """Random weights for a draft head, by their names in a Qwen checkpoint and in the layer after the last."""
    main.config.num_mtp_layers, main.config.mtp_layer_types = 1, ["full_attention"]
    own = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "eh_proj": "fc", "post_norm": "norm"}
    layer, qwen, after = f"model.layers.{main.config.num_hidden_layers}", {}, {}
    for name, weight in randomized(MtpModel(main, 1).layers[0], 1).named_parameters():
        part, _, rest = name.partition(".")
        qwen[f"mtp.{own.get(part, 'layers.0')}.{rest}"] = weight.data
        after[f"{layer}.{name.replace('post_norm', 'shared_head.norm') if part in own else rest}"] = weight.data
    return qwen, after


def first_draft(model, ids):
    """The logits of the draft head's first guess."""
    rows, run = [], Runner.run

    def watched(self, *arguments):
        result = run(self, *arguments)
        if hasattr(self.decoder, "join") and result.logits is not None:
            rows.extend(result.logits.clone())
        return result

    with mock.patch.object(Runner, "run", watched):
        model.generate(ids, max_new_tokens=4)
    return rows[0]
