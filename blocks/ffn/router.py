"""The router of a mixture of experts."""

from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor

from specloom.blocks.core.builder import Builder, whole
from specloom.blocks.core.norm import OptionalNorm
from specloom.blocks.core.options import Cap, Count, Draw, Flag, OptionError, Options, Real, Scale
from specloom.blocks.core.parameters import Axis
from specloom.blocks.ffn.router_network import RouterNetwork, RouterNetworkOptions
from specloom.blocks.ffn.token_table import TokenTable
from specloom.kernels import ops
from specloom.kernels.reference.experts import scores_of
from specloom.kernels.tracer import Tracer


class GroupOptions(Options):
    """Limits each token to the experts of its best groups."""

    count: Annotated[Count, Draw(1, 2, 3)]
    """How many equal groups the experts form."""
    top_k: Annotated[Count, Draw(1, 2, out_of="router.groups.count")]
    """How many groups stay eligible."""
    best: Annotated[Count, Draw(1, 2)] = 1
    """A group ranks by the sum of this many of its highest scores."""


class RouterOptions(Options):
    """Chooses and weights the experts of each token."""

    top_k: Annotated[Count, Draw(2, 1, 3, 4, out_of="experts")]
    """Experts a token."""
    scoring: Annotated[ops.Scoring, Draw("softmax", "sigmoid", "sqrt_softplus")] = "softmax"
    """How logits become scores."""
    renormalize: Flag = False
    """Divide the chosen scores by their sum."""
    eps: Real = 1e-20
    """Added to that sum."""
    scale: Scale = 1.0
    """Multiplies the weights, last."""
    expert_gains: Flag = False
    """A learned factor for each expert, on its final weight."""
    norm: OptionalNorm = None
    """A norm on the router's input alone."""
    network: RouterNetworkOptions | None = None
    """A small network that comes after that norm."""
    bias: Flag = False
    """Whether the projection has a bias."""
    logit_scale: Scale = 1.0
    """Multiplies the logits, first."""
    soft_cap: Cap = None
    """Logits become cap * tanh(logits / cap)."""
    choice_bias: Annotated[Literal[False, "buffer", "parameter"], Draw(False, "buffer")] = False
    """A learned term that affects the choice but not the weights. A `buffer` is not counted as a parameter."""
    choose_by: Annotated[Literal["scores", "logits"], Draw("scores", "logits")] = "scores"
    """What ranks the experts, once that term is added to it."""
    groups: GroupOptions | None = None
    """Limits the choice to the best groups."""
    table_rows: Count | None = None
    """The size of the vocabulary, if a stored table names each token's experts. The scores then only weight them."""
    softmax_band: Annotated[Annotated[Real, Field(ge=0)] | None, Draw(None, 0.6, 1.5)] = None
    """Score each chosen expert by a softmax of its own, over the logits at most this far below its own.

    The distance is a share of the larger of the two in size, and experts chosen ahead of it are left out.
    """

    def weights(self, logits: Tensor, ids: Tensor) -> Tensor:
        """[tokens, top_k], for the forms that the routing kernel lacks."""
        if self.softmax_band is not None:
            chosen = _banded_softmax(logits, ids.long(), self.softmax_band)
        else:
            chosen = scores_of(logits, self.scoring).gather(1, ids.long())
        if self.renormalize:
            chosen = chosen / (chosen.sum(-1, keepdim=True) + self.eps)
        return chosen * self.scale


def _banded_softmax(logits: Tensor, ids: Tensor, band: float) -> Tensor:
    own, others = logits.gather(1, ids)[:, :, None], logits[:, None, :]  # [tokens, top_k, experts] together
    index = torch.arange(logits.shape[1], device=ids.device)
    chosen = (index == ids[:, :, None]).any(1, keepdim=True)
    ahead = chosen & ((others > own) | ((others == own) & (index < ids[:, :, None])))
    far = own - others > band * torch.maximum(others.abs(), own)
    return 1 / (others - own).masked_fill(ahead | far, -torch.inf).exp().sum(-1)


