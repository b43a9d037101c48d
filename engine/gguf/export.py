"""A model as the contents of a GGUF file. They are read back before they are given, to prove that nothing is lost."""

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import Tensor

from specloom.blocks.core.integers import Integers
from specloom.blocks.core.parameters import Parameter
from specloom.engine.gguf.config import gguf_config, gguf_spec
from specloom.engine.gguf.metadata import MetadataWriter, full_key, rules_of
from specloom.errors import CheckpointError, ConfigError
from specloom.kernels.protocols import SingleRank
from specloom.registry.comparison import described, differences
from specloom.registry.config.overrides import overridden
from specloom.registry.discovery import SHIPPED
from specloom.registry.factory import Blueprint, build
from specloom.registry.untying import untied
from specloom.weights.mapping.plan import Fill, transposed_by_head
from specloom.weights.rearrange import ParameterReader, preferred_layout
from specloom.weights.tensors import Stored, Tensors

# Matrices that llama.cpp's converter leaves in float32, as it does every vector.
_FLOAT32 = ("*.ffn_gate_inp*", "position_embd.*", "*_coef.weight", "*.indexer.proj.*")

_log = logging.getLogger("specloom.loading")


@dataclass(frozen=True)
class ExportedTensor:
    name: str
    shape: tuple[int, ...]  # as in the file, outermost first
    parts: tuple[Parameter, ...]  # none for a tensor that stands for a setting
    exact: bool  # whether it must be float32, whatever the file's type
    rows: Callable[[], Iterator[Tensor]]  # its values in order, in slices of [n, shape[-1]] and of any float type


@dataclass(frozen=True)
class Export:
    architecture: str
    metadata: dict[str, Any]  # by full key; nothing under general or tokenizer
    tensors: list[ExportedTensor]


class Layout:
    """The header of a model's GGUF file, from its blueprint alone. Raises if the file would be another model."""

    def __init__(self, source: Blueprint) -> None:
        spec = source.spec
        scope = source.scope
        rules = spec.schema.weights.gguf
        if rules is None:
            raise ConfigError(
                f'{scope.origin}: GGUF has no architecture for "{source.model_type}": {spec.path.name} has no '
                "weights.gguf. Convert it to a folder instead."
            )
        writer = MetadataWriter(spec, scope.outer, scope.origin)
        for reason, keys in writer.unmet("constraints"):
            raise writer.fault(f"GGUF cannot hold this: {reason}.", keys, None)
        self.cautions = [f"{writer.describe(keys)}: {reason}." for reason, keys in writer.unmet("cautions")]
        if rules.own_head:
            source = untied(source)
        source = _with_keys(source, {key: writer.stated("padded", key) for key in rules.padded})
        self.origin = f"the GGUF file of {scope.origin}"
        self.main_type = "F32"
        self.architecture = writer.architecture()
        self.metadata = {"general.architecture": self.architecture, **writer.metadata()}
        self.vectors = writer.tensors("vectors")
        self.unused = {name: tuple(shape) for name, shape in writer.tensors("unused").items()}
        self.numbers = rules.in_metadata
        target = build(source.spec, source.scope.outer, scope.origin, "gguf")
        self.fills = list(preferred_layout(target.planner))
        self.integers = {}  # the full key of each tensor that is written as metadata
        shapes = {name: (len(values),) for name, values in self.vectors.items()} | self.unused
        self.stored = {name: Stored(shape, "F32", self.origin) for name, shape in shapes.items()}
        for fill, _, pieces in self.fills:
            kind = "I64" if isinstance(fill.parts[0], Integers) else "F32"
            self.stored[fill.name] = Stored(_stored_shape(fill, pieces), kind, self.origin)
            if fill.name in rules.integers:
                (part,) = fill.parts
                _, initial = target.builder.weights.constants[part.place, part.role]  # the source's replace these
                self.integers[fill.name] = full_key(self.architecture, fill.name)
                self.metadata[self.integers[fill.name]] = initial.tolist()
        self._refuse_losses(source, rules.folded)

    def vector(self, name: str) -> list[float] | None:
        return self.vectors.get(name)

    def read(self, name: str, first: int, count: int) -> Tensor:
        raise CheckpointError(f"{self.origin} has not been written yet.")

    def _refuse_losses(self, source: Blueprint, folded: list[str]) -> None:
        scope = source.scope
        shipped = source.spec.path.is_relative_to(SHIPPED)
        spec = gguf_spec(self, None if shipped or rules_of(source.spec).get("when") is False else source.spec, None)
        config = gguf_config(spec, self)
        read_back = build(spec, config, self.origin, "gguf")
        source = _with_keys(source, {key: config[key] for key in folded if key in config})
        for option, keys in differences(source, read_back):
            lost, instead = described(source, read_back, keys)
            raise ConfigError(
                f'{scope.origin}: GGUF\'s architecture "{self.architecture}" cannot hold '
                f"{lost or 'this model'}: {option} would change"
                f"{f', since the file would mean {instead}' if instead else ''}. "
                "Convert it to a folder instead, or accept the change with --set.",
                sorted(keys),
            )
        read_back.plan(self)


