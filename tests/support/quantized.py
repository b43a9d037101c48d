"""Tiny quantised checkpoints, each with transformers' model of the same weights decoded.

A writer takes a weight and gives its stored tensors, by suffix, and what they decode to in float32.
"""

import re
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from specloom.engine.model import loaded_of
from specloom.kernels.schemes import E2M1
from support import tiny

# 160 leaves a partial block of 128 on either axis.
SIZES = {
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 24,
}
_MOE = {"moe_intermediate_size": 96}
_HYBRID = {"linear_value_head_dim": 16, "linear_key_head_dim": 12}
_SHARED = {"shared_expert_intermediate_size": 128}
FAMILY_SIZES = {
    "llama": SIZES,
    "qwen3_moe": SIZES | _MOE,
    "qwen3_5_text": SIZES | _HYBRID,
    "qwen3_5_moe_text": SIZES | _HYBRID | _MOE | _SHARED,
    "qwen3_next": SIZES | _HYBRID | _MOE | _SHARED,
}
PROJECTIONS = r".*(_proj|in_proj_qkvz?|in_proj_z)(\.weight)?$"
UNQUANTIZED = ["lm_head", "re:.*gate$", "re:.*in_proj_(a|b|ba)$"]


@dataclass
class Format:
    settings: dict
    write: object


def quantize_folder(folder, model, settings, write, chosen=PROJECTIONS, vary=True):
    """Rewrites the checkpoint of `model`, and returns a model of the decoded weights."""
    stored, decoded = load_file(folder / "model.safetensors"), {}
    torch.manual_seed(0)
    for name, weight in list(stored.items()):
        decoded[name] = weight
        if re.match(chosen, name):
            # Sizes differ from tensor to tensor, and so do the global scales of those that are fused.
            size = 0.5 + len(name) % 3 / 2 + torch.rand(()) / 2 if vary else 1
            parts, decoded[name] = write(weight * size)
            del stored[name]
            for suffix, part in parts.items():
                stored[(name.removesuffix(".weight") if suffix[:1] == "." else name) + suffix] = part.contiguous()
    save_file(stored, folder / "model.safetensors")
    tiny.edit_json(folder / "config.json", quantization_config=settings)
    options = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": torch.float32}
    return type(model).from_pretrained(None, config=model.config, state_dict=decoded, **options).requires_grad_(False)


def saved(folder, form, family="llama", chosen=PROJECTIONS, stacked=False, **changes):
    model = tiny.reference(family, **FAMILY_SIZES[family] | changes)
    model.save_pretrained(folder, save_original_format=not stacked)
    tiny.write_json(folder / "config.json", tiny.config(family, **FAMILY_SIZES[family] | changes))
    return quantize_folder(folder, model, form.settings, form.write, chosen)


def edit_tensor(folder, name, change):
    """With no `change`, the tensor is removed."""

    def edit(tensors):
        old = tensors.pop(name, None)
        if change:
            tensors[name] = change(old).clone(memory_format=torch.contiguous_format)

    tiny.edit_tensors(folder, edit)


def schemes(model):
    """The name of the scheme of each matrix in the layers, by role; None where it is not packed."""
    found = {}
    for parameter in loaded_of(model).stacks[0].weights.parameters:
        if parameter.band and parameter.place.layer is not None:
            rows = 0
            for segment in parameter.band.matrix.segments:
                if rows <= parameter.band.first < (rows := rows + segment.rows):
                    found.setdefault(parameter.role, set()).add(segment.scheme and str(segment.scheme))
    return found


def _blocks(weight, block):
    """The weight padded to whole blocks, and the largest size in each."""
    height, width = (size or whole for size, whole in zip(block, weight.shape[-2:], strict=True))
    padded = F.pad(weight, (0, -weight.shape[-1] % width, 0, -weight.shape[-2] % height))
    return padded, padded.unflatten(-1, (-1, width)).unflatten(-3, (-1, height)).abs().amax((-3, -1))


