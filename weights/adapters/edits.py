"""What an adapter does to each parameter, whatever file the base is in. It goes by transformers' names."""

import math
import re
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import NoReturn

import torch
from torch import Tensor

from specloom.blocks.core.parameters import Parameter
from specloom.weights.adapters.files import Adapter
from specloom.weights.mapping.plan import Fill, Planner
from specloom.weights.mapping.rows import apart, matrices
from specloom.weights.rearrange import identity
from specloom.weights.tensors import FLOAT_TYPES

_OTHER = "Check that the adapter was made for this base."
_PREFIX = "base_model.model."
_LOW_RANK = re.compile(r"(.+)\.(lora_(?:embedding_)?[AB]|lora_magnitude_vector)(?:\.weight)?|(.+)\.(lora_B\.bias)")
_WRAPPER = re.compile(r"\.(base_layer|original_module|modules_to_save)(?=\.|$)")
_LAYER = re.compile(r"(?<=\.)[0-9]+(?=\.)")


@dataclass
class Edit:
    """Of one matrix. Its rows become those of `values` if there are any, plus left @ right, and are then rescaled."""

    values: Tensor | None = None
    left: Tensor | None = None
    right: Tensor | None = None
    row_lengths: Tensor | None = None  # DoRA's magnitudes
    column_lengths: Tensor | None = None  # the same in a table, whose outputs are its columns

    def applied(self, base: Tensor | None, rows: Tensor) -> Tensor:
        """`base` has these rows. With `column_lengths` they must be all."""
        own = base if self.values is None else self.values[rows]
        assert own is not None
        own = own.float()
        if self.left is not None and self.right is not None:
            own = torch.addmm(own, self.left[rows], self.right)
        if self.row_lengths is not None:
            own = own * (self.row_lengths[rows] / own.norm(dim=1, keepdim=True))
        return own if self.column_lengths is None else own * (self.column_lengths / own.norm(dim=0))


