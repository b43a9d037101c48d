"""From the tensors and leaves of a module to the weights that operations take."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, UntypedStorage, nn

from specloom.blocks.core.parameters import Parameter
from specloom.kernels.layouts import Array, Dense, Layout, Matrix
from specloom.training.architecture import Architecture
from specloom.training.autograd.linear import grouped_linear
from specloom.training.parts import Part, unwrapped
from specloom.weights.mapping.plan import Fill
from specloom.weights.mapping.rows import apart, matrices


@dataclass
class ModuleWeights:
    """Everything is looked up by name when it is used, since PEFT and FSDP replace leaves and parameters."""

    architecture: Architecture
    module: nn.Module
    path: str  # of `module`, within the whole
    device: torch.device
    embedded: Tensor | None = None  # given rows, in place of those of the token ids

    def submodule(self, path: str) -> Any:
        found: Any = self.module
        for name in filter(None, path.removeprefix(self.path).split(".")):
            found = getattr(unwrapped(found), name)
        return found

    def tensor(self, name: str) -> Tensor:
        path, _, last = name.rpartition(".")
        found: Tensor = getattr(unwrapped(self.submodule(path)), last)
        return found

    def small(self, storage: UntypedStorage) -> Tensor | None:
        architecture = self.architecture
        array = architecture.arrays.get(storage)
        if array is None:
            return None
        constant = architecture.constants.get(array)
        if constant is None:
            return self._written(array, torch.zeros(array.shape, dtype=torch.float32, device=self.device))
        if architecture.parameters.get(array):
            return self._written(array, constant.to(self.device, copy=True))
        return constant.to(self.device)

    def project(self, x: Tensor, *layouts: Layout) -> list[Tensor]:
        handles = [self.architecture.matrices[layout] for layout in layouts]
        if handles[0].count == 1 or handles[0] in self.architecture.expanded:
            return self._projected(x, handles, None)
        (matrix,) = handles
        weight = self._stack(matrix)
        out = torch.einsum("...gc,grc->...gr", _fitted(x, weight), weight)
        return [out if matrix.bias is None else out + self._biases(matrix)]

    def look_up(self, table: Layout, ids: Tensor) -> Tensor:
        parameter = self.architecture.parameters[self.architecture.matrices[table]][0]
        if self.embedded is not None and parameter is self.architecture.decoder.embedding.parameter:
            return self.embedded
        first, *others = self.architecture.layout.names(parameter)
        leaf = self.submodule(first.rpartition(".")[0])
        if not others and isinstance(unwrapped(leaf), nn.Embedding):
            rows: Tensor = leaf(ids)
            return rows
        return F.embedding(ids, self._values(parameter)[0])

    def by_expert(self, x: Tensor, stack: Layout, counts: list[int]) -> list[Tensor]:
        matrix = self.architecture.matrices[stack]
        own = self._roles(matrix)
        fill = self.architecture.layout.shares[own[0]][0].fill
        if fill.index is not None:  # each expert is a submodule
            each = [self._projected(rows, [matrix], index) for index, rows in enumerate(x.split(counts))]
            return [torch.cat(parts) for parts in zip(*each, strict=True)]

        def multiply(rows: Tensor) -> Tensor:
            if list(fill.parts) == own and fill.groups == 1 and not fill.changes:
                return grouped_linear(rows, matrices(fill, self.tensor(fill.name)), counts)
            return grouped_linear(rows, self._stack(matrix), counts)

        out = self._within(fill, x, multiply)
        if matrix.bias is not None:
            out = out + self._biases(matrix).repeat_interleave(torch.tensor(counts, device=x.device), 0).to(out.dtype)
        return [out] if len(own) == 1 else list(out.split([parameter.rows.size for parameter in own], dim=1))

    def _roles(self, matrix: Matrix) -> list[Parameter]:
        """The weights of its rows, in order. A tied head takes the place of its table."""
        weights = [parameter for parameter in self.architecture.parameters[matrix] if parameter.kind == "weight"]
        return [parameter for parameter in weights if parameter.tied_to] or weights

    def _projected(self, x: Tensor, handles: list[Matrix], index: int | None) -> list[Tensor]:
        """Each held tensor multiplies `x` once, whatever roles it has."""
        layout = self.architecture.layout
        products: dict[str, list[Tensor]] = {}
        outs = []
        for parameter in (parameter for matrix in handles for parameter in self._roles(matrix)):
            shares = [share for share in layout.shares[parameter] if share.fill.index in (None, index)]
            if any(share.fill.changes or share.fill.count > 1 for share in shares):
                weight = self._values(parameter)[index or 0]
                out = F.linear(_fitted(x, weight), weight)
            else:
                for fill in (share.fill for share in shares if share.fill.name not in products):
                    products[fill.name] = apart(fill, self._product(fill, x), x.dim() - 1)
                pieces = [products[share.fill.name][share.place] for share in shares]
                out = pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim=-1)
            outs.append(self._with_own_bias(out, parameter, shares[0].fill, index))
        return outs

    def _product(self, fill: Fill, x: Tensor) -> Tensor:
        if self._is_leaf(fill):
            leaf = self.submodule(fill.name.rpartition(".")[0])
            out: Tensor = leaf(_fitted(x, unwrapped(leaf).weight))
            return out

        def multiply(rows: Tensor) -> Tensor:
            weight = matrices(fill, self.tensor(fill.name)).squeeze(0)
            return F.linear(_fitted(rows, weight), weight)

        return self._within(fill, x, multiply)

    def _is_leaf(self, fill: Fill) -> bool:
        """Whether a submodule multiplies by this tensor, and adds any bias that it holds."""
        owner = unwrapped(self.submodule(fill.name.rpartition(".")[0]))
        return fill.name.endswith(".weight") and not isinstance(owner, Part | nn.Embedding | nn.ModuleList)

    def _within(self, fill: Fill, x: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        """As a call of the submodule that holds the tensor, since PEFT adapts a bare tensor only during such a call."""
        path = fill.name.rpartition(".")[0]
        owner = self.submodule(path)
        if path == self.path or path in self.architecture.paths.values() or not isinstance(unwrapped(owner), Part):
            return function(x)
        out: Tensor = owner(x, run=function)
        return out

    def _with_own_bias(self, out: Tensor, weight: Parameter, fill: Fill, index: int | None) -> Tensor:
        """A leaf adds the bias beside its weight. A matrix may keep its own elsewhere, or leave it to a later sum."""
        layout = self.architecture.layout
        bias = layout.bias_of(weight)
        if bias is None:
            return out
        added = self._is_leaf(fill) and f"{fill.name.removesuffix('weight')}bias" in layout.names(bias)
        if added == (bias.handle is weight.handle):
            return out
        values = self._values(bias)[index or 0, :, 0].to(out.dtype)
        return out - values if added else out + values

    def _values(self, parameter: Parameter) -> Tensor:
        return self.architecture.layout.values(parameter, self.tensor)

    def _stack(self, matrix: Matrix) -> Tensor:
        """[count, rows, columns]."""
        own = self._roles(matrix)
        if own[0].band:
            return self._values(own[0]) if len(own) == 1 else torch.cat([self._values(p) for p in own], dim=1)
        values = self._values(own[0])[0]
        stack = values.new_zeros(matrix.count, matrix.rows, matrix.columns)
        self._writing(matrix, "segments", [Dense(stack)], [partial(own[0].write, 0, 0, values)])
        return stack

    def _biases(self, matrix: Matrix) -> Tensor:
        biases = torch.zeros(matrix.count, matrix.rows, dtype=torch.float32, device=self.device)
        own = [parameter for parameter in self.architecture.parameters[matrix] if parameter.kind == "bias"]
        self._writing(matrix, "bias", biases, self._writes(own))
        return biases

    def _written(self, array: Array, data: Tensor) -> Tensor:
        self._writing(array, "data", data, self._writes(self.architecture.parameters[array]))
        return data

    def _writes(self, parameters: list[Parameter]) -> list[Callable[[], None]]:
        return [
            partial(parameter.write, index, 0, rows if parameter.columns else rows.squeeze(1))
            for parameter in parameters
            for index, rows in enumerate(self._values(parameter))
        ]

    def _writing(self, handle: Array | Matrix, field: str, value: Any, writes: list[Callable[[], None]]) -> None:
        """Only a parameter's `write` knows how its block arranges it. So that runs, under autograd, into `value`."""
        with self.architecture.lock:
            traced = getattr(handle, field)
            setattr(handle, field, value)
            try:
                for write in writes:
                    write()
            finally:
                setattr(handle, field, traced)


def _fitted(x: Tensor, weight: Tensor) -> Tensor:
    """In the weight's type, unless autocast chooses one."""
    return x if torch.is_autocast_enabled(x.device.type) else x.to(weight.dtype)
