"""Mixing several residual streams. N is their number."""

from dataclasses import dataclass

from torch import Tensor

from specloom.kernels.ops.base import Op

__all__ = ["MAX_STREAMS", "MixStreams", "ProjectStreams", "SumStreams", "WeighStreams"]

MAX_STREAMS = 16  # kernels keep a token's N x N weights on the stack, or in registers


@dataclass(eq=False)
class ProjectStreams(Op):
    """out = (x / its root mean square) @ weight.T, all in float32."""

    x: Tensor  # [T, width]
    weight: Tensor  # [rows, width]
    eps: float
    out: Tensor  # [T, rows]

    def __post_init__(self) -> None:
        tokens, rows = self.out.shape
        self._expect(self.x, tokens, self.x.shape[-1])
        self._expect(self.weight, rows, self.x.shape[-1])
        self._expect(self.out, tokens, rows)


@dataclass(eq=False)
class WeighStreams(Op):
    """The weights of a hyper-connection, from z = logits * scale + offset. Each of up to three parts has one scale.

    The first N columns, for reading, are sigmoid(z) + eps.
    The next N, for writing, are write_scale * sigmoid(z) + write_eps.
    The last N * N, for mixing, start as the softmax of each row of z, plus eps. Sinkhorn's iterations then divide the
    rows and the columns in turn by their sums plus eps. The first iteration divides only the columns.
    """

    logits: Tensor  # [T, N], [T, 2 N] or [T, 2 N + N N]
    scale: Tensor  # [parts]
    offset: Tensor  # [columns]
    out: Tensor  # as logits; not logits
    streams: int
    eps: float
    write_scale: float = 1.0
    write_eps: float = 0.0
    iterations: int = 1

    def __post_init__(self) -> None:
        count = self.streams
        parts = len(self.scale)
        self._require(0 < count <= MAX_STREAMS, f"there are 1 to {MAX_STREAMS} streams")
        self._require(1 <= parts <= 3 and self.iterations > 0, "there are 1 to 3 parts, and at least one iteration")
        columns = sum((count, count, count * count)[:parts])
        self._expect(self.scale, parts)
        self._expect(self.offset, columns)
        for tensor in (self.logits, self.out):
            self._expect(tensor, len(self.logits), columns)


@dataclass(eq=False)
class SumStreams(Op):
    """out = scale * the sum over i of weights[i] * streams[i]."""

    streams: Tensor  # [T, N, width]
    weights: Tensor | None  # [T, N]; None for ones
    out: Tensor  # [T, width]
    scale: float = 1.0

    def __post_init__(self) -> None:
        tokens, count, width = self.streams.shape
        self._require(0 < count <= MAX_STREAMS, f"there are 1 to {MAX_STREAMS} streams")
        self._expect(self.streams, tokens, count, width)
        self._expect(self.weights, tokens, count)
        self._expect(self.out, tokens, width)


@dataclass(eq=False)
class MixStreams(Op):
    """In place: streams[j] = keep * streams[j] + the sum over i of matrix[i, j] * streams[i] + gains[j] * branch."""

    streams: Tensor  # [T, N, width]
    keep: bool
    matrix: Tensor | None = None  # [T, N, N]
    branch: Tensor | None = None  # [T, width]
    gains: Tensor | None = None  # [T, N]

    def __post_init__(self) -> None:
        tokens, count, width = self.streams.shape
        self._require(0 < count <= MAX_STREAMS, f"there are 1 to {MAX_STREAMS} streams")
        self._require((self.branch is None) == (self.gains is None), "a branch and its gains come together")
        self._expect(self.streams, tokens, count, width)
        self._expect(self.matrix, tokens, count, count)
        self._expect(self.branch, tokens, width)
        self._expect(self.gains, tokens, count)
