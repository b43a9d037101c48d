"""The one forward: a stack of layers over a ragged batch."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from torch import Tensor

from specloom.blocks.layer import Layer
from specloom.blocks.layer_inputs import LayerInputs
from specloom.blocks.norm import Norm
from specloom.blocks.parameters import Inventory
from specloom.blocks.tables import Embedding, Head
from specloom.kernels import ops
from specloom.kernels.step import Step


class Tap(NamedTuple):
    """A named [tokens, hidden] intermediate."""

    layer: int | None
    part: str  # "embedding" or "final_norm"; in a layer, "output", a step, or a step's norm


class EveryTap:
    def __contains__(self, tap: object) -> bool:
        return True


@dataclass(eq=False)
class Decoder:
    inventory: Inventory
    context: int
    embedding: Embedding
    layers: Sequence[Layer]
    final_norm: Norm | None
    head: Head
    layer_inputs: LayerInputs | None = None

    @property
    def vocabulary(self) -> int:
        return self.embedding.vocabulary.size

    def inputs(self, step: Step) -> Tensor:
        return self.embedding.forward(step)

    def forward(self, step: Step, taps: Container[Tap] = ()) -> tuple[Tensor | None, dict[Tap, Tensor]]:
        """The logits of the batch's output rows, if it has any, and the taps asked for, in order."""
        tapped: dict[Tap, Tensor] = {}

        def watch(layer: int | None, part: str, x: Tensor) -> None:
            if (tap := Tap(layer, part)) in taps:
                tapped[tap] = step.keep(tap, tuple(x.shape), lambda out: ops.Add(x, None, out))

        stream = self.inputs(step)
        watch(None, "embedding", stream)
        if self.layer_inputs:
            self.layer_inputs.forward(step, stream)
        for index, layer in enumerate(self.layers):
            layer.forward(step, stream, partial(watch, index))
            watch(index, "output", stream)
        if self.final_norm:
            self.final_norm.forward(step, stream, out=stream)
        watch(None, "final_norm", stream)
        if not step.batch.shape.outputs:
            return None, tapped
        rows = step.new(step.batch.shape.outputs, stream.shape[1])
        step.run(ops.Gather(stream, step.batch.output_rows, rows))
        return self.head.forward(step, rows), tapped
