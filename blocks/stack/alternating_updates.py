"""Alternating updates (AltUp): a layer runs on one stream, and the others are predicted and then corrected."""

from typing import Annotated

import torch
from torch import Tensor

from specloom.blocks.core.builder import Builder, whole
from specloom.blocks.core.options import Draw, Offset, OptionError, Scale
from specloom.blocks.core.parameters import Axis
from specloom.blocks.stack.residual import Branch, Connection, Residual, ResidualOptions
from specloom.kernels import ops
from specloom.kernels.layouts import Matrix
from specloom.kernels.tracer import Tracer

LEAST_MEAN_SQUARE = 1e-5  # a smaller projection is not scaled up any further


class AlternatingUpdatesOptions(ResidualOptions):
    active: Annotated[Offset, Draw(0, 1)] = 0
    """The stream on which the layers run."""
    router_scale: Scale = 1.0
    """Multiplies the router's logits, before their tanh."""


class AlternatingUpdates(Residual[AlternatingUpdatesOptions]):
    """A residual rule around each layer. The streams are mixed, and the layer runs on the active one.

    Each stream then gets a multiple of what the layer added. A router on the active stream sets the mix and those.
    The first stream is the embedding. Each other one is a projection of it, scaled to the same root mean square.
    The merge projects and scales them in the same way, and takes the mean.
    Tensors: `open` and `merge`, with a `{head}` for each further stream. For each layer: `norm`, `router`, `predict`,
    `correct`.
    """

    options_type = AlternatingUpdatesOptions
    wraps = "layer"
    gates = ("router", "predict", "correct")

    def __init__(self, options: AlternatingUpdatesOptions, builder: Builder) -> None:
        super().__init__(options, builder)
        if options.streams < 2:
            raise OptionError("there must be at least two streams", "streams")
        if options.active >= options.streams:
            raise OptionError("the active stream must be one of the streams", "active", "streams")
        further = Axis("streams", options.streams - 1, builder.hidden.size, ("hidden_size",))
        self.opening = builder.per_head("open", further, builder.hidden)
        self.merging = builder.per_head("merge", further, builder.hidden)

    def connect(self, builder: Builder) -> Connection:
        return _Update(self.options, builder)

    def forward(self, tracer: Tracer, x: Tensor) -> Tensor:
        return _projected(tracer, super().forward(tracer, x), self.opening)

    def merge(self, tracer: Tracer, streams: Tensor) -> Tensor:
        return super().merge(tracer, _projected(tracer, streams, self.merging))


class _Update(Connection):
    def __init__(self, options: AlternatingUpdatesOptions, builder: Builder) -> None:
        self.options = options
        count = options.streams
        streams = Axis("streams", count)
        self.norm = builder.norm("norm", whole(builder.hidden))
        self.router = builder.matrix({"router": streams}, builder.hidden)
        self.predict = builder.matrix({"predict": Axis("streams", count, count)}, streams)
        self.correct = builder.matrix({"correct": streams}, streams)
        self.ones = builder.constant(("ones", count), lambda: torch.ones(count))
        places = torch.arange(count * count, dtype=torch.int32).view(count, count)
        self.transposition = builder.constant(("transposition", count), places.T.flatten)

    def forward(self, tracer: Tracer, streams: Tensor, branch: Branch) -> None:
        count = self.options.streams
        active = streams[:, self.options.active]
        prediction = tracer.linear(self._route(tracer, active), self.predict)  # [tokens, to * from]
        matrix = tracer.new(*prediction.shape)
        tracer.run(ops.Reorder(prediction, self.transposition.data, matrix))
        tracer.run(ops.MixStreams(streams, keep=True, matrix=matrix.unflatten(1, (count, count))))

        out = branch(active)
        gains = tracer.linear(self._route(tracer, out), self.correct)
        tracer.run(ops.Add(gains, self.ones.data.expand(gains.shape), gains))
        tracer.run(ops.Add(out, active, out, y_scale=-1.0))
        tracer.run(ops.MixStreams(streams, keep=True, branch=out, gains=gains))

    def _route(self, tracer: Tracer, x: Tensor) -> Tensor:
        # The scale goes on the input, since the logits without it could overflow 16 bits.
        x = self.norm.forward(tracer, x)
        tracer.run(ops.Add(x, None, x, x_scale=self.options.router_scale))
        return tracer.activate(ops.Activation("tanh"), tracer.linear(x, self.router))


def _projected(tracer: Tracer, streams: Tensor, weight: Matrix) -> Tensor:
    further = tracer.linear(streams[:, 1:], weight)
    return tracer.formula("MatchMagnitudes", _with_magnitude_of, streams[:, :1], further, shape=streams.shape)


def _with_magnitude_of(first: Tensor, further: Tensor) -> Tensor:
    wanted = first.square().mean(-1, keepdim=True)
    actual = further.square().mean(-1, keepdim=True).clamp(min=LEAST_MEAN_SQUARE)
    return torch.cat([first, further * (wanted / actual).sqrt()], dim=1)
