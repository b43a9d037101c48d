"""The two ends of a model: tokens to vectors, and vectors to logits."""

from typing import Annotated

import torch
from torch import Tensor

from specloom.blocks.activation import ActivationField
from specloom.blocks.layer_inputs import LayerInputsOptions
from specloom.blocks.norm import OptionalNorm
from specloom.blocks.options import Cap, Count, Draw, Flag, Offset, Options, Positive, Scale, part
from specloom.blocks.parameters import Axis
from specloom.blocks.shares import run_of
from specloom.blocks.site import Site, whole
from specloom.kernels import ops
from specloom.kernels.step import Step

PositionOffset = Annotated[Offset, Draw(0, 2)]


class LearnedPositionOptions(Options):
    """A table with a vector for each position, up to `max_position_embeddings`."""

    offset: PositionOffset = 0
    """Unused rows before that of the first position."""


class SinusoidOptions(Options):
    """The sines, and then the cosines, of the position times frequencies that fall geometrically from 1."""

    base: Annotated[Positive, Draw(10000.0, 100.0)] = 10000.0
    """The frequencies fall towards 1 / base."""
    endpoint: Flag = False
    """The last frequency is 1 / base itself, and not one step short of it."""
    offset: PositionOffset = 0
    """Added to the position."""

    def added(self, x: Tensor, positions: Tensor) -> Tensor:
        width, pairs = x.shape[1], x.shape[1] // 2
        steps = torch.arange(pairs, dtype=torch.float32, device=x.device) / max(pairs - self.endpoint, 1)
        angles = (positions + self.offset)[:, None] * self.base**-steps
        return x + torch.cat([angles.sin(), angles.cos(), x.new_zeros(len(x), width % 2)], dim=1)


class EmbeddingOptions(Options):
    """Turns tokens into the residual stream, with the options applied in this order.

    Tensors: `embedding`, `embedding_projection`, `positions`, `embedding_norm`.
    """

    scale: Scale = 1.0
    """Multiplies each token's vector."""
    width: Annotated[Count | None, Draw(None, 20, 7, 80)] = None
    """Columns of the table and of the head. Where that is not the hidden size, each has a projection."""
    learned_positions: Annotated[LearnedPositionOptions | None, part(), Draw(False, True)] = None
    """Adds a learned vector for the position."""
    sinusoidal_positions: Annotated[SinusoidOptions | None, part(), Draw(False, True)] = None
    """Adds a fixed vector for the position."""
    norm: OptionalNorm = None
    """A norm on the result."""
    per_layer: LayerInputsOptions | None = None
    """A further input for each layer, which a `gated_layer_input` step takes in."""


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

    transform: TransformOptions | None = None
    """Applied first."""
    tied: Flag = False
    """Use the embedding table as the weight. Left out, `$tie_word_embeddings`."""
    rows: Annotated[Count | None, Draw(None, 20, 33)] = None
    """Only this many tokens, the first of the vocabulary, have logits. Left out, all."""
    bias: Flag = False
    """Whether there is a bias."""
    scale: Scale = 1.0
    """Multiplies the logits."""
    soft_cap: Cap = None
    """Logits then become cap * tanh(logits / cap)."""


class Embedding:
    def __init__(self, options: EmbeddingOptions, vocabulary: Axis, site: Site) -> None:
        self.options, self.vocabulary = options, vocabulary
        projected = options.width not in (None, site.hidden.size)
        self.width = Axis("embedding.width", options.width) if options.width and projected else site.hidden
        self.own, self.collective = site.split(vocabulary, "any"), site.collective
        self.table = site.matrix({"embedding": self.own}, self.width)
        self.parameter = site.inventory.parameters[-1]
        self.projection = site.matrix({"embedding_projection": site.hidden}, self.width) if projected else None
        if learned := options.learned_positions:
            rows = Axis("max_position_embeddings", site.context + learned.offset)
            self.positions = site.matrix({"positions": rows}, site.hidden)
        self.norm = options.norm and site.norm("embedding_norm", whole(site.hidden), options.norm)

    def forward(self, step: Step) -> Tensor:
        options, batch = self.options, step.batch
        stream = self._look_up(step)
        if self.projection:
            stream = step.linear(stream, self.projection)
        if learned := options.learned_positions:
            step.run(ops.Embed(self.positions.layout, batch.positions, stream, offset=learned.offset, accumulate=True))
        if sinusoids := options.sinusoidal_positions:
            stream = step.formula("Sinusoids", sinusoids.added, stream, batch.positions)
        if self.norm:
            self.norm.forward(step, stream, out=stream)
        return stream

    def _look_up(self, step: Step) -> Tensor:
        """Of a split table, each rank gives the rows that it has, and zeros for the rest."""
        tokens, (own,) = step.batch.tokens, self.own.runs
        rows, out = tokens, step.new(len(tokens), self.width.size)
        if self.own.share:
            rows = step.new(len(tokens), dtype=torch.int32)
            step.run(ops.Formula("OwnRows", lambda ids: (ids - own.start).clamp(0, len(own) - 1), (tokens,), rows))
        step.run(ops.Embed(self.table.layout, rows, out, self.options.scale))
        if self.own.share:
            inputs = out, tokens, rows
            step.run(ops.Formula("OwnTokens", lambda x, i, r: x.where((i == r + own.start)[:, None], 0), inputs, out))
        return self.collective.all_reduce(step, out)


class Transform:
    def __init__(self, options: TransformOptions, site: Site) -> None:
        self.activation = options.activation.kernel
        self.dense = site.matrix({"head_transform": site.hidden}, site.hidden, options.bias)
        self.norm = options.norm and site.norm("head_norm", whole(site.hidden), options.norm)

    def forward(self, step: Step, x: Tensor) -> Tensor:
        x = step.activate(self.activation, step.linear(x, self.dense))
        return self.norm.forward(step, x, out=x) if self.norm else x


class Head:
    def __init__(self, options: HeadOptions, embedding: Embedding, site: Site) -> None:
        self.options = options
        vocabulary, columns = embedding.vocabulary, embedding.width
        self.rows = Axis("head.rows", options.rows) if options.rows and options.rows < vocabulary.size else vocabulary
        self.transform = options.transform and Transform(options.transform, site)
        self.projection = embedding.projection and site.matrix({"head_projection": columns}, site.hidden)
        own = embedding.own if options.tied else site.split(self.rows, "any")
        if options.tied:
            self.weight = embedding.table
            parameter = site.declare("head", "weight", vocabulary, columns, None, embedding.parameter.write)
            parameter.tied_to, parameter.band = embedding.parameter, embedding.parameter.band
            parameter.held = embedding.parameter.held
        else:
            self.weight = site.matrix({"head": own}, columns)
        self.collective, ranks = site.collective, site.collective.size
        self.widths = [len(run_of(own.unsplit, rank, ranks)) for rank in range(ranks)]
        self.bias = site.vector("head", self.rows, kind="bias") if options.bias else None

    def forward(self, step: Step, x: Tensor) -> Tensor:
        if self.transform:
            x = self.transform.forward(step, x)
        if self.projection:
            x = step.linear(x, self.projection)
        logits = self.collective.gather(step, step.linear(x, self.weight), self.widths)
        logits = logits[:, : self.rows.size]  # a tied table may have more
        if self.bias:
            step.run(ops.Add(logits, self.bias.data.expand(logits.shape), logits))
        if self.options.scale != 1:
            step.run(ops.Add(logits, None, logits, x_scale=self.options.scale))
        if self.options.soft_cap is not None:
            step.run(ops.Limit(logits, self.options.soft_cap, soft=True))
        return logits
