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
                step.mark(tap, x)
                tapped[tap] = step.keep(tap, tuple(x.shape), lambda out: ops.Add(x, None, out))

        stream = self.inputs(step)
        watch(None, "embedding", stream)
        if self.layer_inputs:
            self.layer_inputs.forward(step, stream)
        # Unless they are watched, the rows that need no logits stop after the last step that mixes rows.
        whole = taps or step.batch.shape.outputs == step.batch.shape.tokens
        last, rest = (self.layers[-1], None) if whole else self.layers[-1].split()
        for index, layer in enumerate((*self.layers[:-1], last)):
            layer.forward(step, stream, partial(watch, index))
            watch(index, "output", stream)
        if rest is None:
            watch(None, "final_norm", self._normed(step, stream))
        if not step.batch.shape.outputs:
            return None, tapped
        rows = step.new(step.batch.shape.outputs, stream.shape[1])
        step.run(ops.Gather(stream, step.batch.output_rows, rows))
        if rest is not None:
            rest.forward(step, rows, lambda *_: None)
            self._normed(step, rows)
        return self.head.forward(step, rows), tapped

    def _normed(self, step: Step, x: Tensor) -> Tensor:
        """In place."""
        return self.final_norm.forward(step, x, out=x) if self.final_norm else x
