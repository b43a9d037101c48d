"""A step that is ready to replay."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from specloom.blocks.stack.decoder import Tap
from specloom.kernels.backend import Launch
from specloom.kernels.batch import Batch, Shape
from specloom.kernels.ops import Op


@dataclass
class Recording:
    """Its outputs are views of the workspace, valid until the next step of any shape."""

    batch: Batch
    launches: list[Launch]
    logits: Tensor | None
    taps: dict[Tap, Tensor]
    holding: Sequence[Op]  # these keep its buffers alive
    replays: list[Launch] | None = None  # its launches, once they are captured

    def without_fillers(self, shape: Shape) -> "Recording":
        logits = None if self.logits is None else self.logits[: shape.outputs]
        return replace(self, logits=logits, taps={tap: x[: shape.tokens] for tap, x in self.taps.items()})
