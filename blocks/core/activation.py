"""Activation functions, under the names that configs give them."""

from dataclasses import replace
from typing import Annotated, Literal

from specloom.blocks.core.options import Cap, Draw, Flag, OptionError, Options, Real, part
from specloom.kernels.ops import Activation

Name = Literal[
    "silu", "swish", "gelu", "gelu_python", "gelu_new", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh",
    "gelu_python_tanh", "quick_gelu", "relu", "relu2", "sigmoid", "tanh", "linear",
]  # fmt: skip

_BY_NAME: dict[Name, Activation] = {
    "silu": Activation("silu"),
    "swish": Activation("silu"),
    "gelu": Activation("gelu"),
    "gelu_python": Activation("gelu"),
    "gelu_new": Activation("gelu_tanh"),
    "gelu_fast": Activation("gelu_tanh"),
    "gelu_accurate": Activation("gelu_tanh"),
    "gelu_pytorch_tanh": Activation("gelu_tanh"),
    "gelu_python_tanh": Activation("gelu_tanh"),
    "quick_gelu": Activation("silu", slope=1.702),
    "relu": Activation("relu"),
    "relu2": Activation("relu2"),
    "sigmoid": Activation("sigmoid"),
    "tanh": Activation("tanh"),
    "linear": Activation("identity"),
}

DRAWN_ACTIVATIONS = Draw(
    "silu", "gelu", "relu", "gelu_new", "relu2", "quick_gelu", "gelu_pytorch_tanh", "swish", "tanh"
)


class ActivationOptions(Options):
    """An activation function. Its name alone will do."""

    function: Annotated[Name, DRAWN_ACTIVATIONS]
    """The function."""
    slope: Annotated[Real | None, Draw(1.0, 1.702, 0.6)] = None
    """For silu alone: x * sigmoid(slope * x)."""
    limit: Cap = None
    """Clamps its input from above, and the other half of a gated unit on both sides."""
    limit_after: Flag = False
    """The limit clamps the function's output, in place of its input."""
    silu_cap: Cap = None
    """For silu alone: cap * tanh(x / cap) * sigmoid(x)."""
    up_cap: Cap = None
    """The other half of a gated unit first becomes cap * tanh(y / cap)."""
    offset: Annotated[Real, Draw(0.0, 1.0)] = 0.0
    """Added to the other half of a gated unit."""

    @property
    def kernel(self) -> Activation:
        plain = _BY_NAME[self.function]
        if self.slope is not None and plain.function != "silu":
            raise OptionError(f"{self.function} takes no slope", "activation")
        if self.silu_cap and plain.function != "silu":
            raise OptionError(f"{self.function} takes no silu_cap", "activation")
        plain = replace(plain, silu_cap=self.silu_cap, up_cap=self.up_cap)
        slope = plain.slope if self.slope is None else self.slope
        return replace(plain, slope=slope, limit=self.limit, offset=self.offset, limit_after=self.limit_after)


ActivationField = Annotated[ActivationOptions, part(function=Name), DRAWN_ACTIVATIONS]
SILU = ActivationOptions(function="silu")
