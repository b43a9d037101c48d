"""The weights of bitsandbytes: LLM.int8(), and QLoRA's NF4 and FP4, whose blocks run on from one row into the next."""

import json
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from specloom.weights.readers.quantized.bits import fields
from specloom.weights.readers.quantized.description import CHANNEL, Encoding, Quantization
from specloom.weights.readers.quantized.matrix import QuantizedMatrix
from specloom.weights.readers.quantized.raw import RawTensors
from specloom.weights.readers.quantized.settings import QuantizationSettings
from specloom.weights.readers.quantized.shapes import WIDE, EncodingMismatch, require_parts, require_shape, require_type
from specloom.weights.readers.safetensors_files import TYPES

MAX_STATE = 4096  # bytes of the JSON that describes one weight

_NESTED = ("nested_absmax", "nested_quant_map")


def bitsandbytes(settings: QuantizationSettings) -> Quantization:
    four, eight = (settings.flag(settings.spelling(f"load_in_{n}bit", f"_load_in_{n}bit"), False) for n in (4, 8))
    if four == eight:
        raise settings.unsupported("with load_in_4bit and load_in_8bit both " + json.dumps(four))
    if four:
        kind = settings.choice("bnb_4bit_quant_type", ["fp4", "nf4"], "fp4")
        encoding = Encoding("bitsandbytes", kind, 4, ((1, 64),), "float32")
    else:
        encoding = Encoding("bitsandbytes", "int", 8, (CHANNEL,), "float32")
    skipped = settings.patterns(settings.names("llm_int8_skip_modules"), "free")
    # A list that is given takes the place of the usual one, which has the head.
    head = settings.get("llm_int8_skip_modules") is not None
    return Quantization("bitsandbytes", encoding, ignored=skipped, head=head, optional=True)


def bitsandbytes_matrix(raw: RawTensors, name: str, stored: Collection[str], encoding: Encoding) -> QuantizedMatrix:
    """`stored` are all the tensors that belong to the weight `name`."""
    return (_eight_bits if encoding.bits == 8 else _four_bits)(raw, name, stored, encoding)


def _eight_bits(raw: RawTensors, name: str, stored: Collection[str], encoding: Encoding) -> QuantizedMatrix:
    names = {"codes": name, "scales": f"{name.removesuffix('.weight')}.SCB"}
    if f"{name}_format" in stored:
        names["format"] = f"{name}_format"
    require_parts(names, stored, encoding)
    require_type(raw, name, ["I8"], encoding)
    shape = raw.stored[name].shape
    if len(shape) != 2 or 0 in shape:
        raise EncodingMismatch(f"{name} is {list(shape)}, which is not the shape of any matrix in {encoding}")
    require_type(raw, names["scales"], WIDE, encoding)
    require_shape(raw, names["scales"], shape[:1], shape, encoding)
    if "format" in names:
        require_type(raw, names["format"], ["U8"], encoding)
        require_shape(raw, names["format"], (), shape, encoding)
        if raw.whole(names["format"]).any():
            raise EncodingMismatch(f"{names['format']} says that {name} is in a GPU's tiles, but only rows are read")
    scheme = encoding.scheme(CHANNEL, shape[1], "float32", False)
    return _EightBits(raw, names, encoding, shape, CHANNEL, scheme, False)