class Edits:
    """Every tensor of the adapter is used, refused, or listed in `unused`."""

    def __init__(self, adapter: Adapter, planner: Planner, parted: bool = False) -> None:
        """With `parted`, the base ties its head, though `planner` no longer does."""
        self.by_matrix: dict[tuple[Hashable, int], Edit] = defaultdict(Edit)  # by parameter, and index in its stack
        self.unused: list[str] = []  # of parts that the spec skips, such as a tower
        self.tied = parted or any(parameter.tied_to for parameter in planner.parameters)
        self._adapter = adapter
        self._planner = planner
        self._fills = _by_name(planner)
        self._adapted: set[str] = set()
        self._copied: set[Parameter] = set()  # those of `modules_to_save`
        self._originals: dict[Parameter, Tensor] = {}  # new values that are the base's, and so a tied twin's too
        pairs: dict[str, dict[str, str]] = defaultdict(dict)
        for key, stored in adapter.tensors.stored.items():
            name = key.removeprefix(_PREFIX)
            found = _LOW_RANK.fullmatch(name)
            if stored.dtype not in FLOAT_TYPES:
                raise adapter.fault(f"{key} is of type {stored.dtype}, which is not implemented in an adapter.")
            if found and _WRAPPER.sub("", name) not in self._fills:
                pairs[found[1] or found[3]][(found[2] or found[4]).replace("embedding_", "")] = key
            else:
                self._replace(key, name)
        for module, keys in pairs.items():
            self._add_low_rank(module, keys)
        if self.tied:
            self._settle_ties()
        if not self.by_matrix:
            raise adapter.fault("it has no tensor for any part of the model that is loaded.")
        if adapter.settings.covers_every_layer:
            self._require_every_layer()

    def of(self, parameter: Parameter, index: int) -> Edit | None:
        return self.by_matrix.get((identity(parameter), index))

    def _replace(self, key: str, name: str) -> None:
        plain = _WRAPPER.sub("", name)
        fill = self._fills.get(plain)
        if fill is None:
            self._pass_over(plain, [key])
            return
        values = self._adapter.read(key)
        if _squeezed(values.shape) not in (_squeezed(fill.shape), _squeezed(fill.stored_shape)):
            self._misfit(key, fill.stored_shape)
        wrapper = _WRAPPER.search(name)
        is_copy = wrapper[1] == "modules_to_save" if wrapper else self._adapter.settings.saves(plain.rpartition(".")[0])
        for part, stack in zip(fill.parts, apart(fill, matrices(fill, values), 1), strict=True):
            if is_copy:
                self._copied.add(part)
            else:
                self._originals[part] = stack[0]
            for index, rows in enumerate(stack, fill.index or 0) if is_copy or part not in self._copied else ():
                self.by_matrix[identity(part), index].values = rows

    def _add_low_rank(self, module: str, keys: dict[str, str]) -> None:
        adapter = self._adapter
        for half in {"lora_A", "lora_B"} - keys.keys():
            raise adapter.fault(f"{min(keys.values())} has no {half} beside it.")
        module = _WRAPPER.sub("", module)
        is_table = "lora_embedding_A" in keys["lora_A"]
        shapes = [adapter.tensors.stored[keys[half]].shape for half in ("lora_A", "lora_B")]
        fill = self._target(module, shapes)
        if fill is None:
            self._pass_over(f"{module}.weight", list(keys.values()))
            return
        self._adapted.add(fill.name)
        is_bare = any(f".{fill.name}".endswith(f".{target}") for target in adapter.settings.target_parameters)
        rank, scale = adapter.settings.rank_and_scale(fill.name if is_bare else module)
        columns = fill.parts[0].columns.size if fill.parts[0].columns else 1
        inputs, outputs = (fill.rows, columns) if is_table else (columns, fill.rows)
        needed = {"lora_A": (fill.count * rank, inputs), "lora_B": (outputs, fill.count * rank)}
        for role, key in keys.items():
            if _squeezed(adapter.tensors.stored[key].shape) != _squeezed(needed.get(role, (outputs,))):
                self._misfit(key, needed.get(role, (outputs,)), f" with r = {rank}")
        own = {role: adapter.read(key).float() for role, key in keys.items()}
        # In a stack, the rows of A go matrix by matrix, and the columns of B go rank by rank.
        right = own["lora_A"].view(fill.count, rank, inputs)
        left = scale * own["lora_B"].view(outputs, rank, fill.count).permute(2, 0, 1)
        if is_table:
            left, right = right.mT, left.mT
        lengths = own.get("lora_magnitude_vector")
        for place, (part, stack) in enumerate(zip(fill.parts, apart(fill, left, 1), strict=True)):
            for index in range(fill.count):
                edit = self.by_matrix[identity(part), fill.index or index]
                edit.left = stack[index]
                edit.right = right[index]
                if lengths is not None and is_table:
                    edit.column_lengths = lengths.flatten()
                elif lengths is not None:
                    edit.row_lengths = apart(fill, lengths.view(-1, 1), 0)[place]
        if "lora_B.bias" in own:
            self._add_to_bias(module, keys["lora_B.bias"], scale * own["lora_B.bias"])

    def _target(self, module: str, shapes: list[tuple[int, ...]]) -> Fill | None:
        """The module's weight. `target_parameters` may name other tensors of it, which only their shapes tell apart."""
        names = (f"{module}.{target.rpartition('.')[2]}" for target in self._adapter.settings.target_parameters)
        fills = [self._fills[name] for name in dict.fromkeys([f"{module}.weight", *names]) if name in self._fills]
        sizes = (*shapes[0][1:], *shapes[1][:1])
        fitting = [fill for fill in fills if (math.prod(fill.shape) // fill.count // fill.rows, fill.rows) == sizes]
        if len(fitting) > 1:
            raise self._adapter.fault(f"it does not say whether it adapts {fitting[0].name} or {fitting[1].name}.")
        return next(iter(fitting or fills), None)

    def _add_to_bias(self, module: str, key: str, values: Tensor) -> None:
        fill = self._fills.get(f"{module}.bias")
        if fill is None:
            raise self._adapter.fault(f"{key} adds to a bias, but {module} has none.")
        for part, rows in zip(fill.parts, apart(fill, values[:, None], 0), strict=True):
            edit = self.by_matrix[identity(part), fill.index or 0]
            edit.left = rows
            edit.right = torch.ones(1, 1)

    def _settle_ties(self) -> None:
        """As PEFT runs it: a low-rank term or a copy belongs to the head or to the table alone."""
        table, head = ends_of(self._planner)
        of_table = self.of(table, 0)
        if self._adapter.settings.ensure_weight_tying and of_table and not self.of(head, 0):
            self.by_matrix[identity(head), 0] = replace(of_table)
        shared = self._originals.get(table, self._originals.get(head))
        for own in () if shared is None else {head, table} - self._copied:
            edit = self.by_matrix[identity(own), 0]
            edit.values = shared if edit.values is None else edit.values

    def _require_every_layer(self) -> None:
        patterns = {_LAYER.sub("*", name, 1) for name in self._adapted}
        adapted = {identity(part) for name in self._adapted for part in self._fills[name].parts}
        for name, fill in self._fills.items():
            if _LAYER.sub("*", name, 1) in patterns and identity(fill.parts[0]) not in adapted:
                raise self._adapter.fault(f"its target_modules take in {name}, but it has nothing for that. {_OTHER}")

    def _pass_over(self, name: str, keys: list[str]) -> None:
        if not self._planner.weights.skips(name):
            raise self._adapter.fault(f"no part of the model fits {min(keys)}. {_OTHER}")
        self.unused += keys

    def _misfit(self, key: str, needed: tuple[int, ...], setting: str = "") -> NoReturn:
        shape = list(self._adapter.tensors.stored[key].shape)
        raise self._adapter.fault(f"{key} is {shape}, but this model{setting} needs {list(needed)}. {_OTHER}")


def ends_of(planner: Planner) -> tuple[Parameter, Parameter]:
    """The weights of the embedding and of the head."""
    weights = {own.role: own for own in planner.parameters if own.place.layer is None and own.kind == "weight"}
    return weights["embedding"], weights["head"]


def vocabulary_of(adapter: Adapter, planner: Planner) -> int | None:
    """The rows of the embedding table that the adapter holds, if it holds one."""
    names = {way.name for way in planner.ways(ends_of(planner)[0])}
    for key, stored in adapter.tensors.stored.items():
        if _WRAPPER.sub("", key.removeprefix(_PREFIX)) in names and len(stored.shape) == 2:
            return stored.shape[0]
    return None


def _by_name(planner: Planner) -> dict[str, Fill]:
    """Every name under which a whole tensor may be stored."""
    fills: dict[str, Fill] = {}
    seen = set()
    for parameter in planner.parameters:
        for way in planner.ways(parameter):
            if way.name not in seen and not (way.further or way.changes):
                seen.add(way.name)
                fills.update({fill.name: fill for fill in planner.fills(parameter, way)})
    return fills


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
