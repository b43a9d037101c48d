"""Normalisation."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field
from torch import Tensor

from specloom.blocks.core.options import Draw, Flag, Options, Real, part
from specloom.kernels import ops
from specloom.kernels.layouts import Array
from specloom.kernels.tracer import Tracer

# Near 1e-2, since at 1e-6 a wrong epsilon is invisible.
DRAWN_EPSILONS = Draw(0.01, 0.004, 0.03)
Epsilon = Annotated[Real, Field(ge=0), DRAWN_EPSILONS]
NormKind = Literal["rms_norm", "layer_norm", "l2_norm"]


class NormOverride(Options):
    """How one norm differs from the spec's default."""

    block: NormKind = "rms_norm"
    """`layer_norm` removes the mean first. `l2_norm` takes the sum of the squares, and not their mean."""
    eps: Epsilon = 1e-6
    """Added to the mean square."""
    weight: Flag = True
    """Whether there is a learned gain."""
    bias: Annotated[bool | None, Draw(False, True)] = None
    """Whether there is a learned shift. Left out, a `layer_norm` with a gain has one."""
    zero_centered: Flag = False
    """The gain is 1 + w."""


class NormOptions(NormOverride):
    """The norm used at every site that does not say otherwise."""

    block: NormKind
    """`layer_norm` removes the mean first. `l2_norm` takes the sum of the squares, and not their mean."""
    eps: Epsilon
    """Added to the mean square."""

    @property
    def has_bias(self) -> bool:
        return self.block == "layer_norm" and self.weight if self.bias is None else self.bias

    def with_override(self, override: NormOverride | None) -> "NormOptions":
        changed = override.model_fields_set & NormOverride.model_fields.keys() if override else ()
        return self.model_copy(update={name: getattr(override, name) for name in changed})


OptionalNorm = Annotated[NormOverride | None, part(), Draw(False, True)]


@dataclass(eq=False)
class Norm:
    """Normalises each run of `width` columns."""

    options: NormOptions
    width: int
    weight: Array | None
    bias: Array | None
    name: str = "norm"

    def forward(
        self,
        tracer: Tracer,
        x: Tensor,
        out: Tensor | None = None,
        gate: Tensor | None = None,
        gate_activation: ops.Activation = ops.Activation("silu"),  # noqa: B008 (frozen)
        gate_first: bool = False,
    ) -> Tensor:
        out = tracer.new(*x.shape) if out is None else out
        runs = self._runs(x)
        weight, bias = (
            None if array is None else array.data.view(-1, self.width).expand(runs.shape[1:])
            for array in (self.weight, self.bias)
        )
        center = self.options.block == "layer_norm"
        gate = None if gate is None else self._runs(gate)
        eps = self.options.eps / self.width if self.options.block == "l2_norm" else self.options.eps
        tracer.enter(self, x)
        tracer.run(ops.Norm(runs, weight, bias, eps, self._runs(out), center, gate, gate_activation, gate_first))
        tracer.leave(out)
        return tracer.mark(self.name, out)

    def _runs(self, x: Tensor) -> Tensor:
        return x.view(len(x), -1, self.width)
