"""A sublayer: a block with its norms and scales, and where its input and output lie."""

from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field
from torch import Tensor

from specloom.blocks.core.blame import checked_forward
from specloom.blocks.core.block import Block
from specloom.blocks.core.builder import Builder, whole
from specloom.blocks.core.named_values import Value
from specloom.blocks.core.norm import OptionalNorm
from specloom.blocks.core.options import Draw, Flag, Offset, OptionError, Options, Scale, part
from specloom.blocks.core.parameters import Axis
from specloom.blocks.stack.residual import Residual
from specloom.kernels import ops
from specloom.kernels.tracer import Tracer

Watch = Callable[[str, Tensor], None]  # is shown each named intermediate while it is still live
STREAM = "stream"  # among named values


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


class DirectOptions(Options):
    """Which streams a sublayer reads and adds to, with no residual rule between."""

    stream: Offset | None = None
    """The one that it reads, from 0. Left out, it reads all of them side by side, and adds to all."""
    onto: Literal["same", "all_but_first"] = "same"
    """The streams that its output is added to, if it reads one."""


def _as_input(value: Any) -> Any:
    return {"values": [value]} if isinstance(value, str) else value


class InputOptions(Options):
    """The named values that a sublayer reads. A single name will do."""

    values: Annotated[list[str], Field(min_length=1)]
    """Each is an earlier sublayer's `output`, or `stream` for the residual stream."""
    join: Literal["sum", "side_by_side"] = "sum"
    """How several become one. Side by side, they need a block that can narrow them, such as `attention`."""


class SublayerOptions(Options):
    """What every sublayer takes, beside the options of its block."""

    block: str
    """The block that is its branch."""
    norm: Annotated[NormPlacement, BeforeValidator(_placement)] = NormPlacement()
    """Where its norms sit."""
    parallel: Flag = False
    """Run beside the sublayer above, on the same input, as a further branch of it."""
    direct: Annotated[DirectOptions | None, part()] = None
    """Bypass the spec's `residual` rule, and use a plain sum. A `parallel` sublayer must say the same."""
    input: Annotated[InputOptions | None, BeforeValidator(_as_input)] = None
    """What it reads, ahead of its norm, in place of the residual stream."""
    output: str | None = None
    """Its output is not added to the stream, but kept under this name, for sublayers of this or any later layer."""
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

    def check_under(self, residual: Residual[Any] | None) -> None:
        direct = self.direct
        if residual is None:
            if direct:
                raise OptionError("there is no residual rule to bypass", "direct")
            return
        if direct and direct.stream is None and direct.onto != "same":
            raise OptionError("only a sublayer that reads one stream can add to others", "direct.onto")
        if direct and (direct.stream or 0) >= residual.options.streams:
            raise OptionError(f"there are only {residual.options.streams} streams", "direct.stream")
        has_plain_sum = direct.onto == "same" if direct else residual.wraps == "layer"
        if has_plain_sum:
            return
        used = {"skip_scale": self.skip_scale != 1, "skip_from_norm": self.skip_from_norm, "norm": self.norm.after_sum}
        if self.output:
            raise OptionError("only a sublayer with a plain sum can keep its output under a name", "output")
        for option in filter(used.get, used):
            what = "a norm after the sum" if option == "norm" else option
            raise OptionError(f"{what} needs a plain sum onto the stream that the sublayer reads", option)


class Sublayer:
    def __init__(
        self, name: str, options: SublayerOptions, build: Callable[[Builder], Block[Any]], builder: Builder
    ) -> None:
        self.name = name
        self.options = options
        self.collective = builder.collective
        builder = builder.within(name)
        if options.direct and options.direct.stream is None:
            builder = replace(builder, hidden=replace(builder.hidden, count=builder.streams.size))
        repeated = builder.shared_tensors.repeated if builder.shared_tensors else []
        earlier = len(repeated)
        norms = options.norm
        if norms.shared and (norms.before or not options.parallel):
            raise OptionError("only a parallel sublayer with no norm of its own can share one", "norm", "parallel")
        if norms.shared and options.input:
            raise OptionError("a sublayer that shares a norm has no input of its own", "input", "norm")
        if options.output == STREAM or (
            options.output and (norms.joint or options.skip_scale != 1 or options.skip_from_norm)
        ):
            raise OptionError(f'a named output is no term of a sum, and cannot be called "{STREAM}"', "output")
        names = options.input.values if options.input else []
        self.inputs = [None if name == STREAM else _saved(name, builder) for name in names]
        columns = builder.hidden
        if options.input and options.input.join == "side_by_side":
            columns = replace(columns, count=len(names) * columns.count)
        self.width = columns.size
        self.before = norms.before and builder.norm("norm", whole(columns), norms.before)

        first = len(builder.weights.parameters)
        self.block = build(replace(builder, place=replace(builder.place, block=options.block), wide_input=columns))
        parameters = [*builder.weights.parameters[first:], *repeated[earlier:]]
        if columns != builder.hidden and not any(own.columns == columns for own in parameters):
            raise OptionError(f"{options.block} cannot read several values side by side", "input.join")
        # Whether each rank computes one term of its output.
        self.partial = any(axis.split for own in parameters for axis in own.axes)
        self.output = builder.values.declare(options.output, builder.hidden.size) if options.output else None
        self.after = norms.after and builder.norm("post_norm", whole(builder.hidden), norms.after)
        self.joint = norms.joint and builder.norm("joint_norm", whole(builder.hidden), norms.joint)
        self.after_sum = norms.after_sum and builder.norm("sum_norm", whole(builder.hidden), norms.after_sum)
        self.learned_scale = None
        if kind := options.learned_scale:
            self.learned_scale = builder.vector("learned_scale", Axis("number", 1), trained=kind == "parameter")
        self.repeated = repeated[earlier:]  # its parameters that an earlier sublayer holds

    @property
    def row_wise(self) -> bool:
        """Whether it can be given only some of the batch's rows."""
        return self.block.row_wise and not self.inputs and not self.output

    def read(self, tracer: Tracer, stream: Tensor) -> Tensor:
        """Its input, ahead of its norm."""
        parts = [value.buffer(tracer) if value else stream for value in self.inputs] or [stream]
        if len(parts) == 1:
            return parts[0]
        x = tracer.new(len(stream), self.width)
        if x.shape == stream.shape:
            for index, term in enumerate(parts[1:]):
                tracer.run(ops.Add(x if index else parts[0], term, x))
        else:
            for value, columns in zip(parts, x.chunk(len(parts), dim=1), strict=True):
                tracer.run(ops.Add(value, None, columns))
        return x

    def forward(self, tracer: Tracer, x: Tensor, watch: Watch) -> Tensor:
        if self.options.input_scale != 1:
            shared = x
            x = tracer.new(*x.shape)
            tracer.run(ops.Add(shared, None, x, x_scale=self.options.input_scale))
            tracer.mark("input_scale", x)
        tracer.enter(self, x)
        out = checked_forward(self.block, tracer, x)
        tracer.leave(out)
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


def _saved(name: str, builder: Builder) -> Value:
    value = builder.values.get(name, Value, "input")
    if value.shape != (builder.hidden.size,) or value.dtype:
        raise OptionError(f'"{name}" does not have the shape and type of the stream', "input")
    return value
