"""Hyper-connections: each token weighs the streams that a branch reads, those that it writes, and how they mix."""

from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor

from specloom.blocks.core.builder import Builder
from specloom.blocks.core.norm import Epsilon
from specloom.blocks.core.options import Count, Draw, Scale
from specloom.blocks.core.parameters import Axis
from specloom.blocks.stack.residual import Branch, Connection, Residual, ResidualOptions, summed
from specloom.kernels import ops
from specloom.kernels.tracer import Tracer


class HyperConnectionsOptions(ResidualOptions):
    eps: Epsilon = 0.0
    """Added to each weight for reading or mixing, and to each sum in Sinkhorn's iterations."""
    write_scale: Scale = 2.0
    """Multiplies the sigmoid that weighs the branch's output for each stream."""
    write_eps: Epsilon = 0.0
    """Then added to that weight."""
    sinkhorn_iterations: Annotated[Annotated[Count, Field(le=1000)] | None, Draw(2, 1, 5, 20)] = None
    """The streams mix by a matrix that this many iterations bring near to doubly stochastic. Left out, they do not."""
    merge: Literal["learned", "mean"] = "learned"
    """After the last layer, the streams are read as a branch reads them, or averaged."""


class HyperConnections(Residual[HyperConnectionsOptions]):
    """A residual rule. A branch reads a weighted sum of the streams, and each stream gets a multiple of its output.

    The weights come from a projection of all the streams, normalised together with no gain.
    Tensors, for each sublayer and for a learned merge: `projection`, `scale`, `offset`.
    """

    options_type = HyperConnectionsOptions

    def __init__(self, options: HyperConnectionsOptions, builder: Builder) -> None:
        super().__init__(options, builder)
        self.last = _Weights(options, 1, builder) if options.merge == "learned" else None

    def connect(self, builder: Builder) -> Connection:
        return _HyperConnection(self.options, builder)

    def merge(self, tracer: Tracer, streams: Tensor) -> Tensor:
        if self.last is None:
            return super().merge(tracer, streams)
        return summed(tracer, streams, tracer.mark("read", self.last.forward(tracer, streams)))


class _HyperConnection(Connection):
    def __init__(self, options: HyperConnectionsOptions, builder: Builder) -> None:
        self.mixes = options.sinkhorn_iterations is not None
        self.weights = _Weights(options, 3 if self.mixes else 2, builder)

    def forward(self, tracer: Tracer, streams: Tensor, branch: Branch) -> None:
        count = streams.shape[1]
        weights = self.weights.forward(tracer, streams)
        read = tracer.mark("read", weights[:, :count])
        write = tracer.mark("write", weights[:, count : 2 * count])
        matrix = None
        if self.mixes:
            matrix = tracer.mark("mix", weights[:, 2 * count :].unflatten(1, (count, count)))
        out = branch(summed(tracer, streams, read))
        tracer.run(ops.MixStreams(streams, not self.mixes, matrix, out, write))


class _Weights:
    """For reading, for writing and for mixing: the first `parts` of these. They are float32, as trained."""

    def __init__(self, options: HyperConnectionsOptions, parts: int, builder: Builder) -> None:
        self.options = options
        self.norm_eps = builder.default_norm.eps
        count = options.streams
        self.rows = Axis("streams", sum((count, count, count * count)[:parts]))
        self.projection = builder.table("projection", self.rows, builder.streams)
        self.scale = builder.vector("scale", Axis("parts", parts))
        self.offset = builder.vector("offset", self.rows)

    def forward(self, tracer: Tracer, streams: Tensor) -> Tensor:
        options = self.options
        logits = tracer.new(len(streams), self.rows.size, dtype=torch.float32)
        tracer.run(ops.ProjectStreams(streams.flatten(1), self.projection.data, self.norm_eps, logits))
        tracer.mark("projection", logits)
        weights = tracer.new(*logits.shape, dtype=torch.float32)
        tracer.run(
            ops.WeighStreams(
                logits,
                self.scale.data,
                self.offset.data,
                weights,
                options.streams,
                options.eps,
                options.write_scale,
                options.write_eps,
                options.sinkhorn_iterations or 1,
            )
        )
        return weights
