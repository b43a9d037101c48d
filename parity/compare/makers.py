"""Decoding quantised weights with the code of those who made the format, and by their reading of the config."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from specloom.weights.readers.quantized.config import method_of
from specloom.weights.readers.quantized.gptq import is_gptqmodel_fp8
from specloom.weights.readers.quantized.side_file import is_modelopt


@dataclass(frozen=True)
class Weight:
    module: str
    shape: tuple[int, ...]  # rows are outputs
    parts: dict[str, Tensor]  # as they are stored, by what follows the module's name: "qweight", "weight_scale"
    table: bool  # whether it is an embedding


# It gives the weight in the type that the maker computes it in, and raises anything where it cannot.
Decode = Callable[[Weight], Tensor]


@dataclass(frozen=True)
class Maker:
    package: str  # as pip names it
    module: str
    decoder: Callable[[dict[str, Any]], Decode]  # from a config's quantisation settings

    @property
    def installed(self) -> bool:
        return find_spec(self.module) is not None


def maker_of(key: str, settings: Mapping[str, Any]) -> Maker | None:
    """`key` is where the config has the settings. None where no package decodes the format on a CPU."""
    if is_modelopt(settings) or is_modelopt(settings.get("quantization")):
        return Maker("nvidia-modelopt", "modelopt", _modelopt)
    match method_of(key, settings).lower():
        case "fp8" if not is_gptqmodel_fp8(settings):
            return Maker("transformers", "transformers", _transformers_fp8)
        case "mxfp4":
            return Maker("transformers", "transformers", _transformers_mxfp4)
        case "compressed-tensors":
            return Maker("compressed-tensors", "compressed_tensors", _compressed_tensors)
        case "gptq" | "awq" | "fp8":
            return Maker("gptqmodel", "gptqmodel", _gptqmodel)
        case "bitsandbytes":
            return Maker("bitsandbytes", "bitsandbytes", _bitsandbytes)
        case "mlx":
            return Maker("mlx", "mlx", _mlx)
    return None


def _widened(tensor: Tensor) -> Tensor:
    """16-bit scales as float32. Makers compute in the type of their scales, and would round the weights."""
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def _transformers_fp8(settings: dict[str, Any]) -> Decode:
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    block = settings.get("weight_block_size", (128, 128))

    def decode(weight: Weight) -> Tensor:
        if "weight_scale_inv" not in weight.parts:
            raise LookupError("it reads only scales that are named weight_scale_inv")
        codes = weight.parts["weight"].float()
        scales = _widened(weight.parts["weight_scale_inv"])
        rows, columns = weight.shape[-2:]
        if block and scales.shape[-2:] == (math.ceil(rows / block[0]), math.ceil(columns / block[1])):
            codes = F.pad(codes, (0, -columns % block[1], 0, -rows % block[0]))  # it takes only whole blocks
        if scales.dtype == torch.uint8:
            scales = scales.view(torch.float8_e8m0fnu).float()
        decoded = Fp8Dequantize(None).convert({"weight": codes, "weight_scale_inv": scales})["weight"]
        return decoded[..., :rows, :columns]

    return decode


def _transformers_mxfp4(settings: dict[str, Any]) -> Decode:
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def decode(weight: Weight) -> Tensor:
        blocks = weight.parts["weight_blocks"]
        return convert_moe_packed_tensors(blocks, weight.parts["weight_scales"], dtype=torch.float32).mT

    return decode


def _compressed_tensors(settings: dict[str, Any]) -> Decode:
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig
    from compressed_tensors.utils.match import match_targets

    config = QuantizationConfig.model_validate(settings)
    schemes = {target: scheme for scheme in config.config_groups.values() for target in scheme.targets}

    def decode(weight: Weight) -> Tensor:
        kind = torch.nn.Embedding if weight.table else torch.nn.Linear
        scheme = schemes[match_targets(weight.module, kind(1, 1, device="meta"), schemes)[0]]
        compressor = BaseCompressor.get_value_from_registry(scheme.format or config.format)
        return compressor.decompress({name: _widened(part) for name, part in weight.parts.items()}, scheme)["weight"]

    return decode


def _gptqmodel(settings: dict[str, Any]) -> Decode:
    from gptqmodel.nn_modules.qlinear.fp8 import TorchFP8Linear
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization.awq.utils.packing_utils import dequantize_gemm
    from gptqmodel.quantization.config import QuantizeConfig
    from gptqmodel.utils.model import convert_gptq_v1_to_v2_format_module

    config = QuantizeConfig.from_quant_config(settings)
    if config.format == "gptq" and not config.sym and not config.is_quantized_by_gptaq():
        raise LookupError("it loads an asymmetric checkpoint of the first version only if it wrote it")

    def decode(weight: Weight) -> Tensor:
        parts = {name: _widened(part) for name, part in weight.parts.items()}
        rows, columns = weight.shape
        changes = config.dynamic_get(weight.module) or {}
        options = {key: changes.get(key, getattr(config, key)) for key in ("bits", "group_size", "sym", "desc_act")}
        if config.method == "awq":
            group = columns if options["group_size"] == -1 else options["group_size"]
            return dequantize_gemm(parts["qweight"], parts["qzeros"], parts["scales"], options["bits"], group).T
        if config.method == "fp8":
            options |= {key: changes.get(key, value) for key, value in config.quant_linear_init_kwargs().items()}
        kind = TorchFP8Linear if config.method == "fp8" else TorchLinear
        module = kind(in_features=columns, out_features=rows, bias=False, register_buffers=True, **options)
        for name, part in parts.items():
            setattr(module, name, part.clone())
        if config.format == "gptq":
            convert_gptq_v1_to_v2_format_module(module, options["bits"], torch.int32)
        return module.dequantize_weight().T

    return decode


def _modelopt(settings: dict[str, Any]) -> Decode:
    from modelopt.torch.quantization import qtensor

    settings |= settings.get("quantization", {})

    def decode(weight: Weight) -> Tensor:
        own = settings.get("quantized_layers", {}).get(weight.module, settings)
        algorithm = own["quant_algo"].upper()
        scale = _widened(weight.parts["weight_scale"])
        options: dict[str, Any] = {"scale": scale}
        if "NVFP4" in algorithm:
            kind = qtensor.NVFP4QTensor
            options["block_sizes"] = {-1: own.get("group_size", 16)}
            options["double_scale"] = weight.parts["weight_scale_2"]
        elif "MXFP4" in algorithm:
            kind = qtensor.MXFP4QTensor
            options["block_sizes"] = {-1: 32}
        elif algorithm == "MXFP8":
            kind = qtensor.MXFP8QTensor
        elif algorithm == "FP8_PB_WO":
            kind = qtensor.FP8QTensor
            size = own.get("group_size", 128)
            options["block_sizes"] = {-2: size, -1: size}
            options["scale"] = scale.reshape(math.ceil(weight.shape[0] / size), -1)
        else:
            kind = qtensor.INT8QTensor if algorithm == "W8A16" else qtensor.FP8QTensor
            options["scale"] = scale.reshape(-1, 1)
        return kind(torch.Size(weight.shape), torch.float32, weight.parts["weight"]).dequantize(**options)

    return decode


def _bitsandbytes(settings: dict[str, Any]) -> Decode:
    from bitsandbytes import functional

    def decode(weight: Weight) -> Tensor:
        codes = weight.parts["weight"]
        if "SCB" in weight.parts:
            return functional.int8_vectorwise_dequant(codes, weight.parts["SCB"])
        parts = {name: part for name, part in weight.parts.items() if name != "weight"}
        state = functional.QuantState.from_dict(parts, codes.device)
        state.dtype = torch.float32
        return functional.dequantize_4bit(codes, state)

    return decode


def _mlx(settings: dict[str, Any]) -> Decode:
    import mlx.core as mx

    def decode(weight: Weight) -> Tensor:
        own = settings.get(weight.module)
        own = own if isinstance(own, dict) else settings
        parts = {name: mx.array(_widened(part).numpy()) for name, part in weight.parts.items()}
        options = {"group_size": own.get("group_size"), "bits": own.get("bits"), "mode": own.get("mode", "affine")}
        return torch.from_numpy(np.array(mx.dequantize(parts.pop("weight"), **parts, **options, dtype=mx.float32)))

    return decode
