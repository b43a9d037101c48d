"""A layer: sublayers in order, each a block with its norms, whose output is added to the residual stream."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

from torch import Tensor

from specloom.blocks.core.blame import blaming
from specloom.blocks.core.builder import Builder
from specloom.blocks.stack.residual import RESIDUAL, Connection, Residual
from specloom.blocks.stack.sublayer import DirectOptions, Sublayer, Watch
from specloom.kernels import ops
from specloom.kernels.tracer import Tracer

RESIDUAL_SUM = "output"  # the name of its mark, and of the tap at the end of a layer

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
            if not all(sublayer.row_wise for group in span.groups for sublayer in group):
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
        if not sublayer.options.norm.shared:
            x = sublayer.read(tracer, stream)
        if sublayer.before:
            x = sublayer.before.forward(tracer, x)
            watch(f"{sublayer.name}.norm", x)
        out = sublayer.forward(tracer, x, watch)
        if sublayer.output:
            tracer.run(ops.Add(out, None, sublayer.output.buffer(tracer), x_scale=sublayer.options.branch_scale))
            continue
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
