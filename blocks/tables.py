"""The two ends of a model: tokens to vectors, and vectors to logits."""

from torch import Tensor

from specloom.blocks.options import Cap, Flag, Options, Scale
from specloom.blocks.parameters import Axis
from specloom.blocks.site import Site
from specloom.kernels import ops
from specloom.kernels.step import Step


class EmbeddingOptions(Options):
    """Turns tokens into the residual stream. Tensors: `embedding`."""

    scale: Scale = 1.0
    """Multiplies each token's vector."""


class HeadOptions(Options):
    """Turns the residual stream into logits. Tensors: `head`."""

    tied: Flag = False
    """Use the embedding table as the weight. Left out, `$tie_word_embeddings`."""
    bias: Flag = False
    """Whether there is a bias."""
    scale: Scale = 1.0
    """Multiplies the logits."""
    soft_cap: Cap = None
    """Logits then become cap * tanh(logits / cap)."""


class Embedding:
    def __init__(self, options: EmbeddingOptions, vocabulary: Axis, site: Site) -> None:
        self.options, self.vocabulary, self.width = options, vocabulary, site.hidden
        self.table = site.matrix({"embedding": vocabulary}, self.width)
        self.parameter = site.inventory.parameters[-1]

    def forward(self, step: Step) -> Tensor:
        stream = step.new(step.batch.shape.tokens, self.width.size)
        step.run(ops.Embed(self.table.layout, step.batch.tokens, stream, self.options.scale))
        return stream


class Head:
    def __init__(self, options: HeadOptions, embedding: Embedding, site: Site) -> None:
        self.options = options
        rows, columns = embedding.vocabulary, embedding.width
        if options.tied:
            self.weight = embedding.table
            parameter = site.declare("head", "weight", rows, columns, None, embedding.parameter.write)
            parameter.tied_to = embedding.parameter
        else:
            self.weight = site.matrix({"head": rows}, columns)
        self.bias = site.vector("head", rows, kind="bias") if options.bias else None

    def forward(self, step: Step, x: Tensor) -> Tensor:
        logits = step.linear(x, self.weight)
        if self.bias:
            step.run(ops.Add(logits, self.bias.data.expand(logits.shape), logits))
        if self.options.scale != 1:
            step.run(ops.Add(logits, None, logits, x_scale=self.options.scale))
        if self.options.soft_cap is not None:
            step.run(ops.Limit(logits, self.options.soft_cap, soft=True))
        return logits
