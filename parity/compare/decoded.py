"""A reference for a quantised checkpoint, which transformers may need a GPU or another package to read."""

import copy
import math
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from specloom.engine.load.source import Source
from specloom.parity.bounds import largest_error
from specloom.parity.compare.makers import Decode, Weight, maker_of
from specloom.parity.reference import Reference, ReferenceUnavailable, brief
from specloom.registry.factory import Blueprint
from specloom.weights.readers.quantized.checkpoint import QuantizedTensors
from specloom.weights.readers.quantized.config import quantization_settings, unquantized
from specloom.weights.readers.quantized.expected import TABLES, module_of
from specloom.weights.tensors import FLOAT_TYPES

MAX_WEIGHT_RMS = 1000.0  # trained matrices stay near or below 1, and a scale applied the wrong way gives 10,000 or more
_ROUNDINGS = 4  # of the type in which a maker decodes: so far may its weights be from ours


@dataclass
class Decoding:
    """Who decoded a quantised checkpoint's weights for the reference."""

    format: str
    tensors: int = 0  # that are quantised
    confirmed: int = 0  # of those, how many the maker's code decodes as specloom does
    package: str | None = None  # that has the maker's code
    obstacle: str | None = None  # why it did not decode them all
    fault: str | None = None  # of the first tensor that is shown to be wrong

    @property
    def proved(self) -> bool:
        return self.confirmed == self.tensors


def with_decoded_weights(reference: Reference, source: Source, blueprint: Blueprint, decoding: Decoding) -> Any:
    """The maker's code decodes what it can, and ours the rest. `decoding` is told which did what."""
    with redirect_stdout(sys.stderr):  # makers print as they are imported, and as they work
        state = _decoded_state(source, blueprint, decoding)
    module, report = reference.model_class.from_pretrained(
        None,
        config=reference.config(unquantized(source.config)),
        state_dict=state,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    if missing := sorted(report["missing_keys"]):
        raise ReferenceUnavailable(f"{reference.name} finds no {missing[0]} in {source.name}, and would make one up.")
    return module.eval()


def _decoded_state(source: Source, blueprint: Blueprint, decoding: Decoding) -> dict[str, Tensor]:
    tensors, plan = source.match(blueprint)
    assert isinstance(tensors, QuantizedTensors)
    planner = blueprint.planner
    ways = ((parameter, way) for parameter in planner.parameters for way in planner.ways(parameter) if way.transpose)
    transposed = {fill.name for parameter, way in ways for fill in planner.fills(parameter, way)}
    used = {fill.name: fill for fill in (*plan.fills, *(again for _, again in plan.copies))}
    decode = _makers_decoder(source, decoding)
    state = {}
    for name, stored in tensors.stored.items():
        if stored.fault or not (stored.quantized or stored.dtype in FLOAT_TYPES):
            continue
        values = tensors.read(name, 0, math.prod(stored.shape)).view(stored.shape)
        if stored.quantized and name in used:
            decoding.tensors += 1
            _check_size(name, values, decoding)
            if decode:
                weight = _weight(name, tensors, used[name].parts[0].role in TABLES)
                values = _from_maker(decode, weight, values, decoding)
        state[name] = values.mT.contiguous() if stored.upright and name in transposed else values
    return state


def _makers_decoder(source: Source, decoding: Decoding) -> Decode | None:
    found = quantization_settings(source.config)
    assert found
    maker = maker_of(*found)
    if not maker:
        decoding.obstacle = "no other decoder of it runs on a CPU"
        return None
    decoding.package = maker.package
    if not maker.installed:
        decoding.obstacle = f"{maker.package} is not installed"
        return None
    try:
        return maker.decoder(copy.deepcopy(dict(found[1])))
    except Exception as cause:  # another project's code
        decoding.obstacle = f"{maker.package} cannot be imported, or cannot read the config ({brief(cause)})"
        return None


def _weight(name: str, tensors: QuantizedTensors, table: bool) -> Weight:
    """A weight's stored tensors, for its maker. Those of stacked experts are renamed as a linear module's would be."""
    module = module_of(name)
    parts = {}
    for own, part in tensors.parts(name).items():
        ending = own.removeprefix(module)
        parts[ending[1:] if ending.startswith(".") else "weight" + ending.removeprefix("_weight")] = part
    return Weight(module, tensors.stored[name].shape, parts, table)


def _from_maker(decode: Decode, weight: Weight, ours: Tensor, decoding: Decoding) -> Tensor:
    """Check our decoding against the maker's. Returns the maker's for the reference, or ours if theirs is 16-bit."""
    try:
        theirs = decode(weight).view(ours.shape)
        bound = _ROUNDINGS * torch.finfo(theirs.dtype).eps / 2
    except Exception as cause:  # another project's code
        decoding.obstacle = decoding.obstacle or f"{decoding.package} cannot decode {weight.module} ({brief(cause)})"
        return ours
    error = largest_error(ours, theirs.float())
    if error <= bound:
        decoding.confirmed += 1
    else:
        fault = f"{decoding.package} decodes {weight.module} otherwise, by {error:.2g} of its largest weight"
        decoding.fault = decoding.fault or fault
    return theirs.contiguous() if theirs.dtype == torch.float32 else ours


def _check_size(name: str, values: Tensor, decoding: Decoding) -> None:
    rms = float(torch.linalg.vector_norm(values)) / math.sqrt(values.numel())
    if not rms <= MAX_WEIGHT_RMS and not decoding.fault:
        decoding.fault = f"{name} decodes to weights of a typical size of {rms:.2g}, which no model has"
