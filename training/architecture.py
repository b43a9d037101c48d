"""What a module knows apart from its tensors: its blocks, their traces, and which submodule stands for each part."""

import re
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from specloom.blocks.core.norm import Norm
from specloom.blocks.core.parameters import Parameter
from specloom.blocks.stack.decoder import Tap
from specloom.blocks.stack.layer import Layer
from specloom.blocks.stack.residual import RESIDUAL
from specloom.blocks.stack.sublayer import Sublayer
from specloom.kernels import ops
from specloom.kernels.batch import Batch, Bounds, Shape
from specloom.kernels.layouts import Array, Dense, Layout, Matrix
from specloom.kernels.tracer import Tracer
from specloom.registry.factory import build
from specloom.registry.spec import Spec
from specloom.training.autograd.sequences import Place, Sequences
from specloom.training.layout import Shapes, TensorLayout
from specloom.training.program import META, Program, Region, record

KEPT_TRACES = 16
FINAL = Tap(None, "final_norm")


class Architecture:
    """It never changes, so the copies of a module share one."""

    def __init__(self, spec: Spec, config: Mapping[str, Any], origin: str, stored: Shapes) -> None:
        self.blueprint = build(spec, config, origin)
        self.decoder = self.blueprint.decoder
        self.layout = TensorLayout(self.blueprint, stored)
        self.parameters: dict[Matrix | Array | None, list[Parameter]] = defaultdict(list)  # by handle
        for parameter in self.decoder.weights.parameters:
            self.parameters[parameter.handle].append(parameter)
        self.matrices: dict[Layout, Matrix] = {}
        self.arrays: dict[UntypedStorage, Array] = {}
        self.constants = dict(self.decoder.weights.constants.values())
        self.lock = threading.Lock()  # held while a handle points at real values, or while a trace needs it not to
        self._place_on_meta()
        self._groups = list(dict.fromkeys([None, *(group for _, group in self.decoder.cache_layout.pages)]))
        self._traces = lru_cache(KEPT_TRACES)(self._trace)

        sample = self.sequences(torch.zeros(1, 1, dtype=torch.int64, device="cpu"))
        inner = list(self.program(sample).steps())
        steps = [*inner, *self.program(sample, self.decoder.head, (1, self.blueprint.builder.hidden.size)).steps()]
        self.tables = {self.matrices[op.table] for op in steps if isinstance(op, ops.Embed)}
        self.expanded = {self.matrices[own] for op in steps if isinstance(op, ops.ExpandPages) for own in (op.k, op.v)}
        self.routed = {matrix for mixture in self.decoder.weights.mixtures for matrix in (mixture.up, mixture.down)}
        self.trunk = _common(self._owners(p for p in self.decoder.weights.parameters if not _in_head(p)))
        self.paths: dict[object, str] = {}  # of the submodule that stands for a part
        for index, layer in enumerate(self.decoder.layers):
            self._place_layer(index, layer)
        for norm in (step.part for step in steps if isinstance(step, Region)):
            if isinstance(norm, Norm):
                self._place_norm(norm)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Architecture":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        scope = self.blueprint.scope
        return Architecture, (scope.spec, scope.outer, scope.origin, self.layout.stored)

    def sequences(
        self, ids: Tensor, mask: Tensor | None = None, positions: Tensor | None = None, place: Place | None = None
    ) -> Sequences:
        return Sequences.of(ids, mask, positions, (self.decoder.vocabulary, self.decoder.context), self._groups, place)

    def program(self, sequences: Sequences, part: Any = None, x: Sequence[int] = (1,), taps: bool = False) -> Program:
        """The trace of one part on an input of the shape `x`, or else of all that comes before the head."""
        with self.lock:
            return self._traces(sequences.batch.shape, part, tuple(x), taps)

    def reads_tokens(self, program: Program) -> bool:
        """Whether anything but the embedding does."""
        tokens = program.batch.tokens
        fields = (field for step in program.steps() if isinstance(step, ops.Op) for field in vars(step).values())
        inputs = (each for field in fields for each in (field if isinstance(field, tuple) else [field]))
        return sum(each is tokens for each in inputs) > 1

    def _trace(self, shape: Shape, part: Any, x: tuple[int, ...], taps: bool) -> Program:
        layers = [Tap(index, "output") for index in range(len(self.decoder.layers) - 1)]
        wanted = {Tap(None, "embedding"), *(layers if taps else ()), FINAL}
        forward: Callable[[Tracer, Tensor], Tensor]
        forward = part.forward if part else lambda tracer, _: self.decoder.forward(tracer, wanted)[1][FINAL]
        bounds = Bounds(self.decoder.vocabulary, self.decoder.context, dict.fromkeys(self._groups, 1), 1)
        return record(Batch(shape, bounds, META), forward, x)

    def _place_on_meta(self) -> None:
        weights = self.decoder.weights
        for matrix, has_bias in weights.matrices.items():
            matrix.segments = [Dense(_empty(matrix.count, matrix.rows, matrix.columns))]
            matrix.bias = _empty(matrix.count, matrix.rows) if has_bias else None
            self.matrices[matrix.layout] = matrix
        for array in (*weights.vectors, *self.constants):
            array.data = self.constants[array].to(META) if array in self.constants else _empty(*array.shape)
            self.arrays[array.data.untyped_storage()] = array
        for array in self.decoder.cache_layout.arrays:
            array.data = _empty(1, *array.shape)

    def _owners(self, parameters: Iterable[Parameter]) -> list[str]:
        """The paths of the submodules that hold their tensors."""
        names = (name for parameter in parameters for name in self.layout.names(self.layout.parameter(parameter)))
        return [name.rpartition(".")[0] for name in names]

    def _place_layer(self, index: int, layer: Layer) -> None:
        sublayers = [sublayer for group in layer.groups for sublayer in group]
        own = [p for p in self.decoder.weights.parameters if p.place.layer == index]
        shared = {p.write for sublayer in sublayers for p in sublayer.repeated}
        own += [p for p in self.decoder.weights.parameters if p.write in shared and p not in own]
        numbered = Counter(filter(None, map(layer_path, self._owners(own))))
        if not numbered:
            return
        path = self.paths[layer] = numbered.most_common(1)[0][0]
        for sublayer in sublayers:
            inside = _common(self._owners(p for p in own if _in_block(p, sublayer)))
            if inside.startswith(f"{path}.") and not self._holds_a_matrix(inside):
                self.paths[sublayer] = inside

    def _place_norm(self, norm: Norm) -> None:
        parameters = [p for array in (norm.weight, norm.bias) if array for p in self.parameters[array]]
        owners = set(self._owners(parameters))
        if len(owners) == 1 and f"{min(owners)}.weight" in self.layout.names(parameters[0]):
            self.paths[norm] = min(owners)

    def _holds_a_matrix(self, path: str) -> bool:
        fill = self.layout.fills.get(f"{path}.weight")
        return bool(fill and fill.parts[0].columns)


def layer_path(name: str) -> str:
    """A name up to its first part with a number in it, or nothing."""
    found = re.match(r"[^0-9]*[0-9][^.]*", name)
    return found[0] if found else ""


def _in_head(parameter: Parameter) -> bool:
    return parameter.place.layer is None and parameter.role.startswith("head")


def _in_block(parameter: Parameter, sublayer: Sublayer) -> bool:
    place = parameter.place
    return place.path[:1] == (sublayer.name,) and place.block == sublayer.options.block and RESIDUAL not in place.path


def _common(paths: Sequence[str]) -> str:
    columns = zip(*(path.split(".") for path in paths), strict=False)
    return ".".join(column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns))


def _empty(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device=META)
