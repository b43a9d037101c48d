"""A layer: sublayers in order, each a block with its norms, whose output is added to the residual stream."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator
from torch import Tensor

from specloom.blocks.core.block import Block
from specloom.blocks.core.builder import Builder, whole
from specloom.blocks.core.norm import Norm, OptionalNorm
from specloom.blocks.core.options import Draw, Flag, OptionError, Options, Scale
from specloom.blocks.core.parameters import Axis
from specloom.kernels import ops
from specloom.kernels.tracer import Tracer

Watch = Callable[[str, Tensor], None]  # is shown each named intermediate while it is still live
RESIDUAL_SUM = "output"  # the name of its mark, and of the tap at the end of a layer


class NormPlacement(Options):
    """Where a sublayer's norms sit. A name, or a list of names, will do."""

    before: OptionalNorm = None
    """On the branch's input. Its tensor is `norm`."""
    shared: Flag = False
    """The branch reads the same normalised input as the one that it runs beside."""
    after: OptionalNorm = None
    """On the branch's output. Its tensor is `post_norm`."""
    joint: OptionalNorm = None
    """On the sum of its output and those of the branches above that it runs beside. Its tensor is `joint_norm`."""
    after_sum: OptionalNorm = None
    """On the residual stream, once the branch is added. Its tensor is `sum_norm`."""


def _placement(value: Any) -> Any:
    names = [] if value is None else [value] if isinstance(value, str) else value
    if isinstance(names, list) and all(isinstance(name, str) for name in names):
        return dict.fromkeys(names, True)
    return value


class SublayerOptions(Options):
    """What every sublayer takes, beside the options of its block."""

    block: str
    """The block that is its branch."""
    norm: Annotated[NormPlacement, BeforeValidator(_placement)] = NormPlacement()
    """Where its norms sit."""
    parallel: Flag = False
    """Run beside the sublayer above, on the same input, as a further branch of it."""
    input_scale: Scale = 1.0
    """Multiplies the branch's input, after its norm."""
    branch_scale: Scale = 1.0
    """Multiplies the branch's output."""
    skip_scale: Scale = 1.0
    """Multiplies the residual stream that the branch is added to."""
    skip_from_norm: Flag = False
    """The residual stream goes on from the branch's normalised input."""
    learned_scale: Annotated[Literal[False, "buffer", "parameter"], Draw(False, "buffer")] = False
    """A stored number, `learned_scale`, multiplies the stream last. A `buffer` is not counted as a parameter."""


class Sublayer:
    def __init__(
        self, name: str, options: SublayerOptions, build: Callable[[Builder], Block[Any]], builder: Builder
    ) -> None:
        self.name = name
        self.options = options
        self.collective = builder.collective
        builder = builder.within(name)
        norms = options.norm
        if norms.shared and (norms.before or not options.parallel):
            raise OptionError("only a parallel sublayer with no norm of its own can share one", "norm", "parallel")
        self.before = norms.before and builder.norm("norm", whole(builder.hidden), norms.before)
        before = len(builder.weights.parameters)
        self.block = build(replace(builder, place=replace(builder.place, block=options.block)))
        # Whether each rank computes one term of its output.
        self.partial = any(axis.split for own in builder.weights.parameters[before:] for axis in own.axes)
        self.after = norms.after and builder.norm("post_norm", whole(builder.hidden), norms.after)
        self.joint = norms.joint and builder.norm("joint_norm", whole(builder.hidden), norms.joint)
        self.after_sum = norms.after_sum and builder.norm("sum_norm", whole(builder.hidden), norms.after_sum)
        self.learned_scale = None
        if kind := options.learned_scale:
            self.learned_scale = builder.vector("learned_scale", Axis("number", 1), trained=kind == "parameter")

    def forward(self, tracer: Tracer, x: Tensor, watch: Watch) -> Tensor:
        if self.options.input_scale != 1:
            shared = x
            x = tracer.new(*x.shape)
            tracer.run(ops.Add(shared, None, x, x_scale=self.options.input_scale))
            tracer.mark("input_scale", x)
        out = self.block.forward(tracer, x)
        if self.partial:
            out = self.collective.all_reduce(tracer, out)
        watch(self.name, out)
        if self.after:
            self.after.forward(tracer, out, out=out)
            watch(f"{self.name}.post_norm", out)
        return out

    def finish(self, tracer: Tracer, stream: Tensor, watch: Watch) -> None:
        """What follows the sum, in place."""
        if self.after_sum:
            self.after_sum.forward(tracer, stream, out=stream)
            watch(f"{self.name}.sum_norm", stream)
        if self.learned_scale:
            tracer.run(ops.Activate(ops.Activation(), self.learned_scale.data.expand(len(stream), 1), stream, stream))


class _Term(NamedTuple):
    """What is to be added to the stream."""

    out: Tensor
    scale: float
    skip_scale: float


class Layer:
    def __init__(self, sublayers: Sequence[Sublayer]) -> None:
        self.groups: list[list[Sublayer]] = []  # the sublayers of a group run side by side
        for sublayer in sublayers:
            if sublayer.options.parallel and self.groups:
                self.groups[-1].append(sublayer)
            else:
                self.groups.append([sublayer])

    def split(self) -> tuple["Layer", "Layer"]:
        """Its sublayers up to the last that mixes rows, and those after."""
        cut = max((i + 1 for i, group in enumerate(self.groups) if not all(b.block.row_wise for b in group)), default=0)
        mixing = Layer(())
        rest = Layer(())
        mixing.groups = self.groups[:cut]
        rest.groups = self.groups[cut:]
        return mixing, rest

    def forward(self, tracer: Tracer, stream: Tensor, watch: Watch) -> None:
        """Updates the residual stream in place."""
        for sublayers in self.groups:
            with tracer.scope():
                x = stream
                skip = stream
                terms = list[_Term]()
                for sublayer in sublayers:
                    if sublayer.before:
                        x = sublayer.before.forward(tracer, stream)
                        watch(f"{sublayer.name}.norm", x)
                    elif not sublayer.options.norm.shared:
                        x = stream
                    out = sublayer.forward(tracer, x, watch)
                    terms.append(_Term(out, sublayer.options.branch_scale, sublayer.options.skip_scale))
                    if sublayer.options.skip_from_norm:
                        skip = x
                    if sublayer.joint:
                        terms = [_joined(tracer, terms, sublayer.joint)]
                for term in terms:
                    tracer.run(ops.Add(skip, term.out, stream, term.skip_scale, term.scale))
                    skip = stream
            tracer.mark(RESIDUAL_SUM, stream)
            for sublayer in sublayers:
                sublayer.finish(tracer, stream, watch)


def _joined(tracer: Tracer, terms: Sequence[_Term], norm: Norm) -> _Term:
    """One term in place of several: the norm of their scaled sum."""
    total = terms[0].out
    tracer.run(ops.Add(total, None, total, x_scale=terms[0].scale))
    for term in terms[1:]:
        tracer.run(ops.Add(total, term.out, total, y_scale=term.scale))
    return _Term(norm.forward(tracer, total, out=total), 1.0, math.prod(term.skip_scale for term in terms))
