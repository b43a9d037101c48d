"""Finding the first value within a layer that differs: a projection, a norm, the rotation, the scores, the router.

Blocks mark their intermediates as they are traced. One agrees if the reference's layer computes the same
numbers anywhere. The two sides may order their arithmetic differently, so one that has no counterpart is
blamed only if nothing computed from it agrees either.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from specloom.blocks.core.weight_set import WeightSet
from specloom.blocks.stack.decoder import EveryTap, Tap
from specloom.blocks.stack.layer import RESIDUAL_SUM
from specloom.blocks.stack.residual import RESIDUAL
from specloom.engine.execute.runner import Runner
from specloom.kernels.backend import Program
from specloom.kernels.layouts import Matrix
from specloom.kernels.reference import ReferenceBackend
from specloom.kernels.tracer import Mark
from specloom.parity.locate.divergence import Divergence, Trace
from specloom.parity.locate.intermediates import Intermediates
from specloom.parity.locate.single_step import trace_sequence


@dataclass(eq=False)
class _Value:
    part: str  # the tap that it leads to
    inner: str | None  # None for the tap itself
    view: Tensor  # of the workspace
    after: int  # as in Mark
    fused: list[Tensor] = field(default_factory=list)  # with its neighbours, which a reference may never split off


def pinpoint(
    found: Divergence, runner: Runner, module: Any, theirs: Trace, tokens: list[int], bound: float
) -> Divergence:
    """`found`, narrowed down where that is possible. The runner's model must be idle, and in float32."""
    if found.layer is None or not theirs.layers:
        return found
    layer = _Layer(runner, tokens, found.layer)
    values = layer.values
    last = values[-1]
    widths = {view[0].numel() for value in values for view in (value.view, *value.fused)}
    reference = Intermediates(module, theirs.layers[found.layer], tokens, widths)

    def layer_agrees(run: Mapping[_Value, list[Tensor]]) -> bool:
        error = theirs.error(Tap(found.layer, last.part), run[last][0].cpu())
        return error is not None and error <= bound

    ours = layer.run()
    if layer_agrees(ours):  # the difference needs several steps, or another sequence beside this one
        return found
    agreeing = [value for value in values[:-1] if any(map(reference.include, ours[value]))]
    # A constant value proves nothing: the weight of a single chosen expert is 1, whatever went before.
    telling = [value for value in agreeing if ours[value][0].max() > ours[value][0].min()]

    def is_harmless(value: _Value) -> bool:
        poisoned = layer.run({value: torch.full_like(ours[value][0], torch.nan)})
        return any(poisoned[other][0].isnan().any() for other in telling if other.after > value.after)

    first = next((value for value in values[:-1] if value not in agreeing and not is_harmless(value)), last)
    # Two values that are exchanged both have a counterpart, and only what is computed from them differs.
    for one, other in combinations(agreeing, 2):
        alike = one.view.shape == other.view.shape and not torch.equal(ours[one][0], ours[other][0])
        if alike and one.after <= first.after and layer_agrees(layer.run({one: ours[other][0], other: ours[one][0]})):
            name = other.inner or other.part
            return replace(found, part=one.part, inner=one.inner, exchanged_with=name)
    return replace(found, part=first.part, inner=first.inner)


class _Layer:
    """One layer of ours, run a few operations at a time."""

    def __init__(self, runner: Runner, tokens: list[int], index: int) -> None:
        self._tracer = trace_sequence(runner, tokens, EveryTap())
        self.values = list(_values_in(self._tracer.marks, index, runner.decoder.weights))
        ends = sorted({value.after for value in self.values})
        self._programs = {
            end: Program(self._tracer.ops[start:end], runner.backend, ReferenceBackend())
            for start, end in zip([0, *ends], ends, strict=False)
        }

    def run(self, replaced: Mapping[_Value, Tensor] | None = None) -> dict[_Value, list[Tensor]]:
        """Copies of each value, alone and then fused. Those in `replaced` are overwritten as they are computed."""
        copies = {}
        for end, program in self._programs.items():
            program.run()
            for value in (value for value in self.values if value.after == end):
                if replaced and value in replaced:
                    value.view.copy_(replaced[value])
                copies[value] = [view.clone() for view in (value.view, *value.fused)]
        return copies


def _values_in(marks: list[Mark], layer: int, weights: WeightSet) -> Iterator[_Value]:
    waiting: list[Mark] = []
    for mark in marks:
        if not isinstance(mark.name, Tap):
            waiting.append(mark)
            continue
        tap = mark.name
        if tap.layer == layer:
            is_sublayer = "." not in tap.part.removesuffix(f".{RESIDUAL}") and tap.part != RESIDUAL_SUM
            for inner in waiting:
                if inner.name == RESIDUAL_SUM:
                    yield _Value(RESIDUAL_SUM, None, inner.value, inner.after)
                elif is_sublayer and isinstance(inner.name, Matrix):
                    yield from _projections(tap.part, inner, inner.name, weights)
                elif is_sublayer:
                    yield _Value(tap.part, str(inner.name), inner.value, inner.after)
            yield _Value(tap.part, None, mark.value, mark.after)
        waiting = []


def _projections(part: str, mark: Mark, matrix: Matrix, weights: WeightSet) -> Iterator[_Value]:
    """One for each role in a fused matrix."""
    own = [(p, p.band) for p in weights.parameters if p.band and p.band.matrix is matrix]
    edges = [0, *(band.first + band.rows for _, band in own)]
    for parameter, band in own:
        end = band.first + band.rows
        # The whole matrix would agree even with its roles mixed up.
        runs = [(a, b) for a, b in combinations(edges, 2) if a <= band.first and end <= b and b - a < matrix.rows]
        fused = [mark.value[:, a:b] for a, b in runs if b - a > band.rows]
        yield _Value(part, parameter.place.name_of(parameter.role), mark.value[:, band.first : end], mark.after, fused)
