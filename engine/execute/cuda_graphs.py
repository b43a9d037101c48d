"""Replaying decoding steps as CUDA graphs, which spares the host a launch for every kernel."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from specloom.kernels.backend import Backend, Launch, Program
from specloom.kernels.batch import Shape, Span

BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64)  # sequences
LONGEST_RUN = 16  # tokens: the last one accepted, and those drafted after it


def graph_shape(spans: Sequence[Span]) -> Shape | None:
    """The padded shape under which a step is replayed, or None for one whose shape is unlikely to recur."""
    length = len(spans[0].tokens)
    alike = all(len(span.tokens) == span.outputs == length for span in spans)
    if not alike or length > LONGEST_RUN or len(spans) > BUCKETS[-1]:
        return None
    return Shape.of(spans).padded(next(size for size in BUCKETS if size >= len(spans)))


class Capturer:
    """All that graphs need of CUDA."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)

    @contextmanager
    def on_own_stream(self) -> Iterator[None]:
        """Moves work to a stream of its own, in order with the caller's. The default one cannot be captured."""
        caller = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(caller)
        try:
            with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
                yield
        finally:
            caller.wait_stream(self._stream)

    def capture(self, launch: Launch) -> Launch:
        """What replays `launch`, which is not itself run."""
        graph = torch.cuda.CUDAGraph()
        collecting = gc.isenabled()
        gc.disable()  # freeing an older graph in mid-capture would spoil this one
        try:
            graph.capture_begin(capture_error_mode="thread_local")  # other threads may go on using the GPU
            try:
                launch()
            finally:
                graph.capture_end()
        finally:
            if collecting:
                gc.enable()
        return graph.replay


def run_and_capture(program: Program, backend: Backend, capturer: Capturer) -> list[Launch]:
    """Runs the program once, and returns launches that repeat it: a graph for each that allows one.

    The run is the step itself, so recurrent state advances once. It also compiles the kernels and lets
    cuBLAS take its memory for this stream, neither of which may happen during capture.
    """
    with capturer.on_own_stream():
        program.run()
        return [capturer.capture(launch) if backend.can_capture(launch) else launch for launch in program.launches]
