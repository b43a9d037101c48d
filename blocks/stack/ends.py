"""The two ends of a model: tokens to vectors, and vectors to logits."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Literal

import torch
from torch import Tensor

from specloom.blocks.core.activation import ActivationField
from specloom.blocks.core.builder import Builder, whole
from specloom.blocks.core.inputs import POSITION_ROWS, REPLACED, ROWS, TOKEN_TYPES
from specloom.blocks.core.norm import OptionalNorm
from specloom.blocks.core.options import Cap, Count, Draw, Flag, Offset, Options, Positive, Scale, part
from specloom.blocks.core.parameters import Axis
from specloom.blocks.core.sharding import run_of
from specloom.blocks.stack.layer_inputs import LayerInputsOptions
from specloom.kernels import ops
from specloom.kernels.batch import Span
from specloom.kernels.tracer import Tracer

PositionOffset = Annotated[Offset, Draw(0, 2)]


class LearnedPositionOptions(Options):
    """A table with a vector for each position, up to `max_position_embeddings`."""

    offset: PositionOffset = 0
    """Unused rows before that of the first position."""
    padding_token: Offset | None = None
    """In an encoder, this token takes the row before the first position's, and is not counted as a position."""

    def rows(self, tokens: Sequence[int]) -> Tensor:
        """Those of a whole sequence."""
        counted = torch.tensor([token != self.padding_token for token in tokens])
        return counted.cumsum(0) * counted + self.offset - 1


class SinusoidOptions(Options):
    """The sines, and then the cosines, of the position times frequencies that fall geometrically from 1."""

    base: Annotated[Positive, Draw(10000.0, 100.0)] = 10000.0
    """The frequencies fall towards 1 / base."""
    endpoint: Flag = False
    """The last frequency is 1 / base itself, and not one step short of it."""
    offset: PositionOffset = 0
    """Added to the position."""

    def added(self, x: Tensor, positions: Tensor) -> Tensor:
        width = x.shape[1]
        pairs = x.shape[1] // 2
        steps = torch.arange(pairs, dtype=torch.float32, device=x.device) / max(pairs - self.endpoint, 1)
        angles = (positions + self.offset)[:, None] * self.base**-steps
        return x + torch.cat([angles.sin(), angles.cos(), x.new_zeros(len(x), width % 2)], dim=1)


class EmbeddingOptions(Options):
    """Turns tokens into the residual stream, with the options applied in this order.

    Tensors: `embedding`, `embedding_projection`, `token_types`, `positions`, `embedding_norm`, `embedding_shift`,
    `embedding_gain`.
    """

    scale: Scale = 1.0
    """Multiplies each token's vector."""
    width: Annotated[Count | None, Draw(None, 20, 7, 80)] = None
    """Columns of the table and of the head. Where that is not the hidden size, each has a projection."""
    token_types: Count | None = None
    """Adds one of this many learned vectors: the first, unless the caller gives `token_type_ids`."""
    learned_positions: Annotated[LearnedPositionOptions | None, part(), Draw(False, True)] = None
    """Adds a learned vector for the position."""
    sinusoidal_positions: Annotated[SinusoidOptions | None, part(), Draw(False, True)] = None
    """Adds a fixed vector for the position."""
    norm: OptionalNorm = None
    """A norm on the result."""
    output: str | None = None
    """The result so far is also kept under this name, for a sublayer's `input`."""
    shift: Flag = False
    """Adds a learned vector."""
    gain: Flag = False
    """Multiplies by a learned vector."""
    per_layer: LayerInputsOptions | None = None
    """A further input for each layer, which a `gated_layer_input` sublayer takes in."""


class TransformOptions(Options):
    """A square dense layer, an activation, and a norm."""

    activation: ActivationField
    """Follows the dense layer."""
    bias: Flag = False
    """Whether the dense layer has a bias."""
    norm: OptionalNorm = None
    """Follows the activation."""


