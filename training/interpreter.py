"""Running a trace under autograd, with each part inside a call of its submodule."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import repeat

import torch
import torch.nn.functional as F
from torch import Tensor, UntypedStorage, nn

from specloom.blocks.stack.decoder import Tap
from specloom.blocks.stack.layer import Layer
from specloom.blocks.stack.sublayer import Sublayer
from specloom.kernels import ops
from specloom.kernels.batch import fill_inputs
from specloom.training.architecture import Architecture
from specloom.training.autograd import forms
from specloom.training.autograd.buffers import Buffer
from specloom.training.autograd.frame import ACTIVATIONS, Frame, whole
from specloom.training.autograd.sequences import Sequences
from specloom.training.dropout import ACTIVATION, BRANCHES, EMBEDDING, NO_DROPOUT, SCORES, Dropout
from specloom.training.parts import DecoderLayer, Part, unwrapped
from specloom.training.program import Named, Program, Region
from specloom.training.weights import ModuleWeights

Held = dict[UntypedStorage, Buffer]


@dataclass
class Interpreter:
    program: Program
    frame: Frame
    weights: ModuleWeights
    dropout: Dropout = NO_DROPOUT
    keeps_routers: bool = False
    taps: dict[Tap, Tensor] = field(default_factory=dict)
    routers: list[tuple[Tensor, int]] = field(default_factory=list)  # the logits and top_k of each

    @staticmethod
    def of(
        program: Program, sequences: Sequences, weights: ModuleWeights, dtype: torch.dtype, dropout: Dropout
    ) -> "Interpreter":
        frame = Frame(sequences, weights, dtype, program.rows, program.writers, dropout.at(SCORES))
        return Interpreter(program, frame, weights, dropout)

    def run(self, x: Tensor | None = None) -> Tensor:
        """The result of the whole trace, as [batch, length, ...]."""
        root = self.program.root
        if x is not None:
            self.frame.write(root.x, x)
        self.frame.held[self.program.batch.storage.untyped_storage()] = whole(self.frame.sequences.batch.storage, 1)
        self._write_inputs()
        self._steps(root)
        return self._read(root.out)

    def _write_inputs(self) -> None:
        sequences = self.frame.sequences
        for name, view in self.program.inputs.items():
            dtype = self.frame.dtype if view.dtype == ACTIVATIONS else view.dtype
            values = torch.empty(view.shape, dtype=dtype, device=sequences.batch.tokens.device)
            fill_inputs({name: values}, sequences.spans)
            self.frame.write(view, values)

    def _steps(self, region: Region) -> None:
        for step in region.steps:
            if isinstance(step, Region):
                self._region(step)
            elif isinstance(step, Named):
                self._named(step)
            else:
                forms.run(step, self.frame)
                if self.keeps_routers and isinstance(step, ops.Route):
                    self.routers.append((self.frame.read(step.logits), step.ids.shape[1]))
            for storage in self.program.ends[step]:
                self.frame.held.pop(storage, None)

    def _named(self, step: Named) -> None:
        name = step.name
        if isinstance(name, Tap):
            if name.part == "embedding":
                self._drop(step.value, EMBEDDING)
            self.taps[name] = self._read(step.value)
            self.frame.write(step.value, self.taps[name])  # so that it has a gradient
        elif isinstance(name, str) and name.rpartition(".")[2] == ACTIVATION:
            self._drop(step.value, ACTIVATION)

    def _region(self, region: Region) -> None:
        path = self.weights.architecture.paths.get(region.part)
        if path is None or path == self.weights.path:
            self._steps(region)
        else:
            self._call(region, self.weights.submodule(path))
        if isinstance(region.part, Sublayer):
            self._drop(region.out, BRANCHES, region.part.name)

    def _call(self, region: Region, submodule: nn.Module) -> None:
        """Its input and output are written back, since a hook may replace them or wait for their gradients."""
        frame = self.frame
        x, out = (_without_one_stream(region, view) for view in (region.x, region.out))
        layer = unwrapped(submodule)

        def run(hidden: Tensor) -> Tensor:
            storage = x.untyped_storage()
            before = frame.held[storage]
            frame.write(x, hidden)
            if isinstance(layer, DecoderLayer) and layer.gradient_checkpointing and layer.training:
                self._checkpointed(region, layer._gradient_checkpointing_func)
            else:
                self._steps(region)
            if storage is not out.untyped_storage():  # other parts read it as it was
                frame.held[storage] = before
            result = self._read(out)
            return result.clone() if isinstance(layer, DecoderLayer) else result  # FSDP warns of a view

        frame.write(out, submodule(self._read(x), run=run))

    def _checkpointed(self, region: Region, checkpoint: Callable[..., tuple[Tensor, ...]]) -> None:
        """As a function from all the values that the layer reads to all that it leaves."""
        held = self.frame.held
        read = {storage: held.pop(storage) for storage in region.uses if storage in held}
        read_shapes = _emptied(read)
        left_shapes: Held = {}
        top_ks: list[int] = []
        outer = replace(self, frame=self.frame.holding({}), taps={}, routers=[])

        def layer(*tensors: Tensor) -> tuple[Tensor, ...]:
            inner = replace(outer, frame=outer.frame.holding(_filled(read_shapes, iter(tensors))), routers=[])
            inner._steps(region)
            left_shapes.update(_emptied(inner.frame.held))
            top_ks[:] = [top_k for _, top_k in inner.routers]
            return *_tensors(inner.frame.held), *(logits for logits, _ in inner.routers)

        results = iter(checkpoint(layer, *_tensors(read)))
        held.update(_filled(left_shapes, results))
        self.routers += zip(results, top_ks, strict=True)

    def _read(self, view: Tensor) -> Tensor:
        return self.frame.read(self.frame.batched(view))

    def _drop(self, view: Tensor, *places: str) -> None:
        if rate := self.dropout.at(*places):
            self.frame.write(view, F.dropout(self.frame.read(view), rate))


@dataclass(frozen=True)
class Alone:
    """Runs the norm or the block of a submodule on [..., width], with no model around it."""

    architecture: Architecture
    path: str

    def __call__(self, module: Part, x: Tensor) -> Tensor:
        part = next(part for part, path in self.architecture.paths.items() if path == self.path)
        is_block = isinstance(part, Sublayer)
        rows = x.reshape(-1, *x.shape[-2:]) if is_block and x.dim() > 1 else x.reshape(-1, 1, x.shape[-1])
        forward = part.block if isinstance(part, Sublayer) else part
        return run_part(self.architecture, forward, module, self.path, rows, by_token=not is_block).view(x.shape)


def run_part(
    architecture: Architecture, part: object, module: nn.Module, path: str, x: Tensor, by_token: bool = True
) -> Tensor:
    """`part.forward` on [batch, length, width]. With `by_token`, the part does not look at the batch."""
    ids = torch.zeros((1, 1) if by_token else x.shape[:2], dtype=torch.int64, device=x.device)
    sequences = replace(architecture.sequences(ids), height=len(x))
    program = architecture.program(sequences, part, x.flatten(0, 1).shape)
    weights = ModuleWeights(architecture, module, path, x.device)
    return Interpreter.of(program, sequences, weights, x.dtype, NO_DROPOUT).run(x)


def _without_one_stream(region: Region, view: Tensor) -> Tensor:
    return view.squeeze(1) if isinstance(region.part, Layer) else view


def _tensors(held: Held) -> list[Tensor]:
    return [piece.values for buffer in held.values() for piece in buffer.pieces]


_NOTHING = torch.empty(0, device="meta")


def _emptied(held: Held) -> Held:
    return _filled(held, repeat(_NOTHING))


def _filled(shapes: Held, tensors: Iterator[Tensor]) -> Held:
    """The same pieces, with these values."""
    return {
        storage: buffer._replace(pieces=tuple(piece._replace(values=next(tensors)) for piece in buffer.pieces))
        for storage, buffer in shapes.items()
    }
