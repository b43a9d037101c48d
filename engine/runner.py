"""Recording the forward for each shape of batch, and replaying it."""

from collections import OrderedDict
from collections.abc import Container, Sequence
from dataclasses import dataclass

from torch import Tensor

from specloom.blocks.decoder import Decoder, Tap
from specloom.engine.placement import Placement
from specloom.kernels.backend import Program
from specloom.kernels.batch import Batch, Bounds, Shape, Span
from specloom.kernels.reference import ReferenceBackend
from specloom.kernels.step import Step, Workspace

KEPT_RECORDINGS = 32


@dataclass(frozen=True)
class Recording:
    """Its outputs are views of the workspace, valid until the next step of any shape."""

    batch: Batch
    program: Program
    logits: Tensor | None
    taps: dict[Tap, Tensor]


class Runner:
    def __init__(self, decoder: Decoder, placement: Placement, bounds: Bounds) -> None:
        self.decoder, self.placement, self.bounds = decoder, placement, bounds
        self.workspace = Workspace(placement.device)
        self._recordings: OrderedDict[tuple[Shape, Container[Tap]], Recording] = OrderedDict()

    def trace(self, shape: Shape, taps: Container[Tap] = ()) -> tuple[Step, Tensor | None, dict[Tap, Tensor]]:
        batch = Batch(shape, self.bounds, self.placement.device)
        step = Step(batch, self.workspace, self.placement.activation_dtype)
        return step, *self.decoder.forward(step, taps)

    def run(self, spans: Sequence[Span], taps: Container[Tap] = ()) -> Recording:
        key = (Shape.of(spans), taps)
        if key not in self._recordings:
            size = self.workspace.nbytes
            step, logits, tapped = self.trace(*key)
            if self.workspace.nbytes > size:  # the others would keep the outgrown buffers alive
                self._recordings.clear()
            program = Program(step.ops, self.placement.backend, ReferenceBackend())
            self._recordings[key] = Recording(step.batch, program, logits, tapped)
            if len(self._recordings) > KEPT_RECORDINGS:
                self._recordings.popitem(last=False)
        self._recordings.move_to_end(key)
        recording = self._recordings[key]
        recording.batch.fill(spans)
        recording.program.run()
        return recording
