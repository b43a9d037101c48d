"""A small network between a router's input and its projection."""

from torch import Tensor

from specloom.blocks.core.activation import ActivationField
from specloom.blocks.core.builder import Builder
from specloom.blocks.core.named_values import Value
from specloom.blocks.core.options import Flag, OptionError, Options, Width
from specloom.blocks.core.parameters import Axis
from specloom.kernels import ops
from specloom.kernels.tracer import Tracer

_STATE = "router_state"


class RouterNetworkOptions(Options):
    """The router reads activation(second(activation(first(norm(down(x)))))). All three have biases."""

    width: Width
    """Size of each of its layers."""
    activation: ActivationField
    """Applied to `first` and to `second`."""
    carried: Flag = False
    """Before the norm, add what the last such network had there, times the learned vector `carry`."""


class RouterNetwork:
    def __init__(self, options: RouterNetworkOptions, builder: Builder) -> None:
        self.width = width = Axis("router_width", 1, options.width, ("router.network.width",))
        self.activation = options.activation.kernel
        self.name = builder.place.name_of("activation")
        self.down = builder.matrix({"down": width}, builder.hidden, bias=True)
        self.norm = builder.norm("norm", width)
        self.layers = [builder.matrix({role: width}, width, bias=True) for role in ("first", "second")]
        self.state = None
        self.carry = None
        if options.carried:
            if earlier := builder.values.find(_STATE, Value):
                if earlier.shape != (width.size,):
                    raise OptionError("an earlier router carries a state of another width", "router.network.width")
                self.carry = builder.vector("carry", width)
            self.state = builder.values.declare(_STATE, width.size)

    def forward(self, tracer: Tracer, x: Tensor) -> Tensor:
        x = tracer.linear(x, self.down)
        if self.state:
            if self.carry:
                carried = tracer.activate(ops.Activation(), self.carry.data.expand(x.shape), self.state.buffer(tracer))
                tracer.run(ops.Add(x, carried, x))
            self.state.write(tracer, x)
        x = self.norm.forward(tracer, x)
        for layer in self.layers:
            x = tracer.mark(self.name, tracer.activate(self.activation, tracer.linear(x, layer)))
        return x