class HeadOptions(Options):
    """Turns the residual stream into logits. Tensors: `head_transform`, `head_norm`, `head_projection`, `head`."""

    logits: bool = True
    """False for an encoder, which has no head. It gives embeddings, and cannot generate."""
    transform: TransformOptions | None = None
    """Applied first."""
    tied: Flag = False
    """Use the embedding table as the weight. Left out, `$tie_word_embeddings`."""
    rows: Annotated[Count | None, Draw(None, 20, 33)] = None
    """Only this many tokens, the first of the vocabulary, have logits. Left out, all."""
    padding: Annotated[Literal[False, "buffer", "parameter"], Draw(False, "buffer")] = False
    """The other tokens' rows are stored too, as `head_padding`, and dropped. A `buffer` is not counted."""
    bias: Flag = False
    """Whether there is a bias."""
    gain: Flag = False
    """A learned factor for each token, `head_gain`, multiplies its logit."""
    scale: Scale = 1.0
    """Multiplies the logits."""
    soft_cap: Cap = None
    """Logits then become cap * tanh(logits / cap)."""


class Embedding:
    def __init__(self, options: EmbeddingOptions, vocabulary: Axis, builder: Builder) -> None:
        self.options = options
        self.vocabulary = vocabulary
        projected = options.width not in (None, builder.hidden.size)
        self.width = Axis("embedding.width", options.width) if options.width and projected else builder.hidden
        self.own = builder.split(vocabulary, "any")
        self.collective = builder.collective
        self.table = builder.matrix({"embedding": self.own}, self.width)
        self.parameter = builder.weights.parameters[-1]
        self.projection = builder.matrix({"embedding_projection": builder.hidden}, self.width) if projected else None
        if options.token_types:
            types = Axis("embedding.token_types", options.token_types)
            self.types = builder.matrix({"token_types": types}, builder.hidden)
        if learned := options.learned_positions:
            rows = Axis("max_position_embeddings", builder.context + learned.offset)
            self.positions = builder.matrix({"positions": rows}, builder.hidden)
        self.norm = options.norm and builder.norm("embedding_norm", whole(builder.hidden), options.norm)
        self.output = builder.values.declare(options.output, builder.hidden.size) if options.output else None
        self.shift = builder.vector("embedding_shift", builder.hidden) if options.shift else None
        self.gain = builder.vector("embedding_gain", builder.hidden) if options.gain else None

    def completed(self, spans: Sequence[Span]) -> Sequence[Span]:
        """With the rows of their learned positions, in the rare step where a padding token moves those."""
        learned = self.options.learned_positions
        if not learned or learned.padding_token is None:
            return spans
        if not any(learned.padding_token in span.tokens for span in spans):
            return spans
        return [replace(span, inputs={**span.inputs, POSITION_ROWS: learned.rows(span.tokens)}) for span in spans]

    def forward(self, tracer: Tracer) -> Tensor:
        options = self.options
        batch = tracer.batch
        stream = self._look_up(tracer)
        if tracer.has(ROWS):
            _replace_rows(tracer, stream)
        if self.projection:
            stream = tracer.linear(stream, self.projection)
        if options.token_types:
            types = tracer.given(TOKEN_TYPES, dtype=torch.int32)
            tracer.run(ops.Embed(self.types.layout, types, stream, accumulate=True))
        if tracer.has(POSITION_ROWS):
            rows = tracer.given(POSITION_ROWS, dtype=torch.int32)
            tracer.run(ops.Embed(self.positions.layout, rows, stream, accumulate=True))
        elif learned := options.learned_positions:
            tracer.run(
                ops.Embed(self.positions.layout, batch.positions, stream, offset=learned.offset, accumulate=True)
            )
        if sinusoids := options.sinusoidal_positions:
            stream = tracer.formula("Sinusoids", sinusoids.added, stream, batch.positions)
        if self.norm:
            self.norm.forward(tracer, stream, out=stream)
        if self.output:
            self.output.write(tracer, stream)
        if self.shift:
            tracer.run(ops.Add(stream, self.shift.data.expand(stream.shape), stream))
        if self.gain:
            tracer.run(ops.Activate(ops.Activation(), self.gain.data.expand(stream.shape), stream, stream))
        return stream

    def _look_up(self, tracer: Tracer) -> Tensor:
        """Of a split table, each rank gives the rows that it has, and zeros for the rest."""
        tokens = tracer.batch.tokens
        (own,) = self.own.runs
        rows = tokens
        out = tracer.new(len(tokens), self.width.size)
        if self.own.shard:
            rows = tracer.new(len(tokens), dtype=torch.int32)
            tracer.run(ops.Formula("OwnRows", lambda ids: (ids - own.start).clamp(0, len(own) - 1), (tokens,), rows))
        tracer.run(ops.Embed(self.table.layout, rows, out, self.options.scale))
        if self.own.shard:
            inputs = out, tokens, rows
            tracer.run(ops.Formula("OwnTokens", lambda x, i, r: x.where((i == r + own.start)[:, None], 0), inputs, out))
        return self.collective.all_reduce(tracer, out)


