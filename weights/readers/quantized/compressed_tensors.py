"""The settings of compressed-tensors: groups of modules, each with an encoding of its own."""

from specloom.weights.readers.quantized.description import (
    CHANNEL,
    TENSOR,
    CodeLayout,
    Encoding,
    Quantization,
    ScaleBlock,
)
from specloom.weights.readers.quantized.settings import QuantizationSettings

_PLAIN = ("naive-quantized", "int-quantized", "float-quantized", "mxfp8-quantized")
_PACKED = ("pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized")
_BITS = {"int": range(2, 9), "float": (4, 8)}


def compressed_tensors(settings: QuantizationSettings) -> Quantization:
    groups = settings.within("config_groups")
    targets: dict[str, Encoding | None] = {}
    for group in map(groups.within, groups.values):
        targets |= dict.fromkeys(group.names("targets"), _encoding(group, settings) if group.get("weights") else None)
    if not targets and not settings.get("kv_cache_scheme"):
        raise settings.unsupported("with no config_groups")
    linear = targets.pop("Linear", None)
    table = targets.pop("Embedding", None)
    # Of the targets that match a module, its own name wins, then expressions in alphabetical order, then its class.
    named: dict[Encoding | None, list[str]] = {}
    expressions = sorted(target for target in targets if target.startswith("re:"))
    for target in (target for target in targets if not target.startswith("re:")):
        named.setdefault(targets[target], []).append(target)
    lists = [*((names, encoding) for encoding, names in named.items()), *(([e], targets[e]) for e in expressions)]
    rules = [(settings.patterns(names, "exact"), encoding) for names, encoding in lists]
    ignored = settings.patterns(settings.names("ignore"), "exact")
    return Quantization("compressed-tensors", linear, table, rules, ignored, head=True)


def _encoding(group: QuantizationSettings, settings: QuantizationSettings) -> Encoding:
    form = (group if group.get("format") else settings).choice("format", (*_PLAIN, *_PACKED))
    weights = group.within("weights")
    kind = weights.choice("type", _BITS, "int")
    weights.choice(weights.spelling("sub_block_structure", "scale_block_structure"), [None])
    bits = weights.choice("num_bits", _BITS[kind], 8)
    blocks = (_block(weights),)
    symmetric = weights.choice("symmetric", [True, False] if kind == "int" else [True], True)
    ordered = weights.choice("actorder", [None, False, True, "weight", "static", "group", "dynamic"])
    if kind == "int" and form in ("naive-quantized", "int-quantized", "pack-quantized"):
        layout: CodeLayout = "packed" if form in _PACKED else "plain"
        by_group = ordered in (True, "group", "dynamic")
        return Encoding(layout, "int", bits, blocks, "bfloat16", zeros=not symmetric, ordered=by_group)
    match kind, bits, form:
        case "float", 8, "naive-quantized" | "float-quantized":
            return Encoding("plain", "e4m3", 8, blocks, "bfloat16")
        case "float", 8, "mxfp8-quantized":
            return Encoding("plain", "e4m3", 8, blocks, "e8m0")
        case "float", 4, "nvfp4-pack-quantized":
            return Encoding("packed", "e2m1", 4, blocks, "e4m3", outer="over")
        case "float", 4, "mxfp4-pack-quantized":
            return Encoding("packed", "e2m1", 4, blocks, "e8m0")
    raise weights.unsupported(f"{bits}-bit {kind} weights as {form}")


def _block(weights: QuantizationSettings) -> ScaleBlock:
    size = weights.get("group_size")
    implied = "tensor" if size is None else "channel" if size == -1 else "group"
    match weights.choice("strategy", ["tensor", "channel", "group", "tensor_group", "block"], implied):
        case "tensor":
            return TENSOR
        case "channel":
            return CHANNEL
        case "block":
            return weights.block("block_structure")
    return 1, weights.group("group_size", 0)
