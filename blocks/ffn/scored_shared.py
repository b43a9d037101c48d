"""A mixture whose shared experts are scored by the router too."""

from typing import Annotated

from pydantic import Field
from torch import Tensor

from specloom.blocks.core.activation import ActivationField
from specloom.blocks.core.block import Block
from specloom.blocks.core.builder import Builder
from specloom.blocks.core.options import Count, Draw, OptionError, Options, Scale, Width
from specloom.blocks.core.parameters import Axis
from specloom.blocks.ffn.moe import MixtureOfExperts, MoeOptions
from specloom.blocks.ffn.router import RouterOptions
from specloom.kernels import ops
from specloom.kernels.tracer import Tracer


class ScoredSharedOptions(Options):
    experts: Annotated[Count, Field(le=2**16), Draw(4, 6, 3, 8, 12)]
    """How many routed experts there are."""
    shared: Annotated[Count, Field(le=ops.MAX_STREAMS), Draw(2, 1, 3)]
    """How many more experts every token passes through."""
    width: Width
    """Size of each one's inner layer."""
    activation: ActivationField
    """Of all the experts."""
    router: RouterOptions
    """Chooses and scores the routed experts. It must score by `sigmoid`, and neither renormalise nor scale."""
    scale: Scale = 1.0
    """What the weights of a token's experts sum to."""


class ScoredSharedExperts(Block[ScoredSharedOptions]):
    """`moe`, with shared experts that have scores of their own. A token's scores are renormalised all together.

    Tensors: those of `moe`, `shared_router`, and the stacks `gate`, `up` and `down` within `shared`.
    """

    options_type = ScoredSharedOptions
    plan_role = "mlp"
    gates = ("shared_router",)
    declares_split = True
    row_wise = True

    def __init__(self, options: ScoredSharedOptions, builder: Builder) -> None:
        router = options.router
        if router.scoring != "sigmoid" or router.renormalize or router.scale != 1 or router.table_rows:
            raise OptionError("the router must give plain sigmoid scores", "router")
        self.scale = options.scale
        self.activation = options.activation.kernel
        routed = MoeOptions(experts=options.experts, width=options.width, activation=options.activation, router=router)
        self.routed = MixtureOfExperts(routed, builder)
        stack = Axis("shared", options.shared)
        width = builder.split(Axis("width", options.width), "any")
        self.scores = builder.matrix({"shared_router": stack}, builder.hidden)
        self.up = builder.within("shared").matrix({"gate": width, "up": width}, builder.hidden, stack=stack)
        self.down = builder.within("shared").matrix({"down": builder.hidden}, width, stack=stack)

    def forward(self, tracer: Tracer, x: Tensor) -> Tensor:
        ids, scores = self.routed.router.forward(tracer, x)
        logits = tracer.linear(x, self.scores)
        weights = tracer.new(*scores.shape, dtype=scores.dtype)
        tracer.run(ops.Formula("RoutedWeights", self._routed_weights, (scores, logits), weights))
        tracer.mark("router", weights)
        shared = self._shared(tracer, x, tracer.formula("SharedWeights", self._shared_weights, logits, scores))
        return tracer.mark("experts", self.routed._routed(tracer, x, ids, weights, None, onto=shared))

    def _shared(self, tracer: Tracer, x: Tensor, weights: Tensor) -> Tensor:
        tokens, count = weights.shape
        gate, up = tracer.linear(x[:, None].expand(-1, count, -1), self.up).flatten(0, 1).chunk(2, dim=1)
        inner = tracer.activate(self.activation, gate, up).unflatten(0, (tokens, count))
        out = tracer.new(*x.shape)
        tracer.run(ops.SumStreams(tracer.linear(inner, self.down), weights, out))
        return tracer.mark("shared", out)

    def _routed_weights(self, scores: Tensor, logits: Tensor) -> Tensor:
        return scores * self._factor(scores, logits)

    def _shared_weights(self, logits: Tensor, scores: Tensor) -> Tensor:
        return logits.sigmoid() * self._factor(scores, logits)

    def _factor(self, scores: Tensor, logits: Tensor) -> Tensor:
        total = scores.sum(-1, keepdim=True) + logits.sigmoid().sum(-1, keepdim=True)
        return self.scale / (total + self.routed.options.router.eps)
