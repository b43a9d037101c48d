"""A mixture of experts."""

from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor

from specloom.blocks.core.activation import ActivationField
from specloom.blocks.core.block import Block
from specloom.blocks.core.builder import Builder, whole
from specloom.blocks.core.norm import NormOverride, OptionalNorm
from specloom.blocks.core.options import Count, Draw, Flag, Offset, OptionError, Options, Width
from specloom.blocks.core.parameters import Axis
from specloom.blocks.core.weight_set import Mixture
from specloom.blocks.ffn.mlp import GatedMlp, Mlp, MlpOptions
from specloom.blocks.ffn.router import Router, RouterOptions
from specloom.kernels import ops
from specloom.kernels.batch import NONE
from specloom.kernels.streamed import StreamedExperts
from specloom.kernels.tracer import Tracer


class SharedExpertOptions(Options):
    """An expert that every token passes through."""

    width: Width
    """Size of its inner layer."""
    activation: ActivationField | None = None
    """Its activation, where that differs from the routed experts'."""
    bias: Flag = False
    """Whether its projections have biases."""
    output_gate: Flag = False
    """Multiply its output by the sigmoid of a projection of the input to one number."""


class LatentOptions(Options):
    """The routed experts work in a space of their own, between two projections that they all share."""

    width: Annotated[Count | None, Draw(None, 16, 10, 28)]
    """Size of that space. If null, there is none."""
    bias: Flag = False
    """Whether the two projections have biases."""


class EmptyExpertOptions(Options):
    """Experts with no weights, which the router numbers after the others."""

    count: Annotated[Offset, Field(le=2**16), Draw(1, 3, 0)]
    """How many there are."""
    output: Annotated[Literal["input", "zero"], Draw("input", "zero")] = "input"
    """What each returns."""


class MoeOptions(Options):
    experts: Annotated[Count, Field(le=2**16), Draw(4, 6, 3, 8, 12)]
    """How many routed experts there are."""
    width: Width
    """Size of each one's inner layer."""
    activation: ActivationField
    """Of the routed experts and the shared one."""
    router: RouterOptions
    """Chooses and weights the experts."""
    gated: Flag = True
    """Whether the experts are gated MLPs or plain ones."""
    bias: Flag = False
    """Whether the routed experts have biases."""
    sum_bias: Flag = False
    """Whether the block's whole output has one."""
    weight_input: Flag = False
    """The router's weight multiplies an expert's input, not its output."""
    input_norm: OptionalNorm = None
    """A norm on what the experts read, which the router does not see."""
    expert_norm: Flag = False
    """Normalise each routed expert's output before it is weighted, with gains of that expert's own."""
    shared: SharedExpertOptions | None = None
    """An expert for every token, added to the routed ones."""
    latent: LatentOptions | None = None
    """A narrower space for the routed experts. The router and the shared expert still read the whole input."""
    empty_experts: EmptyExpertOptions | None = None
    """Further choices for the router, which cost nothing."""


