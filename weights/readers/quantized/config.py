"""From a config's quantisation settings, in any maker's spelling, to a description. The unknown is refused by name."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from specloom.weights.readers.quantized.bitsandbytes import bitsandbytes
from specloom.weights.readers.quantized.compressed_tensors import compressed_tensors
from specloom.weights.readers.quantized.description import CHANNEL, TENSOR, Encoding, Quantization, ScaleBlock
from specloom.weights.readers.quantized.gptq import awq, gptq, gptqmodel_fp8, is_gptqmodel_fp8
from specloom.weights.readers.quantized.mlx import MLX, mlx
from specloom.weights.readers.quantized.settings import QuantizationSettings
from specloom.weights.readers.quantized.side_file import is_modelopt

KEYS = ("quantization_config", "compression_config", "quantization")
_MLX_KEY = "quantization"


def quantization_settings(config: Mapping[str, Any]) -> tuple[str, Any] | None:
    """The key and its value, at the top or within a section."""
    sections = [config, *(value for value in config.values() if isinstance(value, Mapping))]
    found = [(key, section[key]) for section in sections for key in KEYS if section.get(key)]
    # MLX reads only its own key. The others may still describe the checkpoint that it converted.
    of_mlx = (each for each in found if each[0] == _MLX_KEY and isinstance(each[1], Mapping) and "bits" in each[1])
    return next(of_mlx, found[0] if found else None)


def unquantized(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config of the same model with its weights decoded."""
    return {
        key: {k: v for k, v in value.items() if k not in KEYS} if isinstance(value, Mapping) else value
        for key, value in config.items()
        if key not in KEYS
    }


def read_quantization(config: Mapping[str, Any], origin: str) -> Quantization | None:
    if not (found := quantization_settings(config)):
        return None
    key, values = found
    if not isinstance(values, Mapping):
        raise QuantizationSettings({}, origin, key, str(values)).unsupported()
    if config.get("expert_dtype"):  # it was beside the settings before it was among them
        values = {"expert_dtype": config["expert_dtype"], **values}
    if is_modelopt(values.get("quantization")):  # the whole of hf_quant_config.json
        values = {**values, **values["quantization"]}
    if is_modelopt(values):
        settings = QuantizationSettings(values, origin, key, "ModelOpt")
        settings.refuse_other_weights()
        return _modelopt(settings)
    settings = QuantizationSettings(values, origin, key, method_of(key, values))
    if settings.method.lower() not in _READERS:
        raise settings.unsupported()
    settings.refuse_other_weights()
    return _READERS[settings.method.lower()](settings)


def method_of(key: str, values: Mapping[str, Any]) -> str:
    """The format's name. MLX and older bitsandbytes give none."""
    if method := values.get("quant_method"):
        return str(getattr(method, "value", method))
    if "load_in_4bit" in values or "load_in_8bit" in values:
        return "bitsandbytes"
    return MLX if key == _MLX_KEY else "of an unknown kind"


def _e4m3(*blocks: ScaleBlock) -> Encoding:
    return Encoding("plain", "e4m3", 8, blocks, "float32")


def _fp8(settings: QuantizationSettings) -> Quantization:
    fp4_experts = settings.choice("expert_dtype", ["fp8", "fp4"], "fp8") == "fp4"
    if is_gptqmodel_fp8(settings.values):
        return gptqmodel_fp8(settings)
    settings.choice("fmt", ["e4m3"], "e4m3")
    if settings.get("weight_block_size") is not None:
        encoding = _e4m3(settings.block("weight_block_size"))
    else:  # with no such key, transformers means blocks and other makers do not
        encoding = _e4m3(TENSOR, CHANNEL, *[(128, 128)] * ("weight_block_size" not in settings.values))
    table = _e4m3(TENSOR, *encoding.blocks) if settings.names("modules_to_convert") else None
    experts = settings.patterns(["*.experts.*"], "glob"), Encoding("plain", "e2m1", 4, ((1, 32),), "e8m0")
    return Quantization("", encoding, table, [experts] if fp4_experts else (), settings.ignored("free"))


def _fbgemm(settings: QuantizationSettings) -> Quantization:
    return Quantization("FBGEMM", _e4m3(CHANNEL), ignored=settings.ignored("free"))


def _mxfp4(settings: QuantizationSettings) -> Quantization:
    return Quantization("", Encoding("blocks", "e2m1", 4, ((1, 32),), "e8m0"), ignored=settings.ignored("free"))


def _modelopt(settings: QuantizationSettings) -> Quantization:
    linear = None
    modules = defaultdict(list)
    if str(settings.get("quant_algo")).upper() == "MIXED_PRECISION":
        layers = settings.within("quantized_layers")
        for name in layers.values:
            modules[_modelopt_encoding(layers.within(name))].append(str(name))
    elif settings.get("quant_algo") or not (settings.get("kv_cache_quant_algo") or settings.get("kv_cache_scheme")):
        linear = _modelopt_encoding(settings)
    rules = [(settings.patterns(names, "glob"), encoding) for encoding, names in modules.items()]
    return Quantization("ModelOpt", linear, None, rules, settings.ignored("glob"), head=True)


def _modelopt_encoding(settings: QuantizationSettings) -> Encoding:
    """Algorithms that differ only in how they round activations store the same weights."""
    match str(settings.get("quant_algo")).upper():
        case "FP8":
            return _e4m3(TENSOR)
        case "FP8_PER_CHANNEL_PER_TOKEN":
            return _e4m3(CHANNEL)
        case "FP8_PB_WO":
            return _e4m3((settings.group("group_size", 128),) * 2)
        case "MXFP8":
            return Encoding("plain", "e4m3", 8, ((1, 32),), "e8m0")
        case "NVFP4" | "W4A16_NVFP4" | "W4A8_NVFP4_FP8":
            return Encoding("plain", "e2m1", 4, ((1, settings.group("group_size", 16)),), "e4m3", outer="times")
        case "MXFP4" | "W4A16_MXFP4" | "W4A8_MXFP4_FP8":
            return Encoding("plain", "e2m1", 4, ((1, 32),), "e8m0")
        case "W8A16":
            return Encoding("plain", "int", 8, (CHANNEL,), "float32")
    raise settings.unsupported(str(settings.get("quant_algo", "with no quant_algo"))[:60])


_READERS: dict[str, Callable[[QuantizationSettings], Quantization]] = {
    "fp8": _fp8,
    "fbgemm_fp8": _fbgemm,
    "mxfp4": _mxfp4,
    "awq": awq,
    "gptq": gptq,
    "compressed-tensors": compressed_tensors,
    "bitsandbytes": bitsandbytes,
    "mlx": mlx,
}
