"""A layer: sublayers in order, each a block with its norms, whose output is added to the residual stream."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator
from torch import Tensor

from specloom.blocks.core.blame import blaming, checked_forward
from specloom.blocks.core.block import Block
from specloom.blocks.core.builder import Builder, whole
from specloom.blocks.core.norm import OptionalNorm
from specloom.blocks.core.options import Draw, Flag, Offset, OptionError, Options, Scale, part
from specloom.blocks.core.parameters import Axis
from specloom.blocks.stack.residual import RESIDUAL, Connection, Residual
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


class DirectOptions(Options):
    """Which streams a sublayer reads and adds to, with no residual rule between."""

    stream: Offset | None = None
    """The one that it reads, from 0. Left out, it reads all of them side by side, and adds to all."""
    onto: Literal["same", "all_but_first"] = "same"
    """The streams that its output is added to, if it reads one."""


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
        out = checked_forward(self.block, tracer, x)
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


Group = list[Sublayer]  # sublayers that run side by side


class _Term(NamedTuple):
    """What is to be added to the stream."""

    out: Tensor
    scale: float
    skip_scale: float


class _Span(NamedTuple):
    """Groups of sublayers that run as the branch of one connection, or with none."""

    groups: list[Group]
    connection: Connection | None = None
    wraps_layer: bool = False


class Layer:
    def __init__(self, spans: Sequence[_Span]) -> None:
        self.spans = spans

    @staticmethod
    def of(sublayers: Sequence[Sublayer], residual: Residual[Any] | None, builder: Builder) -> "Layer":
        """`builder` is the one with which the rule declares its tensors in this layer."""
        groups: list[Group] = []
        for sublayer in sublayers:
            if sublayer.options.parallel and groups:
                groups[-1].append(sublayer)
            else:
                groups.append([sublayer])
        spans = []
        for direct, run in groupby(groups, lambda group: group[0].options.direct is not None):
            if direct or residual is None:
                spans += [_Span([group]) for group in run]
            elif residual.wraps == "layer":
                spans.append(_Span(list(run), _connect(residual, builder), wraps_layer=True))
            else:
                spans += [_Span([group], _connect(residual, builder.within(group[0].name))) for group in run]
        return Layer(spans)

    @property
    def groups(self) -> list[Group]:
        return [group for span in self.spans for group in span.groups]

    def split(self) -> tuple["Layer", "Layer"]:
        """Its sublayers up to the last that mixes rows, and those after."""
        cut = 0
        for index, span in enumerate(self.spans):
            if not all(sublayer.block.row_wise for group in span.groups for sublayer in group):
                cut = index + 1
        return Layer(self.spans[:cut]), Layer(self.spans[cut:])

    def forward(self, tracer: Tracer, streams: Tensor, watch: Watch) -> None:
        """Updates the residual streams, [tokens, streams, hidden], in place."""
        for span in self.spans:
            group = span.groups[0]
            if span.connection:
                branch = partial(_layer_branch if span.wraps_layer else _sublayer_branch, tracer, span, watch)
                with tracer.scope(), blaming(type(span.connection)):
                    span.connection.forward(tracer, streams, branch)
                tracer.mark(RESIDUAL_SUM, streams.flatten(1))
                for sublayer in () if span.wraps_layer else group:
                    sublayer.finish(tracer, streams.flatten(1), watch)
            elif (direct := group[0].options.direct) and direct.stream is not None:
                _add_directly(tracer, group, streams, direct, watch)
            else:
                _add(tracer, group, streams.flatten(1), watch)


def _connect(residual: Residual[Any], builder: Builder) -> Connection:
    with blaming(type(residual)):
        return residual.connect(builder.within(RESIDUAL))


def _layer_branch(tracer: Tracer, span: _Span, watch: Watch, x: Tensor) -> Tensor:
    watch(RESIDUAL, x)
    stream = tracer.new(*x.shape)
    tracer.run(ops.Add(x, None, stream))
    for group in span.groups:
        _add(tracer, group, stream, watch)
    return stream


def _sublayer_branch(tracer: Tracer, span: _Span, watch: Watch, x: Tensor) -> Tensor:
    (group,) = span.groups
    watch(f"{group[0].name}.{RESIDUAL}", x)
    _, terms = _branches(tracer, group, x, watch)
    return _total(tracer, terms)


def _add(tracer: Tracer, group: Group, stream: Tensor, watch: Watch) -> None:
    """The plain residual sum, in place."""
    with tracer.scope():
        skip, terms = _branches(tracer, group, stream, watch)
        for term in terms:
            tracer.run(ops.Add(skip, term.out, stream, term.skip_scale, term.scale))
            skip = stream
    tracer.mark(RESIDUAL_SUM, stream)
    for sublayer in group:
        sublayer.finish(tracer, stream, watch)


def _add_directly(tracer: Tracer, group: Group, streams: Tensor, direct: DirectOptions, watch: Watch) -> None:
    own = streams[:, direct.stream]
    if direct.onto == "same":
        _add(tracer, group, own, watch)
        return
    with tracer.scope():
        _, terms = _branches(tracer, group, own, watch)
        out = _total(tracer, terms)
        for stream in streams.unbind(1)[1:]:
            tracer.run(ops.Add(stream, out, stream))
    tracer.mark(RESIDUAL_SUM, streams.flatten(1))
    for sublayer in group:
        sublayer.finish(tracer, streams.flatten(1), watch)


def _branches(tracer: Tracer, group: Group, stream: Tensor, watch: Watch) -> tuple[Tensor, list[_Term]]:
    """What the stream goes on from, and the terms to add to that."""
    x = stream
    skip = stream
    terms = list[_Term]()
    for sublayer in group:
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
            total = _total(tracer, terms)
            sublayer.joint.forward(tracer, total, out=total)
            terms = [_Term(total, 1.0, math.prod(term.skip_scale for term in terms))]
    return skip, terms


def _total(tracer: Tracer, terms: Sequence[_Term]) -> Tensor:
    """Their scaled sum, in the first one's buffer."""
    total = terms[0].out
    if terms[0].scale != 1:
        tracer.run(ops.Add(total, None, total, x_scale=terms[0].scale))
    for term in terms[1:]:
        tracer.run(ops.Add(total, term.out, total, y_scale=term.scale))
    return total
