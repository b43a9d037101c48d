"""Reading a converted checkpoint, whose format docs/quantization.md describes.

It stores each parameter as `Parameter.write` takes it, under the name of its place. So no map of names or transform
applies, whatever the source was.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from specloom.blocks.core.parameters import Parameter
from specloom.blocks.stack.decoder import Decoder
from specloom.blocks.stack.mtp import MtpDecoder
from specloom.errors import CheckpointError
from specloom.kernels.schemes import Scheme
from specloom.weights.mapping.names import Candidate, WeightMap
from specloom.weights.mapping.plan import LoadPlan, Planner
from specloom.weights.readers.safetensors_files import SafetensorsFiles
from specloom.weights.tensors import FLOAT_TYPES, Stored, Tensors

FORMAT_VERSION = 1


def name_of(parameter: Parameter, stack: Decoder, index: int | str | None = None) -> str:
    """The name under which a parameter is stored. With `index`, the name of one expert's matrix."""
    place = parameter.place
    path = list(place.path)
    if place.block:
        path.insert(1, place.block)
    layer = [] if place.layer is None else ["layers", place.layer]
    parts = ["draft"] * isinstance(stack, MtpDecoder) + [*layer, *path, index, parameter.role, parameter.kind]
    return ".".join(str(part) for part in parts if part is not None)


class _ConvertedNames(Planner):
    def __init__(self, stack: Decoder) -> None:
        others = ["*"] if isinstance(stack, MtpDecoder) else ["draft.*"]
        # Earlier releases stored a copy of a shared tensor for each layer.
        others += [name_of(copy, stack, index) for copy in stack.repeated for index in (None, "[0-9]*")]
        super().__init__(stack.weights.parameters, WeightMap({}, [], others))
        self._stack = stack

    def ways(self, parameter: Parameter) -> Iterator[Candidate]:
        for index in (None, "{expert}") if parameter.stack else (None,):
            yield Candidate(name_of(parameter, self._stack, index), (parameter.role,))


def planner_for(tensors: Tensors, stack: Decoder, by_spec: Planner) -> Planner:
    return _ConvertedNames(stack) if converted_file(tensors) else by_spec


def converted_file(tensors: Tensors | None) -> "ConvertedFile | None":
    """The file, if these are its tensors, with or without an adapter."""
    own = getattr(tensors, "base", tensors)
    return own if isinstance(own, ConvertedFile) else None


class ConvertedFile:
    def __init__(self, path: Path, origin: str) -> None:
        self.origin = origin
        self._path = path
        self._file = SafetensorsFiles([path], origin)
        self.stored = dict(self._file.stored)
        metadata = self._file.metadata[path]
        version = metadata.get("specloom_format_version")
        if not (isinstance(version, str) and version.isdecimal()):
            raise CheckpointError(f"{path} has no format version, so specloom convert did not write it.")
        if version != str(FORMAT_VERSION):
            raise CheckpointError(
                f"{path} is of format version {version:.20}, but this specloom reads version {FORMAT_VERSION}. "
                "Upgrade specloom, or convert the model again."
            )
        try:
            self._held = set(json.loads(metadata["held"]))
            packed = json.loads(metadata["packed"]).items()
        except (KeyError, TypeError, ValueError, AttributeError, RecursionError):
            raise self._damaged("its metadata") from None
        for name, fields in packed:
            self.stored[name] = self._logical(name, fields)

    def read(self, name: str, first: int, count: int) -> Tensor:
        stored = self.stored[name]
        if not stored.scheme:
            return self._file.read(name, first, count)
        columns = stored.shape[-1]
        row, skip = divmod(first, columns)
        values = stored.scheme.decode(self.read_packed(name, row, -(-(skip + count) // columns)), columns)
        if stored.reordered:
            values = values[:, self.column_order(name).argsort()]
        return values.flatten()[skip : skip + count]

    def read_packed(self, name: str, first: int, count: int) -> Tensor:
        width = self._file.stored[name].shape[-1]
        return self._file.read(name, first * width, count * width).view(count, width)

    def column_order(self, name: str) -> Tensor:
        order = self._file.read(f"{name}.order", 0, self.stored[name].shape[-1])
        if not torch.equal(order.sort().values, torch.arange(len(order), dtype=order.dtype)):
            raise self._damaged(f"the order of the columns of {name}")
        return order

    def hold(self, plans: Sequence[LoadPlan]) -> None:
        """Give the bands to which the conversion's plan gave a float type that type, whatever the model's."""
        for fill in (fill for plan in plans for fill in plan.fills if fill.name in self._held):
            if band := fill.parts[0].band:
                band.storage = FLOAT_TYPES.get(self.stored[fill.name].dtype, band.storage)

    def _logical(self, name: str, fields: Any) -> Stored:
        try:
            raw = self.stored[name]
            columns = fields.pop("columns")
            scheme = Scheme(**fields)
        except (KeyError, TypeError, ValueError, AttributeError):
            raise self._damaged(f"the scheme of {name}") from None
        order = self.stored.pop(f"{name}.order", None)
        valid_rows = type(columns) is int and columns > 0 and raw.dtype == "U8" and len(raw.shape) in (2, 3)
        valid_order = order is None or (order.dtype, order.shape) == ("I32", (columns,))
        if not (valid_rows and valid_order) or raw.shape[-1] != scheme.row_bytes(columns):
            raise self._damaged(f"the shape of {name}")
        shape = (*raw.shape[:-1], columns)
        reordered = order is not None
        return replace(raw, shape=shape, dtype=str(scheme), quantized=True, scheme=scheme, reordered=reordered)

    def _damaged(self, what: str) -> CheckpointError:
        return CheckpointError(f"{self._path} is damaged: {what:.200} does not add up. Copy or convert it again.")
