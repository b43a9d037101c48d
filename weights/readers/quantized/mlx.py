"""MLX's quantised weights: rows of codes in 32-bit words, with `scales` beside them, and `biases` for integers."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from specloom.weights.readers.quantized.bits import fields
from specloom.weights.readers.quantized.description import Encoding, Quantization
from specloom.weights.readers.quantized.matrix import QuantizedMatrix
from specloom.weights.readers.quantized.raw import RawTensors
from specloom.weights.readers.quantized.settings import QuantizationSettings
from specloom.weights.readers.quantized.shapes import (
    SCALE_TYPES,
    WIDE,
    EncodingMismatch,
    require_parts,
    require_shape,
    require_type,
)

MLX = "MLX"

_MODES = {
    "affine": Encoding("mlx", "int", 4, ((1, 64),), "bfloat16", minima=True),
    "mxfp4": Encoding("mlx", "e2m1", 4, ((1, 32),), "e8m0"),
    "nvfp4": Encoding("mlx", "e2m1", 4, ((1, 16),), "e4m3"),
    "mxfp8": Encoding("mlx", "e4m3", 8, ((1, 32),), "e8m0"),
}
_KEYS = ("mode", "bits", "group_size", "global_scale", "quant_method")
_LARGEST_NVFP4 = 6 * 448  # the largest code times the largest scale, which a `global_scale` stands for


def mlx(settings: QuantizationSettings) -> Quantization:
    """Any other key names a module: true, false, or settings that owe nothing to the usual ones."""
    usual = _encoding(settings)
    modules: dict[Encoding | None, list[str]] = defaultdict(list)
    for key, value in settings.values.items():
        if key in _KEYS or value is None:
            continue
        if not isinstance(value, bool | Mapping):
            raise settings.unsupported(f"with {key!s:.60}")
        if value is not True:
            modules[_encoding(settings.within(key)) if value else None].append(str(key))
    rules = [(settings.patterns(names, "exact"), encoding) for encoding, names in modules.items()]
    return Quantization(MLX, usual, usual, rules, head=True, optional=True)


def _encoding(settings: QuantizationSettings) -> Encoding:
    mode = _MODES[settings.choice("mode", _MODES, "affine")]
    group = mode.blocks[0][1]
    bits = settings.choice("bits", [2, 3, 4, 5, 6, 8] if mode.minima else [mode.bits], mode.bits)
    group = settings.choice("group_size", [32, 64, 128] if mode.minima else [group], group)
    return replace(mode, bits=bits, blocks=((1, group),))


def mlx_matrix(raw: RawTensors, name: str, stored: Collection[str], encoding: Encoding) -> QuantizedMatrix:
    """`stored` are all the tensors that belong to the weight `name`."""
    module = name.removesuffix(".weight")
    names = {"codes": name, "scales": f"{module}.scales"}
    if encoding.minima:
        names["minima"] = f"{module}.biases"
    if encoding.scale == "e4m3" and f"{module}.global_scale" in stored:
        names["outer"] = f"{module}.global_scale"
        encoding = replace(encoding, outer="times")
    require_parts(names, stored, encoding)
    require_type(raw, name, ["U32"], encoding)
    words = raw.stored[name].shape
    block = encoding.blocks[0]
    if len(words) not in (2, 3) or 0 in words or words[-1] * 32 % (encoding.bits * block[1]):
        raise EncodingMismatch(f"{name} is {list(words)}, which is not {encoding} in groups of {block[1]}")
    shape = (*words[:-1], words[-1] * 32 // encoding.bits)
    for part in names.keys() & {"scales", "minima"}:
        require_shape(raw, names[part], (*shape[:-1], shape[-1] // block[1]), shape, encoding)
    require_type(raw, names["scales"], WIDE if encoding.minima else ["U8"], encoding)
    if encoding.minima:
        require_type(raw, names["minima"], [raw.dtype(names["scales"])], encoding)
    if encoding.outer:
        require_type(raw, names["outer"], WIDE, encoding)
        require_shape(raw, names["outer"], shape[:-2], shape, encoding)
    scale = SCALE_TYPES[raw.dtype(names["scales"])] if encoding.minima else encoding.scale
    return _Matrix(raw, names, encoding, shape, block, encoding.scheme(block, shape[-1], scale, False), False)


class _Matrix(QuantizedMatrix):
    def _parts(self, first: int, count: int) -> dict[str, Tensor]:
        encoding = self.encoding
        words = self.raw.rows(self.names["codes"], first, count, self.shape[-1] * encoding.bits // 32)
        parts = {"codes": fields(words, encoding.bits), "scales": self._shared("scales", first, count, self.block)}
        if encoding.scale == "e4m3":
            parts["scales"] = parts["scales"].view(torch.float8_e4m3fn)
        if encoding.minima:
            parts["minima"] = -self._shared("minima", first, count, self.block)
        if encoding.outer:
            parts["outer"] = self._shared("outer", first, count, (0, 0)).float() / _LARGEST_NVFP4
        return parts
