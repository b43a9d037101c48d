"""Recording a step: blocks take buffers from the workspace and emit operations on them."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from specloom.kernels.batch import Batch, Shape
from specloom.kernels.layouts import Array, Matrix, Reordered
from specloom.kernels.ops import Activate, Activation, Formula, Linear, Op, Recur, Reorder

ChoiceT = TypeVar("ChoiceT")


class Workspace:
    """Buffers that every layer and every recording reuses. The same key always gives the same memory."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.outgrown = 0  # bytes of buffers that larger ones have replaced
        self._buffers: dict[Hashable, Tensor] = {}

    @property
    def nbytes(self) -> int:
        return sum(buffer.numel() for buffer in self._buffers.values())

    def capacity(self, key: Hashable) -> int:
        return self._buffers[key].numel()

    def view(self, key: Hashable, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if key not in self._buffers or self._buffers[key].numel() < size:
            # Earlier recordings keep the smaller buffer alive for as long as they are kept.
            self.outgrown += self._buffers[key].numel() if key in self._buffers else 0
            self._buffers[key] = torch.empty(size, dtype=torch.uint8, device=self.device)
        return self._buffers[key][:size].view(dtype).view(shape)


class Mark(NamedTuple):
    """An intermediate that a report of a difference can name."""

    name: Hashable  # a word of the spec, the matrix of a projection, or a tap
    value: Tensor  # [T, ...]
    after: int  # how many operations have run when it holds that value


class Tracer:
    """Collects the operations of one forward. Nothing is computed until they are lowered and run."""

    whole_sequences = False  # whether every sequence starts and ends within the step, as in training

    def __init__(self, batch: Batch, workspace: Workspace, dtype: torch.dtype, bfloat16_model: bool = False) -> None:
        self.batch = batch
        self.dtype = dtype  # of activations
        self.bfloat16_model = bfloat16_model  # its activations may still be float32
        self.ops: list[Op] = []
        self.marks: list[Mark] = []
        self.choices: list[tuple[Callable[[Shape], object], object]] = []
        self.shape_is_fixed = False
        self.inputs: dict[str, Tensor] = {}  # to be filled from the spans before each replay
        self.spare_bytes: list[int] = []  # by how much each buffer that was taken could have been larger
        self._workspace = workspace
        self._depth = 0
        self._kept: dict[Hashable, Tensor] = {}

    def run(self, op: Op) -> None:
        self.ops.append(op)

    def mark(self, name: Hashable, value: Tensor) -> Tensor:
        """Names what `value` holds now, and returns it. This emits no operation."""
        self.marks.append(Mark(name, value, len(self.ops)))
        return value

    def enter(self, part: object, x: Tensor) -> None:
        """A layer, sublayer or norm starts here, on `x`. A trainable module calls the submodule of that part."""

    def leave(self, out: Tensor) -> None:
        """The part that was entered last ends here."""

    def choose(self, choose: Callable[[Shape], ChoiceT]) -> ChoiceT:
        """For a block whose operations depend on a count of the step. Only shapes that choose alike share a trace."""
        chosen = choose(self.batch.shape)
        self.choices.append((choose, chosen))
        return chosen

    def fix_shape(self) -> None:
        """This trace will serve no other shape."""
        self.shape_is_fixed = True

    def new(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """An uninitialised buffer that lasts until the enclosing scope ends."""
        self._depth += 1
        return self._take(self._depth, shape, dtype)

    @contextmanager
    def scope(self) -> Iterator[None]:
        depth = self._depth
        yield
        self._depth = depth

    def keep(
        self,
        key: Hashable,
        shape: tuple[int, ...],
        fill: Callable[[Tensor], Op],
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        """A buffer that outlives every scope, filled by the first to ask for its `key`."""
        if key not in self._kept:
            self.run(fill(self.named(key, shape, dtype)))
        return self._kept[key]

    def named(self, key: Hashable, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> Tensor:
        """An uninitialised buffer that outlives every scope. The same `key` gives the same one."""
        if key not in self._kept:
            self._kept[key] = self._take(("kept", len(self._kept)), shape, dtype)
        return self._kept[key]

    def given(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """[tokens, *shape]: the spans' input of that name. No operation may write it."""
        if name not in self.inputs:
            self.inputs[name] = self._take(("given", name), (self.batch.shape.tokens, *shape), dtype)
        return self.inputs[name]

    def has(self, name: str) -> bool:
        """Whether any span of this step has that input."""
        return name in self.batch.shape.inputs

    def kept(self, key: Hashable) -> Tensor:
        return self._kept[key]

    def _take(self, key: Hashable, shape: tuple[int, ...], dtype: torch.dtype | None) -> Tensor:
        buffer = self._workspace.view(key, shape, dtype or self.dtype)
        self.spare_bytes.append(self._workspace.capacity(key) - buffer.nbytes)
        return buffer

    def linear(self, x: Tensor, weight: Matrix, out: Tensor | None = None) -> Tensor:
        """x @ weight.T + bias: [T, columns] to [T, rows], or per matrix of a stack with a middle axis."""
        if out is None:
            out = self.new(*x.shape[:-1], weight.rows)
        stacked_x, stacked_out = (x, out) if x.dim() == 3 else (x.unsqueeze(1), out.unsqueeze(1))
        first = 0
        for segment in weight.segments:
            rows = slice(first, first + segment.rows)
            bias = None if weight.bias is None else weight.bias[:, rows]
            with self.scope():
                inputs = stacked_x
                if isinstance(segment, Reordered) and segment.count == 1:
                    inputs = self.new(*stacked_x.shape)
                    self.run(Reorder(stacked_x[:, 0], segment.order[0], inputs[:, 0]))
                    segment = segment.inner
                self.run(Linear(inputs, segment, bias, stacked_out[..., rows]))
            first = rows.stop
        return self.mark(weight, out) if x.dim() == 2 else out

    def activate(self, activation: Activation, x: Tensor, y: Tensor | None = None) -> Tensor:
        """activation(x), times y if there is one."""
        out = self.new(*(x if y is None else y).shape)
        self.run(Activate(activation, x, y, out))
        return out

    def formula(
        self, label: str, function: Callable[..., Tensor], *inputs: Tensor, shape: Sequence[int] | None = None
    ) -> Tensor:
        """function(*inputs) in plain PyTorch. The result has `shape`, or else that of the first input."""
        out = self.new(*(shape or inputs[0].shape))
        self.run(Formula(label, function, inputs, out))
        return out

    def recur(
        self,
        label: str,
        function: Callable[..., tuple[Tensor, Tensor]],
        state: Array,
        *inputs: Tensor,
        weights: Sequence[Tensor] = (),
        shape: Sequence[int] | None = None,
    ) -> Tensor:
        """A recurrence in plain PyTorch: `out, state = function(state, *inputs, *weights)`.

        `state` comes from `builder.slot`, and starts as zeros. The function gets some consecutive rows of one
        sequence at a time. The whole result has `shape`, or else that of the first input.
        """
        out = self.new(*(shape or inputs[0].shape))
        self.run(Recur(label, function, self.batch, inputs, weights, state.data, out))
        return self.mark(label, out)
