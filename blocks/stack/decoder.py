"""The one forward: a stack of layers over a ragged batch."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from torch import Tensor

from specloom.blocks.core.cache_layout import CacheLayout
from specloom.blocks.core.norm import Norm
from specloom.blocks.core.weight_set import WeightSet
from specloom.blocks.stack.ends import Embedding, Head
from specloom.blocks.stack.layer import Layer
from specloom.blocks.stack.layer_inputs import LayerInputs
from specloom.kernels import ops
from specloom.kernels.tracer import Tracer


class Tap(NamedTuple):
    """A named [tokens, hidden] intermediate."""

    layer: int | None
    part: str  # "embedding" or "final_norm"; in a layer, "output", a sublayer, or a sublayer's norm


class EveryTap:
    def __contains__(self, tap: object) -> bool:
        return True


@dataclass(eq=False)
class Decoder:
    weights: WeightSet
    cache_layout: CacheLayout
    context: int
    embedding: Embedding
    layers: Sequence[Layer]
    final_norm: Norm | None
    head: Head
    layer_inputs: LayerInputs | None = None

    @property
    def vocabulary(self) -> int:
        return self.embedding.vocabulary.size

    def handles(self) -> list[object]:
        """All that gets its storage only when the model is allocated."""
        weights = self.weights
        constants = (array for array, _ in weights.constants.values())
        return [*weights.matrices, *weights.vectors, *constants, *weights.mixtures, *self.cache_layout.arrays]

    def inputs(self, tracer: Tracer) -> Tensor:
        return self.embedding.forward(tracer)

    def forward(self, tracer: Tracer, taps: Container[Tap] = ()) -> tuple[Tensor | None, dict[Tap, Tensor]]:
        """The logits of the batch's output rows, if it has any, and the taps asked for, in order."""
        tapped: dict[Tap, Tensor] = {}

        def watch(layer: int | None, part: str, x: Tensor) -> None:
            if (tap := Tap(layer, part)) in taps:
                tracer.mark(tap, x)
                tapped[tap] = tracer.keep(tap, tuple(x.shape), lambda out: ops.Add(x, None, out))

        stream = self.inputs(tracer)
        watch(None, "embedding", stream)
        if self.layer_inputs:
            self.layer_inputs.forward(tracer, stream)
        # Unless they are watched, the rows that need no logits stop after the last sublayer that mixes rows.
        whole = taps or tracer.batch.shape.outputs == tracer.batch.shape.tokens
        last, rest = (self.layers[-1], None) if whole else self.layers[-1].split()
        for index, layer in enumerate((*self.layers[:-1], last)):
            layer.forward(tracer, stream, partial(watch, index))
            watch(index, "output", stream)
        if rest is None:
            watch(None, "final_norm", self._normed(tracer, stream))
        if not tracer.batch.shape.outputs:
            return None, tapped
        rows = tracer.new(tracer.batch.shape.outputs, stream.shape[1])
        tracer.run(ops.Gather(stream, tracer.batch.output_rows, rows))
        if rest is not None:
            rest.forward(tracer, rows, lambda *_: None)
            self._normed(tracer, rows)
        return self.head.forward(tracer, rows), tapped

    def _normed(self, tracer: Tracer, x: Tensor) -> Tensor:
        """In place."""
        return self.final_norm.forward(tracer, x, out=x) if self.final_norm else x
