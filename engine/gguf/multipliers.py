"""The scales that llama.cpp's converter writes beside NVFP4 and FP8 weights, which its quantiser then carries over.

`X.scale` multiplies `X.weight`. It has one number, or one for each expert.
"""

import math
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from specloom.engine.gguf.tensors import GgufTensors
from specloom.errors import CheckpointError
from specloom.weights.mapping.plan import Planner
from specloom.weights.tensors import Tensors

_FOR_ROUNDING = (".input_scale", ".k_scale", ".v_scale")  # of activations and the KV cache; they change no weight


def with_multipliers(file: GgufTensors, planner: Planner) -> Tensors:
    """A scale that the spec names is a tensor of the model's own, and is left as it is."""
    beside = {name for name in file.stored if name.endswith(".scale") and _weight_of(name) in file.entries}
    unused = {name for name in file.stored if name.endswith(_FOR_ROUNDING)}
    if not beside and not unused:
        return file
    named = {way.name for parameter in planner.parameters for way in planner.ways(parameter)}
    return _Multiplied(file, beside - named, unused - named)


def _weight_of(scale: str) -> str:
    return scale.removesuffix("scale") + "weight"


class _Multiplied:
    def __init__(self, file: GgufTensors, scales: set[str], unused: set[str]) -> None:
        self.origin = file.origin
        hidden = scales | unused
        self.stored = {name: stored for name, stored in file.stored.items() if name not in hidden}
        self.column_order = file.column_order
        self._file = file
        self._scales = {_weight_of(scale): scale for scale in scales}
        self._values = cache(lambda scale: file.read(scale, 0, file.stored[scale].shape[0]).float())
        for name, scale in self._scales.items():
            weight = file.entries[name]
            shape = file.stored[scale].shape
            if shape not in ((1,), (math.prod(weight.shape[:-2]),)):
                raise CheckpointError(
                    f"{file.stored[scale].file}: {scale} is {list(shape)}, but {name}, of shape {list(weight.shape)}, "
                    "takes one number, or one for each expert."
                )
            if not (weight.type.packing and weight.type.packing.multiplier):  # its rows have no room for the number
                self.stored[name] = replace(self.stored[name], scheme=None)

    def read(self, name: str, first: int, count: int) -> Tensor:
        values = self._file.read(name, first, count)
        return values.float() * self._factors(name, first, count, 1) if name in self._scales else values

    def read_packed(self, name: str, first: int, count: int) -> Tensor:
        rows = self._file.read_packed(name, first, count)
        if name in self._scales:
            entry = self._file.entries[name]
            packing = entry.type.packing
            assert packing
            assert packing.multiplier
            columns = entry.shape[-1]
            packing.scheme.view(rows, columns, packing.multiplier)[:, 0] = self._factors(name, first, count, columns)
        return rows

    def _factors(self, name: str, first: int, count: int, unit: int) -> Tensor:
        """For each of `count` runs of `unit` weights."""
        values = self._values(self._scales[name])
        each = math.prod(self.stored[name].shape) // len(values) // unit
        return values[torch.arange(first, first + count) // each]