def gguf_export(source: Blueprint, layout: Layout, tensors: Tensors) -> Export:
    """`tensors` are the source's. No matrix is read until `rows` is called, and only one may be read at a time."""
    for caution in layout.cautions:
        _log.warning("%s: %s", source.scope.origin, caution)
    private = source.again(SingleRank())
    reader = ParameterReader(private.builder.weights.parameters, private.plan(tensors), tensors)
    exported = {}
    for name, values in layout.vectors.items():
        exported[name] = ExportedTensor(name, (len(values),), (), True, partial(_vector_rows, values))
    for name, shape in layout.unused.items():
        exported[name] = ExportedTensor(name, shape, (), len(shape) == 1, partial(_zero_rows, shape))
    for fill, piece, pieces in layout.fills:
        shape = layout.stored[fill.name].shape
        rows = partial(_in_rows, partial(reader.rows, fill, piece, pieces), shape[-1])
        exported[fill.name] = ExportedTensor(fill.name, shape, fill.parts, len(shape) == 1 or _exact(fill), rows)
    metadata = {key: value for key, value in layout.metadata.items() if not key.startswith("general.")}
    for key in layout.numbers:
        numbers = [exported.pop(f"blk.{layer}.{key}") for layer in range(len(source.layers))]
        metadata[key] = [float(next(number.rows())) for number in numbers]
    for name, key in layout.integers.items():
        metadata[key] = torch.cat(list(exported.pop(name).rows())).flatten().numpy().astype("uint64")
    return Export(layout.architecture, metadata, list(exported.values()))


def _with_keys(source: Blueprint, changes: Mapping[str, Any]) -> Blueprint:
    if not changes:
        return source
    return build(source.spec, overridden(source.scope.outer, changes, source.spec), source.scope.origin, source.format)


def _stored_shape(fill: Fill, pieces: int) -> tuple[int, ...]:
    if pieces > 1:
        (part,) = fill.parts
        fill = replace(fill, parts=(replace(part, rows=replace(part.rows, count=part.rows.size // pieces, unit=1)),))
    return fill.stored_shape


def _exact(fill: Fill) -> bool:
    first = fill.parts[0]
    by_head = transposed_by_head(fill) or (first.rows.unit > 1 and len(fill.stored_shape) == 3)
    is_matmul = first.band or (first.columns and by_head)
    return not is_matmul or any(fnmatchcase(fill.name, pattern) for pattern in _FLOAT32)


def _vector_rows(values: list[float]) -> Iterator[Tensor]:
    yield torch.tensor([values], dtype=torch.float32)


def _zero_rows(shape: tuple[int, ...]) -> Iterator[Tensor]:
    yield torch.zeros(shape, dtype=torch.float32).view(-1, shape[-1])


def _in_rows(slices: Callable[[], Iterator[Tensor]], width: int) -> Iterator[Tensor]:
    return (values.reshape(-1, width) for values in slices())
