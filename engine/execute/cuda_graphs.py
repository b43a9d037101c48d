"""Replaying steps as CUDA graphs, which spares the host a launch for every kernel.

A graph has one shape. So each step is padded with filler sequences, up to the next of a few sizes.
"""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import groupby

import torch

from specloom.kernels.backend import Backend, Launch
from specloom.kernels.batch import Shape, Span

BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, *range(64, 289, 32))  # sequences, and rows of logits
MOST_FILLERS = 32  # the widest gap between those
LONGEST_RUN = 16  # tokens: the last one accepted, and those drafted after it


def most_rows(max_batch_tokens: int) -> int:
    """Those of a full step, once it is padded."""
    return max_batch_tokens + min(max_batch_tokens, MOST_FILLERS)


def graph_shape(spans: Sequence[Span], max_batch_tokens: int, context: int) -> Shape:
    """The padded shape under which a step is replayed."""
    shape = Shape.of(spans)
    length = len(spans[0].tokens)
    if length <= LONGEST_RUN and all(len(span.tokens) == span.outputs == length for span in spans):
        return shape.padded(_bucket(shape.sequences))
    if shape.sequences == 1 and shape.tokens == max_batch_tokens:  # a whole chunk of one prompt
        return shape
    if shape.outputs > BUCKETS[-1]:  # a run that could not be cut
        return shape
    sequences = _bucket(shape.sequences + 1)
    least = shape.tokens + sequences - shape.sequences  # each filler has a row
    tokens = max(least, min(_token_bucket(least), most_rows(max_batch_tokens)))
    if tokens - shape.tokens > context:  # a filler would have positions that the model lacks
        return shape
    outputs = min(_bucket(shape.outputs), tokens) if shape.outputs else 0
    return Shape(tokens, sequences, outputs, shape.table_width, shape.inputs)


def _bucket(count: int) -> int:
    return next(size for size in BUCKETS if size >= count)


def _token_bucket(tokens: int) -> int:
    step = 16 if tokens <= 64 else 64 if tokens <= 512 else 128
    return tokens + -tokens % step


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


def run_and_capture(launches: Sequence[Launch], backend: Backend, capturer: Capturer) -> list[Launch]:
    """Runs them once, and returns launches that repeat them: a graph for each run that allows one.

    The run is the step itself, so recurrent state advances once. It also compiles the kernels and lets
    cuBLAS take its memory for this stream, neither of which may happen during capture.
    """
    replays: list[Launch] = []
    with capturer.on_own_stream():
        _run_all(launches)
        for capturable, group in groupby(launches, backend.can_capture):
            run = list(group)
            replays += [capturer.capture(partial(_run_all, run))] if capturable else run
    return replays


def _run_all(launches: Sequence[Launch]) -> None:
    for launch in launches:
        launch()