class Router:
    def __init__(self, options: RouterOptions, experts: Axis, builder: Builder) -> None:
        self.options = options
        self.groups = groups = options.groups or GroupOptions(count=1, top_k=1)
        size = experts.count // groups.count
        if experts.count % groups.count or groups.best > size:
            message = f"{experts.count} experts do not form {groups.count} groups of {groups.best} or more"
            raise OptionError(message, "experts", "router.groups.count")
        if groups.top_k > groups.count:
            message = f"{groups.top_k} groups cannot be chosen from {groups.count}"
            raise OptionError(message, "router.groups.top_k", "router.groups.count")
        if options.top_k > size * groups.top_k:
            message = f"{options.top_k} experts cannot be chosen from {size * groups.top_k}"
            raise OptionError(message, "router.top_k", "experts", "router.groups.top_k", "router.groups.count")
        if options.choose_by == "logits" and groups.count > 1:
            raise OptionError("groups are ranked by scores only", "router.choose_by", "router.groups.count")
        if options.softmax_band is not None and options.scoring != "softmax":
            raise OptionError("a band needs softmax scoring", "router.softmax_band", "router.scoring")
        if options.table_rows and (options.choice_bias or groups.count > 1):
            message = "a table leaves no choice to bias or limit"
            raise OptionError(message, "router.table_rows", "router.choice_bias", "router.groups.count")
        self.selects = options.top_k < experts.count or options.softmax_band is not None
        self.carries = bool(options.network and options.network.carried)
        self.table = (
            TokenTable(options.table_rows, options.top_k, experts.count, builder) if options.table_rows else None
        )
        self.norm = options.norm and builder.norm("router_norm", whole(builder.hidden), options.norm)
        self.gains = builder.vector("expert_gains", experts) if options.expert_gains else None
        self.network = options.network and RouterNetwork(options.network, builder.within("router_network"))
        source = self.network.width if self.network else builder.hidden
        self.projection = builder.matrix({"router": experts}, source, options.bias)
        trained = options.choice_bias == "parameter"
        self.choice_bias = builder.vector("choice_bias", experts, trained=trained) if options.choice_bias else None

    def forward(self, tracer: Tracer, x: Tensor) -> tuple[Tensor, Tensor]:
        """The ids and weights of each row's experts, both [tokens, top_k]."""
        logits = self._logits(tracer, x)
        weights = tracer.new(len(x), self.options.top_k, dtype=torch.float32)
        if self.table:
            ids = self.table.forward(tracer)
            self._weigh(tracer, logits, ids, weights)
        else:
            ids = self._choose(tracer, logits, weights)
        if self.gains:
            gains = tracer.new(*ids.shape, dtype=torch.float32)
            tracer.run(ops.Gather(self.gains.data.view(-1, 1), ids.view(-1), gains.view(-1, 1)))
            tracer.run(ops.Activate(ops.Activation(), gains, weights, weights))
        return ids, weights

    def _logits(self, tracer: Tracer, x: Tensor) -> Tensor:
        options = self.options
        if self.norm:
            x = self.norm.forward(tracer, x)
        if self.network:
            x = self.network.forward(tracer, x)
        logits = tracer.linear(x, self.projection)
        if options.logit_scale != 1:
            tracer.run(ops.Add(logits, None, logits, x_scale=options.logit_scale))
        if options.soft_cap is not None:
            tracer.run(ops.Limit(logits, options.soft_cap, soft=True))
        return logits

    def _choose(self, tracer: Tracer, logits: Tensor, weights: Tensor) -> Tensor:
        """Returns the ids, and fills `weights`."""
        options = self.options
        groups = self.groups
        ids = tracer.new(*weights.shape, dtype=torch.int32)
        ranked = logits
        scoring = options.scoring
        bias = self.choice_bias.data if self.choice_bias else None
        if options.choose_by == "logits" and bias is not None:
            ranked = tracer.new(*logits.shape)
            tracer.run(ops.Add(logits, bias.expand(logits.shape), ranked))
            scoring, bias = "softmax", None  # it keeps the order of large logits, which a sigmoid rounds to 1
        route = ops.Route(
            ranked,
            ids,
            weights,
            scoring,
            bias=bias,
            groups=groups.count,
            top_groups=groups.top_k,
            group_best=groups.best,
            renormalize=options.renormalize,
            eps=options.eps,
            scale=options.scale,
        )
        tracer.run(route)
        if ranked is not logits or options.softmax_band is not None:
            self._weigh(tracer, logits, ids, weights)
        return ids

    def _weigh(self, tracer: Tracer, logits: Tensor, ids: Tensor, weights: Tensor) -> None:
        tracer.run(ops.Formula("RouterWeights", self.options.weights, (logits, ids), weights))