def _replace_rows(tracer: Tracer, stream: Tensor) -> None:
    with tracer.scope():
        dropped = tracer.activate(ops.Activation(), tracer.given(REPLACED, 1), stream)
        tracer.run(ops.Add(stream, dropped, stream, y_scale=-1.0))
    tracer.run(ops.Add(stream, tracer.given(ROWS, stream.shape[1]), stream))


class Transform:
    def __init__(self, options: TransformOptions, builder: Builder) -> None:
        self.activation = options.activation.kernel
        self.dense = builder.matrix({"head_transform": builder.hidden}, builder.hidden, options.bias)
        self.norm = options.norm and builder.norm("head_norm", whole(builder.hidden), options.norm)

    def forward(self, tracer: Tracer, x: Tensor) -> Tensor:
        x = tracer.activate(self.activation, tracer.linear(x, self.dense))
        return self.norm.forward(tracer, x, out=x) if self.norm else x


class Head:
    def __init__(self, options: HeadOptions, embedding: Embedding, builder: Builder) -> None:
        self.options = options
        if not options.logits:
            return
        vocabulary = embedding.vocabulary
        columns = embedding.width
        self.rows = Axis("head.rows", options.rows) if options.rows and options.rows < vocabulary.size else vocabulary
        self.transform = options.transform and Transform(options.transform, builder)
        self.projection = embedding.projection and builder.matrix({"head_projection": columns}, builder.hidden)
        own = embedding.own if options.tied else builder.split(self.rows, "any")
        if options.tied:
            self.weight = embedding.table
            parameter = builder.declare(
                "head", "weight", vocabulary, columns, None, embedding.parameter.write, self.weight
            )
            parameter.tied_to = embedding.parameter
            parameter.band = embedding.parameter.band
            parameter.held = embedding.parameter.held
        else:
            self.weight = builder.matrix({"head": own}, columns)
            if options.padding and self.rows != vocabulary:
                rest = Axis("vocab_size", vocabulary.size - self.rows.size, options=("head.rows",))
                padding = builder.declare("head_padding", "weight", rest, columns, None, lambda *_: None)
                padding.trained = options.padding == "parameter"
        self.collective = builder.collective
        ranks = builder.collective.size
        self.widths = [len(run_of(own.unsplit, rank, ranks)) for rank in range(ranks)]
        self.bias = builder.vector("head", self.rows, kind="bias") if options.bias else None
        self.gain = builder.vector("head_gain", self.rows) if options.gain else None

    def forward(self, tracer: Tracer, x: Tensor) -> Tensor:
        """With no head, the hidden states take the place of the logits."""
        if not self.options.logits:
            return x
        if self.transform:
            x = self.transform.forward(tracer, x)
        if self.projection:
            x = tracer.linear(x, self.projection)
        logits = self.collective.gather(tracer, tracer.linear(x, self.weight), self.widths)
        logits = logits[:, : self.rows.size]  # a tied table may have more
        if self.bias:
            tracer.run(ops.Add(logits, self.bias.data.expand(logits.shape), logits))
        if self.gain:
            tracer.run(ops.Activate(ops.Activation(), self.gain.data.expand(logits.shape), logits, logits))
        if self.options.scale != 1:
            tracer.run(ops.Add(logits, None, logits, x_scale=self.options.scale))
        if self.options.soft_cap is not None:
            tracer.run(ops.Limit(logits, self.options.soft_cap, soft=True))
        return logits