def fp8(settings, block, suffix, shaped=lambda scales: scales, extra=()):
    def write(weight):
        from transformers.integrations.finegrained_fp8 import Fp8Dequantize

        decode = Fp8Dequantize(None)._dequantize_one  # it takes only whole blocks
        padded, largest = _blocks(weight, block)
        scales = largest / 448 * (1 + torch.rand(largest.shape))
        if settings.get("scale_fmt") == "ue8m0":
            scales = scales.log2().ceil().exp2()
        codes = (padded / decode(torch.ones_like(padded), scales)).to(torch.float8_e4m3fn)
        inside = ..., slice(weight.shape[-2]), slice(weight.shape[-1])
        parts = {"": codes[inside], suffix: shaped(scales)} | {
            name: torch.rand(()) for name in extra if weight.dim() == 2
        }
        return parts, decode(codes, scales)[inside]

    return Format(settings, write)


def dividing_fp8(method, block, **more):
    """GPTQModel's: the stored scale is the largest code over the largest weight."""

    def write(weight):
        scales = 448 / _blocks(weight, block)[1]
        height, width = (size or whole for size, whole in zip(block, weight.shape, strict=True))
        spread = scales.repeat_interleave(height, 0).repeat_interleave(width, 1)
        codes = (weight * spread).clamp(-448, 448).to(torch.float8_e4m3fn)
        return {"": codes, "_scale_inv": scales.squeeze()}, codes.float() / spread

    settings = {"quant_method": "fp8", "format": "float8_e4m3fn", "weight_scale_semantics": "inverse"}
    return Format(settings | {"weight_scale_method": method, **more}, write)


def modelopt(algorithm, **more):
    ignore = ["lm_head", "*.mlp.gate", "*shared_expert_gate", "*in_proj_a", "*in_proj_b*"]
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ignore, **more}


def _random_e2m1(shape):
    codes = torch.randint(16, shape, dtype=torch.uint8)
    values = torch.tensor(E2M1)[codes.long() % 8] * (1 - 2 * (codes >> 3).float())
    return codes[..., ::2] | codes[..., 1::2] << 4, values


