"""Operations within a row."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from specloom.kernels.ops.base import Activation, Op

__all__ = ["Activate", "Add", "Formula", "Limit", "Norm"]

_SILU = Activation("silu")


@dataclass(eq=False)
class Add(Op):
    """out = x_scale * x + y_scale * y. `out` may be either input."""

    x: Tensor  # [T, width]
    y: Tensor | None
    out: Tensor
    x_scale: float = 1.0
    y_scale: float = 1.0

    def __post_init__(self) -> None:
        for tensor in (self.x, self.y, self.out):
            self._expect(tensor, len(self.x), self.x.shape[-1])


@dataclass(eq=False)
class Limit(Op):
    """In place: clamp to [-bound, bound], or if soft, bound * tanh(x / bound)."""

    x: Tensor  # [T, width]
    bound: float
    soft: bool

    def __post_init__(self) -> None:
        self._expect(self.x, len(self.x), self.x.shape[-1])


@dataclass(eq=False)
class Activate(Op):
    """out = activation(x, y). `out` may be an input of its own shape."""

    activation: Activation
    x: Tensor  # [T, width], or with y, [T, groups]: one value for each run of width / groups
    y: Tensor | None  # [T, width]
    out: Tensor  # [T, width]

    def __post_init__(self) -> None:
        rows, width = self.out.shape
        groups = width if self.y is None else self.x.shape[-1]
        self._require(width % groups == 0, "the groups must divide the width")
        self._expect(self.x, rows, groups)
        self._expect(self.y, rows, width)
        self._expect(self.out, rows, width)


@dataclass(eq=False)
class Norm(Op):
    """Normalise the last axis by its root mean square, then out = that * weight + bias.

    With `center` the mean is removed first. A gate multiplies by activation(gate): the input if
    `gate_first`, else the output. `out` may be `x`.
    """

    x: Tensor  # [T, groups, width]
    weight: Tensor | None  # [groups, width]; the stride is 0 where groups share it
    bias: Tensor | None  # as weight
    eps: float
    out: Tensor  # as x
    center: bool = False
    gate: Tensor | None = None  # as x
    gate_activation: Activation = _SILU
    gate_first: bool = False

    def __post_init__(self) -> None:
        rows, groups, width = self.x.shape
        for tensor in (self.x, self.gate, self.out):
            self._expect(tensor, rows, groups, width)
        for tensor in (self.weight, self.bias):
            self._expect(tensor, groups, width)


@dataclass(eq=False)
class Formula(Op):
    """out = function(*inputs) in plain PyTorch, for mathematics too rare to earn a kernel.

    Floating-point inputs arrive as float32. The function must not read a tensor's values on the host.
    """

    label: str
    function: Callable[..., Tensor]
    inputs: Sequence[Tensor]
    out: Tensor

    @property
    def name(self) -> str:
        return self.label
