"""The settings of GPTQ, AWQ and GPTQModel's FP8: one encoding, and `dynamic` rules that change it for some modules."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Literal

from specloom.weights.readers.quantized.description import CHANNEL, TENSOR, Encoding, Quantization
from specloom.weights.readers.quantized.patterns import Patterns
from specloom.weights.readers.quantized.settings import QuantizationSettings

_BITS = ("bits", "w_bit", "wbits")
_GROUP = ("group_size", "q_group_size")
_E4M3 = ("fp8", "e4m3", "float8_e4m3", "float8_e4m3fn")


def awq(settings: QuantizationSettings) -> Quantization:
    return _by_module(settings, "AWQ", _awq)


def gptq(settings: QuantizationSettings) -> Quantization:
    return _by_module(settings, "GPTQ", _gptq)


def gptqmodel_fp8(settings: QuantizationSettings) -> Quantization:
    return _by_module(settings, "GPTQModel", _fp8)


def is_gptqmodel_fp8(values: Mapping[str, Any]) -> bool:
    """Its `weight_scale_inv` divides, where that of every other maker multiplies."""
    return any(values.get(key) is not None for key in ("weight_scale_semantics", "weight_scale_method"))


def _by_module(
    settings: QuantizationSettings, maker: str, encoding: Callable[[QuantizationSettings], Encoding]
) -> Quantization:
    """`dynamic` maps expressions to changes. `-:` starts one whose modules are left alone, and those come first."""
    method = settings.method.lower()
    settings.choice("method", [method], method)
    usual = encoding(settings)
    dynamic = settings.within("dynamic")
    rules: list[tuple[Patterns, Encoding | None]] = []
    for pattern in sorted(map(str, dynamic.values), key=lambda pattern: not pattern.startswith("-:")):
        patterns = dynamic.patterns(["re:" + (pattern[2:] if pattern[:2] in ("-:", "+:") else pattern)], "exact")
        if pattern.startswith("-:"):
            rules.append((patterns, None))
            continue
        changes = dynamic.within(pattern)
        changes.refuse_other_weights()
        given = {key: value for key, value in changes.values.items() if value is not None}
        if "format" in given:
            given["checkpoint_format"] = given["format"]
        rules.append((patterns, encoding(replace(changes, values={**settings.values, **given}))))
    head = settings.flag("lm_head", False)
    return Quantization(maker, usual, None, rules, settings.ignored("free"), head, complete=False)


def _awq(settings: QuantizationSettings) -> Encoding:
    for key in ("version", "format", "checkpoint_format"):
        settings.choice(key, ["gemm"], "gemm")
    if settings.get("backend") == "llm-awq":
        raise settings.unsupported('backend = "llm-awq"')
    settings.flag("zero_point", True)  # a symmetric checkpoint stores its zero points too
    bits = settings.choice(settings.spelling(*_BITS), [4], 4)
    return _integers(settings, "awq", bits)


def _gptq(settings: QuantizationSettings) -> Encoding:
    versions = [settings.choice(key, ["gptq", "gptq_v2", None]) for key in ("checkpoint_format", "format")]
    settings.choice("is_marlin_format", [False], False)
    bits = settings.choice(settings.spelling(*_BITS), [2, 3, 4, 8])
    encoding = replace(_integers(settings, "gptq", bits), ordered=settings.flag("desc_act", False))
    if (versions[0] or versions[1]) == "gptq_v2":
        return encoding
    release = _gptqmodel_release(settings)
    if bits == 3 and release is not None and release < 7:
        raise settings.unsupported("3 bits from a GPTQModel before 7.0, whose zero points no other reader understands")
    return replace(encoding, zeros_less_one="by field" if bits == 3 or release is None else "by word")


def _integers(settings: QuantizationSettings, layout: Literal["awq", "gptq"], bits: int) -> Encoding:
    settings.choice("pack_dtype", ["int32", "torch.int32"], "int32")
    group = settings.group(settings.spelling(*_GROUP), 128)
    return Encoding(layout, "int", bits, ((1, group),), zeros=True)


def _gptqmodel_release(settings: QuantizationSettings) -> int | None:
    """The major version, if `meta.quantizer` names GPTQModel. It is one "maker:version" or a list of them."""
    meta = settings.get("meta")
    makers = meta.get("quantizer") if isinstance(meta, Mapping) else None
    found = re.search(r"gptqmodel:(\d{1,4})", str(makers), re.IGNORECASE)
    return int(found[1]) if found else None


def _fp8(settings: QuantizationSettings) -> Encoding:
    for key in ("fmt", "format", "checkpoint_format"):
        settings.choice(key, _E4M3, "fp8")
    settings.choice("weight_scale_semantics", ["inverse"], "inverse")
    implied = "row" if settings.get("weight_block_size") is None else "block"
    match settings.choice("weight_scale_method", ["tensor", "row", "block"], implied):
        case "tensor":
            block = TENSOR
        case "row":
            block = CHANNEL
        case _:
            block = settings.block("weight_block_size")
    return Encoding("plain", "e4m3", 8, (block,), "float32", divides=True)
