"""A mixture of experts."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from specloom.blocks.activation import ActivationField
from specloom.blocks.base import Block
from specloom.blocks.mlp import GatedMlp, Mlp, MlpOptions
from specloom.blocks.norm import OptionalNorm
from specloom.blocks.options import Count, Draw, Flag, Options, Width
from specloom.blocks.parameters import Axis, Mixture
from specloom.blocks.router import Router, RouterOptions
from specloom.blocks.site import Site, whole
from specloom.kernels import ops
from specloom.kernels.batch import NONE
from specloom.kernels.step import Step
from specloom.kernels.streamed import StreamedExperts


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
    weight_input: Flag = False
    """The router's weight multiplies an expert's input, not its output."""
    input_norm: OptionalNorm = None
    """A norm on what the experts read, which the router does not see."""
    shared: SharedExpertOptions | None = None
    """An expert for every token, added to the routed ones."""
    latent: LatentOptions | None = None
    """A narrower space for the routed experts. The router and the shared expert still read the whole input."""


class MixtureOfExperts(Block[MoeOptions]):
    """The weighted sum of the MLPs that a router picks for each token.

    Tensors: `router`, `router_norm`, `choice_bias`, `expert_gains`, `input_norm`, `shared_gate`, `latent_in`,
    `latent_out`; and `gate`, `up` and `down` within `experts` and `shared`.
    """

    options_type = MoeOptions
    plan_role = "mlp"
    declares_split = True
    row_wise = True
    gates = ("shared_gate",)

    def __init__(self, options: MoeOptions, site: Site) -> None:
        self.options = options
        self.activation = options.activation.kernel
        experts, width = Axis("experts", options.experts), Axis("width", options.width)
        mlp = GatedMlp if options.gated else Mlp
        self.router = Router(options.router, experts, site)
        self.norm = options.input_norm and site.norm("input_norm", whole(site.hidden), options.input_norm)

        space, self.latent = site.hidden, None
        if (latent := options.latent) and latent.width:
            space = Axis("latent", latent.width, options=("latent.width",))
            self.latent = (
                site.matrix({"latent_in": space}, site.hidden, latent.bias),
                site.matrix({"latent_out": site.hidden}, space, latent.bias, summed=True),
            )

        routed, own = site.within("experts"), site.split(experts, "any")
        up = routed.matrix(dict.fromkeys(mlp.inputs, width), space, options.bias, own)
        down = routed.matrix({"down": space}, width, options.bias, own)
        self.slots = site.constant(("slots", experts.count), lambda: _slots(own))
        self.mixture = Mixture(routed.place, up, down)
        site.inventory.mixtures.append(self.mixture)
        self.next_router: Router | None = None
        if earlier := site.inventory.shared.get(MixtureOfExperts):
            earlier.next_router = self.router
        site.inventory.shared[MixtureOfExperts] = self

        self.shared = self.shared_gate = None
        if shared := options.shared:
            activation = shared.activation or options.activation
            shared_options = MlpOptions(width=shared.width, activation=activation, bias=shared.bias)
            self.shared = mlp(shared_options, site.within("shared"))
            if shared.output_gate:
                self.shared_gate = site.matrix({"shared_gate": Axis("gate", 1)}, site.hidden)

    def forward(self, step: Step, x: Tensor) -> Tensor:
        ids, weights = self.router.forward(step, x)
        step.mark("router", weights)
        guesses = None
        if self.mixture.prefetch:
            # The stream changes little from one layer to the next, so the next router can be asked now.
            guesses = self.next_router.forward(step, x)[0] if self.next_router else ids[:0]
        if self.norm:
            x = self.norm.forward(step, x)
        shared = self._shared(step, x) if self.shared else None
        if not self.latent:
            return self._routed(step, x, ids, weights, guesses, onto=shared)
        inward, outward = self.latent
        out = step.linear(self._routed(step, step.linear(x, inward), ids, weights, guesses), outward)
        if shared is not None:
            step.run(ops.Add(out, shared, out))
        return out

    def _routed(
        self, step: Step, x: Tensor, ids: Tensor, weights: Tensor, guesses: Tensor | None, onto: Tensor | None = None
    ) -> Tensor:
        out = step.new(*x.shape) if onto is None else onto
        source, slots, up, down = self.mixture.source, self.slots.data, self.mixture.up, self.mixture.down
        if source:
            slots, up, down = source.slots, source.up, source.down
        with step.scope():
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
                inner=step.new(ids.numel(), up.rows),
                outer=step.new(ids.numel(), down.rows),
                out=out,
                weight_input=self.options.weight_input,
                accumulate=onto is not None or source is not None,
            )
            step.run(StreamedExperts(experts, source, guesses, clear=onto is None) if source else experts)
        return step.mark("experts", out)

    def _shared(self, step: Step, x: Tensor) -> Tensor:
        assert self.shared
        out = self.shared.forward(step, x)
        if self.shared_gate:
            out = step.activate(ops.Activation("sigmoid"), step.linear(x, self.shared_gate), out)
            step.mark("shared.output_gate", out)
        return out


def _slots(own: Axis) -> Tensor:
    """Where each expert lies in this rank's stacks. Those of other ranks are left to them."""
    slots = torch.full((own.unsplit.count,), NONE, dtype=torch.int32)
    slots[own.runs[0]] = torch.arange(own.count, dtype=torch.int32)
    return slots
