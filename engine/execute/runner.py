"""Recording the forward, and replaying it for each batch."""

from collections import OrderedDict, deque
from collections.abc import Container, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

import torch
from torch import Tensor

from specloom.blocks.stack.decoder import Decoder, Tap
from specloom.engine.execute.cuda_graphs import Capturer, graph_shape, most_rows, run_and_capture
from specloom.engine.execute.heartbeat import Heartbeat
from specloom.engine.execute.placement import Placement, out_of_memory, refuse_forked_gpu
from specloom.engine.execute.recording import Recording
from specloom.engine.execute.resizing import Resizable, Trace
from specloom.kernels.backend import Program
from specloom.kernels.batch import Batch, Bounds, Shape, Span
from specloom.kernels.ops import Op
from specloom.kernels.reference import ReferenceBackend
from specloom.kernels.tracer import Tracer, Workspace

KEPT_RECORDINGS = 32
KEPT_TRACES = 64  # that can be resized
KEPT_GRAPHS = 256
MOST_OUTGROWN = 2**26  # bytes of old buffers that recordings may keep alive

Key = tuple[Shape, Container[Tap]]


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
        self._largest = Shape(tokens=1, sequences=1, outputs=1, table_width=1)
        self._recordings: OrderedDict[Key, Recording] = OrderedDict()
        self._resizables: deque[tuple[Container[Tap], Resizable]] = deque(maxlen=KEPT_TRACES)

    @property
    def failure(self) -> str | None:
        """Why no step can ever run again, as when another rank has died."""
        return None

    def reserve(self, largest: Shape, taps: Container[Tap] = ()) -> None:
        """Give the workspace its full size, so that no step moves the buffers of earlier recordings."""
        self._largest = largest
        tokens = most_rows(largest.tokens) if self.capturer else largest.tokens
        with self._short_of_memory(largest):
            self.trace(replace(largest, tokens=tokens), taps)
            if largest.outputs == tokens > 1:  # the last layer goes another way when some rows need no logits
                self.trace(replace(largest, outputs=tokens - 1), taps)
            if self.decoder.cache_layout.long_steps:  # a long context takes buffers that a short one does not
                self.trace(Shape(tokens, 1, 1, table_width=Shape.width_for(self.bounds.positions)))
        self.forget()

    def forget(self) -> None:
        """Drop every recording. Graphs go all together, since one that is destroyed frees what cuBLAS gave them all."""
        self._recordings.clear()
        self._resizables.clear()
        self.workspace.outgrown = 0

    def trace(
        self, shape: Shape, taps: Container[Tap] = (), storage: Tensor | None = None
    ) -> tuple[Tracer, Tensor | None, dict[Tap, Tensor]]:
        batch = Batch(shape, self.bounds, self.placement.device, storage)
        tracer = self._tracer(batch)
        return tracer, *self.decoder.forward(tracer, taps)

    def latest_ops(self) -> list[Op]:
        """The operations of the last step, on its own batch and with no taps."""
        tracer = self._tracer(self.latest.batch)
        self.decoder.forward(tracer)
        return tracer.ops

    def _tracer(self, batch: Batch) -> Tracer:
        placement = self.placement
        return Tracer(batch, self.workspace, placement.activation_dtype, placement.dtype == torch.bfloat16)

    def run(self, spans: Sequence[Span], taps: Container[Tap] = ()) -> Recording:
        refuse_forked_gpu(self.placement.device)
        spans = self.decoder.embedding.completed(spans)
        shape = Shape.of(spans)
        with self._short_of_memory(shape):
            if self.capturer:
                return self._replay_graphs(spans, taps, self.capturer).without_fillers(shape)
            recording = self._recording(shape, taps)
            if len(self._recordings) > KEPT_RECORDINGS:
                self._recordings.popitem(last=False)
            recording.fill(spans)
            for launch in recording.launches:
                self._before_launch()
                launch()
            return recording

    def _replay_graphs(self, spans: Sequence[Span], taps: Container[Tap], capturer: Capturer) -> Recording:
        shape = graph_shape(spans, self._largest.tokens, self.bounds.positions)
        if len(self._recordings) >= KEPT_GRAPHS and (shape, taps) not in self._recordings:
            self.forget()
        recording = self._recording(shape, taps)
        recording.fill(spans)
        self._before_launch()
        if recording.replays is None:
            recording.replays = run_and_capture(recording.launches, self.backend, capturer)
        else:
            for replay in recording.replays:
                replay()
        return recording

    def _before_launch(self) -> None:
        self.heartbeat.beat()

    def _short_of_memory(self, shape: Shape) -> AbstractContextManager[None]:
        what = f"a step of {shape.tokens:,} tokens, {shape.outputs:,} of them with logits"
        return out_of_memory(self.placement.device, what, "a smaller max_batch_tokens, max_context or memory")

    def _recording(self, shape: Shape, taps: Container[Tap]) -> Recording:
        key = shape, taps
        if key not in self._recordings:
            self._recordings[key] = self._resized(shape, taps) or self._recorded(shape, taps)
        self._recordings.move_to_end(key)
        self.latest = self._recordings[key]
        return self.latest

    def _resized(self, shape: Shape, taps: Container[Tap]) -> Recording | None:
        """From an earlier trace, if one fits."""
        for tapped, resizable in self._resizables:
            if tapped == taps and resizable.trace.fits(shape):
                return self._resize(resizable, shape, taps)
        return None

    def _resize(self, resizable: Resizable, shape: Shape, taps: Container[Tap]) -> Recording | None:
        storage = resizable.trace.tracer.batch.storage

        def retrace(neighbour: Shape) -> Trace | None:
            if Batch.size(neighbour, self.bounds) > len(storage):
                return None
            trace, moved = self._trace(neighbour, taps, storage)
            return None if moved else trace

        return resizable.recording(shape, retrace)

    def _recorded(self, shape: Shape, taps: Container[Tap]) -> Recording:
        storage = self._batch_storage(shape) if self.backend.encodes else None
        trace, moved = self._trace(shape, taps, storage)
        if moved:  # its first layers may hold buffers that later ones outgrew
            trace, _ = self._trace(shape, taps, storage)
        ops = trace.tracer.ops
        encoded = self.backend.encode(ops)
        if encoded and not trace.tracer.shape_is_fixed:
            self._resizables.appendleft((taps, Resizable(trace, encoded, self.backend)))
        if encoded:
            launches = self.backend.lower_encoded(encoded)
        else:
            launches = Program(ops, self.backend, ReferenceBackend()).launches
        if self.workspace.outgrown > MOST_OUTGROWN:
            self.forget()
        return Recording(trace.tracer.batch, launches, trace.logits, trace.taps, ops, trace.tracer.inputs)

    def _trace(self, shape: Shape, taps: Container[Tap], storage: Tensor | None) -> tuple[Trace, bool]:
        """With whether a buffer had to move. No earlier trace can be resized after that."""
        outgrown = self.workspace.outgrown
        trace = Trace(*self.trace(shape, taps, storage))
        moved = self.workspace.outgrown > outgrown
        if moved:
            self._resizables.clear()
        return trace, moved

    def _batch_storage(self, shape: Shape) -> Tensor:
        """Room for the batch of any step with this width of page table. Only what is written takes memory."""
        widest = replace(self._largest, table_width=shape.table_width)
        size = max(Batch.size(shape, self.bounds), Batch.size(widest, self.bounds))
        return torch.empty(size, dtype=torch.int32, device=self.placement.device)
