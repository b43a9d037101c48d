"""The one forward: a stack of layers over a ragged batch."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from specloom.blocks.core.blame import blaming, is_plug_in
from specloom.blocks.core.cache_layout import CacheLayout
from specloom.blocks.core.inputs import rows_after
from specloom.blocks.core.norm import Norm
from specloom.blocks.core.parameters import Parameter
from specloom.blocks.core.weight_set import WeightSet
from specloom.blocks.stack.ends import Embedding, Head
from specloom.blocks.stack.layer import Layer
from specloom.blocks.stack.layer_inputs import LayerInputs
from specloom.blocks.stack.residual import RESIDUAL, Residual
from specloom.blocks.stack.sublayer import Watch
from specloom.kernels import ops
from specloom.kernels.tracer import Tracer


class Tap(NamedTuple):
    """A named [tokens, hidden] intermediate. The embedding and a layer's output have every stream, side by side."""

    layer: int | None
    part: str  # "embedding", "residual" or "final_norm"; in a layer, "output", a sublayer, or a norm or rule of one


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
    residual: Residual[Any] | None = None

    @property
    def vocabulary(self) -> int:
        return self.embedding.vocabulary.size

    @property
    def repeated(self) -> list[Parameter]:
        """Each further use, by a sublayer, of one of `weights.parameters`."""
        sublayers = (sublayer for layer in self.layers for group in layer.groups for sublayer in group)
        return [parameter for sublayer in sublayers for parameter in sublayer.repeated]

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

        embedded = self.inputs(tracer)
        streams = self._opened(tracer, embedded)
        watch(None, "embedding", streams.flatten(1))
        if self.layer_inputs:
            self.layer_inputs.forward(tracer, embedded)
        # Unless they are watched, the rows that need no logits stop after the last sublayer that mixes rows.
        whole = taps or tracer.batch.shape.outputs == tracer.batch.shape.tokens
        whole = whole or tracer.has(rows_after(len(self.layers) - 1))
        last, rest = (self.layers[-1], None) if whole else self.layers[-1].split()
        for index, layer in enumerate((*self.layers[:-1], last)):
            tracer.enter(layer, streams)
            layer.forward(tracer, streams, partial(watch, index))
            tracer.leave(streams)
            watch(index, "output", streams.flatten(1))
            if tracer.has(rows_after(index)):
                stream = streams[:, 0]
                tracer.run(ops.Add(stream, tracer.given(rows_after(index), stream.shape[1]), stream))
        x = self._merged(tracer, streams, partial(watch, None)) if rest is None else streams.flatten(1)
        if not tracer.batch.shape.outputs:
            return None, tapped
        # By name, so that the sublayers that are left take the same buffers as they do in every other layer.
        rows = tracer.named("output rows", (tracer.batch.shape.outputs, x.shape[1]))
        tracer.run(ops.Gather(x, tracer.batch.output_rows, rows))
        if rest is not None:
            streams = rows.unflatten(1, streams.shape[1:])
            rest.forward(tracer, streams, _ignore)
            rows = self._merged(tracer, streams, _ignore)
        return self.head.forward(tracer, rows), tapped

    def _opened(self, tracer: Tracer, x: Tensor) -> Tensor:
        """[tokens, streams, hidden]."""
        if self.residual is None:
            return x.unsqueeze(1)
        if is_plug_in(type(self.residual)):
            tracer.fix_shape()
        with blaming(type(self.residual)):
            return self.residual.forward(tracer, x).view(len(x), self.residual.options.streams, x.shape[1])

    def _merged(self, tracer: Tracer, streams: Tensor, watch: Watch) -> Tensor:
        """[tokens, hidden], after the final norm. It may overwrite the streams."""
        x = streams[:, 0]
        if self.residual:
            with blaming(type(self.residual)):
                x = self.residual.merge(tracer, streams).view(x.shape)
            watch(RESIDUAL, x)
        if self.final_norm:
            self.final_norm.forward(tracer, x, out=x)
        watch("final_norm", x)
        return x


def _ignore(part: str, x: Tensor) -> None:
    pass