class MixtureOfExperts(Block[MoeOptions]):
    """The weighted sum of the MLPs that a router picks for each token.

    Tensors: `router`, `router_norm`, `choice_bias`, `expert_gains`, `token_experts`, `input_norm`, `expert_norm`,
    `shared_gate`, `latent_in`, `latent_out`, `sum_bias`; `gate`, `up` and `down` within `experts` and `shared`; and
    `down`, `carry`, `norm`, `first` and `second` within `router_network`.
    """

    options_type = MoeOptions
    plan_role = "mlp"
    declares_split = True
    row_wise = True
    gates = ("shared_gate",)

    def __init__(self, options: MoeOptions, builder: Builder) -> None:
        self.options = options
        self.activation = options.activation.kernel
        experts = Axis("experts", options.experts)
        width = Axis("width", options.width)
        mlp = GatedMlp if options.gated else Mlp
        self.empty = options.empty_experts.count if options.empty_experts else 0
        choices = Axis("experts", options.experts + self.empty, options=("empty_experts.count",))
        if self.empty and options.weight_input:
            raise OptionError("empty experts are weighted only by their output", "empty_experts", "weight_input")
        if options.expert_norm and (self.empty or options.weight_input):
            message = "normalised experts are all real, and weighted by their output"
            raise OptionError(message, "expert_norm", "empty_experts", "weight_input")
        self.router = Router(options.router, choices if self.empty else experts, builder)
        if self.router.table or self.router.carries:  # they read rows that lie outside `x`
            self.row_wise = False  # type: ignore[misc]
        self.norm = options.input_norm and builder.norm("input_norm", whole(builder.hidden), options.input_norm)

        space = builder.hidden
        self.latent = None
        if (latent := options.latent) and latent.width:
            space = Axis("latent", latent.width, options=("latent.width",))
            self.latent = (
                builder.matrix({"latent_in": space}, builder.hidden, latent.bias),
                builder.matrix({"latent_out": builder.hidden}, space, latent.bias, summed=True),
            )

        self.expert_norm = None
        if options.expert_norm:
            self.expert_norm = builder.norm("expert_norm", whole(space), NormOverride(weight=False, bias=False))
            self.norm_gains = builder.vector("expert_norm", Axis("experts", options.experts, space.size))
            self.one = builder.constant("one", lambda: torch.ones(1, 1))

        routed = builder.within("experts")
        own = builder.split(experts, "any")
        up = routed.matrix(dict.fromkeys(mlp.inputs, width), space, options.bias, own)
        down = routed.matrix({"down": space}, width, options.bias, own)
        self.slots = builder.constant(("slots", experts.count, self.empty), lambda: _slots(own, self.empty))
        self.next_router: Router | None = None
        repeated = [mixture for mixture in builder.weights.mixtures if mixture.up is up and mixture.down is down]
        if repeated:  # an earlier layer names the same experts
            self.mixture = repeated[0]
        else:
            self.mixture = Mixture(routed.place, up, down, self.router.selects)
            builder.weights.mixtures.append(self.mixture)
            earlier = builder.values.find("mixture", MixtureOfExperts)
            # Asking a router early must be harmless, and must name real experts.
            if earlier and not self.router.carries and not self.empty:
                earlier.next_router = self.router
            builder.values.put("mixture", self)

        # Ranks sum their outputs, so only the first adds the bias, and what empty experts pass on.
        self.is_first = not (own.shard and builder.collective.rank)
        self.sum_bias = builder.vector("sum_bias", builder.hidden) if options.sum_bias else None
        passes_input = self.empty and options.empty_experts and options.empty_experts.output == "input"
        self.passes_input = bool(passes_input) and self.is_first

        self.shared = self.shared_gate = None
        if shared := options.shared:
            activation = shared.activation or options.activation
            shared_options = MlpOptions(width=shared.width, activation=activation, bias=shared.bias)
            self.shared = mlp(shared_options, builder.within("shared"))
            if shared.output_gate:
                self.shared_gate = builder.matrix({"shared_gate": Axis("gate", 1)}, builder.hidden)

    def forward(self, tracer: Tracer, x: Tensor) -> Tensor:
        out = self._mix(tracer, x)
        if self.sum_bias and self.is_first:
            tracer.run(ops.Add(out, self.sum_bias.data.expand(out.shape), out))
        return out

    def _mix(self, tracer: Tracer, x: Tensor) -> Tensor:
        ids, weights = self.router.forward(tracer, x)
        tracer.mark("router", weights)
        guesses = None
        if self.mixture.prefetch:
            # The stream changes little from one layer to the next, so the next router can be asked now.
            guesses = self.next_router.forward(tracer, x)[0] if self.next_router else ids[:0]
        if self.norm:
            x = self.norm.forward(tracer, x)
        shared = self._shared(tracer, x) if self.shared else None
        routed = self._routed_and_normed if self.expert_norm else self._routed
        if not self.latent:
            return tracer.mark("experts", routed(tracer, x, ids, weights, guesses, onto=shared))
        inward, outward = self.latent
        mixed = tracer.mark("experts", routed(tracer, tracer.linear(x, inward), ids, weights, guesses))
        out = tracer.linear(mixed, outward)
        if shared is not None:
            tracer.run(ops.Add(out, shared, out))
        return out

    def _routed(
        self,
        tracer: Tracer,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        guesses: Tensor | None,
        onto: Tensor | None = None,
    ) -> Tensor:
        out = tracer.new(*x.shape) if onto is None else onto
        source = self.mixture.source
        slots = self.slots.data
        up = self.mixture.up
        down = self.mixture.down
        passed = tracer.formula("EmptyExperts", self._passed_on, x, ids, weights) if self.passes_input else None
        if source and self.empty:
            ids, weights = self._without_empty(tracer, ids, weights)
        if source:
            slots = source.slots
            up = source.up
            down = source.down
        with tracer.scope():
            experts = ops.Experts(
                x,
                ids,
                weights,
                slots,
                up.layout,
                up.bias,
                down.layout,
                down.bias,
                self.activation,
                inner=tracer.new(ids.numel(), up.rows),
                outer=tracer.new(ids.numel(), down.rows),
                out=out,
                weight_input=self.options.weight_input,
                accumulate=onto is not None or source is not None,
            )
            tracer.run(StreamedExperts(experts, source, guesses, clear=onto is None) if source else experts)
        if passed is not None:
            tracer.run(ops.Add(out, passed, out))
        return out

    def _routed_and_normed(
        self,
        tracer: Tracer,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        guesses: Tensor | None,
        onto: Tensor | None = None,
    ) -> Tensor:
        """Each choice runs as a row of its own. That of another rank's expert is zero, and stays so."""
        assert self.expert_norm
        copies = tracer.new(*ids.shape, x.shape[1])
        for copy in copies.unbind(1):
            tracer.run(ops.Add(x, None, copy))
        ones = self.one.data.expand(ids.numel(), 1)
        each = self._routed(tracer, copies.flatten(0, 1), ids.view(-1, 1), ones, guesses).view(copies.shape)
        self.expert_norm.forward(tracer, each, out=each)
        out = tracer.new(*x.shape)
        gains = self.norm_gains.data.view(self.options.experts, -1)
        tracer.run(ops.Formula("SumNormedExperts", _sum_with_gains, (each, ids, weights, gains), out))
        if onto is not None:
            tracer.run(ops.Add(out, onto, out))
        return out

    def _passed_on(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return x * (weights * (ids >= self.options.experts)).sum(-1, keepdim=True)

    def _without_empty(self, tracer: Tracer, ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """For a source of streamed experts, which knows only real ones. An empty one becomes the last, at no weight."""
        count = self.options.experts
        real_ids = tracer.new(*ids.shape, dtype=torch.int32)
        real_weights = tracer.new(*ids.shape, dtype=torch.float32)
        tracer.run(ops.Formula("RealExperts", lambda ids: ids.clamp(max=count - 1), (ids,), real_ids))
        tracer.run(
            ops.Formula("RealWeights", lambda ids, weights: weights * (ids < count), (ids, weights), real_weights)
        )
        return real_ids, real_weights

    def _shared(self, tracer: Tracer, x: Tensor) -> Tensor:
        assert self.shared
        out = self.shared.forward(tracer, x)
        if self.shared_gate:
            out = tracer.activate(ops.Activation("sigmoid"), tracer.linear(x, self.shared_gate), out)
            tracer.mark("shared.output_gate", out)
        return out


def _sum_with_gains(each: Tensor, ids: Tensor, weights: Tensor, gains: Tensor) -> Tensor:
    return (each * gains[ids] * weights[..., None]).sum(1)


def _slots(own: Axis, empty: int) -> Tensor:
    """Where each expert lies in this rank's stacks. Those of other ranks are left to them."""
    slots = torch.full((own.unsplit.count + empty,), NONE, dtype=torch.int32)
    slots[own.runs[0]] = torch.arange(own.count, dtype=torch.int32)
    return slots
