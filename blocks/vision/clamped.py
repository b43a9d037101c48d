"""Blocks in which each projection has its input and its output clamped to stored bounds."""

from collections.abc import Mapping

import torch
from torch import Tensor

from specloom.blocks.attention.grouped_query import Attention, AttentionOptions
from specloom.blocks.core.activation import ActivationField
from specloom.blocks.core.block import Block
from specloom.blocks.core.builder import Builder
from specloom.blocks.core.options import Options, Width
from specloom.blocks.core.parameters import Axis
from specloom.kernels.layouts import Matrix
from specloom.kernels.tracer import Tracer


class _Clamped:
    def __init__(self, role: str, matrix: Matrix, builder: Builder) -> None:
        self.matrix = matrix
        own = builder.within(f"{role}_bounds")
        names = ("input_min", "input_max", "output_min", "output_max")
        self.bounds = [own.vector(name, Axis("number", 1), trained=False) for name in names]

    def forward(self, tracer: Tracer, x: Tensor) -> Tensor:
        bounds = [bound.data for bound in self.bounds]
        x = tracer.formula("Clamp", torch.clamp, x, *bounds[:2])
        return tracer.formula("Clamp", torch.clamp, tracer.linear(x, self.matrix), *bounds[2:])


class ClampedAttention(Attention):
    """`attention`, with the input and the output of each projection clamped to stored numbers.

    Those of `q` are `input_min`, `input_max`, `output_min` and `output_max`, in the group `q_bounds`.
    """

    declares_split = False

    def __init__(self, options: AttentionOptions, builder: Builder) -> None:
        super().__init__(options, builder)
        self.clamped_out = _Clamped("out", self.out, builder)

    def project(self, tracer: Tracer, x: Tensor) -> dict[str, Tensor]:
        return {role: projection.forward(tracer, x) for role, projection in self.clamped.items()}

    def _declare_inputs(self, rows: Mapping[str, Axis], biased: list[str], builder: Builder) -> None:
        self.clamped = {
            role: _Clamped(role, builder.matrix({role: axis}, builder.input, role in biased), builder)
            for role, axis in rows.items()
        }

    def _project_out(self, tracer: Tracer, mixed: Tensor) -> Tensor:
        return self.clamped_out.forward(tracer, mixed)


class ClampedMlpOptions(Options):
    width: Width
    """Size of the inner layer."""
    activation: ActivationField
    """Applied to `gate`."""


class ClampedMlp(Block[ClampedMlpOptions]):
    """down(activation(gate(x)) * up(x)), with each projection clamped as in `clamped_attention`."""

    options_type = ClampedMlpOptions
    plan_role = "mlp"
    row_wise = True

    def __init__(self, options: ClampedMlpOptions, builder: Builder) -> None:
        width = Axis("width", options.width)
        self.activation = options.activation.kernel
        self.gate = _Clamped("gate", builder.matrix({"gate": width}, builder.hidden), builder)
        self.up = _Clamped("up", builder.matrix({"up": width}, builder.hidden), builder)
        self.down = _Clamped("down", builder.matrix({"down": builder.hidden}, width), builder)

    def forward(self, tracer: Tracer, x: Tensor) -> Tensor:
        inner = tracer.activate(self.activation, self.gate.forward(tracer, x), self.up.forward(tracer, x))
        return self.down.forward(tracer, tracer.mark("activation", inner))
