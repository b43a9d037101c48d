"""Recording the forward for each shape of batch, and replaying it."""

from collections import OrderedDict
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from specloom.blocks.stack.decoder import Decoder, Tap
from specloom.engine.execute.cuda_graphs import Capturer, graph_shape, run_and_capture
from specloom.engine.execute.heartbeat import Heartbeat
from specloom.engine.execute.placement import Placement, out_of_memory, refuse_forked_gpu
from specloom.kernels.backend import Launch, Program
from specloom.kernels.batch import Batch, Bounds, Shape, Span
from specloom.kernels.reference import ReferenceBackend
from specloom.kernels.tracer import Tracer, Workspace

KEPT_RECORDINGS = 32
KEPT_GRAPHS = 128
WORTH_RETRACING = 2**26  # bytes of growth in the workspace

Key = tuple[Shape, Container[Tap]]


@dataclass
class Recording:
    """Its outputs are views of the workspace, valid until the next step of any shape."""

    batch: Batch
    program: Program
    logits: Tensor | None
    taps: dict[Tap, Tensor]
    replays: list[Launch] | None = None  # the program's launches, once they are captured

    def without_fillers(self, shape: Shape) -> "Recording":
        logits = None if self.logits is None else self.logits[: shape.outputs]
        return replace(self, logits=logits, taps={tap: x[: shape.tokens] for tap, x in self.taps.items()})


class Runner:
    latest: Recording  # that of the last step

    def __init__(
        self, decoder: Decoder, placement: Placement, bounds: Bounds, heartbeat: Heartbeat | None = None
    ) -> None:
        self.heartbeat = heartbeat or Heartbeat()
        self.decoder = decoder
        self.placement = placement
        self.bounds = bounds
        self.workspace = Workspace(placement.device)
        self.backend = placement.backend.using(self.workspace)
        graphs = placement.cuda_graphs and placement.device.type == "cuda" and self.backend.name == "triton"
        self.capturer = Capturer(placement.device) if graphs else None
        # Kept apart, so that prompts of many lengths do not push out the graphs.
        self._recordings: OrderedDict[Key, Recording] = OrderedDict()
        self._graphs: OrderedDict[Key, Recording] = OrderedDict()

    @property
    def failure(self) -> str | None:
        """Why no step can ever run again, as when another rank has died."""
        return None

    def trace(self, shape: Shape, taps: Container[Tap] = ()) -> tuple[Tracer, Tensor | None, dict[Tap, Tensor]]:
        batch = Batch(shape, self.bounds, self.placement.device)
        tracer = Tracer(batch, self.workspace, self.placement.activation_dtype)
        return tracer, *self.decoder.forward(tracer, taps)

    def run(self, spans: Sequence[Span], taps: Container[Tap] = ()) -> Recording:
        refuse_forked_gpu(self.placement.device)
        shape = Shape.of(spans)
        what = f"a step of {shape.tokens:,} tokens, {shape.outputs:,} of them with logits"
        with out_of_memory(self.placement.device, what, "a smaller max_batch_tokens, max_context or memory"):
            if self.capturer and (padded := graph_shape(spans)):
                recording = self._recording((padded, taps), self._graphs, KEPT_GRAPHS)
                recording.batch.fill(spans, fillers=padded.sequences - len(spans))
                if recording.replays is None:
                    recording.replays = run_and_capture(recording.program, self.backend, self.capturer)
                else:
                    for replay in recording.replays:
                        replay()
                return recording.without_fillers(shape)
            recording = self._recording((shape, taps), self._recordings, KEPT_RECORDINGS)
            recording.batch.fill(spans)
            recording.program.run(self._before_launch)
            return recording

    def _before_launch(self) -> None:
        self.heartbeat.beat()

    def _recording(self, key: Key, kept: OrderedDict[Key, Recording], most: int) -> Recording:
        if key not in kept:
            size = self.workspace.nbytes
            tracer, logits, tapped = self.trace(*key)
            if self.workspace.nbytes > size + WORTH_RETRACING:  # its first layers hold buffers that later ones outgrew
                tracer, logits, tapped = self.trace(*key)
            program = Program(tracer.ops, self.backend, ReferenceBackend())
            if self.workspace.nbytes > size:  # the others would keep the outgrown buffers alive
                self._recordings.clear()
                self._graphs.clear()
            kept[key] = Recording(tracer.batch, program, logits, tapped)
            if len(kept) > most:
                kept.popitem(last=False)
        kept.move_to_end(key)
        self.latest = kept[key]
        return self.latest
