"""A quantised checkpoint, presented as the weights that its tensors stand for."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from specloom.errors import CheckpointError
from specloom.weights.mapping.plan import Fill, Planner
from specloom.weights.readers.quantized.bitsandbytes import bitsandbytes_matrix
from specloom.weights.readers.quantized.description import CodeLayout, Quantization
from specloom.weights.readers.quantized.expected import TABLES, module_of
from specloom.weights.readers.quantized.matrix import QuantizedMatrix
from specloom.weights.readers.quantized.mlx import mlx_matrix
from specloom.weights.readers.quantized.raw import RawTensors
from specloom.weights.readers.quantized.shapes import EncodingMismatch, checked
from specloom.weights.tensors import FLOAT_TYPES, Stored, Tensors

# These say how to round activations, keys and values, which stay wide here. They are passed over.
ACTIVATION_SCALES = re.compile(
    r"[._](?:input_(?:scale|scale_ub|global_scale|zero_point)|activation_scale)$"
    r"|\.(?:output|q|k|v|kv|prob)_(?:scale|zero_point)$|\.(?:k_proj\.k|v_proj\.v)_bias$"
)
_SUFFIXES = "packed|blocks|scales|shape|zero_point|g_idx|global_scale|scale_inv|(?:weight_)?scale(?:_2)?"
_BESIDE_WEIGHT = re.compile(rf"(.*?)_({_SUFFIXES})")
_BESIDE_MODULE = re.compile(r"(.*)\.(qweight|qzeros|g_idx|scales)")
_BESIDE_CODES = re.compile(r"(.*)\.(?:scales|biases|global_scale|SCB|weight_format)")
_WITHIN_WEIGHT = re.compile(r"(.*\.weight)\.(?:(?:nested_)?(?:absmax|quant_map)|quant_state\.\w+)")
_PACKED = (".qweight", ".weight_packed", "_blocks")
_CHECKS = {"mlx": mlx_matrix, "bitsandbytes": bitsandbytes_matrix}  # of the layouts that have their own
_PROJECTIONS = {"q", "k", "v", "out", "gate", "up", "down"}  # every maker quantises these unless it lists them
_REMEDY = "Check that config.json belongs to these weights."


def logical_tensors(files: Tensors, quantization: Quantization | None, planner: Planner) -> Tensors:
    if hasattr(files, "read_packed"):  # a format that describes its own quantisation
        return files
    if quantization:
        return QuantizedTensors(files, quantization, planner)
    for name, stored in files.stored.items():
        if name.endswith(_PACKED) and stored.dtype not in FLOAT_TYPES and not planner.weights.skips(name):
            raise CheckpointError(
                f"{stored.file}: {name} holds packed weights, but the config names no quantisation that says how to "
                "read them. If a file such as quantize_config.json does, copy it into config.json as "
                "quantization_config, with its quant_method."
            )
    return files


class QuantizedTensors:
    """A tensor that does not fit the config gets a `fault`, which stops a load only if the model uses it."""

    def __init__(self, files: Tensors, quantization: Quantization, planner: Planner) -> None:
        self.origin = files.origin
        self.files = files
        self._raw = RawTensors(files)
        self._quantization = quantization
        self.stored: dict[str, Stored] = {}
        self._matrices: dict[str, QuantizedMatrix] = {}
        weights = _weights(files.stored)
        fills = list(_fills(planner, weights))
        tables = {fill.name for fill in fills if fill.parts[0].role in TABLES}
        for name, own in weights.items():
            self.stored[name] = self._logical(name, own, name in tables)
        self._drop_idle_biases({fill.name for fill in fills})
        if not (quantization.optional and self._matrices):
            self._fault_plain_projections(fills)

    def read(self, name: str, first: int, count: int) -> Tensor:
        if name not in self._matrices:
            return self.files.read(name, first, count)
        columns = self.stored[name].shape[-1]
        row, skip = divmod(first, columns)
        return self._matrices[name].decoded(row, -(-(skip + count) // columns)).flatten()[skip : skip + count]

    def read_packed(self, name: str, first: int, count: int) -> Tensor:
        return self._matrices[name].packed(first, count)

    def column_order(self, name: str) -> Tensor:
        return self._matrices[name].order()

    def has_layout(self, layout: CodeLayout) -> bool:
        return any(matrix.encoding.layout == layout for matrix in self._matrices.values())

    def parts(self, name: str) -> dict[str, Tensor]:
        """The tensors that hold a quantised weight, as they are stored, by their own names."""
        raw = self._raw
        return {own: raw.whole(own).view(raw.stored[own].shape) for own in self._matrices[name].names.values()}

    def _logical(self, name: str, own: Sequence[str], table: bool) -> Stored:
        raw = self._raw.stored
        module = module_of(name)
        find = self._quantization.encoding
        some = raw[name if name in own else own[0]]
        is_table = some.dtype in ("I32", "I64") and not name.endswith(".weight")  # of whole numbers, not of codes
        if list(own) == [name] and (some.dtype in FLOAT_TYPES or is_table):
            return some
        try:
            # Few makers have a way to say that a table is quantised.
            if not (encoding := (table and find(module, table=True)) or find(module)):
                raise EncodingMismatch(f"{own[0]} is of a quantised weight, but the config leaves {module} unquantised")
            matrix = self._matrices[name] = _CHECKS.get(encoding.layout, checked)(self._raw, name, own, encoding)
        except EncodingMismatch as mismatch:
            return replace(some, fault=f"{mismatch}. {_REMEDY}")
        return Stored(
            matrix.shape,
            str(matrix.encoding),
            raw[matrix.names["codes"]].file,
            quantized=True,
            scheme=matrix.scheme,
            reordered=matrix.reordered and matrix.scheme is not None,
            upright=encoding.layout in ("blocks", "awq", "gptq", "bitsandbytes"),
            extents=tuple(extent for part in matrix.names.values() for extent in raw[part].extents),
        )

    def _drop_idle_biases(self, used: set[str]) -> None:
        """AutoGPTQ stored a bias of zeros for each module that has none."""
        for name, matrix in self._matrices.items():
            bias = f"{module_of(name)}.bias"
            if matrix.encoding.layout == "gptq" and bias in self.stored and bias not in used:
                sound = self.stored[bias].dtype in FLOAT_TYPES and math.prod(self.stored[bias].shape) == matrix.shape[0]
                if sound and not self._raw.whole(bias).any():
                    del self.stored[bias]

    def _fault_plain_projections(self, fills: Sequence[Fill]) -> None:
        """Where a maker may pass modules over unlisted, only one whose like is quantised elsewhere is a fault."""
        quantization = self._quantization
        quantized = {_kind(name) for name in self._matrices}
        for fill in fills:
            stored = self.stored.get(fill.name)
            roles = {part.role for part in fill.parts}
            if not stored or stored.dtype not in FLOAT_TYPES or stored.fault or len(stored.shape) < 2:
                continue
            if roles <= _PROJECTIONS and fill.parts[0].kind == "weight":
                encoding = quantization.demands(module_of(fill.name))
                if not encoding or (encoding.layout == "blocks" and len(stored.shape) == 2):
                    continue
                listed = quantization.complete and fill.name.endswith(".weight") and len(stored.shape) == 2
                if (listed and not fill.transpose) or not quantized or _kind(fill.name) in quantized:
                    fault = (
                        f"{fill.name} is of type {stored.dtype}, but the config says that it is quantised "
                        f"({quantization.name}) and does not list it as ignored. {_REMEDY}"
                    )
                    self.stored[fill.name] = replace(stored, fault=fault)


def _weights(stored: Mapping[str, Stored]) -> dict[str, list[str]]:
    """The stored tensors, by the name of the weight that they belong to."""
    weights = defaultdict(list)
    for name in stored:
        if not ACTIVATION_SCALES.search(name):
            weights[_owner(name, stored)].append(name)
    return dict(weights)


def _owner(name: str, stored: Mapping[str, Stored]) -> str:
    if found := _WITHIN_WEIGHT.fullmatch(name):
        return found[1]
    found = _BESIDE_CODES.fullmatch(name)
    if found and (codes := stored.get(f"{found[1]}.weight")) and codes.dtype not in FLOAT_TYPES:
        return f"{found[1]}.weight"
    if found := _BESIDE_MODULE.fullmatch(name):
        packed = found[2] != "scales" or f"{found[1]}.qweight" in stored or f"{found[1]}.qzeros" in stored
        return f"{found[1]}.weight" if packed else name
    module, dot, last = name.rpartition(".")
    weight = stored.get(f"{module}.weight")
    if last == "scale" and weight and weight.dtype not in FLOAT_TYPES:  # a model may have a scale of its own
        return f"{module}.weight"
    if found := _BESIDE_WEIGHT.fullmatch(last):
        # A model may have a scale of its own, so the ending alone proves nothing.
        owner = module + dot + found[1]
        if found[1] == "weight" or any(owner + suffix in stored for suffix in ("", "_blocks", "_packed")):
            return owner
    return name


def _fills(planner: Planner, names: Mapping[str, object]) -> Iterator[Fill]:
    """Those of each way in which the model's parameters may be stored, if one is."""
    for parameter in planner.parameters:
        for way in planner.ways(parameter):
            if any(way.name.replace("{expert}", index) in names for index in "01"):
                yield from planner.fills(parameter, way)


def _kind(name: str) -> str:
    return re.sub(r"\.\d+\.", ".N.", name)
