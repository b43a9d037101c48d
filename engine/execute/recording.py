"""A step that is ready to replay."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

from specloom.blocks.stack.decoder import Tap
from specloom.kernels.backend import Launch
from specloom.kernels.batch import Batch, Shape, Span, fill_inputs
from specloom.kernels.ops import Op


@dataclass
class Recording:
    """Its outputs are views of the workspace, valid until the next step of any shape."""

    batch: Batch
    launches: list[Launch]
    logits: Tensor | None
    taps: dict[Tap, Tensor]
    holding: Sequence[Op]  # these keep its buffers alive
    inputs: dict[str, Tensor] = field(default_factory=dict)  # to be filled from the spans
    replays: list[Launch] | None = None  # its launches, once they are captured

    def fill(self, spans: Sequence[Span]) -> None:
        self.batch.fill(spans)
        fill_inputs(self.inputs, spans)

    def without_fillers(self, shape: Shape) -> "Recording":
        logits = None if self.logits is None else self.logits[: shape.outputs]
        return replace(self, logits=logits, taps={tap: x[: shape.tokens] for tap, x in self.taps.items()})