def _four_bits(raw: RawTensors, name: str, stored: Collection[str], encoding: Encoding) -> QuantizedMatrix:
    kind = "nf4" if f"{name}.quant_state.bitsandbytes__nf4" in stored else encoding.kind
    kind = "fp4" if f"{name}.quant_state.bitsandbytes__fp4" in stored else kind
    encoding = replace(encoding, kind=kind)  # as in bitsandbytes, the weight's own word holds
    names = {"codes": name, "scales": f"{name}.absmax", "quant_map": f"{name}.quant_map"}
    names["state"] = f"{name}.quant_state.bitsandbytes__{kind}"
    nested = any(f"{name}.{part}" in stored for part in _NESTED)
    if nested:
        names |= {part: f"{name}.{part}" for part in _NESTED}
    require_parts(names, stored, encoding)
    state = _state(raw, names["state"], nested, encoding)
    shape = state.shape
    weights = math.prod(shape)
    require_type(raw, name, ["U8", "I8", *WIDE], encoding)  # the bytes may pass for floats, to be sharded with them
    require_shape(raw, name, (-(-weights // (2 * TYPES[raw.dtype(name)].itemsize)), 1), shape, encoding)
    blocks = -(-weights // state.block)
    require_type(raw, names["scales"], ["U8"] if nested else WIDE, encoding)
    require_shape(raw, names["scales"], (blocks,), shape, encoding)
    for part, length in zip(_NESTED, (-(-blocks // state.nested_block), 256), strict=True) if nested else ():
        require_type(raw, names[part], WIDE, encoding)
        require_shape(raw, names[part], (length,), shape, encoding)
    block = (1, math.gcd(shape[1], state.block))  # no such run of columns lies in two blocks
    return _FourBits(
        raw, names, encoding, shape, block, encoding.scheme(block, shape[1], "float32", False), False, state
    )


@dataclass(frozen=True)
class _State:
    shape: tuple[int, ...]
    block: int  # weights that share a scale
    nested_block: int  # where the scales are quantised in their turn, how many share one of the second kind
    nested_offset: float


def _state(raw: RawTensors, name: str, nested: bool, encoding: Encoding) -> _State:
    require_type(raw, name, ["U8"], encoding)
    values: Mapping[str, Any]
    try:
        text = raw.rows(name, 0, 1, min(math.prod(raw.stored[name].shape), MAX_STATE))
        values = json.loads(text.numpy().tobytes())
        second = (values["nested_blocksize"], float(values["nested_offset"])) if nested else (1, 0.0)
        state = _State(tuple(values["shape"]), values["blocksize"], *second)
        sizes = (*state.shape, state.block, state.nested_block)
        sound = len(state.shape) == 2 and all(type(size) is int and 0 < size < 2**31 for size in sizes)
        sound = sound and values["quant_type"] == encoding.kind
    except (KeyError, TypeError, ValueError, OverflowError, RecursionError):
        sound = False
    if not sound:
        raise EncodingMismatch(f"{name} does not give the type, shape and block sizes of a matrix in {encoding}")
    return state


class _EightBits(QuantizedMatrix):
    def _parts(self, first: int, count: int) -> dict[str, Tensor]:
        parts = super()._parts(first, count)
        return parts | {"scales": parts["scales"].float() / 127}  # what is stored is each row's largest weight


@dataclass(frozen=True, slots=True)
class _FourBits(QuantizedMatrix):
    state: _State

    def _parts(self, first: int, count: int) -> dict[str, Tensor]:
        columns = self.shape[1]
        start = first * columns
        stop = start + count * columns
        blocks = torch.arange(start, stop, self.block[1]) // self.state.block
        scales = self._at("scales", blocks)
        if "nested_absmax" in self.names:
            second = self._at("nested_absmax", blocks // self.state.nested_block)
            levels = self.raw.whole(self.names["nested_quant_map"])
            scales = levels[scales.int()].float() * second + self.state.nested_offset
        return {"codes": self._codes(start, stop).view(count, columns), "scales": scales.float().view(count, -1)}

    def _codes(self, start: int, stop: int) -> Tensor:
        name = self.names["codes"]
        each = 2 * TYPES[self.raw.dtype(name)].itemsize  # codes in an element
        data = self.raw.rows(name, start // each, -(-stop // each) - start // each, 1).view(-1).view(torch.uint8)
        swapped = data << 4 | data >> 4  # the first of two codes is in the high bits
        return fields(swapped[None], 4)[0, start % each :][: stop - start]

    def _at(self, part: str, places: Tensor) -> Tensor:
        """Elements of a vector, at places that ascend."""
        low = int(places[0])
        return self.raw.rows(self.names[part], low, int(places[-1]) - low + 1, 1)[places - low, 0]