def modelopt_nvfp4(weight):
    packed, values = _random_e2m1(weight.shape)
    scales = (100 + 300 * torch.rand(*weight.shape[:-1], weight.shape[-1] // 16)).to(torch.float8_e4m3fn)
    outer = weight.std((-2, -1)) / 800
    decoded = values * (scales.float() * outer[..., None, None]).repeat_interleave(16, -1)
    inputs = ".input_scale" if weight.dim() == 2 else "_input_scale"
    stem = "" if weight.dim() == 2 else "_weight"
    return {"": packed, f"{stem}_scale": scales, f"{stem}_scale_2": outer, inputs: torch.ones(())}, decoded


def mxfp4_blocks(weight):
    """Of a stack that is stored transposed."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    experts, columns, rows = weight.shape
    blocks = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
    scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
    return {"_blocks": blocks, "_scales": scales}, convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)


def words(values, bits):
    """int32 [n, words] in which each row's values follow one another, from the lowest bit."""
    stream = (values[..., None] >> torch.arange(bits) & 1).flatten(1)
    stream = F.pad(stream, (0, -stream.shape[1] % 32)).unflatten(1, (-1, 32))
    return (stream << torch.arange(32)).sum(2).to(torch.int32)


def _random_integers(weight, bits, group):
    """Codes, zeros and scales, with inputs along the first axis, and the group of each input."""
    rows, columns = weight.shape
    groups = torch.arange(columns) // (group if group > 0 else columns)
    grid = int(groups[-1]) + 1, rows
    scales = (weight.std() * 2.5 / 2**bits * (0.5 + torch.rand(grid))).half()
    return torch.randint(2**bits, (columns, rows)), torch.randint(2**bits, grid), scales, groups


def awq(group=32):
    def write(weight):
        codes, zeros, scales, groups = _random_integers(weight, 4, group)
        qweight, qzeros = (
            words(x.view(len(x), -1, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4) for x in (codes, zeros)
        )
        decoded = ((codes - zeros[groups]) * scales[groups].float()).T
        return {".qweight": qweight, ".qzeros": qzeros, ".scales": scales}, decoded.contiguous()

    ignore = ["gate", "shared_expert_gate", "in_proj_a", "in_proj_b", "in_proj_ba"]
    settings = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "GEMM", "zero_point": True}
    return Format(settings | {"modules_to_not_convert": ignore}, write)


def gptq(bits=4, group=32, order=None, version="gptq", by_gptqmodel=False):
    """`order` is "shuffled", for groups of one size, or "uneven"."""

    def write(weight):
        codes, zeros, scales, groups = _random_integers(weight, bits, group)
        if order:
            groups = groups[
                torch.randperm(len(groups)) if order == "shuffled" else torch.randint_like(groups, len(groups))
            ]
        qzeros = words((zeros - int(version == "gptq")) % 2**bits, bits)
        if by_gptqmodel:
            qzeros = words(zeros, bits) - words(torch.ones_like(zeros), bits)
        parts = {".qweight": words(codes.T, bits).T, ".qzeros": qzeros, ".scales": scales, ".g_idx": groups.int()}
        return parts, ((codes - zeros[groups]) * scales[groups].float()).T.contiguous()

    settings = {"quant_method": "gptq", "bits": bits, "group_size": group, "desc_act": bool(order), "sym": False}
    if by_gptqmodel:
        settings["meta"] = {"quantizer": ["optimum:2.0.0", "gptqmodel:5.8.0"]}
    return Format(settings | {"checkpoint_format": version}, write)


def calibrated(weight, args, dtype=torch.float32):
    """The scales and zero points that compressed-tensors gives a weight."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    block = args.block_structure or {"tensor": (0, 0), "channel": (1, 0)}.get(args.strategy, (1, args.group_size))
    largest, outer = _blocks(weight, block)[1], {}
    if args.strategy == "tensor_group":
        outer["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    low, high = (largest * sign * (0.7 + torch.rand(largest.shape)) for sign in (-1, 1))
    scales, zeros = calculate_qparams(low, high, args, *outer.values())
    if args.strategy == "tensor":
        scales, zeros = scales.view(1), zeros.view(1)
    return {"weight_scale": scales.to(dtype), "weight_zero_point": zeros, **outer}


def compressed(form, dtype=torch.float32, **weights):
    """Written and decoded by compressed-tensors. With `actorder="group"`, the columns are then shuffled."""

    def write(weight):
        pytest.importorskip("compressed_tensors")
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
        from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
        from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme, dequantize

        args = QuantizationArgs(**{key: value for key, value in weights.items() if key != "actorder"})
        scheme, compressor = (
            QuantizationScheme(targets=["Linear"], weights=args),
            BaseCompressor.get_value_from_registry(form),
        )
        parts = compressor.compress({"weight": weight, **calibrated(weight, args, dtype)}, scheme)
        scales = parts["weight_scale"]
        if form.startswith("nvfp4"):  # its own decompress rounds to bfloat16
            values = unpack_fp4_from_uint8(parts["weight_packed"], *weight.shape, dtype=torch.float32)
            decoded = dequantize(values, scales.float(), args=args, global_scale=parts["weight_global_scale"])
        else:
            wide = {} if scales.dtype == torch.uint8 else {"weight_scale": scales.float()}
            decoded = compressor.decompress(parts | wide, scheme)["weight"].float()
        if weights.get("actorder") == "group":
            order, codes = torch.randperm(weight.shape[1]), unpack_from_int32(parts["weight_packed"], 4, weight.shape)
            parts |= {
                "weight_packed": pack_to_int32(codes[:, order], 4),
                "weight_g_idx": order.int() // args.group_size,
            }
            decoded = decoded[:, order]
        return {name.removeprefix("weight"): part for name, part in parts.items()}, decoded

    groups = {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": None}}
    return Format(
        {"quant_method": "compressed-tensors", "format": form, "config_groups": groups, "ignore": UNQUANTIZED}, write
    )


_FP8 = {
    "quant_method": "fp8",
    "modules_to_not_convert": ["lm_head", "mlp.gate", "in_proj_a", "in_proj_b", "in_proj_ba"],
}
_FP8_BLOCKS = _FP8 | {"weight_block_size": [128, 128]}
_E4M3, _E2M1 = {"type": "float", "num_bits": 8}, {"type": "float", "num_bits": 4}
_POWERS = {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
_INT4 = {"num_bits": 4, "strategy": "group", "group_size": 32}

# Each with the scheme in which a matrix of 160 columns must stay.
FORMATS = {
    "fp8 blocks": (fp8(_FP8_BLOCKS, (128, 128), "_scale_inv"), "e4m3/128"),
    "fp8 blocks, powers of two": (
        fp8(_FP8_BLOCKS | {"scale_fmt": "ue8m0"}, (128, 128), "_scale_inv", lambda x: x.to(torch.float8_e8m0fnu)),
        "e4m3/128",
    ),
    "fp8 tensor": (fp8(_FP8, (0, 0), "_scale", torch.squeeze, [".input_scale"]), "e4m3/row"),
    "fp8 tensor, scale_inv": (
        fp8(_FP8 | {"weight_block_size": None}, (0, 0), "_scale_inv", torch.squeeze, [".activation_scale"]),
        "e4m3/row",
    ),
    "fp8 rows that divide": (dividing_fp8("row", (1, 0)), "e4m3/row"),
    "fp8 tensor that divides": (dividing_fp8("tensor", (0, 0)), "e4m3/row"),
    "fp8 blocks that divide": (dividing_fp8("block", (16, 32), weight_block_size=[16, 32]), "e4m3/32"),
    "fbgemm": (fp8(_FP8 | {"quant_method": "fbgemm_fp8"}, (1, 0), "_scale"), "e4m3/row"),
    "modelopt fp8": (fp8(modelopt("FP8"), (0, 0), "_scale", torch.squeeze, [".input_scale", ".k_scale"]), "e4m3/row"),
    "modelopt fp8 channel": (fp8(modelopt("FP8_PER_CHANNEL_PER_TOKEN"), (1, 0), "_scale", torch.squeeze), "e4m3/row"),
    "modelopt fp8 blocks": (
        fp8(modelopt("fp8_pb_wo"), (128, 128), "_scale", lambda x: x[:, None, :, None]),
        "e4m3/128",
    ),
    "modelopt nvfp4": (Format(modelopt("NVFP4", group_size=16), modelopt_nvfp4), "e2m1/16"),
    "awq": (awq(), "int4/32"),
    "awq one group": (awq(-1), "int4/row"),
    "gptq": (gptq(), "int4/32"),
    "gptq zeros that borrow": (gptq(by_gptqmodel=True), "int4/32"),
    "gptq 2 bits, zeros that borrow": (gptq(2, by_gptqmodel=True), "int2/32"),
    "gptq v2, partial group": (gptq(group=64, version="gptq_v2"), "int4/64"),
    "gptq 8 bits, one group": (gptq(8, -1), "int8/row"),
    "gptq 3 bits": (gptq(3), "int3/32"),
    "gptq 2 bits": (gptq(2), "int2/32"),
    "gptq g_idx": (gptq(order="shuffled"), "int4/32"),
    "gptq uneven g_idx": (gptq(order="uneven"), None),
    "gptq groups of 8": (gptq(group=8), None),
    "ct fp8 tensor": (compressed("naive-quantized", **_E4M3), "e4m3/row"),
    "ct fp8 channel": (compressed("float-quantized", torch.bfloat16, **_E4M3, strategy="channel"), "e4m3/row"),
    "ct fp8 blocks": (compressed("float-quantized", **_E4M3, strategy="block", block_structure=[128, 128]), "e4m3/128"),
    "ct mxfp8": (compressed("mxfp8-quantized", **_E4M3, **_POWERS), "e4m3/32"),
    "ct nvfp4": (
        compressed(
            "nvfp4-pack-quantized", **_E2M1, strategy="tensor_group", group_size=16, scale_dtype="torch.float8_e4m3fn"
        ),
        "e2m1/16",
    ),
    "ct mxfp4": (compressed("mxfp4-pack-quantized", **_E2M1, **_POWERS), "e2m1/32"),
    "ct int4": (compressed("pack-quantized", torch.bfloat16, **_INT4), "int4/32"),
    "ct int4 zeros": (compressed("pack-quantized", torch.float16, **_INT4, symmetric=False), "int4/32"),
    "ct int4 actorder": (compressed("pack-quantized", **_INT4, symmetric=False, actorder="group"), "int4/32"),
    "ct int4 unpacked": (compressed("int-quantized", **_INT4, symmetric=False), "int4/32"),
    "ct int3": (compressed("pack-quantized", **_INT4 | {"num_bits": 3}), "int3/32"),
    "ct int6 zeros": (compressed("pack-quantized", **_INT4 | {"num_bits": 6}, symmetric=False), "int6/32"),
    "ct int8 channel": (compressed("int-quantized", strategy="channel"), "int8/row"),
    "ct int8 packed zeros": (compressed("pack-quantized", group_size=-1, symmetric=False), "int8/row"),
    "ct int8 tensor zeros": (compressed("naive-quantized", symmetric=False), "int8/row"),
}
